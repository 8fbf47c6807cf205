"""The scheduler half: follows each request, and turns the engine's events into plans.

Only a running request is stored, and only up to the tokens that it has computed or loaded
successfully. A request that was running at a reset stores nothing until it starts over.
"""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from typing_extensions import override

from kvferry.connectors.interface import BlockPool, Lookup, SchedulerHalf, TierDirectory
from kvferry.connectors.messages import Hello, Load, Output, Plan, Store
from kvferry.connectors.records import Boundary, Geometry, Request, Step
from kvferry.scheduler_side.index import Index
from kvferry.scheduler_side.ledger import Ledger
from kvferry.scheduler_side.planner import Held, Planner
from kvferry.scheduler_side.policy import Policy
from kvferry.scheduler_side.prompt import Prompt


@dataclass(slots=True)
class _Tracked:
    request: Request
    prompt: Prompt | None = None
    lookup: Lookup | None = None
    deadline: float | None = None
    """When `match` stops asking for time."""
    num_local_tokens: int = 0
    running: bool = False
    stale: bool = False
    """Whether its blocks may predate a reset."""
    offered_tokens: int = 0
    """The chunks up to here have had their chance to be stored."""
    confirmed_step: int = 0
    """Before this step, it may rest on another connector's load that is yet to fail."""


class Scheduler(SchedulerHalf):
    def __init__(
        self,
        geometry: Geometry,
        blocks: BlockPool,
        policy: Policy,
        tiers: TierDirectory,
        *,
        num_ranks: int,
        namespace: str,
        lookup_timeout_s: float,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._geometry = geometry
        self._tiers = tiers
        self._num_ranks = num_ranks
        self._namespace = namespace
        self._lookup_timeout_s = lookup_timeout_s
        self._clock = clock
        self.index = Index(policy)
        self.ledger = Ledger(self.index, blocks, num_ranks)
        self.counts: Counter[tuple[str, int | None]] = Counter()
        self._planner = Planner(geometry, self.index, blocks)
        self._positional_groups = [g for g, group in geometry.groups.items() if not group.recurrent]
        self._hellos: dict[int, Hello] = {}
        self._shards: list[str] = []
        self._requests: dict[str, _Tracked] = {}
        self._plan = Plan()
        self._step = 0
        self._confirmed_step = 0

    @override
    def add_request(self, request: Request) -> None:
        tracked = self._requests[request.request_id] = _Tracked(request)
        self._look_up(tracked)

    def _prompt(self, tracked: _Tracked) -> Prompt | None:
        """None until the ranks and the request's scope are known, and if it has no scope."""
        request = tracked.request
        known = not tracked.prompt and self._shards and request.scope.done()
        if known and (scope := request.scope.result()):
            tracked.prompt = Prompt(self._geometry, request.tokens, scope)
        return tracked.prompt

    def _look_up(self, tracked: _Tracked) -> None:
        if not tracked.lookup and self._tiers.usable() and (prompt := self._prompt(tracked)):
            if keys := prompt.keys(prompt.ends()):
                tracked.lookup = self._tiers.look_up(self._namespace, self._shards, keys)

    def _held(self, tracked: _Tracked) -> Held:
        answers = tracked.lookup.answers() if tracked.lookup else {}
        return {tier: answers.get(tier, frozenset()) for tier in self._tiers.usable()}

    @override
    def match(self, request_id: str, num_local_tokens: int) -> int | None:
        tracked = self._requests[request_id]
        if tracked.running:  # It was preempted, and has grown since its lookup.
            tracked = self._requests[request_id] = _Tracked(tracked.request)
        tracked.stale = False
        tracked.num_local_tokens = num_local_tokens
        if tracked.deadline is None:
            tracked.deadline = self._clock() + self._lookup_timeout_s
        may_wait = self._clock() < tracked.deadline
        if not (prompt := self._prompt(tracked)):
            unknown = not self._shards or not tracked.request.scope.done()
            return None if unknown and may_wait else 0

        self._look_up(tracked)
        # Read before the answers, so that none can arrive unseen in between.
        answered = not tracked.lookup or tracked.lookup.done()
        held = self._held(tracked).values()

        def is_ready(key: bytes) -> bool:
            entry = self.index.get(key)
            return bool(entry and entry.ready) or any(key in keys for keys in held)

        def is_coming(key: bytes) -> bool:
            return not answered or self.index.get(key) is not None or is_ready(key)

        hit = prompt.longest_hit(num_local_tokens, is_ready)
        in_doubt = may_wait and (not answered or self.ledger.num_sends)
        if in_doubt and prompt.longest_hit(num_local_tokens, is_coming) > hit:
            return None
        return hit - num_local_tokens

    @override
    def start_load(self, request_id: str, num_tokens: int) -> None:
        tracked = self._requests[request_id]
        prompt = tracked.prompt
        assert prompt is not None, "a load follows a hit"
        tokens = range(tracked.num_local_tokens, tracked.num_local_tokens + num_tokens)
        transfer = self._planner.load(request_id, prompt, tokens, self._held(tracked))
        self.index.touch(prompt.keys(prompt.ends()), request_id)
        self.ledger.open_receive(request_id, transfer)
        self._plan.loads.append(Load(request_id, transfer.chunks, self._namespace))

    @override
    def plan(self, step: Step) -> Plan:
        self._step += 1
        if step.unconfirmed_steps:
            self._confirmed_step = self._step + step.unconfirmed_steps
        requests = self._requests
        for request_id in step.started:
            tracked = requests[request_id]
            tracked.running = True
            tracked.offered_tokens = 0
            tracked.confirmed_step = self._confirmed_step
        chunk_tokens, scheduled = self._geometry.chunk_tokens, step.scheduled_tokens
        for request_id, num_tokens in step.computed_tokens:
            tracked = requests[request_id]
            num_tokens += scheduled[request_id]
            if num_tokens - tracked.offered_tokens >= chunk_tokens:
                self._store(tracked, tracked.offered_tokens, num_tokens)
        for request_id, boundaries in step.boundaries.items():
            if request_id in requests:
                self._store(requests[request_id], 0, 0, boundaries)
        plan, self._plan = self._plan, Plan()
        return plan

    def _store(
        self, tracked: _Tracked, start: int, stop: int, boundaries: Sequence[Boundary] = ()
    ) -> None:
        """Stores the chunks that end above `start` and at most at `stop`, and the boundaries."""
        trusted = tracked.running and not tracked.stale and self._step >= tracked.confirmed_step
        if not trusted or not (prompt := self._prompt(tracked)):
            return
        # Tokens beyond the hashed ones are drafts or placeholders, and `ends` leaves them out.
        ends = prompt.ends(start, stop)
        candidates: list[tuple[int, int, int | None]]
        candidates = [(g, end, None) for end in ends for g in self._positional_groups]
        candidates += [
            (group_id, end, block_id)
            for group_id, block_id, end in boundaries
            if group_id in self._geometry.groups and end in prompt.ends(end - 1, end)
        ]
        tiers_lacking = {}
        if held := self._held(tracked):
            for group_id, end, block_id in candidates:
                key = prompt.key(group_id, end)
                is_new = end > tracked.offered_tokens or block_id is not None
                if is_new and key not in self.ledger.keys_being_written:
                    tiers_lacking[key] = [tier for tier, keys in held.items() if key not in keys]
        if ends:
            tracked.offered_tokens = ends[-1]
        request_id = tracked.request.request_id
        transfer = self._planner.store(request_id, prompt, candidates, tiers_lacking)
        if transfer.chunks:
            store_id = self.ledger.open_send(transfer)
            self._plan.stores.append(
                Store(store_id, transfer.chunks, self._namespace, prompt.files)
            )

    @override
    def finish_request(self, request_id: str, num_settled_tokens: int) -> None:
        tracked = self._requests.pop(request_id)
        if self.ledger.abort_receive(request_id):
            self._plan.cancelled.append(request_id)
        # From the start: the pool may have evicted the head, or had no room, while it ran.
        self._store(tracked, 0, num_settled_tokens)

    @override
    def update_connector_output(self, output: Output) -> None:
        if report := output.report:
            for hello in report.hellos:
                self._greet(hello)
            for fault in report.faults:
                self._tiers.note_fault(*fault)
            self.counts.update(report.counts)
        for request_id, transfer in self.ledger.record(output):
            if transfer.failed:
                # What the tiers said is wrong, and would keep the chunks from being stored again.
                self._requests[request_id].lookup = None
                self.counts["failed_loads", None] += 1

    def _greet(self, hello: Hello) -> None:
        self._hellos[hello.rank] = hello
        if len(self._hellos) == self._num_ranks and not self._shards:
            self.index.add_slots(min(hello.num_slots for hello in self._hellos.values()))
            self._shards = sorted({hello.shard for hello in self._hellos.values()})

    @override
    def release_blocks(self) -> None:
        while self._plan.stores:
            self.ledger.withdraw_send(self._plan.stores.pop().store_id)
        self._plan.fence |= self.ledger.release_blocks()

    @override
    def reset(self) -> None:
        self.index.clear()
        # Nothing identifies the new weights, so no other engine may share what follows.
        self._namespace = secrets.token_hex(8)
        for tracked in self._requests.values():
            tracked.stale = True
            tracked.lookup = None

    @property
    @override
    def has_pending_work(self) -> bool:
        return not self._shards or self.ledger.num_sends > 0

    @property
    @override
    def will_release_blocks(self) -> bool:
        return self.ledger.will_release_blocks

    def assert_idle(self) -> None:
        """Checks that an engine without requests or pending work has left nothing behind."""
        assert not self._requests
        self.ledger.assert_idle()

"""The scheduler half: follows each request, and turns the engine's events into plans.

Only a running request is stored, and only up to the tokens that it has computed or loaded
successfully. A request that was running at a reset stores nothing until it starts over.
"""

import secrets
import time
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence

from typing_extensions import override

from kvferry.connectors.interface import (
    BlockPool,
    Observer,
    SchedulerHalf,
    TierDirectory,
    TraceSink,
)
from kvferry.connectors.messages import FileStamp, Hello, Load, Output, Plan, Sample, Store
from kvferry.connectors.records import Boundary, Geometry, Request, Step
from kvferry.scheduler_side.costs import Costs
from kvferry.scheduler_side.index import Index
from kvferry.scheduler_side.ledger import Ledger, Transfer
from kvferry.scheduler_side.matcher import Matcher
from kvferry.scheduler_side.planner import Candidate, Planner
from kvferry.scheduler_side.policy import Policy, Visit
from kvferry.scheduler_side.prompt import Prompt
from kvferry.scheduler_side.share import Share
from kvferry.scheduler_side.tracked import Tracked
from kvferry.scheduler_side.visits import Visits

_PROBE_CHUNKS = 8
_IDLE_LOOKUP_S = 0.002
_DECODE_BATCH_STEPS = 16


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
        writes_tiers: bool = True,
        observer: Observer | None = None,
        recorder: TraceSink | None = None,
        tier_slots: Mapping[int, int] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._geometry, self._tiers, self._clock = geometry, tiers, clock
        self._num_ranks, self._writes_tiers = num_ranks, writes_tiers
        self.index = Index(observer)
        self._visits = Visits(geometry, self.index, policy, recorder)
        self._shares = {tier: Share(num_slots) for tier, num_slots in (tier_slots or {}).items()}
        self.ledger = Ledger(self.index, blocks, num_ranks)
        self.samples: deque[Sample] = deque(maxlen=1 << 16)
        """Measurements, for whoever cares to take them."""
        self._planner = Planner(geometry, self.index, blocks, observer)
        self._costs = Costs(num_ranks, clock)
        self._matcher = Matcher(
            geometry, self.index, tiers, namespace, self._costs, lookup_timeout_s, clock
        )
        self._positional_groups = [g for g, group in geometry.groups.items() if not group.recurrent]
        # Stores that start together cost far less each. A window's blocks cannot wait, though.
        has_window = any(g.window_tokens and not g.recurrent for g in geometry.groups.values())
        self._decode_batch_steps = 1 if has_window else _DECODE_BATCH_STEPS
        self._hellos: dict[int, Hello] = {}
        self._epoch = 0
        self._requests: dict[str, Tracked] = {}
        self._touch_after: list[tuple[int | None, list[bytes], dict[int, list[float]]]] = []
        self._decoded: list[tuple[Tracked, Transfer]] = []
        self._checks: dict[int, list[Tracked]] = {}
        self._plan = Plan()
        self._step = 0
        self._may_block = False
        self._confirmed_step = 0

    @override
    def add_request(self, request: Request) -> None:
        tracked = Tracked(request, self._clock() + (request.handoff_wait_s or 0))
        tracked.lookup = self._matcher.start_lookup(tracked)
        self._visits.add(request)
        self._requests[request.request_id] = tracked

    @override
    def match(self, request_id: str, num_local_tokens: int) -> int | None:
        tracked = self._requests[request_id]
        if tracked.running:  # It was preempted, and has grown since its lookup.
            self._costs.forget(request_id)
            tracked = self._requests[request_id] = Tracked(tracked.request)
        tracked.stale = False
        tracked.num_local_tokens, tracked.num_loaded_tokens = num_local_tokens, 0
        hit = self._matcher.match(tracked, num_local_tokens, self.ledger.num_sends > 0)
        if hit is None and tracked.lookup and self._may_block and len(self._requests) == 1:
            # With nothing else to do, this beats an empty step and the sleep that follows it.
            tracked.lookup.wait(_IDLE_LOOKUP_S)
            hit = self._matcher.match(tracked, num_local_tokens, self.ledger.num_sends > 0)
        return None if hit is None else hit - num_local_tokens

    @override
    def start_load(self, request_id: str, num_tokens: int) -> Counter[int | None]:
        tracked = self._requests[request_id]
        prompt = tracked.prompt
        assert prompt is not None, "a load follows a hit"
        tokens = range(tracked.num_local_tokens, tracked.num_local_tokens + num_tokens)
        transfer = self._planner.load(request_id, prompt, tokens, self._matcher.sources(tracked))
        self._visits.begin(request_id, prompt)
        tracked.num_loaded_tokens = num_tokens
        self.ledger.open_receive(request_id, transfer)
        load = Load(request_id, transfer.chunks, self._matcher.namespace, self._epoch)
        self._plan.loads.append(load)
        return transfer.source_tokens

    @override
    def plan(self, step: Step) -> Plan:
        self._step += 1
        self._may_block = step.may_block
        if step.unconfirmed_steps:
            self._confirmed_step = self._step + step.unconfirmed_steps
        requests = self._requests
        self._costs.watch_prefills()
        for request_id in step.started:
            self._start(requests[request_id])
        for tracked in self._checks.pop(self._step, ()):
            if (
                tracked.check_step == self._step
                and requests.get(tracked.request.request_id) is tracked
            ):
                self._check(tracked, step)
        self._send_decoded()
        for request_id, boundaries in step.boundaries.items():
            if request_id in requests:
                self._store(requests[request_id], 0, 0, boundaries)
        plan, self._plan = self._plan, Plan()
        plan.namespace = self._matcher.namespace
        if step.may_block and not step.scheduled_tokens and self.ledger.num_receives:
            plan.is_idle = not any(tracked.running for tracked in requests.values())
        return plan

    def _check(self, tracked: Tracked, step: Step) -> None:
        """Stores what the step completes, and looks again when more could be complete."""
        request_id, num_steps = tracked.request.request_id, 1
        if num_scheduled := step.scheduled_tokens.get(request_id):
            num_tokens = step.computed_tokens(request_id) + num_scheduled
            if num_tokens >= tracked.due_tokens:
                is_small = num_scheduled <= step.max_decode_tokens and tracked.offered_tokens > 0
                self._store(tracked, tracked.offered_tokens, num_tokens, may_share=is_small)
            if num_tokens >= tracked.request.tokens.num_tokens:  # It is decoding.
                num_steps = max(1, (tracked.due_tokens - num_tokens) // step.max_decode_tokens)
                num_steps += -(self._step + num_steps) % self._decode_batch_steps
        self._check_at(tracked, self._step + num_steps)

    def _check_at(self, tracked: Tracked, step: int) -> None:
        tracked.check_step = step
        self._checks.setdefault(step, []).append(tracked)

    def _start(self, tracked: Tracked) -> None:
        tracked.running = True
        self._check_at(tracked, self._step)
        tracked.offered_tokens = tracked.due_tokens = 0
        tracked.confirmed_step = self._confirmed_step
        tokens = tracked.request.tokens
        num_to_compute = tokens.num_tokens - tracked.num_local_tokens - tracked.num_loaded_tokens
        if num_to_compute >= self._geometry.chunk_tokens:
            self._costs.prefill_started(tracked.request.request_id, tokens, num_to_compute)
        for slow_tier, (num_tokens, chunks) in tracked.skipped.items():
            self.samples.append(Sample("skipped_tokens", slow_tier, num_tokens))
            if self._costs.take_probe(slow_tier):
                self._plan.probes.append(Load("", chunks[:_PROBE_CHUNKS], self._matcher.namespace))
        if num_tokens := tracked.request.tokens.num_tokens - tracked.num_local_tokens:
            for tier in (None, *self._tiers.usable()):
                self.samples.append(Sample("lookup_tokens", tier, num_tokens))

    def _storable(self, tracked: Tracked) -> Prompt | None:
        trusted = tracked.running and not tracked.stale and self._step >= tracked.confirmed_step
        return self._matcher.prompt(tracked) if trusted and tracked.request.may_store else None

    def _store(
        self,
        tracked: Tracked,
        start: int,
        stop: int,
        boundaries: Sequence[Boundary] = (),
        visit: Visit | None = None,
        may_share: bool = False,
    ) -> None:
        """Stores the chunks that end above `start` and at most at `stop`, and the boundaries."""
        if not (prompt := self._storable(tracked)):
            return
        visit = visit or self._visits.begin(tracked.request.request_id, prompt)
        # Tokens beyond the hashed ones are drafts or placeholders, and `ends` leaves them out.
        ends = prompt.ends(start, stop)
        places = [(g, end, None) for end in ends for g in self._positional_groups]
        states = [(g, end, b) for g, b, end in boundaries if end in prompt.ends(end - 1, end)]
        held = self._matcher.held(tracked) if self._writes_tiers else {}
        candidates = []
        for group_id, end, block_id in (*places, *states):
            key, tiers = prompt.key(group_id, end), []
            is_new = end > tracked.offered_tokens or block_id is not None
            if held and is_new and key not in self.ledger.keys_being_written:
                tiers = [tier for tier, keys in held.items() if key not in keys]
            rank = self._visits.rank(visit, end)
            candidates.append(Candidate(key, group_id, end, block_id, tiers, rank))
        tracked.offered_tokens = ends[-1] if ends else tracked.offered_tokens
        tracked.due_tokens = prompt.next_end(tracked.offered_tokens)
        transfer = self._planner.store(tracked.request, candidates)
        if transfer.chunks and may_share and not prompt.files:
            self.ledger.keys_being_written.update(c.key for c in transfer.chunks if c.tiers)
            self._decoded.append((tracked, transfer))
        elif transfer.chunks:
            self._send(transfer, [tracked], prompt.files)

    def _send_decoded(self) -> None:
        """A store costs the engine's thread the same for one chunk as for ten."""
        if self._decoded:
            parts, self._decoded = self._decoded, []
            chunks = [chunk for _, part in parts for chunk in part.chunks]
            entries = [entry for _, part in parts for entry in part.entries]
            self._send(Transfer(chunks, entries), [tracked for tracked, _ in parts], ())

    def _send(self, transfer: Transfer, owners: list[Tracked], files: Sequence[FileStamp]) -> None:
        store_id = self.ledger.open_send(transfer)
        store = Store(store_id, transfer.chunks, self._matcher.namespace, self._epoch, files)
        self._plan.stores.append(store)
        if any(chunk.tiers for chunk in transfer.chunks):
            for tier, share in self._shares.items():
                share.note_writes(sum(tier in chunk.tiers for chunk in transfer.chunks))
            for tracked in owners:
                tracked.last_tier_store = store_id

    @override
    def finish_request(
        self, request_id: str, num_settled_tokens: int, boundaries: Sequence[Boundary] = ()
    ) -> bool:
        tracked = self._requests.pop(request_id)
        if tracked in (waiting := self._checks.get(tracked.check_step, [])):
            waiting.remove(tracked)
        self._costs.forget(request_id)
        if self.ledger.abort_receive(request_id):
            self._plan.cancelled.append(request_id)
        if prompt := self._storable(tracked):
            self._visits.begin(request_id, prompt)
        visit = self._visits.end(tracked.request, tracked.prompt, num_settled_tokens)
        # The pool may have evicted its head, or had no room, while it ran. Storing that again pins
        # its blocks, though, and so is left out if another request may be waiting for them.
        has_queue = not all(other.running for other in reversed(self._requests.values()))
        start = tracked.offered_tokens if has_queue else 0
        self._store(tracked, start, num_settled_tokens, boundaries, visit)
        if not (self._tiers.usable() and prompt and visit):
            return False
        keys = prompt.keys(prompt.ends())
        offsets_s = {}
        for tier, share in self._shares.items():
            num_evictions = self._tiers.num_evictions(tier) // len(self._matcher.shards)
            offsets_s[tier] = self._visits.offsets_s(visit, prompt, share.num_slots(num_evictions))
        if tracked.last_tier_store is not None or any(map(any, offsets_s.values())):
            self._touch_after.append((tracked.last_tier_store, keys, offsets_s))
            self._touch_written_prompts()
        return not self.ledger.keys_being_written.isdisjoint(keys)

    def _touch_written_prompts(self) -> None:
        """A head is written before its tail, so a tier would otherwise evict it first."""
        waiting, self._touch_after = self._touch_after, []
        for store_id, keys, offsets_s in waiting:
            if store_id is not None and self.ledger.is_open(store_id):
                self._touch_after.append((store_id, keys, offsets_s))
            else:
                self._tiers.touch(self._matcher.namespace, self._matcher.shards, keys, offsets_s)

    @override
    def update_connector_output(self, output: Output) -> None:
        if report := output.report:
            for hello in report.hellos:
                self._greet(hello)
            for fault in report.faults:
                self._tiers.note_fault(*fault)
            for timing in report.timings:
                self._costs.note_load(timing)
            self.samples += report.samples
        for request_id, transfer in self.ledger.record(output):
            if transfer.failed:
                # What the tiers said is wrong, and would keep the chunks from being stored again.
                tracked = self._requests[request_id]
                tracked.forget_lookups()
            name = "failed_load_tokens" if transfer.failed else "hit_tokens"
            self.samples += [Sample(name, *source) for source in transfer.source_tokens.items()]
        if report and self._touch_after:
            self._touch_written_prompts()

    def _greet(self, hello: Hello) -> None:
        self._hellos[hello.rank] = hello
        if len(self._hellos) == self._num_ranks and not self._matcher.shards:
            self.index.add_slots(min(hello.num_slots for hello in self._hellos.values()))
            self._matcher.shards = sorted({hello.shard for hello in self._hellos.values()})
        if hello.epoch > self._epoch:
            self._epoch = hello.epoch
            # The workers were idle at the clear, so whatever is still being copied came after it.
            self.index.clear(keep_unready=True)
            for tracked in self._requests.values():
                tracked.forget_lookups()

    @override
    def release_blocks(self) -> None:
        while self._plan.stores:
            self.ledger.withdraw_send(self._plan.stores.pop().store_id)
        self._touch_written_prompts()
        self._plan.fence |= self.ledger.release_blocks()

    @override
    def reset(self) -> None:
        self.index.clear()
        # Nothing identifies the new weights, so no other engine may share what follows.
        self._matcher.namespace = secrets.token_hex(8)
        for tracked in self._requests.values():
            tracked.stale = True
            tracked.forget_lookups()

    @property
    def namespace(self) -> str:
        return self._matcher.namespace

    @property
    @override
    def has_pending_work(self) -> bool:
        return not self._matcher.shards or self.ledger.num_sends > 0

    @property
    @override
    def will_release_blocks(self) -> bool:
        return self.ledger.will_release_blocks

    def assert_idle(self) -> None:
        """Checks that an engine without requests or pending work has left nothing behind."""
        assert not self._requests
        assert not self._touch_after
        self.ledger.assert_idle()

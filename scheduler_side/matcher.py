"""Finds a request's hit in CPU memory and the tiers, and decides whether to wait for a longer one.

Every wait ends at a deadline on this process's own clock.
"""

from collections.abc import Callable

from kvferry.connectors.interface import Lookup, TierDirectory
from kvferry.connectors.records import Geometry
from kvferry.scheduler_side.index import Index
from kvferry.scheduler_side.planner import Held
from kvferry.scheduler_side.prompt import Prompt
from kvferry.scheduler_side.tracked import Tracked

_REPEAT_S = 0.005
"""Between the lookups of a request that waits for a hand-off."""


class Matcher:
    def __init__(
        self,
        geometry: Geometry,
        index: Index,
        tiers: TierDirectory,
        namespace: str,
        timeout_s: float,
        clock: Callable[[], float],
    ) -> None:
        self._geometry, self._index, self._tiers = geometry, index, tiers
        self._timeout_s, self._clock = timeout_s, clock
        self.namespace = namespace
        self.shards: list[str] = []
        """Empty until every rank has said hello."""

    def prompt(self, tracked: Tracked) -> Prompt | None:
        """None until the ranks and the request's scope are known, and if it has no scope."""
        request = tracked.request
        known = not tracked.prompt and self.shards and request.scope.done()
        if known and (scope := request.scope.result()):
            tracked.prompt = Prompt(self._geometry, request.tokens, scope, request.handoff_tokens)
        return tracked.prompt

    def start_lookup(self, tracked: Tracked) -> Lookup | None:
        if self._tiers.usable() and (prompt := self.prompt(tracked)) and (ends := prompt.ends()):
            return self._tiers.look_up(self.namespace, self.shards, prompt.keys(ends))
        return None

    def held(self, tracked: Tracked) -> Held:
        answers = tracked.lookup.answers() if tracked.lookup else {}
        return {tier: answers.get(tier, frozenset()) for tier in self._tiers.usable()}

    def match(self, tracked: Tracked, start: int, is_storing: bool) -> int | None:
        """Returns the token at which the hit ends, or None if waiting may give a longer one."""
        now = self._clock()
        if tracked.match_deadline is None:
            tracked.match_deadline = now + self._timeout_s
        may_wait = now < tracked.match_deadline
        if not (prompt := self.prompt(tracked)):
            unknown = not self.shards or not tracked.request.scope.done()
            return None if unknown and may_wait else start

        if tracked.next_lookup and tracked.next_lookup.done():
            tracked.lookup, tracked.next_lookup = tracked.next_lookup, None
        tracked.lookup = tracked.lookup or self.start_lookup(tracked)
        # Read before the answers, so that none can arrive unseen in between.
        answered = not tracked.lookup or tracked.lookup.done()
        held = self.held(tracked).values()

        def is_ready(key: bytes) -> bool:
            entry = self._index.get(key)
            return bool(entry and entry.ready) or any(key in keys for keys in held)

        def is_coming(key: bytes) -> bool:
            return not answered or self._index.get(key) is not None or is_ready(key)

        hit = prompt.longest_hit(start, is_ready)
        if held and hit < tracked.request.handoff_tokens and now < tracked.handoff_deadline:
            if answered and not tracked.next_lookup and now >= tracked.next_lookup_time:
                tracked.next_lookup = self.start_lookup(tracked)
                tracked.next_lookup_time = now + _REPEAT_S
            return None
        in_doubt = may_wait and (is_storing or not answered)
        return None if in_doubt and prompt.longest_hit(start, is_coming) > hit else hit

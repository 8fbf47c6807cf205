"""Recent speeds of prefill and of each tier, to tell when a load would lose to recomputing.

A tier is judged by the best of its last few loads, so one stall never gets it skipped, and one
good probe brings it back.
"""

from collections import defaultdict, deque
from collections.abc import Callable

from kvferry.connectors.messages import Timing
from kvferry.connectors.records import Tokens

MARGIN_S = 0.05
"""A load that would lose by less goes ahead: it also leaves the GPU to other requests."""
PROBE_INTERVAL_S = 5.0
_MEMORY = 0.9


class Costs:
    def __init__(self, num_ranks: int, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._min_timings = 2 * num_ranks
        self._chunk_s: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=3 * num_ranks))
        self._next_probe: dict[int, float] = {}
        self._prefills: dict[str, tuple[Tokens, int, int, float]] = {}
        self._prefill_s = self._prefill_tokens = 0.0

    def prefill_started(self, request_id: str, tokens: Tokens, num_to_compute: int) -> None:
        self._prefills[request_id] = tokens, tokens.num_tokens, num_to_compute, self._clock()

    def watch_prefills(self) -> None:
        """A prefill has ended when its request has grown by a token."""
        for request_id, (tokens, before, num_computed, started) in list(self._prefills.items()):
            if tokens.num_tokens > before:
                del self._prefills[request_id]
                self._prefill_s = _MEMORY * self._prefill_s + self._clock() - started
                self._prefill_tokens = _MEMORY * self._prefill_tokens + num_computed

    def forget(self, request_id: str) -> None:
        if request_id in self._prefills:
            self.watch_prefills()
            self._prefills.pop(request_id, None)

    def note_load(self, timing: Timing) -> None:
        self._chunk_s[timing.tier].append(timing.seconds / timing.num_chunks)

    def patience_s(self, num_tokens: int) -> float:
        """The longest wait that still beats computing the tokens."""
        if not self._prefill_tokens:
            return float("inf")
        return MARGIN_S + num_tokens * self._prefill_s / self._prefill_tokens

    def load_s(self, tier: int, num_chunks: int) -> float:
        timings = self._chunk_s[tier]
        return num_chunks * min(timings) if len(timings) >= self._min_timings else 0.0

    def take_probe(self, tier: int) -> bool:
        """Whether it is time to measure a skipped tier again."""
        now = self._clock()
        if is_due := now >= self._next_probe.get(tier, now):
            self._next_probe[tier] = now + PROBE_INTERVAL_S
        return is_due

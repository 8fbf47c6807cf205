"""The learnt policy: remembers recent requests, cached or not, and sees which ones come back.

A remembered id waits in one span, that of the last request to end with it, until a request takes
it out or the span is forgotten. A taken id is remembered again when its taker ends. A span is in
the queue of its age bucket, and each queue is in order of time.

The history is large and lives on the engine's thread. So it is split into shards, which resize
one at a time, and holds ids only in tuples and in dicts of ints, which the collector does not walk.
"""

import time
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from itertools import count, dropwhile, groupby, takewhile
from statistics import median

from typing_extensions import override

from kvferry.scheduler_side.policy import LRU, Bonuses, Ids, Policy, Visit
from kvferry.scheduler_side.reuse import AGE_EDGES, KINDS, Kind, ReuseModel

MAX_HISTORY = 1 << 18
_MAX_SPANS = 1 << 15
_NUM_SHARDS = 64
_REQUESTS_PER_UPDATE = 32


@dataclass(slots=True, eq=False)
class _Span:
    """One part of one request."""

    number: int
    ids: tuple[Hashable, ...]
    """Those that have not come back."""
    kind: Kind
    time: int
    turn: int
    num_prompt_ids: int
    bucket: int = 0


def _kind(visit: Visit, part: int) -> Kind:
    turn = visit.turn if visit.turn < 3 else visit.turn.bit_length() + 1
    novelty = (len(visit.prompt_ids) - visit.num_known).bit_length()
    return part, min(turn, KINDS[1] - 1), min(novelty, KINDS[2] - 1)


class Learnt(Policy):
    def __init__(
        self, clock: Callable[[], float] = time.monotonic, max_history: int = MAX_HISTORY
    ) -> None:
        super().__init__(clock)
        self._max_history = max_history
        self._model = ReuseModel()
        self._history: list[dict[Hashable, int]] = [{} for _ in range(_NUM_SHARDS)]
        self._spans: dict[int, _Span] = {}
        self._numbers = count(1)
        self._num_waiting = 0
        self._queues: list[deque[_Span]] = [deque() for _ in AGE_EDGES[1:]]
        self._num_requests = 0
        self._head_start = self._furthest = 0
        self._last_update = clock(), 0
        self._tick_lengths_s: deque[float] = deque(maxlen=255)
        self._tick_s = 0.0

    @override
    def begin(self, prompt_ids: Ids, capacity: int) -> Visit:
        visit = super().begin(prompt_ids, capacity)
        visit.num_known, last = self._take(prompt_ids)
        # Sharing only the start of a request, such as a system prompt, does not continue it.
        if last and 2 * visit.num_known > last.num_prompt_ids:
            visit.turn = last.turn + 1
        self._rank(visit, capacity)
        return visit

    @override
    def end(self, visit: Visit, tail_ids: Ids, capacity: int) -> None:
        super().end(visit, tail_ids, capacity)
        ids, num_known = visit.prompt_ids, visit.num_known
        if not ids and not tail_ids:
            return
        self._take([*ids, *tail_ids])  # Others may have ended with them while this one ran.
        for part, part_ids in enumerate((ids[:num_known], ids[num_known:], tail_ids)):
            if part_ids:
                kind, number = _kind(visit, part), next(self._numbers)
                span = _Span(number, tuple(part_ids), kind, self._now, visit.turn, len(ids))
                self._spans[number] = span
                for name in part_ids:
                    self._history[hash(name) % _NUM_SHARDS][name] = number
                self._queues[0].append(span)
                self._num_waiting += len(part_ids)
                self._model.note_arrival(kind, len(part_ids))
        self._age()
        self._num_requests += 1
        if self._num_requests % _REQUESTS_PER_UPDATE == 0:
            self._update()
        self._rank(visit, capacity)

    @override
    def offsets_s(self, visit: Visit, capacity: int) -> list[float]:
        return [bonus * self._tick_s for bonus in self._bonuses(visit, capacity)]

    def _rank(self, visit: Visit, capacity: int) -> None:
        visit.time += self._head_start
        visit.bonuses = self._bonuses(visit, capacity)
        self._furthest = max(self._furthest, visit.time + max(visit.bonuses))

    def _bonuses(self, visit: Visit, capacity: int) -> Bonuses:
        known, new, tail = (self._model.bonus(_kind(visit, part), capacity) for part in range(3))
        # A part is kept as long as any that depends on it. One that is empty has no say.
        if visit.num_known == len(visit.prompt_ids):
            new = known
        if visit.has_tail:
            new = max(new, tail)
        return max(known, new), new, min(new, tail)

    def _take(self, ids: Ids) -> tuple[int, _Span | None]:
        """Notes that these have come back. Returns how many lead known, and the last one's span."""
        num_known, span = 0, None
        numbers = (self._history[hash(name) % _NUM_SHARDS].get(name, 0) for name in ids)
        for number, run in groupby(takewhile(bool, numbers)):
            start, num_known = num_known, num_known + len(list(run))
            if (span := self._spans.get(number)) and span.ids:
                # A request that is still running may have taken the first of them.
                waiting, returned = span.ids, set(ids[start:num_known])
                span.ids = tuple(dropwhile(returned.__contains__, waiting))
                self._num_waiting -= len(waiting) - len(span.ids)
                self._model.note_reuse(span.kind, span.bucket, len(waiting) - len(span.ids))
        return num_known, span

    def _age(self) -> None:
        for bucket, queue in enumerate(self._queues):
            latest = self._now - AGE_EDGES[bucket + 1]
            while queue and queue[0].time <= latest:
                span = queue.popleft()
                if span.ids and queue is not self._queues[-1]:
                    self._model.note_no_reuse(span.kind, bucket, len(span.ids))
                    span.bucket += 1
                    self._queues[span.bucket].append(span)
                else:
                    self._forget(span)
        while self._num_waiting > self._max_history or len(self._spans) > _MAX_SPANS:
            self._forget(next(filter(None, reversed(self._queues))).popleft())

    def _forget(self, span: _Span) -> None:
        del self._spans[span.number]
        self._num_waiting -= len(span.ids)
        for name in span.ids:
            if (shard := self._history[hash(name) % _NUM_SHARDS]).get(name) == span.number:
                del shard[name]

    def _update(self) -> None:
        if self._model.update(self._now):
            # The bonuses given so far were for other traffic, so what follows outranks them all.
            self._head_start = max(self._head_start, self._furthest - self._now)
        then_s, then = self._last_update
        self._last_update = now_s, now = self._clock(), self._now
        self._tick_lengths_s.append((now_s - then_s) / (now - then))
        # Too long a bonus holds room for nothing, so neither a lull nor its end may stretch them.
        self._tick_s = min(median(self._tick_lengths_s), self._tick_lengths_s[-1])


POLICIES: dict[str, type[Policy]] = {"learnt": Learnt, "lru": LRU}

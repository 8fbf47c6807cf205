"""Learns how likely a chunk is to come back at each age, and from that how long to keep it.

Counts are of chunks, cached or not, and fade so that the model follows the traffic. Ages are in
the policy's ticks, in buckets that widen geometrically, so nothing here assumes a time scale.
"""

from collections import defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

Kind = tuple[int, int, int]
"""The part of its request that a chunk is in, the request's turn, and how much of it was new."""

KINDS = (3, 7, 9)
AGE_EDGES = [0, *(round(16 * 2 ** (n / 2)) for n in range(48))]

_Array = NDArray[np.floating[Any]]
_EDGES = np.array(AGE_EDGES, float)
_HALF_LIFE = 128
"""Of what is known about reuse, in updates. The mix of arrivals is followed more closely."""
_MIX_HALF_LIFE = 16
_DOUBT = 8
"""A feature counts for half once this many reuses speak for it. Its effect by age needs more."""
_DOUBT_BY_AGE = 30
_MAX_LIFETIMES = 12
"""No chunk is kept longer than this many of LRU's lifetimes, so a mistake cannot last."""
_MIN_GAIN = 0.02
"""The predicted gain over LRU, relative, at which the order starts to differ from LRU's."""
_STAKE = 32
"""Bonuses are in full once the gain times the number of updates is this.

A change of traffic costs misses until it is noticed, which a small gain takes long to pay for.
"""
_POOR_SHARE = 0.4
_MAX_SHORTFALL = 4
"""The traffic has changed once reuse falls this many requests short of a poor share of its due."""


def _smooth(counts: _Array) -> _Array:
    padded = np.zeros((*counts.shape[:-1], counts.shape[-1] + 4))
    padded[..., 2:-2] = counts
    for _ in range(4):
        padded = (padded[..., 1:] + padded[..., :-1]) / 2
    return padded


class ReuseModel:
    def __init__(self) -> None:
        self._reused = np.zeros((*KINDS, len(AGE_EDGES) - 1))
        self._at_risk = np.zeros_like(self._reused)
        # Noted many times for each request, and a list is much faster to add to than an array.
        self._survivors: dict[Kind, list[int]] = defaultdict(lambda: [0] * (len(AGE_EDGES) - 1))
        self._arrivals = np.zeros(KINDS)
        self._ticks = self._shortfall = 0.0
        self._rates = self._arrivals.flatten()
        self._size_moments = np.ones(2)
        self._start = self._now = self._num_updates = 0
        self._recent_reused = np.zeros(len(AGE_EDGES) - 1)
        self._older_at_risk = self._at_risk.copy()
        self._hazards: _Array | None = None
        self._bonuses: dict[int, NDArray[np.int64]] = {}

    def note_arrival(self, kind: Kind, num_chunks: int) -> None:
        self._arrivals[kind] += num_chunks
        self._size_moments[0] += num_chunks
        self._size_moments[1] += num_chunks**2

    def note_reuse(self, kind: Kind, bucket: int, num_chunks: int) -> None:
        self._recent_reused[bucket] += num_chunks
        self._reused[kind][bucket] += num_chunks
        self._at_risk[kind][bucket] += num_chunks

    def note_no_reuse(self, kind: Kind, bucket: int, num_chunks: int) -> None:
        self._survivors[kind][bucket] += num_chunks

    def update(self, now: int) -> bool:
        """Takes in what was noted since the last call. Returns whether the traffic changed."""
        while self._survivors:
            kind, by_bucket = self._survivors.popitem()
            self._at_risk[kind] += by_bucket
        if has_changed := self._is_surprised():
            self._start, self._shortfall = self._now, 0
            self._reused /= 2
            self._at_risk /= 2
        self._ticks += now - self._now
        self._now = now
        self._num_updates += 1
        for counts in (self._reused, self._at_risk, self._size_moments):
            counts *= 0.5 ** (1 / _HALF_LIFE)
        self._arrivals *= 0.5 ** (1 / _MIX_HALF_LIFE)
        self._ticks *= 0.5 ** (1 / _MIX_HALF_LIFE)
        self._rates = self._arrivals.ravel() / self._ticks
        self._hazards = self._estimate_hazards()
        self._bonuses.clear()
        self._recent_reused[:] = 0
        self._older_at_risk[:] = self._at_risk
        return has_changed

    def _is_surprised(self) -> bool:
        if self._hazards is None:
            return False
        at_risk = (self._at_risk - self._older_at_risk).reshape(self._hazards.shape)
        expected = (self._hazards * at_risk).sum(0)
        # Bonuses are bets on late reuse, which quick reuse of new traffic must not stand in for.
        late = slice(expected.cumsum().searchsorted(expected.sum() / 3), None)
        missing = _POOR_SHARE * expected[late].sum() - self._recent_reused[late].sum()
        self._shortfall = max(0, self._shortfall + missing * self._evidence_per_chunk)
        return self._shortfall > _MAX_SHORTFALL

    @property
    def _evidence_per_chunk(self) -> float:
        """A request's chunks come back together, so they are one piece of evidence, not many."""
        return float(self._size_moments[0] / self._size_moments[1])

    def bonus(self, kind: Kind, capacity: int) -> int:
        """How many ticks longer than under LRU to keep such a chunk in a cache of that size."""
        if self._hazards is None or not capacity:
            return 0
        if capacity not in self._bonuses:
            self._bonuses[capacity] = self._allot(self._hazards, capacity)
        return int(self._bonuses[capacity][kind])

    def _estimate_hazards(self) -> _Array:
        """The chance of reuse within each age bucket, as a product of one factor per feature."""
        scale = self._evidence_per_chunk
        reused, at_risk = self._reused * scale, self._at_risk * scale
        pooled = (reused.sum((0, 1, 2)) + 0.05) / (at_risk.sum((0, 1, 2)) + 1)
        hazards: _Array = (reused.sum((1, 2), keepdims=True) + 1) / (
            at_risk.sum((1, 2), keepdims=True) + 1 / pooled
        )
        for other_feature in (2, 1):
            seen = reused.sum(other_feature, keepdims=True)
            expected = (hazards * at_risk).sum(other_feature, keepdims=True)
            factor = (seen.sum(3, keepdims=True) + _DOUBT) / (
                expected.sum(3, keepdims=True) + _DOUBT
            )
            by_age = (_smooth(seen) + _DOUBT_BY_AGE) / (_smooth(expected * factor) + _DOUBT_BY_AGE)
            hazards = hazards * factor * by_age
        return hazards.clip(0, 1).reshape(-1, len(pooled))

    def _allot(self, hazards: _Array, capacity: int) -> NDArray[np.int64]:
        """Gives each kind the lifetime that makes for the most hits from a full cache."""
        waiting = np.insert(np.cumprod(1 - hazards, 1), 0, 1, 1)
        widths = (waiting[:, 1:] + waiting[:, :-1]) / 2 * np.diff(_EDGES)
        # By kind and lifetime: the hits that one chunk earns, and the ticks that it takes up.
        hits, room = 1 - waiting, np.insert(np.cumsum(widths, 1), 0, 0, 1)
        rates, kinds = self._rates, np.arange(len(hits))
        # Nothing is promised for longer than the present traffic has lasted.
        observed = self._now - self._start
        lru_lifetime = min(np.interp(capacity, rates @ room, _EDGES), observed)
        lru_hits = np.interp(capacity, rates @ room, rates @ hits)
        allowed = _EDGES.searchsorted(min(_MAX_LIFETIMES * lru_lifetime, observed), "right")
        hits, room = hits[:, :allowed], room[:, :allowed]
        # Finds the lowest price of room, in hits per tick, at which everything fits.
        low, high, best = -25.0, 0.0, np.zeros_like(kinds)
        for _ in range(11):
            middle = (low + high) / 2
            choice = (hits - np.exp(middle) * room).argmax(1)
            if rates @ room[kinds, choice] > capacity:
                low = middle
            else:
                high, best = middle, choice
        gain = rates @ hits[kinds, best] / max(lru_hits, 1e-9) - 1
        trust = np.clip((gain - _MIN_GAIN) / max(_MIN_GAIN, _STAKE / self._num_updates), 0, 1)
        bonuses: _Array = (_EDGES[best] - lru_lifetime) * trust
        return bonuses.astype(np.int64).reshape(KINDS)

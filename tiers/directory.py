"""The scheduler's view of the tiers: lookups, whose answers arrive in the background.

Each tier has a thread of its own, so a frozen one delays no other.
"""

import math
import threading
import time
from collections.abc import Mapping, Sequence, Set
from itertools import compress

from kvferry.tiers.chunk import tier_key
from kvferry.tiers.interface import Tier
from kvferry.tiers.watch import Watch


class Lookup:
    def __init__(
        self, watches: Sequence[Watch], namespace: str, shards: Sequence[str], keys: Sequence[bytes]
    ) -> None:
        """Asks those of the tiers that are usable."""
        self._namespace, self._shards, self._keys = namespace, shards, keys
        self._asked = [watch for watch in watches if watch.is_usable()]
        self.made = time.monotonic()
        self._answered = threading.Event()
        self._answers: dict[int, Set[bytes]] = {}
        for watch in self._asked:
            watch.queue.put(self)

    def _names(self) -> list[str]:
        return [tier_key(self._namespace, s, key) for key in self._keys for s in self._shards]

    def ask(self, watch: Watch) -> None:
        found, width = watch.tier.contains(self._names()), len(self._shards)
        held = (all(found[n * width : (n + 1) * width]) for n in range(len(self._keys)))
        self._answer(watch, set(compress(self._keys, held)))
        watch.lookup_s.append(time.monotonic() - self.made)

    def skip(self, watch: Watch) -> None:
        self._answer(watch, frozenset())

    def _answer(self, watch: Watch, keys: Set[bytes]) -> None:
        self._answers[watch.number] = keys
        if len(self._answers) == len(self._asked):
            self._answered.set()

    def wait(self, timeout_s: float) -> None:
        self._answered.wait(timeout_s)

    def answers(self) -> Mapping[int, Set[bytes]]:
        return self._answers.copy()

    def done(self, patience_s: float = math.inf) -> bool:
        return all(
            w.number in self._answers or not w.is_usable() or min(w.lookup_s.copy()) > patience_s
            for w in self._asked
        )


class _Touch(Lookup):
    """Dates the keys instead of looking for them."""

    def __init__(
        self,
        watches: Sequence[Watch],
        namespace: str,
        shards: Sequence[str],
        keys: Sequence[bytes],
        offsets_s: Mapping[int, Sequence[float]],
    ) -> None:
        self._offsets_s = offsets_s
        super().__init__(watches, namespace, shards, keys)

    def ask(self, watch: Watch) -> None:
        watch.measure()  # A touch follows writes.
        offsets_s = self._offsets_s.get(watch.number) or [0.0] * len(self._keys)
        watch.tier.keep(self._names(), [offset for offset in offsets_s for _ in self._shards])
        self.skip(watch)


class Directory:
    def __init__(self, tiers: Sequence[tuple[str, Tier]], timeout_s: float) -> None:
        """Takes each tier with its printable name, and closes it in the end."""
        self.watches = [Watch(n, name, tier, timeout_s) for n, (name, tier) in enumerate(tiers)]
        self._last_touch: Lookup | None = None
        for watch in self.watches:  # So that the first metrics are true.
            watch.probed.wait(timeout_s)

    def usable(self) -> Sequence[int]:
        return [watch.number for watch in self.watches if watch.is_usable()]

    def look_up(self, namespace: str, shards: Sequence[str], keys: Sequence[bytes]) -> Lookup:
        return Lookup(self.watches, namespace, shards, keys)

    def touch(
        self,
        namespace: str,
        shards: Sequence[str],
        keys: Sequence[bytes],
        offsets_s: Mapping[int, Sequence[float]],
    ) -> None:
        self._last_touch = _Touch(self.watches, namespace, shards, keys, offsets_s)

    def num_evictions(self, tier: int) -> int:
        usage = self.watches[tier].usage
        return usage.num_evictions if usage else 0

    def is_settled(self) -> bool:
        """Whether each tier's usage takes in all that has been written."""
        return not self._last_touch or self._last_touch.done()

    def note_fault(self, tier: int, cause: str, detail: str) -> None:
        self.watches[tier].note_fault(cause, detail)

    def close(self) -> None:
        deadline = time.monotonic() + 1
        for watch in self.watches:
            watch.close(deadline)

"""Holds chunks' times of use until the catalog records them, so that no lookup waits for it.

Any thread may note a use. Only a holder of the directory's lock records them. A backlog loses its
oldest uses, which costs nothing but the order of eviction.
"""

import time
from collections import deque
from collections.abc import Sequence

from kvferry.tiers.disk.catalog import Catalog
from kvferry.tiers.disk.files import NO_ROOM, ignoring

_MAX_NOTES = 1024
_USES_PER_COMMIT = 128


def stamp(keys: Sequence[str]) -> dict[str, int]:
    """Dates each key a nanosecond before the previous one, so that tails are evicted first."""
    now = time.time_ns()
    return {key: now - position for position, key in enumerate(keys)}


class Uses:
    def __init__(self) -> None:
        self._notes: deque[tuple[dict[str, int], bool]] = deque(maxlen=_MAX_NOTES)

    def __bool__(self) -> bool:
        return bool(self._notes)

    def note(self, times_ns: dict[str, int], *, is_keep: bool) -> None:
        self._notes.append((times_ns, is_keep))

    def record(self, catalog: Catalog) -> None:
        used: dict[str, int] = {}
        kept: dict[str, int] = {}
        for _ in range(len(self._notes)):
            times, is_keep = self._notes.popleft()
            if is_keep:
                for key, ns in times.items():
                    kept[key] = max(ns, kept.get(key, ns))
                    used.pop(key, None)
            else:
                used.update(times)
        with ignoring(NO_ROOM):
            for record, times in ((catalog.keep, kept), (catalog.mark_used, used)):
                items = list(times.items())
                for start in range(0, len(items), _USES_PER_COMMIT):
                    record(dict(items[start : start + _USES_PER_COMMIT]))

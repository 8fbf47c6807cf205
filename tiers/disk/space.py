"""Keeps a disk tier within its size. Whatever takes a catalog runs under the directory's lock."""

import logging
import os
import shutil
import time
from collections.abc import Collection, Sequence

from kvferry.tiers.disk.catalog import Catalog
from kvferry.tiers.disk.files import Files, in_use

logger = logging.getLogger(__name__)

MIN_SIZE = 1 << 20
# These cover the file system's own blocks, and what directories and the catalog grow by.
_BYTES_PER_FILE = 4096
_FIXED_BYTES = 128 << 10
_EVICTION_BUDGET_S = 1.0


def default_size(files: Files) -> int:
    # A file system with no limit of its own, such as ramfs, reports zeros.
    return min(shutil.disk_usage(files.root).total // 10, 100 << 30) or 1 << 30


def settle(files: Files, catalog: Catalog, keys: Sequence[str] = ()) -> int:
    """Finishes removals, and undoes the writes of the dead. Returns the bytes still in transit.

    Those of `keys` that have no file are forgotten too.
    """
    in_transit = list(files.in_transit())
    num_bytes = 0
    try:
        suspects = [*keys, *(key for key, _, _ in in_transit)]
        if gone := [key for key in suspects if not os.path.exists(files.path(key))]:
            catalog.remove(gone)
    finally:
        # On a full disk, the catalog cannot change until these are gone.
        for _, path, length in in_transit:
            if in_use(path):
                num_bytes += length + _BYTES_PER_FILE
            else:
                path.unlink(missing_ok=True)
    return num_bytes


class Space:
    """A directory has one size: the one that the last user to start gave."""

    def __init__(self, files: Files, size: int | None) -> None:
        self._files, self._size = files, size
        self._is_new = size is not None

    def size(self) -> int | None:
        return self._size if self._is_new else self._files.recorded_size() or self._size

    def capacity(self, used_bytes: int) -> int:
        """Returns the size, or less if the file system cannot give that much."""
        size = self.size() or default_size(self._files)
        return min(size, used_bytes + max(0, self._free_bytes(size)))

    def make_room(
        self, catalog: Catalog, lengths: Sequence[int] = (), spare: Collection[str] = ()
    ) -> int:
        """Evicts for new files of these lengths, and returns how many of the first ones now fit."""
        self._record_size()
        files, size = self._files, self.size() or default_size(self._files)
        costs = [length + _BYTES_PER_FILE for length in lengths]
        deadline = time.monotonic() + _EVICTION_BUDGET_S
        num_spared = 0
        retired: list[str] = []
        while True:
            in_transit = settle(files, catalog, retired)
            if retired:
                catalog.count_evictions(len(retired))
            num_chunks, num_bytes = catalog.totals()
            stored = num_bytes + num_chunks * _BYTES_PER_FILE
            room = size - stored - in_transit - self._overhead()
            writable = min(room, self._free_bytes(size) - in_transit)
            # What would not fit in an empty directory evicts nothing.
            while costs and sum(costs) > writable + stored:
                costs.pop()
            room = writable if costs else room
            excess = sum(costs) - room
            if excess <= 0 or time.monotonic() > deadline:
                break
            if not (victims := catalog.victims(64, skip=num_spared)):
                break
            retired = []
            for key, length in victims:
                if excess <= 0:
                    break
                if key in spare or in_use(files.path(key)):
                    num_spared += 1
                else:
                    files.retire(key)
                    retired.append(key)
                    excess -= length + _BYTES_PER_FILE
        while costs and sum(costs) > room:
            costs.pop()
        return len(costs)

    def _record_size(self) -> None:
        recorded = self._files.recorded_size()
        if self._size is not None and (self._is_new or recorded is None):
            self._files.record_size(self._size)
            self._is_new = False
            if recorded not in (None, self._size):
                message = "The size of %s changes from %d to %d bytes, for all that use it."
                logger.warning(message, self._files.root, recorded, self._size)

    def _overhead(self) -> int:
        # A journal holds each of the catalog's pages at most once.
        directories = self._files.chunks.stat().st_size + self._files.transit.stat().st_size
        return _FIXED_BYTES + directories + 2 * self._files.catalog.stat().st_size

    def _free_bytes(self, size: int) -> int:
        """Returns what the file system can give while it keeps a margin for other programs."""
        total, _, free = shutil.disk_usage(self._files.root)
        return free - min(total // 20, 1 << 30) if total else size

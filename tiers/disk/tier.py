"""The `file://` tier.

- The files are the truth. Lookups ask the catalog for speed, and the files when it cannot answer.
- Every file in `chunks/` has a row: the row is added before the file, and removed after it.
- Chunk bytes move outside the directory's lock. Lookups, and reads that hit, never take it.
- Each step under the lock can be run twice, because damage to the catalog restarts it.
"""

import logging
import os
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from kvferry.tiers.disk import space
from kvferry.tiers.disk.catalog import Catalog, CatalogReader, Row, is_damage
from kvferry.tiers.disk.files import NO_ROOM, Files
from kvferry.tiers.disk.location import locate
from kvferry.tiers.interface import Tier, Value
from kvferry.tiers.settings import ConfigError, Settings, Size, format_size
from kvferry.tiers.url import TierUrl

logger = logging.getLogger(__name__)
_T = TypeVar("_T")

_LOCK_TIMEOUT_S = 5.0
_BRIEF_TIMEOUT_S = 0.25
_START_UP_WAIT_S = 2.0
_USE_DELAY_S = 0.25
_MAX_UNRECORDED_LOOKUPS = 1024
_USES_PER_COMMIT = 128
_MAX_OPEN_FILES = 64


class DiskOptions(Settings):
    size: Size | None = None


class DiskTier(Tier):
    host_local = True

    def __init__(self, url: TierUrl) -> None:
        self._size = url.options(DiskOptions).size
        if self._size is not None and self._size < space.MIN_SIZE:
            raise ConfigError(
                f"Tier {url}: size={self._size} bytes is too small. "
                f"Give at least {format_size(space.MIN_SIZE)}, as in ?size=500GB."
            )
        self._size_is_new = self._size is not None
        self._files = Files(locate(url))
        try:
            with _unless_full():
                self._files.make_directories()
                self._files.probe_direct_io()
        except OSError as error:
            raise ConfigError(
                f"Tier {url} cannot write to {error.filename or self._files.root}: "
                f"{error.strerror}. Choose a directory that user {os.geteuid()} can write to."
            ) from None
        self._reader = CatalogReader(self._files.catalog)
        self._lookups: deque[dict[str, int]] = deque(maxlen=_MAX_UNRECORDED_LOOKUPS)
        self._started, self._wake, self._closed = (threading.Event() for _ in range(3))
        self._thread = threading.Thread(target=self._tend, name="kvferry-disk", daemon=True)
        self._thread.start()
        self._started.wait(_START_UP_WAIT_S)

    def contains(self, keys: Sequence[str]) -> list[bool]:
        found = self._reader.find(keys)
        # After a failure every key is recorded, which leads the other thread to the damage.
        uses = {key: ns for key, ns in _stamp(keys).items() if found is None or key in found}
        if found is None:
            found = {key for key in keys if self._files.length(key)}
        if uses:
            self._lookups.append(uses)
            self._wake.set()
        return [key in found for key in keys]

    def read(self, keys: Sequence[str], buffers: Sequence[memoryview]) -> list[int]:
        lengths = [self._files.read(key, buffer) for key, buffer in zip(keys, buffers, strict=True)]
        missed = {key: length for key, length in zip(keys, lengths, strict=True) if not length}
        # A file that was missing may have been written since, so only its row is in doubt.
        damaged = [key for key, length in missed.items() if length == 0]
        with suppress(TimeoutError):
            self._remove(list(missed), damaged, _BRIEF_TIMEOUT_S)
        return [length or 0 for length in lengths]

    def write(self, keys: Sequence[str], values: Sequence[Value]) -> list[bool]:
        by_key, used_ns = dict(zip(keys, values, strict=True)), _stamp(keys)
        rows = [(key, sum(map(len, value)), used_ns[key]) for key, value in by_key.items()]
        stored: set[str] = set()
        for start in range(0, len(rows), _MAX_OPEN_FILES):
            with _unless_full():
                stored.update(self._write(rows[start : start + _MAX_OPEN_FILES], by_key))
        return [key in stored for key in keys]

    def delete(self, keys: Sequence[str]) -> None:
        self._remove(keys, keys, _LOCK_TIMEOUT_S)

    def close(self) -> None:
        self._closed.set()
        self._wake.set()
        self._thread.join()
        self._reader.close()

    def _write(self, rows: list[Row], values: dict[str, Value]) -> list[str]:
        present: list[Row] = []

        def reserve(catalog: Catalog) -> list[tuple[Row, Path, int]]:
            self._record_uses(catalog)
            present[:] = [row for row in rows if self._files.length(row[0]) == row[1]]
            new = [row for row in rows if row not in present]
            lengths = [length for _, length, _ in new]
            count = space.make_room(self._files, catalog, self._limit(), lengths, spare=values)
            if present:
                catalog.add(present)
            return [(row, *self._files.create(row[0], row[1], stack)) for row in new[:count]]

        def publish(catalog: Catalog) -> None:
            catalog.add(list(written))
            for (key, _, _), path in written.items():
                path.rename(self._files.path(key))

        with ExitStack() as stack:
            written: dict[Row, Path] = {}
            for row, path, fd in self._change(reserve, _LOCK_TIMEOUT_S):
                with _unless_full():
                    # A write to a file comes up short only when the disk fills.
                    if os.writev(fd, values[row[0]]) == row[1]:
                        written[row] = path
            if written:
                self._change(publish, _LOCK_TIMEOUT_S)
        return [key for key, _, _ in (*present, *written)]

    def _remove(self, keys: Sequence[str], doomed: Sequence[str], timeout_s: float) -> None:
        """Deletes the `doomed` files, and forgets those of `keys` that then have none."""

        def remove(catalog: Catalog) -> None:
            for key in doomed:
                self._files.retire(key)
            space.settle(self._files, catalog, keys)

        if keys:
            with _unless_full():
                self._change(remove, timeout_s)

    def _limit(self) -> int:
        """Returns the directory's size: the one that the last user to start gave."""
        recorded = self._files.recorded_size()
        if self._size is not None and (self._size_is_new or recorded is None):
            self._files.record_size(self._size)
            self._size_is_new = False
            if recorded not in (None, self._size):
                message = "The size of %s changes from %d to %d bytes, for all that use it."
                logger.warning(message, self._files.root, recorded, self._size)
            return self._size
        return recorded or space.default_size(self._files)

    def _record_uses(self, catalog: Catalog) -> None:
        uses: dict[str, int] = {}
        for _ in range(len(self._lookups)):
            uses.update(self._lookups.popleft())
        items = list(uses.items())
        with _unless_full():
            for start in range(0, len(items), _USES_PER_COMMIT):
                catalog.mark_used(dict(items[start : start + _USES_PER_COMMIT]))

    def _tend(self) -> None:
        """Does what start-up and lookups must not wait for. Faults surface in `write`."""

        def trim(catalog: Catalog) -> None:
            space.make_room(self._files, catalog, self._limit(), lengths=[], spare=())

        with suppress(OSError, sqlite3.Error):
            self._change(trim, _LOCK_TIMEOUT_S)
        self._started.set()
        last_round = False
        while not last_round:
            self._wake.wait()
            last_round = self._closed.wait(_USE_DELAY_S)
            self._wake.clear()
            try:
                if self._lookups:
                    self._change(self._record_uses, _BRIEF_TIMEOUT_S)
            except TimeoutError:
                self._wake.set()
            except (OSError, sqlite3.Error):
                pass
            if self._closed.is_set():
                self._wake.set()

    def _change(self, step: Callable[[Catalog], _T], timeout_s: float) -> _T:
        """Runs a step under the directory's lock, on a catalog that is rebuilt if need be."""
        path = self._files.catalog
        with self._files.locked(timeout_s):
            try:
                with closing(Catalog(path, timeout_s)) as catalog:
                    catalog.check()
                    return step(catalog)
            except sqlite3.DatabaseError as error:
                if not is_damage(error):
                    raise
            except (FileNotFoundError, UnicodeDecodeError):
                # Something was deleted during the step, or SQLite quoted a garbled schema.
                self._files.make_directories()
            path.unlink(missing_ok=True)
            Path(f"{path}-journal").unlink(missing_ok=True)
            with closing(Catalog(path, timeout_s)) as catalog:
                catalog.build(self._scan())
                return step(catalog)

    def _scan(self) -> Iterator[Row]:
        for key, status in self._files.scan():
            if self._closed.is_set():
                raise InterruptedError("the tier was closed during a rebuild")
            yield key, status.st_size, status.st_mtime_ns


def _stamp(keys: Sequence[str]) -> dict[str, int]:
    """Dates each key a nanosecond before the previous one, so that tails are evicted first."""
    now = time.time_ns()
    return {key: now - position for position, key in enumerate(keys)}


@contextmanager
def _unless_full() -> Iterator[None]:
    """Abandons the block, without an error, if the disk is full."""
    try:
        yield
    except OSError as error:
        if error.errno not in NO_ROOM:
            raise
    except sqlite3.OperationalError as error:
        if getattr(error, "sqlite_errorname", "") != "SQLITE_FULL":
            raise

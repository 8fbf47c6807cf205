"""Measures a tier that may be in service, leaving nothing behind and evicting nothing."""

import mmap
import os
import random
import secrets
import tempfile
import time
from contextlib import closing
from dataclasses import dataclass, replace

from kvferry.cli.contents import attached, named_failures
from kvferry.tiers.chunk import tier_key
from kvferry.tiers.disk.files import Files
from kvferry.tiers.disk.location import locate, unwritable
from kvferry.tiers.disk.tier import DiskTier, read_size
from kvferry.tiers.interface import ALIGNMENT, Tier
from kvferry.tiers.settings import format_size
from kvferry.tiers.url import TierUrl

_VALUE_BYTES = 4 << 20
_MIN_VALUE_BYTES = 1 << 20
_NUM_VALUES = 16
_LOOKUP_KEYS = 128


@dataclass
class Trial:
    tier: str
    ok: bool = False
    used_bytes: int | None = None
    capacity_bytes: int | None = None
    lookup_ms: float | None = None
    store_mb_per_s: int | None = None
    load_mb_per_s: int | None = None
    note: str | None = None
    error: str | None = None


def try_tier(url: TierUrl) -> Trial:
    trial = Trial(str(url))
    try:
        if url.scheme == "file":
            with named_failures(url):
                _try_disk(url, trial)
        else:
            with attached(url) as tier:
                _measure(tier, trial)
    except Exception as error:
        trial.error = str(error)
    trial.ok = not trial.error
    return trial


def _try_disk(url: TierUrl, trial: Trial) -> None:
    """Uses a scratch tier on the same file system, since the real one would be made or resized."""
    root, size = locate(url), read_size(url)
    nearest = next(path for path in (root, *root.parents) if os.path.exists(path))
    try:
        directory = tempfile.TemporaryDirectory(prefix="kvferry-doctor-", dir=nearest)
    except OSError as error:
        raise unwritable(url, nearest, error) from None
    with directory, closing(replace(url, path=directory.name).open()) as tier:
        _measure(tier, trial)
    if nearest != root:
        trial.note = trial.note or "An engine will create it."
        return
    with closing(DiskTier.attach(url)) as existing:
        trial.used_bytes, trial.capacity_bytes, _ = existing.usage()
    if size not in (None, Files(root).recorded_size()):
        trial.note = f"An engine will set its size to {format_size(size or 0)}, for all its users."


def _measure(tier: Tier, trial: Trial) -> None:
    budget = _NUM_VALUES * _VALUE_BYTES
    if usage := tier.usage():
        trial.used_bytes, trial.capacity_bytes, _ = usage
        if usage.capacity_bytes is not None:
            free = usage.capacity_bytes - usage.used_bytes
            # The margins are for engines that are storing, and for a server's own buffers.
            budget = min(budget, (free - usage.capacity_bytes // 10) // 4)
    namespace = secrets.token_hex(8)
    keys = [tier_key(namespace, "doctor", b"%d" % number) for number in range(_LOOKUP_KEYS)]
    tier.contains(keys)  # Connects.
    started = time.perf_counter()
    tier.contains(keys)
    trial.lookup_ms = round((time.perf_counter() - started) * 1e3, 2)
    length = min(_VALUE_BYTES, budget // ALIGNMENT * ALIGNMENT)
    if length < _MIN_VALUE_BYTES:
        trial.note = "It has little room, so no store was tried."
        return
    keys = keys[: budget // length]
    value, *buffers = (_resident(length) for _ in range(1 + len(keys)))
    value[:] = random.randbytes(length)
    try:
        started = time.perf_counter()
        stored = tier.write(keys, [[value]] * len(keys))
        written = time.perf_counter()
        lengths = tier.read(keys, buffers)
        ended = time.perf_counter()
    finally:
        tier.delete(keys)
    if not all(stored):
        raise OSError("it reports free room, but dropped a store")
    if lengths != [length] * len(keys) or any(bytes(b) != bytes(value) for b in buffers):
        raise OSError("it did not return what was stored")
    trial.store_mb_per_s = round(sum(lengths) / (written - started) / 1e6)
    trial.load_mb_per_s = round(sum(lengths) / (ended - written) / 1e6)


def _resident(num_bytes: int) -> memoryview:
    """Page faults are not the tier's doing."""
    return memoryview(mmap.mmap(-1, num_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_POPULATE))

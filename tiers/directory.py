"""The scheduler's view of the tiers: background lookups, and each tier's health.

Each tier has a thread of its own, so a frozen one delays no other. A tier that fails or stalls is
skipped until a probe succeeds. Workers report their faults here, so an outage is logged once
however many ranks meet it.
"""

import logging
import math
import threading
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence, Set
from itertools import compress
from queue import Empty, SimpleQueue

from kvferry.tiers.chunk import tier_key
from kvferry.tiers.interface import Tier, Usage

logger = logging.getLogger(__name__)

_FIRST_PROBE_S = 0.25
_SLOWEST_PROBE_S = 10.0
_QUIET_S = 30.0
"""Faults that are closer together than this belong to one outage."""
_MEASURE_S = 1.0
_PROBE_KEY = tier_key("0" * 16, "probe", b"")


class Lookup:
    def __init__(
        self,
        namespace: str,
        shards: Sequence[str],
        keys: Sequence[bytes],
        asked: list["_Watch"],
        offsets_s: Mapping[int, Sequence[float]] | None,
    ) -> None:
        self._namespace, self._shards, self._keys = namespace, shards, keys
        self._asked, self.made = asked, time.monotonic()
        self._answered = threading.Event()
        self._answers: dict[int, Set[bytes]] = {}
        self.offsets_s = offsets_s
        """Set for a touch, which has no answers."""

    def ask(self, number: int, tier: Tier) -> None:
        names = [tier_key(self._namespace, s, key) for key in self._keys for s in self._shards]
        if self.offsets_s is not None:
            offsets_s = self.offsets_s.get(number) or [0.0] * len(self._keys)
            tier.keep(names, [offset for offset in offsets_s for _ in self._shards])
            self.skip(number)
            return
        found, width = tier.contains(names), len(self._shards)
        held = (all(found[n * width : (n + 1) * width]) for n in range(len(self._keys)))
        self._answer(number, set(compress(self._keys, held)))

    def skip(self, number: int) -> None:
        self._answer(number, frozenset())

    def _answer(self, number: int, keys: Set[bytes]) -> None:
        self._answers[number] = keys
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


class _Watch:
    def __init__(self, number: int, name: str, tier: Tier, timeout_s: float) -> None:
        self.number, self.name, self._tier = number, name, tier
        self._timeout_s = timeout_s
        self.queue: SimpleQueue[Lookup | None] = SimpleQueue()
        self.faults: Counter[str] = Counter()
        self.num_faults = 0
        self.lookup_s = deque([0.0] * 3, maxlen=3)
        self.usage: Usage | None = None
        self._measured = 0.0
        self.probed = threading.Event()
        self._lock = threading.Lock()
        self._down = False
        self._probe_delay_s = _FIRST_PROBE_S
        self._announced = False
        self._last_fault: dict[str, float] = {}
        self._busy_since: float | None = None
        self._closing = False
        self._thread = threading.Thread(target=self._serve, name="kvferry-lookup", daemon=True)
        self._thread.start()

    def is_usable(self) -> bool:
        since = self._busy_since
        if not self._down and since and time.monotonic() - since > self._timeout_s:
            self.note_fault("timeout", f"no answer to a lookup within {self._timeout_s:g} s")
        return not self._down

    def note_fault(self, cause: str, detail: str) -> None:
        is_outage = cause in ("error", "timeout")
        with self._lock:
            self.faults[cause] += 1
            self.num_faults += 1
            now = time.monotonic()
            # Writes fail in an outage too, and may be the first to notice it.
            kind = "outage" if is_outage or cause == "write_error" else cause
            is_news = now - self._last_fault.get(kind, -_QUIET_S) >= _QUIET_S
            self._last_fault[kind] = now
            if is_news:
                effect = "It is skipped until it recovers" if is_outage else "That costs a miss"
                logger.warning("Tier %s: %s. %s.", self.name, detail.rstrip("."), effect)
                self._announced |= kind == "outage"
            if is_outage:
                slower = min(2 * self._probe_delay_s, _SLOWEST_PROBE_S)
                if is_news or not self._down:  # Back off from a tier that keeps relapsing.
                    self._probe_delay_s = _FIRST_PROBE_S if is_news else slower
                self._down = True
                self.queue.put(None)

    def _serve(self) -> None:
        self._try(None)
        self.probed.set()
        while not self._closing:
            try:
                lookup = self.queue.get(timeout=self._probe_delay_s if self._down else None)
            except Empty:
                if self._try(None):
                    self._recover()
                continue
            # Nobody waits for an old lookup, so dropping it bounds the queue of a busy tier.
            is_old = lookup and time.monotonic() - lookup.made > self._timeout_s
            if lookup and (self._down or is_old or not self._try(lookup)):
                lookup.skip(self.number)
        self._tier.close()

    def _try(self, lookup: Lookup | None) -> bool:
        started = self._busy_since = time.monotonic()
        try:
            if not lookup or lookup.offsets_s is not None:
                self._measure()
            if lookup:
                lookup.ask(self.number, self._tier)
                if lookup.offsets_s is None:
                    self.lookup_s.append(time.monotonic() - lookup.made)
            else:
                self._tier.contains([_PROBE_KEY])
            if started - self._measured > _MEASURE_S:  # Other engines fill the tier too.
                self._measure()
        except Exception as error:
            if self._down:
                self._last_fault["outage"] = time.monotonic()
            else:
                self.note_fault("error", f"{type(error).__name__}: {error}")
            return False
        finally:
            self._busy_since = None
        return bool(lookup) or time.monotonic() - started <= self._timeout_s

    def _measure(self) -> None:
        self.usage, self._measured = self._tier.usage(), time.monotonic()

    def _recover(self) -> None:
        with self._lock:
            self._down = False
            if self._announced:
                logger.info("Tier %s is back.", self.name)
            self._announced = False

    def close(self, deadline: float) -> None:
        self._closing = True
        self.queue.put(None)
        self._thread.join(max(0, deadline - time.monotonic()))


class Directory:
    def __init__(self, tiers: Sequence[tuple[str, Tier]], timeout_s: float) -> None:
        """Takes each tier with its printable name, and closes it in the end."""
        self.watches = [_Watch(n, name, tier, timeout_s) for n, (name, tier) in enumerate(tiers)]
        self._last_touch: Lookup | None = None
        for watch in self.watches:  # So that the first metrics are true.
            watch.probed.wait(timeout_s)

    def usable(self) -> Sequence[int]:
        return [watch.number for watch in self.watches if watch.is_usable()]

    def look_up(
        self,
        namespace: str,
        shards: Sequence[str],
        keys: Sequence[bytes],
        offsets_s: Mapping[int, Sequence[float]] | None = None,
    ) -> Lookup:
        asked = [watch for watch in self.watches if watch.is_usable()]
        lookup = Lookup(namespace, shards, keys, asked, offsets_s)
        for watch in asked:
            watch.queue.put(lookup)
        return lookup

    def touch(
        self,
        namespace: str,
        shards: Sequence[str],
        keys: Sequence[bytes],
        offsets_s: Mapping[int, Sequence[float]],
    ) -> None:
        self._last_touch = self.look_up(namespace, shards, keys, offsets_s)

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

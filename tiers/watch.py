"""One tier's health, and the thread that puts the scheduler's questions to it.

A tier that fails or stalls is skipped until a probe succeeds. Workers report their faults here
too, so an outage is logged once however many ranks meet it.
"""

import logging
import threading
import time
from collections import Counter, deque
from queue import Empty, SimpleQueue
from typing import Protocol

from kvferry.tiers.chunk import tier_key
from kvferry.tiers.interface import Tier, Usage

logger = logging.getLogger(__name__)

_FIRST_PROBE_S = 0.25
_SLOWEST_PROBE_S = 10.0
_QUIET_S = 30.0
"""Faults that are closer together than this belong to one outage."""
_MEASURE_S = 1.0
_PROBE_KEY = tier_key("0" * 16, "probe", b"")


class Question(Protocol):
    made: float

    def ask(self, watch: "Watch") -> None: ...

    def skip(self, watch: "Watch") -> None: ...


class Watch:
    def __init__(self, number: int, name: str, tier: Tier, timeout_s: float) -> None:
        self.number, self.name, self.tier = number, name, tier
        self._timeout_s = timeout_s
        self.queue: SimpleQueue[Question | None] = SimpleQueue()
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
                question = self.queue.get(timeout=self._probe_delay_s if self._down else None)
            except Empty:
                if self._try(None):
                    self._recover()
                continue
            # Nobody waits for an old question, so dropping it bounds the queue of a busy tier.
            is_old = question and time.monotonic() - question.made > self._timeout_s
            if question and (self._down or is_old or not self._try(question)):
                question.skip(self)
        self.tier.close()

    def _try(self, question: Question | None) -> bool:
        """Without a question, this is a probe, which also has to be quick."""
        started = self._busy_since = time.monotonic()
        try:
            if question:
                question.ask(self)
            else:
                self.measure()
                self.tier.contains([_PROBE_KEY])
            if started - self._measured > _MEASURE_S:  # Other engines fill the tier too.
                self.measure()
        except Exception as error:
            if self._down:
                self._last_fault["outage"] = time.monotonic()
            else:
                self.note_fault("error", f"{type(error).__name__}: {error}")
            return False
        finally:
            self._busy_since = None
        return bool(question) or time.monotonic() - started <= self._timeout_s

    def measure(self) -> None:
        self.usage, self._measured = self.tier.usage(), time.monotonic()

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

"""Joins the parts of a transfer, some of which may never come back."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager


class Countdown:
    """Calls `on_done(ok)` exactly once: when every part has finished, or when it is abandoned.

    A part touches the transfer's blocks or slots only between `enter` and `leave`, and never waits
    for a tier in there. Once abandoned, none can enter, and `on_done` waits for those inside. So
    after `on_done` nothing touches that memory, even if a tier answers hours later.
    """

    def __init__(self, timeout_s: float, on_done: Callable[[bool], object]) -> None:
        self.deadline = time.monotonic() + timeout_s
        self.done = threading.Event()
        self.abandoned = False
        self._on_done = on_done
        self._lock = threading.Lock()
        self._num_parts = 1  # The creator's own, so that it can add the others in peace.
        self._num_inside = 0
        self._ended = False

    def add_part(self) -> None:
        with self._lock:
            self._num_parts += 1

    def finish_part(self) -> None:
        with self._lock:
            self._num_parts -= 1
        self._settle()

    def abandon(self) -> None:
        with self._lock:
            self.abandoned = True
        self._settle()

    def enter(self) -> bool:
        with self._lock:
            self._num_inside += not self.abandoned
            return not self.abandoned

    def leave(self) -> None:
        with self._lock:
            self._num_inside -= 1
        self._settle()

    @contextmanager
    def entered(self) -> Iterator[bool]:
        inside = self.enter()
        try:
            yield inside
        finally:
            if inside:
                self.leave()

    def _settle(self) -> None:
        with self._lock:
            if self._ended or self._num_inside or (self._num_parts and not self.abandoned):
                return
            self._ended = True
            ok = not self.abandoned
        self._on_done(ok)
        self.done.set()

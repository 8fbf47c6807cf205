"""Threads that take tasks from one queue, each with staging slots of its own."""

import itertools
import threading
import time
from collections.abc import Callable, Sequence
from queue import PriorityQueue

import torch

Staging = Sequence[torch.Tensor]
Task = Callable[[Staging], None]


class Crew:
    """Daemon threads, since one that a tier never lets go must not keep the process alive."""

    def __init__(self, name: str, stagings: Sequence[Staging]) -> None:
        self.queue: PriorityQueue[tuple[int, int, Task | None]] = PriorityQueue()
        self.num_started = 0
        self._order = itertools.count()
        self._threads = [
            threading.Thread(target=self._serve, args=[staging], name=name, daemon=True)
            for staging in stagings
        ]
        for thread in self._threads:
            thread.start()

    def put(self, due: int, task: Task | None) -> None:
        self.queue.put((due, next(self._order), task))

    def _serve(self, staging: Staging) -> None:
        while task := self.queue.get()[2]:
            self.num_started += 1
            task(staging)
            self.queue.task_done()

    def close(self, deadline: float) -> bool:
        """Returns whether every thread has ended."""
        for _ in self._threads:
            self.put(-1, None)
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
        return not any(thread.is_alive() for thread in self._threads)

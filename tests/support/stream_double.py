"""A device that delays and reorders work as far as CUDA's rules allow, on CPU tensors.

Compute work runs only when something waits for it, and a copy stream's work only when that stream
is synchronized. So a missing wait shows as wrong bytes, every time.
"""

import random
import threading
import time
from collections import deque
from contextlib import contextmanager

import torch

from kvferry.worker_side.streams import Device, Stream


class LazyStream(Stream):
    def __init__(self, device):
        self._device = device
        self._queue = []

    def wait(self, event):
        self._queue.append(lambda: self._device.finish(event))

    def run(self, work):
        self._queue.append(work)

    def synchronize(self):
        device = self._device
        device.open.wait()
        if device.max_delay_s:  # Lets other streams overtake this one.
            time.sleep(device.random.random() * device.max_delay_s)
        queue, self._queue = self._queue, []
        if device.num_faults and queue:
            device.num_faults -= 1
            raise RuntimeError("planted copy failure")
        for work in queue:
            work()


class LazyDevice(Device):
    """Also the model's stream, for the offline engine."""

    torch_device = torch.device("cpu")
    is_host = False

    def __init__(self, max_delay_s=0.0, seed=0):
        self.max_delay_s, self.random = max_delay_s, random.Random(seed)
        self.open = threading.Event()
        self.open.set()
        self.num_faults = 0
        self.locked = {}
        self._compute, self._num_enqueued = deque(), 0
        self._lock = threading.RLock()

    def enqueue(self, work):
        with self._lock:
            self._compute.append(work)
            self._num_enqueued += 1
            return self._num_enqueued

    def finish(self, marker=None):
        with self._lock, torch.inference_mode():
            marker = self._num_enqueued if marker is None else marker
            while self._num_enqueued - len(self._compute) < marker:
                self._compute.popleft()()

    @contextmanager
    def stalled(self):
        """No copy lands in here."""
        self.open.clear()
        try:
            yield
        finally:
            self.open.set()

    def record_compute(self):
        return self._num_enqueued

    def new_stream(self):
        return LazyStream(self)

    def page_lock(self, memory):
        self.locked[memory.data_ptr()] = memory.nbytes

    def page_unlock(self, memory):
        del self.locked[memory.data_ptr()]

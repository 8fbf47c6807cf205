"""Copies in one direction between device blocks and host memory.

A lane cuts each copy into rounds and has two threads, each with its own stream and device
buffer. While one round crosses the bus, the other thread gathers or scatters the next. There
are two waits: a round starts after the copy's compute event, and counts as done after its own
stream has drained. Nothing else orders the streams, because nothing else is shared.
"""

import heapq
import itertools
import logging
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from kvferry.worker_side.layout import RowTable
from kvferry.worker_side.streams import Device, Stream

logger = logging.getLogger(__name__)

NUM_STREAMS = 2
ROUND_BYTES = 32 << 20
_HOST_ROUND_BYTES = 8 << 20  # Without launch costs, smaller rounds keep both threads busy.
_ROUND_ROWS = 1 << 17


class Span(NamedTuple):
    """Blocks, and the host bytes that they fill exactly."""

    table: RowTable
    block_ids: Sequence[int]
    host: torch.Tensor


class _Round(NamedTuple):
    table: RowTable
    row_numbers: list[NDArray[np.int64]]
    hosts: list[torch.Tensor]


def _rounds(spans: Iterable[Span], round_bytes: int) -> Iterator[_Round]:
    current, room = None, 0
    for table, block_ids, memory in spans:
        numbers, host = table.row_numbers(block_ids), table.as_rows(memory)
        assert len(numbers) == len(host)
        while len(numbers):
            if current is None or not room or current.table is not table:
                if current:
                    yield current
                current = _Round(table, [], [])
                room = min(round_bytes // table.row_bytes, _ROUND_ROWS)
            taken = min(room, len(numbers))
            current.row_numbers.append(numbers[:taken])
            current.hosts.append(host[:taken])
            numbers, host, room = numbers[taken:], host[taken:], room - taken
    if current:
        yield current


@dataclass(slots=True)
class _Copy:
    rounds: Iterator[_Round]
    after: object
    on_done: Callable[[bool], object]
    ok: bool = True
    is_empty: bool = True
    num_users: int = 1
    """The queue, while it holds the copy, and each thread that is in one of its rounds."""


class _Mover:
    """One thread's device buffers, and the torch calls of a round."""

    def __init__(self, device: Device, to_host: bool) -> None:
        self._to_host = to_host
        self._is_host = device.is_host
        empty = partial(torch.empty, device=device.torch_device)
        self._buffer = empty(0 if device.is_host else ROUND_BYTES, dtype=torch.uint8)
        self._index = empty(0 if device.is_host else _ROUND_ROWS, dtype=torch.int64)
        # From pageable memory, the index's copy could wait for the stream.
        is_cuda = device.torch_device.type == "cuda"
        self._host_index = torch.empty(
            len(self._index), dtype=torch.int64, device="cpu", pin_memory=is_cuda
        )

    def enqueue(self, stream: Stream, work: _Round) -> None:
        table = work.table
        if self._is_host:
            for numbers, host in zip(work.row_numbers, work.hosts, strict=True):
                stream.run(partial(self._index_host_rows, table, numbers, host))
            return
        host_index = self._host_index[: sum(map(len, work.row_numbers))]
        numbers = np.concatenate(work.row_numbers, out=host_index.numpy())
        if (rows := table.contiguous(numbers)) is not None:
            stream.run(partial(self._cross_bus, rows, work.hosts))
            return
        index = self._index[: len(numbers)]
        rows = table.as_rows(self._buffer[: len(numbers) * table.row_bytes])
        stream.run(partial(index.copy_, host_index, non_blocking=True))
        steps = [
            partial(self._index_rows, table, index, rows),
            partial(self._cross_bus, rows, work.hosts),
        ]
        for step in steps if self._to_host else reversed(steps):
            stream.run(step)

    def _index_rows(self, table: RowTable, index: torch.Tensor, packed: torch.Tensor) -> None:
        if self._to_host:
            torch.index_select(table.rows, 0, index, out=packed)
        elif torch.are_deterministic_algorithms_enabled() and not table.rows.is_contiguous():
            raise RuntimeError("In deterministic mode, torch would copy the whole KV cache.")
        else:
            table.rows.index_put_((index,), packed)

    def _index_host_rows(
        self, table: RowTable, numbers: NDArray[np.int64], host: torch.Tensor
    ) -> None:
        # NumPy moves each row with one memcpy. torch scatters element by element, a fifth slower,
        # and would start a team of spinning threads for each of ours.
        rows = table.rows.numpy()
        if self._to_host:
            if rows.flags.c_contiguous:
                rows.take(numbers, 0, host.numpy(), "clip")
            else:
                torch.index_select(table.rows, 0, torch.from_numpy(numbers), out=host)
        else:
            rows[numbers] = host.numpy()

    def _cross_bus(self, rows: torch.Tensor, hosts: list[torch.Tensor]) -> None:
        for host, part in zip(hosts, rows.split([len(host) for host in hosts]), strict=True):
            target, source = (host, part) if self._to_host else (part, host)
            target.copy_(source, non_blocking=True)


class Lane:
    def __init__(self, device: Device, *, to_host: bool) -> None:
        self._device = device
        self._round_bytes = _HOST_ROUND_BYTES if device.is_host else ROUND_BYTES
        self._changed = threading.Condition()
        self._queue: list[tuple[int, int, _Copy]] = []
        self._arrivals = itertools.count()
        self._num_rounds = 0
        self._closing = False
        name = "kvferry-store" if to_host else "kvferry-load"
        self._threads = [
            threading.Thread(
                target=self._serve, args=[_Mover(device, to_host)], name=name, daemon=True
            )
            for _ in range(NUM_STREAMS)
        ]
        for thread in self._threads:
            thread.start()

    def submit(
        self,
        spans: Iterable[Span],
        num_bytes: int,
        after: object,
        on_done: Callable[[bool], object],
    ) -> None:
        """Calls `on_done(ok)` on a lane thread, after the event, once nothing touches any memory.

        `spans` is consumed on those threads too, so a generator keeps work off the caller's.
        """
        copy = _Copy(_rounds(spans, self._round_bytes), after, on_done)
        with self._changed:
            assert not self._closing
            # Ordered by when each would end if it ran alone from now: a short copy overtakes a
            # long one, but only for as long as the long one would have taken.
            due = self._num_rounds + num_bytes // self._round_bytes
            heapq.heappush(self._queue, (due, next(self._arrivals), copy))
            self._changed.notify()  # Each wake-up costs the engine's thread a system call.

    def _serve(self, mover: _Mover) -> None:
        stream = None
        with torch.inference_mode():
            while taken := self._take():
                copy, work = taken
                try:
                    if work or (copy.is_empty and copy.after is not None):
                        stream = stream or self._device.new_stream()
                        try:
                            stream.wait(copy.after)
                            if work:
                                mover.enqueue(stream, work)
                        finally:
                            stream.synchronize()
                except Exception:
                    self._fail(copy)
                with self._changed:
                    copy.num_users -= 1
                    done = not copy.num_users
                if done:
                    copy.on_done(copy.ok)

    def _take(self) -> tuple[_Copy, _Round | None] | None:
        with self._changed:
            self._changed.wait_for(lambda: self._queue or self._closing)
            if not self._queue:
                return None
            copy, work = self._queue[0][2], None
            try:
                work = next(copy.rounds, None) if copy.ok else None
            except Exception:
                self._fail(copy)
            if work:
                copy.num_users += 1
                copy.is_empty = False
                self._num_rounds += 1
                self._changed.notify()
            else:  # The caller takes over the queue's share.
                heapq.heappop(self._queue)
            return copy, work

    @staticmethod
    def _fail(copy: _Copy) -> None:
        if copy.ok:
            logger.exception("A KV copy failed, and counts as a miss.")
        copy.ok = False

    def close(self) -> None:
        """Waits for the copies that were submitted."""
        with self._changed:
            self._closing = True
            self._changed.notify_all()
        for thread in self._threads:
            thread.join()

"""Bandwidth of the worker half, beside one contiguous copy and beside a copy per block."""

import random
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from itertools import count

import torch

from kvferry.bench.shapes import CHUNK_TOKENS, Layers, Shape, fill_randomly, view_layers
from kvferry.connectors.messages import Chunk, Load, Plan, Store
from kvferry.connectors.records import Geometry, Group
from kvferry.worker_side.host_memory import HostMemory
from kvferry.worker_side.streams import CpuDevice, CudaDevice, Device
from kvferry.worker_side.worker import Worker


class WrongBytes(RuntimeError):
    pass


@dataclass(frozen=True)
class Rates:
    """Medians in GB/s."""

    kvferry: float
    limit: float
    per_block: float | None


@dataclass(frozen=True)
class CopyResult:
    num_bytes: int
    store: Rates
    load: Rates
    both: Rates


def default_device() -> Device:
    return CudaDevice(torch.device("cuda", 0)) if torch.cuda.is_available() else CpuDevice()


def dense_geometry(block_tokens: int) -> Geometry:
    return Geometry({0: Group(block_tokens)}, block_tokens, block_tokens, CHUNK_TOKENS)


class CopyCase:
    """A cache in which two disjoint, scattered sets of blocks are stored and loaded.

    The size is rounded up to whole chunks. Every layer is copied in full, windowed or not.
    """

    def __init__(
        self, stack: ExitStack, device: Device, shape: Shape, layout: str, num_bytes: int
    ) -> None:
        layers = Layers(shape.num_layers, shape.layers[0].num_heads, shape.layers[0].num_values)
        shape = Shape((layers,), shape.dtype, shape.block_tokens)
        num_chunks = -(-num_bytes // (CHUNK_TOKENS * shape.token_bytes))
        self._device = device
        self._blocks_per_chunk = per_chunk = CHUNK_TOKENS // shape.block_tokens
        self.num_bytes = num_chunks * CHUNK_TOKENS * shape.token_bytes
        num_blocks = 2 * num_chunks * per_chunk
        self._memory = self._allocate(stack, 2 * self.num_bytes)
        self._layers = view_layers(self._memory, shape, num_blocks, layout)
        ids = random.Random(0).sample(range(num_blocks), num_blocks)
        self._sources, self._targets = ids[: num_blocks // 2], ids[num_blocks // 2 :]
        self._slots = range(num_chunks), range(num_chunks, 2 * num_chunks)
        geometry = dense_geometry(shape.block_tokens)
        worker = Worker(geometry, {0: self._layers}, device, num_slots=2 * num_chunks)
        self._worker = stack.enter_context(closing(worker))
        self._host = stack.enter_context(closing(HostMemory(device, 2, self.num_bytes)))
        self._ids = count()

    def _allocate(self, stack: ExitStack, num_bytes: int) -> torch.Tensor:
        if self._device.is_host:  # The same kind of pages on both sides of the copy.
            memory = stack.enter_context(closing(HostMemory(self._device, 1, num_bytes)))
            return memory.slot(0)[:num_bytes]
        return torch.empty(num_bytes, dtype=torch.uint8, device=self._device.torch_device)

    def _chunks(self, block_ids: list[int], slots: range) -> list[Chunk]:
        n = self._blocks_per_chunk
        return [Chunk(b"", 0, n, block_ids[i * n : (i + 1) * n], s) for i, s in enumerate(slots)]

    def plan(self, *, store: bool, load: bool) -> Plan:
        stores = [Store(next(self._ids), self._chunks(self._sources, self._slots[load]))]
        loads = [Load("bench", self._chunks(self._targets, self._slots[0]))]
        return Plan(loads if load else [], stores if store else [])

    def run(self, plan: Plan) -> None:
        self._worker.start_loads(plan)
        self._worker.start_stores(plan)
        self._worker.suspend()  # Sleeps until the copies land. Polling would take a core.
        self._worker.resume()
        report = self._worker.take_report()
        num_done = sum(ack.ok for ack in report.copied) if report else 0
        finished, failed = self._worker.take_receipts()
        if num_done + len(finished - failed) < len(plan.loads) + len(plan.stores):
            raise WrongBytes("A copy failed.")

    def refill(self) -> None:
        fill_randomly(self._memory, next(self._ids))
        self.synchronize()

    def check(self) -> None:
        for layer in self._layers:
            raw = layer.view(torch.uint8)
            if not torch.equal(raw[self._sources], raw[self._targets]):
                raise WrongBytes("The loaded bytes differ from the stored ones.")

    def check_both_ways_store(self) -> None:
        self.run(Plan([Load("bench", self._chunks(self._targets, self._slots[1]))]))
        self.check()

    def contiguous(self, *, store: bool, load: bool) -> None:
        halves = self._memory.chunk(2)
        hosts = [self._host.slot(n)[: self.num_bytes] for n in range(2)]
        pairs = [(hosts[0], halves[0])] * store + [(halves[1], hosts[1])] * load
        for target, source in pairs:
            if self._device.is_host:
                target.copy_(source)  # On all of torch's threads.
            else:
                with torch.cuda.stream(torch.cuda.Stream()):
                    target.copy_(source, non_blocking=True)
        self.synchronize()

    def per_block(self, *, store: bool) -> None:
        page = self._layers[0][0]
        hosts = self._host.slot(0)[: self.num_bytes].view(page.dtype).view(-1, page.numel())
        pages = (layer[block_id] for block_id in self._sources for layer in self._layers)
        strides = torch.empty_like(page, device="meta").stride()
        for host, block in zip(hosts, pages, strict=True):
            host = host.as_strided(page.shape, strides)
            target, source = (host, block) if store else (block, host)
            target.copy_(source, non_blocking=True)
        self.synchronize()

    def synchronize(self) -> None:
        if not self._device.is_host:
            torch.cuda.synchronize()


def measure_copy(
    device: Device, shape: Shape, layout: str, num_bytes: int, repeats: int
) -> CopyResult:
    seconds: dict[str, list[float]] = {}

    def timed(name: str, work: Callable[..., None], *args: object, **ways: bool) -> None:
        time.sleep(0.02)  # Lets the threads of the last measurement stop spinning.
        started = time.perf_counter()
        work(*args, **ways)
        seconds.setdefault(name, []).append(time.perf_counter() - started)

    with ExitStack() as stack:
        case = CopyCase(stack, device, shape, layout, num_bytes)
        for _ in range(repeats + 1):
            case.refill()
            timed("store", case.run, case.plan(store=True, load=False))
            timed("load", case.run, case.plan(store=False, load=True))
            case.check()
            timed("store limit", case.contiguous, store=True, load=False)
            timed("load limit", case.contiguous, store=False, load=True)
            timed("both limit", case.contiguous, store=True, load=True)
            case.run(case.plan(store=True, load=False))
            timed("both", case.run, case.plan(store=True, load=True))
            case.check()
        case.refill()
        case.run(case.plan(store=True, load=True))
        case.check_both_ways_store()
        for _ in range(2):
            timed("store per block", case.per_block, store=True)
            timed("load per block", case.per_block, store=False)

    def rates(way: str, num_ways: int) -> Rates:
        def rate(name: str) -> float:  # The first run only warms up.
            return num_ways * case.num_bytes / statistics.median(seconds[name][1:]) / 1e9

        per_block = rate(f"{way} per block") if num_ways == 1 else None
        return Rates(rate(way), rate(f"{way} limit"), per_block)

    return CopyResult(case.num_bytes, rates("store", 1), rates("load", 1), rates("both", 2))

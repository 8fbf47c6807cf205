"""Byte movers without an engine: the hardware's limits, a bare tier, and LMCache's clients."""

import os
import select
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from kvferry.bench.copy import WrongBytes
from kvferry.bench.offload.results import LIMIT
from kvferry.bench.offload.site import Site
from kvferry.bench.shapes import fill_randomly
from kvferry.tiers.disk.files import opened
from kvferry.tiers.interface import ALIGNMENT, aligned
from kvferry.tiers.url import TierUrl

Pieces = dict[int, memoryview]
"""Values by number."""
_BATCH_BYTES = 8 << 20
_NUMBERS_PER_SET = 1 << 32
_WRITE, _READ = os.O_WRONLY | os.O_CREAT | os.O_DIRECT, os.O_RDONLY | os.O_DIRECT


class Client(NamedTuple):
    write: Callable[[Pieces], object]
    read: Callable[[Pieces], object]
    delete: Callable[[Pieces], object]
    value_bytes: int


def _threaded(
    stack: ExitStack, num_threads: int, move: Callable[[Pieces], object], batch: int = 1
) -> Callable[[Pieces], object]:
    pool = stack.enter_context(ThreadPoolExecutor(num_threads))

    def run(pieces: Pieces) -> None:
        items = list(pieces.items())
        list(pool.map(move, (dict(items[n : n + batch]) for n in range(0, len(items), batch))))

    return run


def copy_client(stack: ExitStack, held: torch.Tensor, num_threads: int, value_bytes: int) -> Client:
    """Plain large copies. All values are a prefix of one source, so `held` serves every size."""

    def mover(into_held: bool) -> Callable[[Pieces], object]:
        def move(pieces: Pieces) -> None:
            [(number, view)] = pieces.items()
            part = held[number % _NUMBERS_PER_SET * value_bytes :][: len(view)]
            host = torch.frombuffer(view, dtype=torch.uint8)
            target, source = (part, host) if into_held else (host, part)
            if held.is_cuda:
                target.copy_(source)
            else:
                np.copyto(target.numpy(), source.numpy())

        return _threaded(stack, num_threads, move)

    return Client(mover(True), mover(False), lambda pieces: None, value_bytes)


def file_client(stack: ExitStack, directory: Path, num_threads: int, value_bytes: int) -> Client:
    """Direct I/O and nothing else. Files are overwritten in place, which is the fastest."""

    def mover(flags: int, call: Callable[[int, list[memoryview]], int]) -> Any:
        def move(pieces: Pieces) -> None:
            [(number, view)] = pieces.items()
            with opened(directory / f"limit-{value_bytes}-{number}", flags) as fd:
                call(fd, [view])

        return _threaded(stack, num_threads, move)

    return Client(mover(_WRITE, os.writev), mover(_READ, os.readv), lambda _: None, value_bytes)


def tier_client(stack: ExitStack, url: str, value_bytes: int) -> Client:
    """One of kvferry's tiers, with no checksum and no copy."""
    tier = stack.enter_context(closing(TierUrl.parse(url).open()))

    def keys(pieces: Pieces) -> list[str]:
        return [f"{value_bytes:016x}-{number:032x}" for number in pieces]

    batch = max(1, _BATCH_BYTES // value_bytes)
    return Client(
        _threaded(stack, 2, lambda p: tier.write(keys(p), [[v] for v in p.values()]), batch),
        _threaded(stack, 4, lambda p: tier.read(keys(p), list(p.values())), batch),
        lambda pieces: tier.delete(keys(pieces)),
        value_bytes,
    )


def lmcache_client(
    stack: ExitStack, place: int | Path, num_workers: int, value_bytes: int
) -> Client:
    """LMCache's native client for a loopback Redis port, or for a directory with direct I/O."""
    from lmcache.lmcache_fs import LMCacheFSClient
    from lmcache.lmcache_redis import LMCacheRedisClient

    if isinstance(place, int):
        native = LMCacheRedisClient("127.0.0.1", place, num_workers)
    else:
        native = LMCacheFSClient(str(place), num_workers, "", True, 0, num_workers)
    stack.callback(native.close)

    def caller(submit: Callable[..., int], moves: bool = True) -> Callable[[Pieces], object]:
        def call(pieces: Pieces) -> None:
            keys = [f"bench{value_bytes}@00000000@0@{number:032x}" for number in pieces]
            submit(keys, *[list(pieces.values())] * moves)
            while not (done := native.drain_completions()):
                select.select([native.event_fd()], [], [])
            if not done[0][1]:
                raise RuntimeError(f"LMCache's client failed: {done[0][2]}")

        return call

    write, read = caller(native.submit_batch_set), caller(native.submit_batch_get)
    return Client(write, read, caller(native.submit_batch_delete, moves=False), value_bytes)


class Course:
    """Times clients over the same two buffers, and compares the bytes after every read."""

    def __init__(self, stack: ExitStack, site: Site, num_bytes: int) -> None:
        self._stack, self._site = stack, site
        self.source = fill_randomly(site.host_memory(stack, aligned(num_bytes)), 1)
        self.target = site.host_memory(stack, aligned(num_bytes))

    def limits(self, place: Path | str | None) -> dict[str, Client]:
        """The fastest ways that are known to use CPU memory (None), a directory or a tier's URL."""
        stack, size = self._stack, len(self.source)
        if isinstance(place, str):
            return {f"{LIMIT}: bare tier": tier_client(stack, place, _BATCH_BYTES)}
        if place:
            return {
                f"{LIMIT}: direct I/O, {n} x {mib} MiB": file_client(stack, place, n, mib << 20)
                for n, mib in ((1, 1024), (4, 16))
            }
        if not self._site.device.is_host:
            held = torch.empty(size, dtype=torch.uint8, device="cuda")
            return {f"{LIMIT}: page-locked copy": copy_client(stack, held, 1, size)}
        held, num_cores = self._site.host_memory(stack, size), len(os.sched_getaffinity(0))
        return {
            f"{LIMIT}: memcpy, {n} x {mib} MiB": copy_client(stack, held, n, mib << 20)
            for n, mib in ((1, 1024), (num_cores, 16), (num_cores, 64))
        }

    def pieces(self, client: Client, memory: torch.Tensor, num_bytes: int) -> Pieces:
        view = memory[: aligned(num_bytes)].numpy().data
        starts = range(0, len(view), client.value_bytes)
        first = aligned(num_bytes) // ALIGNMENT * _NUMBERS_PER_SET  # Each size has its own keys.
        return {first + n: view[at : at + client.value_bytes] for n, at in enumerate(starts)}

    def write(self, client: Client, num_bytes: int) -> float:
        pieces = self.pieces(client, self.source, num_bytes)
        client.delete(pieces)
        started = time.perf_counter()
        client.write(pieces)
        return time.perf_counter() - started

    def read(
        self, client: Client, num_bytes: int, then: Sequence[Callable[[], object]] = ()
    ) -> float:
        """The first step of `then` is timed too. The others prepare the comparison."""
        pieces = self.pieces(client, self.target, num_bytes)
        self.target[:num_bytes].numpy().fill(0)
        started = time.perf_counter()
        client.read(pieces)
        for step in then[:1]:
            step()
        seconds = time.perf_counter() - started
        for step in then[1:]:
            step()
        expected, found = (
            m[: aligned(num_bytes)].view(torch.int64) for m in (self.source, self.target)
        )
        if not torch.equal(expected, found):
            raise WrongBytes("A client read other bytes than it wrote.")
        time.sleep(0.01)  # Lets torch's threads leave the cores.
        return seconds

"""The worker half: starts a plan's transfers, holds them to their deadlines, and reports them.

Everything here runs on the engine's thread or in a copy's completion, and only hands work to
other threads. A transfer is reported by its countdown, so it is reported exactly once.
"""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from typing_extensions import override

from kvferry.connectors.interface import WorkerHalf
from kvferry.connectors.messages import Chunk, Hello, Load, Plan, Receipts, Report, Store
from kvferry.connectors.records import Geometry
from kvferry.tiers.interface import Tier
from kvferry.worker_side.copier import Copier
from kvferry.worker_side.countdown import Countdown
from kvferry.worker_side.host_memory import HostMemory
from kvferry.worker_side.jobs import LoadJob, StoreJob
from kvferry.worker_side.outbox import Outbox
from kvferry.worker_side.streams import Device
from kvferry.worker_side.tier_channel import TierChannel

PIN_TIMEOUT_S = 2.0
"""How long a chunk that has no slot keeps its blocks pinned, waiting for a tier to take it."""
WRITE_TIMEOUT_S = 10.0
"""How long a store keeps its slots pinned. What a tier has not taken by then is dropped."""
_FLUSH_S = 3.0  # vLLM gives a worker five seconds to exit.
_DEADLINE_CHECK_S = 0.02


class Worker(WorkerHalf):
    def __init__(
        self,
        geometry: Geometry,
        layers: Mapping[int, Sequence[torch.Tensor]],
        device: Device,
        *,
        num_slots: int,
        rank: int = 0,
        tiers: Sequence[Tier] = (),
        load_timeout_s: float = 10.0,
        model: str = "",
    ) -> None:
        """`layers` holds each group's tensors, indexed by block id. It closes `tiers` in the end."""
        self._device = device
        self._load_timeout_s = load_timeout_s
        self._loads: dict[str, LoadJob] = {}
        self._stores: dict[int, StoreJob] = {}
        self._next_check = 0.0
        self._suspended = False
        self._channels: list[TierChannel] = []
        with ExitStack() as stack:
            self._copier = Copier(geometry, layers, device)
            stack.callback(self._copier.close)
            self._pool = HostMemory(device, num_slots, self._copier.slot_bytes)
            stack.callback(self._pool.close)
            shard = f"{rank}/{self._copier.layout_digest()}"
            self._outbox = Outbox(Hello(rank, num_slots, shard))
            stack.callback(self._close_channels)
            for number, tier in enumerate(tiers):
                self._channels.append(
                    TierChannel(
                        number,
                        tier,
                        self._copier,
                        self._pool,
                        self._outbox,
                        shard=shard,
                        model=model,
                    )
                )
            self._resources = stack.pop_all()

    @override
    def before_step(self, plan: Plan) -> None:
        if plan.fence:
            self._wait_for([job.copying for job in self._stores.values()])

    @override
    def start_loads(self, plan: Plan) -> None:
        for request_id in plan.cancelled:
            if job := self._loads.get(request_id):
                job.filling.abandon()
        if plan.loads:
            after = self._device.record_compute()
            for load in plan.loads:
                self._start_load(load, after)

    def _start_load(self, load: Load, after: object) -> None:
        filling = Countdown(self._load_timeout_s, partial(self._outbox.loaded, load.request_id))
        job = self._loads[load.request_id] = LoadJob(load, after, filling)
        if self._suspended or not load.chunks:
            filling.abandon()
            return
        for number, channel in enumerate(self._channels):
            channel.load(job, [c for c in load.chunks if c.slot is None and c.tiers[0] == number])
        pooled = [chunk for chunk in load.chunks if chunk.slot is not None]
        self._copy_pooled(pooled, after, filling, lambda ok: ok or filling.abandon(), to_host=False)

    @override
    def start_stores(self, plan: Plan) -> None:
        if plan.stores:
            after = self._device.record_compute()
            for store in plan.stores:
                self._start_store(store, after)

    def _start_store(self, store: Store, after: object) -> None:
        unwritten = {(tier, chunk.key) for chunk in store.chunks for tier in chunk.tiers}
        has_writes, filled = bool(unwritten), False

        def on_written(ok: bool) -> None:
            for tier, num_dropped in Counter(tier for tier, _ in unwritten.copy()).items():
                self._outbox.count("dropped_stores", tier, num_dropped)
            if has_writes:
                self._outbox.written(store.store_id, ok)

        def on_filled(ok: bool) -> None:
            nonlocal filled
            filled = ok
            for number, channel in enumerate(self._channels if ok else ()):
                channel.store(job, [chunk for chunk in store.chunks if number in chunk.tiers])
            job.writing.finish_part()

        copying = Countdown(PIN_TIMEOUT_S, lambda _: self._outbox.copied(store.store_id, filled))
        job = StoreJob(store, after, copying, Countdown(WRITE_TIMEOUT_S, on_written), unwritten)
        self._stores[store.store_id] = job
        if self._suspended:
            job.copying.abandon()
            job.writing.abandon()
            return
        pooled = [chunk for chunk in store.chunks if chunk.slot is not None and chunk.block_ids]
        self._copy_pooled(pooled, after, copying, on_filled, to_host=True)

    def _copy_pooled(
        self,
        chunks: Sequence[Chunk],
        after: object,
        countdown: Countdown,
        then: Callable[[bool], object],
        *,
        to_host: bool,
    ) -> None:
        """Copies between blocks and slots, as the countdown's creating part."""
        if not countdown.enter():
            return

        def on_done(ok: bool) -> None:
            then(ok)
            countdown.finish_part()
            countdown.leave()

        if chunks:
            slots = (self._pool.slot(chunk.slot) for chunk in chunks if chunk.slot is not None)
            self._copier.start(chunks, slots, after, on_done, to_host=to_host)
        else:
            on_done(True)

    @override
    def take_receipts(self) -> Receipts:
        if (self._loads or self._stores) and time.monotonic() >= self._next_check:
            self._check_deadlines()
        return self._outbox.take_receipts()

    @override
    def take_report(self) -> Report | None:
        return self._outbox.take_report()

    def _check_deadlines(self) -> None:
        now = time.monotonic()
        self._next_check = now + _DEADLINE_CHECK_S
        for request_id, load in list(self._loads.items()):
            if load.filling.done.is_set():
                del self._loads[request_id]
            elif now > load.filling.deadline and load.unread and not load.filling.abandoned:
                for tier in set(load.unread.copy().values()):
                    detail = f"a load took more than {self._load_timeout_s:g} s"
                    self._outbox.fault(tier, "timeout", detail)
                load.filling.abandon()
        for store_id, store in list(self._stores.items()):
            for countdown in (store.copying, store.writing):
                if now > countdown.deadline:
                    countdown.abandon()
            if store.copying.done.is_set() and store.writing.done.is_set():
                del self._stores[store_id]

    def _wait_for(self, countdowns: Iterable[Countdown]) -> None:
        for countdown in countdowns:
            while not countdown.done.wait(_DEADLINE_CHECK_S):
                self._check_deadlines()

    @override
    def suspend(self) -> None:
        self._suspended = True
        loads = [job.filling for job in self._loads.values()]
        self._wait_for(loads + [job.copying for job in self._stores.values()])

    @override
    def resume(self) -> None:
        self._suspended = False

    @override
    def close(self) -> None:
        for load in self._loads.values():
            load.filling.abandon()
        deadline = time.monotonic() + _FLUSH_S
        for store in self._stores.values():
            store.writing.done.wait(max(0, deadline - time.monotonic()))
            store.writing.abandon()
            store.copying.abandon()
        self.suspend()
        self._resources.close()

    def _close_channels(self) -> None:
        deadline = time.monotonic() + 0.5
        for channel in self._channels:
            channel.close(deadline)

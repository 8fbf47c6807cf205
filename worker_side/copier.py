"""Copies chunks between one rank's KV tensors and host memory."""

import hashlib
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import torch

from kvferry.connectors.messages import Chunk
from kvferry.connectors.records import Geometry
from kvferry.worker_side.lane import Lane, Span
from kvferry.worker_side.layout import RowTable
from kvferry.worker_side.streams import Device


class Copier:
    def __init__(
        self, geometry: Geometry, layers: Mapping[int, Sequence[torch.Tensor]], device: Device
    ) -> None:
        """`layers` holds each group's tensors. A pipeline stage may have none of some group."""
        self.device = device
        self._geometry = geometry
        self._tables = {g: RowTable(tensors) for g, tensors in layers.items() if tensors}
        self._block_bytes = dict.fromkeys(geometry.groups, 0)
        self._block_bytes |= {g: table.block_bytes for g, table in self._tables.items()}
        self.slot_bytes = geometry.slot_bytes(self._block_bytes)
        self._lanes = {to_host: Lane(device, to_host=to_host) for to_host in (False, True)}

    def layout_digest(self, kernels: str) -> str:
        layout = [(group_id, table.describe()) for group_id, table in self._tables.items()]
        return hashlib.sha256(repr((layout, kernels)).encode()).hexdigest()[:32]

    def num_bytes(self, chunk: Chunk) -> int:
        """This rank's share of the whole chunk."""
        return chunk.num_blocks * self._block_bytes[chunk.group_id]

    def num_tokens(self, chunk: Chunk) -> int:
        return chunk.num_blocks * self._geometry.groups[chunk.group_id].block_tokens

    def start(
        self,
        chunks: Sequence[Chunk],
        hosts: Iterable[torch.Tensor],
        after: object,
        on_done: Callable[[bool], object],
        *,
        to_host: bool,
    ) -> None:
        """Starts a copy between each chunk's blocks and the host bytes that hold it."""

        def spans() -> Iterator[Span]:
            for chunk, host in zip(chunks, hosts, strict=True):
                if chunk.block_ids and (table := self._tables.get(chunk.group_id)):
                    first = chunk.skip_blocks * table.block_bytes
                    stop = first + len(chunk.block_ids) * table.block_bytes
                    yield Span(table, chunk.block_ids, host[first:stop])

        self._lanes[to_host].submit(spans(), len(chunks) * self.slot_bytes, after, on_done)

    def copy(
        self,
        chunks: Sequence[Chunk],
        hosts: Iterable[torch.Tensor],
        after: object,
        *,
        to_host: bool,
    ) -> bool:
        """Like `start`, but waits, and returns whether the copy succeeded."""
        done, outcome = threading.Event(), []

        def on_done(ok: bool) -> None:
            outcome.append(ok)
            done.set()

        self.start(chunks, hosts, after, on_done, to_host=to_host)
        done.wait()
        return outcome[0]

    def close(self) -> None:
        for lane in self._lanes.values():
            lane.close()
        self._tables = {}

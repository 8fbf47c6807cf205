"""Views a group's KV tensors, whatever their layout and dtype, as one table of equal rows.

A block is then a list of row numbers, and one indexing call gathers any blocks of all layers.
In host memory a chunk is its blocks in order, a block is its layers in order, and a layer's page
keeps the order that it has on the device.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

MAX_ROW_BYTES = 4 << 20
# The values are never interpreted. Indexing copies wide elements fastest.
_CARRIERS = {16: torch.complex128, 8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}


class _Run(NamedTuple):
    """Contiguous bytes of block 0, and the distance to the same bytes of block 1."""

    address: int
    num_bytes: int
    stride: int


def _page_runs(layer: torch.Tensor) -> Iterator[_Run]:
    size = layer.element_size()
    dims = sorted((layer.stride(d) * size, layer.size(d)) for d in range(1, layer.dim()))
    dims = [(stride, length) for stride, length in dims if length > 1]
    run_bytes = size
    while dims and dims[0][0] == run_bytes:
        run_bytes *= dims.pop(0)[1]
    steps = [range(0, stride * length, stride) for stride, length in reversed(dims)]
    for offsets in itertools.product(*steps):
        yield _Run(layer.data_ptr() + sum(offsets), run_bytes, layer.stride(0) * size)


def _joined(runs: Iterator[_Run]) -> list[_Run]:
    joined = [next(runs)]
    for run in runs:
        last = joined[-1]
        if (run.address, run.stride) == (last.address + last.num_bytes, last.stride):
            joined[-1] = last._replace(num_bytes=last.num_bytes + run.num_bytes)
        else:
            joined.append(run)
    return joined


class RowTable:
    def __init__(self, layers: Sequence[torch.Tensor]) -> None:
        """Each layer is a view, with any strides, whose first dimension is the block id."""
        self._layers = layers  # `rows` does not own the memory.
        self.num_blocks = len(layers[0])
        assert all(len(layer) == self.num_blocks for layer in layers)
        assert all(layer.device == layers[0].device for layer in layers)
        runs = _joined(run for layer in layers for run in _page_runs(layer))
        self.block_bytes = sum(run.num_bytes for run in runs)

        common = math.gcd(*(run.num_bytes for run in runs))
        splits = itertools.count(-(-common // MAX_ROW_BYTES))
        self.row_bytes = next(common // n for n in splits if common % n == 0)
        rows = [
            (run.address + offset, run.stride)
            for run in runs
            for offset in range(0, run.num_bytes, self.row_bytes)
        ]
        addresses, strides = np.array(rows, dtype=np.int64).T
        base = int(addresses.min())
        # A row starts every `pitch` bytes, so rows may overlap. Those in use never do.
        pitch = math.gcd(self.row_bytes, *(addresses - base).tolist(), *strides.tolist())
        self._first_rows, self._row_strides = (addresses - base) // pitch, strides // pitch
        self._rows_to_next = self.row_bytes // pitch

        # Layers may be separate allocations. The table spans them, and the gaps are never touched.
        num_rows = int((self._first_rows + (self.num_blocks - 1) * self._row_strides).max()) + 1
        device = layers[0].device
        span = torch._C._construct_storage_from_data_pointer(
            base, device, (num_rows - 1) * pitch + self.row_bytes
        )
        size = math.gcd(16, base, pitch)
        self.rows = torch.empty(0, dtype=_CARRIERS[size], device=device).set_(
            span, 0, (num_rows, self.row_bytes // size), (pitch // size, 1)
        )

    def describe(self) -> list[object]:
        """Everything about the tensors that decides the order of a chunk's bytes."""
        return [
            (
                str(layer.dtype),
                layer.shape[1:],
                sorted((d for d in range(1, layer.dim()) if layer.size(d) > 1), key=layer.stride),
            )
            for layer in self._layers
        ]

    def row_numbers(self, block_ids: Sequence[int]) -> NDArray[np.int64]:
        # On a GPU, a row out of range would be a fatal error or a write to other tensors.
        if not 0 <= min(block_ids) <= max(block_ids) < self.num_blocks:
            raise IndexError(f"Block ids must be below {self.num_blocks}.")
        ids = np.asarray(block_ids, dtype=np.int64)[:, None]
        numbers: NDArray[np.int64] = (ids * self._row_strides + self._first_rows).ravel()
        return numbers

    def as_rows(self, memory: torch.Tensor) -> torch.Tensor:
        """Views contiguous bytes in the table's row shape."""
        return memory.view(self.rows.dtype).view(-1, self.rows.size(1))

    def contiguous(self, numbers: NDArray[np.int64]) -> torch.Tensor | None:
        """Returns the rows as one view, if they follow each other in memory."""
        first, step = int(numbers[0]), self._rows_to_next
        stop = first + len(numbers) * step
        if numbers[-1] == stop - step and (np.diff(numbers) == step).all():
            return self.rows[first:stop:step]
        return None

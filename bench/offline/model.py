"""Stands in for a model: writes KV that depends on the whole prefix, and checks what it reads.

A token's KV is a row of realistic values, picked by a hash of the weights, the adapter, the layer,
the shard and every token up to it. So a block from anywhere else shows as wrong bytes.
"""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from vllm.v1.core.kv_cache_utils import resolve_dcp_kv_block_size
from vllm.v1.core.single_type_kv_cache_manager import DFlashSlidingWindowManager, MambaManager
from vllm.v1.kv_cache_interface import KVCacheConfig, group_kernel_blocks

Hashes = NDArray[np.int64]
_NUM_ROWS = 1021
_PIECE_BYTES = 2 << 20
"""Temporaries of this size stay in cache, and take no page faults."""


class WrongKV(AssertionError):
    pass


def _mix(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    values = (values ^ (values >> np.uint64(31))) * np.uint64(0x9E3779B97F4A7C15)
    return values ^ (values >> np.uint64(29))


def prefix_hashes(tokens: Sequence[int], start: int, previous: int) -> Hashes:
    """One hash per token from position `start` on, given that of the token before, or a seed."""
    positions = np.arange(start, start + len(tokens), dtype=np.uint64)
    terms = _mix(_mix(np.asarray(tokens, dtype=np.uint64) + np.uint64(1)) + positions)
    return (np.cumsum(terms) + np.uint64(previous) & np.uint64(2**62 - 1)).astype(np.int64)


@cache
def _rows(num_heads: int, num_bytes: int, device: torch.device) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(_NUM_ROWS, num_heads, num_bytes // 2, generator=generator)
    return _widened(values.to(device, torch.bfloat16))


def _widened(values: torch.Tensor) -> torch.Tensor:
    """Views the last dimension as integers, which compare by their bytes and copy fast."""
    raw = values.view(torch.uint8)
    return raw.view(torch.int64) if raw.size(-1) % 8 == 0 else raw


def _fastest(values: torch.Tensor) -> Any:
    """On the CPU, NumPy indexes whole rows at a time, and starts no threads that go on spinning."""
    return values.numpy() if values.is_cpu else values


@dataclass
class Work:
    """One request's part in one step."""

    tables: Sequence[Sequence[int]]
    hashes: Hashes
    tokens: range
    reads_prefix: bool


@dataclass
class _Layer:
    group_id: int
    pages: torch.Tensor
    """[kernel block, token, head, content]"""
    rows: torch.Tensor
    salt: int


class StandInModel:
    """One rank's share. Every method enqueues device work only, and never waits for it."""

    def __init__(
        self,
        cache: KVCacheConfig,
        tensors: Mapping[str, torch.Tensor],
        shard: int,
        context_rank: int = 0,
        num_context_ranks: int = 1,
    ) -> None:
        self._groups, self._num_blocks = cache.kv_cache_groups, cache.num_blocks
        self._context_rank, self._num_context_ranks = context_rank, num_context_ranks
        self.layers = [
            _Layer(
                group_id,
                _widened(tensors[name]).transpose(1, 2),
                _rows(tensors[name].size(1), tensors[name][0, 0, 0].nbytes, tensors[name].device),
                zlib.crc32(f"{name}/{shard}".encode()),
            )
            for group_id, group in enumerate(self._groups)
            for name in group.layer_names
        ]
        self._is_wrong = False

    def _locate(self, layer: _Layer, work: Work, tokens: range) -> Iterator[tuple[Any, Any]]:
        """Yields where the tokens' KV lies in the layer, and what it should be."""
        group = self._groups[layer.group_id]
        ranks = self._num_context_ranks if group.dcp_sharded else 1
        positions = np.arange(tokens.start, tokens.stop)
        if group.manager_cls is MambaManager:
            positions = positions[-1:]
        positions = positions[positions % ranks == self._context_rank % ranks]
        table = np.asarray(work.tables[layer.group_id], dtype=np.int64)
        if group.manager_cls is DFlashSlidingWindowManager:  # It backs only what a draft reads.
            positions = positions[table[positions // group.block_size] != 0]
        index, offset = np.divmod(positions, resolve_dcp_kv_block_size(group, ranks))
        ratio, num_states = len(layer.pages) // self._num_blocks, layer.pages.size(1)
        part, state = np.divmod(offset // ranks % (ratio * num_states), num_states)
        block_ids = table[index]
        assert block_ids.all(), "A token that is needed lies in the null block."
        picks = (work.hashes[positions] + layer.salt) % _NUM_ROWS
        where = torch.from_numpy(np.stack([block_ids * ratio + part, state, picks]))
        piece_tokens = max(1, _PIECE_BYTES // layer.rows[0].nbytes)
        for piece in map(_fastest, where.to(layer.pages.device).split(piece_tokens, dim=1)):
            yield (piece[0], piece[1]), _fastest(layer.rows)[piece[2]]

    def forward(self, layers: slice, batch: Sequence[Work]) -> None:
        for layer in self.layers[layers]:
            # State is read and then replaced. Attention reads what this very step has written.
            is_recurrent = self._groups[layer.group_id].manager_cls is MambaManager
            passes = (self._check, self._write) if is_recurrent else (self._write, self._check)
            for run in passes:
                for work in batch:
                    run(layer, work)

    def _write(self, layer: _Layer, work: Work) -> None:
        for where, values in self._locate(layer, work, work.tokens):
            _fastest(layer.pages)[where] = values

    def _check(self, layer: _Layer, work: Work) -> None:
        if work.reads_prefix and (stop := work.tokens.start):
            group = self._groups[layer.group_id]
            start = max(0, stop - (group.sliding_window_reach or stop))
            if span := getattr(group.manager_config.params, "attention_chunk_size", 0):
                start = stop // span * span
            for where, values in self._locate(layer, work, range(start, stop)):
                self._is_wrong |= (_fastest(layer.pages)[where] != values).any()

    def prepare_blocks(self, zeroed: Sequence[int], copies: Sequence[Sequence[int]]) -> None:
        for layer in self.layers:
            blocks = group_kernel_blocks(layer.pages, self._num_blocks)
            blocks[list(zeroed)] = 0
        for layer in self.layers:
            blocks = group_kernel_blocks(layer.pages, self._num_blocks)
            for source, target in copies:
                blocks[target] = blocks[source]

    def raise_if_wrong(self) -> None:
        if self._is_wrong:
            raise WrongKV("A forward pass read KV that is not its prefix's.")

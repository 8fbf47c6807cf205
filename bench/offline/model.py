"""Stands in for a model: writes KV that depends on the whole prefix, and checks what it reads.

A token's KV is a row of realistic values, picked by a hash of the weights, the adapter, the layer,
the shard and every token up to it. So a block from anywhere else shows as wrong bytes.
"""

import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import Any, NamedTuple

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


class _Tokens(NamedTuple):
    block_ids: NDArray[np.int64]
    offsets: NDArray[np.int64]
    """Within this rank's share of the block."""
    hashes: Hashes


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

    def _locate(self, group_id: int, spans: Sequence[tuple[Work, range]]) -> _Tokens:
        """Finds the whole batch's tokens at once, since a call costs more than a short request."""
        group = self._groups[group_id]
        ranks = self._num_context_ranks if group.dcp_sharded else 1
        if group.manager_cls is MambaManager:
            spans = [(work, span[-1:]) for work, span in spans]
        lengths, stops = np.array([(len(span), span.stop) for _, span in spans]).T
        owners = np.arange(len(spans)).repeat(lengths)
        positions = np.arange(len(owners)) + (stops - lengths.cumsum())[owners]
        hashes = np.concatenate([work.hashes[span.start : span.stop] for work, span in spans])
        index, offsets = np.divmod(positions, resolve_dcp_kv_block_size(group, ranks))
        # Padded with the null block, so that no token finds a block in another request's table.
        tables = np.zeros((len(spans), index.max(initial=0) + 1), dtype=np.int64)
        for row, (work, _) in zip(tables, spans, strict=True):
            table = work.tables[group_id][: len(row)]
            row[: len(table)] = table
        block_ids = tables[owners, index]
        is_here = positions % ranks == self._context_rank % ranks
        if group.manager_cls is DFlashSlidingWindowManager:  # It backs only what a draft reads.
            is_here &= block_ids != 0
        assert block_ids[is_here].all(), "A token that is needed lies in the null block."
        return _Tokens(block_ids[is_here], offsets[is_here] // ranks, hashes[is_here])

    def _pieces(self, layer: _Layer, tokens: _Tokens) -> Iterator[tuple[Any, Any]]:
        """Yields where the tokens' KV lies in the layer, and what it should be."""
        rows, (num_pages, num_states, *_) = _fastest(layer.rows), layer.pages.shape
        ratio = num_pages // self._num_blocks
        part, state = np.divmod(tokens.offsets % (ratio * num_states), num_states)
        picks = (tokens.hashes + layer.salt) % _NUM_ROWS
        where: Any = np.array([tokens.block_ids * ratio + part, state, picks])
        if not layer.pages.is_cpu:
            where = torch.from_numpy(where).to(layer.pages.device)
        piece_tokens = max(1, _PIECE_BYTES * _NUM_ROWS // rows.nbytes)
        for start in range(0, len(picks), piece_tokens):
            piece = where[:, start : start + piece_tokens]
            yield (piece[0], piece[1]), rows[piece[2]]

    def _prefix(self, group_id: int, stop: int) -> range:
        """The earlier tokens that the one at `stop` reads."""
        group = self._groups[group_id]
        if span := getattr(group.manager_config.params, "attention_chunk_size", 0):
            return range(stop // span * span, stop)
        return range(max(0, stop - (group.sliding_window_reach or stop)), stop)

    def forward(self, layers: slice, batch: Sequence[Work]) -> None:
        starts = [(work, work.tokens.start) for work in batch if work.reads_prefix]
        for group_id, members in groupby(self.layers[layers], lambda layer: layer.group_id):
            passes = [(self._write, self._locate(group_id, [(w, w.tokens) for w in batch]))]
            if reads := [(work, self._prefix(group_id, start)) for work, start in starts if start]:
                passes.append((self._check, self._locate(group_id, reads)))
            # State is read and then replaced. Attention reads what this very step has written.
            if self._groups[group_id].manager_cls is MambaManager:
                passes.reverse()
            for layer in members:
                for run, tokens in passes:
                    run(layer, tokens)

    def _write(self, layer: _Layer, tokens: _Tokens) -> None:
        for where, values in self._pieces(layer, tokens):
            _fastest(layer.pages)[where] = values

    def _check(self, layer: _Layer, tokens: _Tokens) -> None:
        for where, values in self._pieces(layer, tokens):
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

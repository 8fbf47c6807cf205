"""Mamba2 and MLA kernels in plain torch, under the names and signatures of vLLM's compiled ones.

Each writes its results in place. None handles draft tokens.
"""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus


def _advance(state: Tensor, x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """Takes a [heads, dim, state] tensor past one token, and returns that token's output."""
    b, c = (t.repeat_interleave(len(x) // len(t), dim=0)[:, None] for t in (b, c))
    state.copy_(state * torch.exp(dt * a) + dt * x[..., None] * b)
    return (state * c).sum(-1)


def mamba_chunk_scan_fwd_cpu(
    out: Tensor,
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor,
    z: None,
    query_starts: Tensor,
    chunk_states: Tensor | None,
    chunk_starts: Tensor | None,
) -> None:
    assert z is None
    chunk_ends = [] if chunk_starts is None else chunk_starts.tolist()[1:]
    for state, (start, end) in zip(states, pairwise(query_starts.tolist()), strict=True):
        for t in range(start, end):
            y = _advance(state, x[t], dt[t, :, None, None], a[:, None, None], b[t], c[t])
            out[t] = y + d[:, None] * x[t]
            if chunk_states is not None and t + 1 in chunk_ends:
                chunk_states[chunk_ends.index(t + 1)] = state


def selective_state_update_cpu(
    states: Tensor,
    x: Tensor,
    dt: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor,
    z: None,
    dt_bias: Tensor,
    dt_softplus: bool,
    sources: Tensor,
    targets: Tensor | None,
    null_block_id: int,
    out: Tensor,
    num_accepted_tokens: None,
    query_starts: Tensor | None,
) -> None:
    assert z is None
    assert num_accepted_tokens is None
    dt = softplus(dt + dt_bias) if dt_softplus else dt + dt_bias
    targets = sources if targets is None else targets
    for row, source in enumerate(sources.flatten().tolist()):
        if source != null_block_id:
            state = states[source].clone()
            out[row] = _advance(state, x[row], dt[row, ..., None], a, b[row], c[row]) + d * x[row]
            states[targets.flatten()[row]] = state


def causal_conv1d_update_cpu_vec(
    x: Tensor,
    states: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    block_ids: Tensor,
    query_starts: Tensor | None,
    null_block_id: int,
) -> Tensor:
    block_ids = block_ids.flatten().long()
    window = torch.cat([states[block_ids], x[..., None]], dim=-1)
    live = block_ids != null_block_id
    states[block_ids[live]] = window[live, :, 1:]
    out = (window * weight).sum(-1) + (0 if bias is None else bias)
    return silu(out) if activation else out


def mla_decode_kvcache(
    out: Tensor, query: Tensor, cache: Tensor, scale: float, block_table: Tensor, seq_lens: Tensor
) -> None:
    for row, seq_len in enumerate(seq_lens.tolist()):
        latents = cache[block_table[row].long()].flatten(0, -2)[:seq_len]
        out[row] = torch.softmax(scale * query[row] @ latents.T, -1) @ latents[:, : out.shape[-1]]


KERNELS = (
    mamba_chunk_scan_fwd_cpu,
    selective_state_update_cpu,
    causal_conv1d_update_cpu_vec,
    mla_decode_kvcache,
)

"""Mamba2, MLA and gpt-oss kernels in plain torch, named and called as vLLM's compiled ones are.

None handles draft tokens.
"""

from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import linear, silu, softplus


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


def prepack_moe_weight(weight: Tensor, out: Tensor, isa: str) -> None:
    out.copy_(weight)


def cpu_fused_moe(
    out: Tensor,
    x: Tensor,
    w13: Tensor,
    w2: Tensor,
    w13_bias: Tensor,
    w2_bias: Tensor,
    shares: Tensor,
    expert_ids: Tensor,
    skip_shares: bool,
    activation: str,
    isa: str,
) -> None:
    assert (activation, skip_shares) == ("swigluoai", False), "only gpt-oss's experts are written"
    total = torch.zeros_like(x)
    for expert in range(len(w13)):
        rows, choices = (expert_ids == expert).nonzero(as_tuple=True)
        both = linear(x[rows], w13[expert], w13_bias[expert]).clamp(max=7)
        gate, up = both[:, ::2], both[:, 1::2].clamp(min=-7)
        y = linear((up + 1) * gate * torch.sigmoid(1.702 * gate), w2[expert], w2_bias[expert])
        total[rows] += shares[rows, choices, None] * y
    out.copy_(total)


KERNELS = (
    mamba_chunk_scan_fwd_cpu,
    selective_state_update_cpu,
    causal_conv1d_update_cpu_vec,
    mla_decode_kvcache,
    prepack_moe_weight,
    cpu_fused_moe,
)

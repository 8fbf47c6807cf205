"""Reads vLLM's description of its KV cache, and refuses one that cannot be served correctly."""

from collections.abc import Mapping

import torch
from vllm.config import VllmConfig
from vllm.v1.core import single_type_kv_cache_manager as managers
from vllm.v1.core.kv_cache_utils import resolve_dcp_kv_block_size, resolve_kv_cache_block_sizes
from vllm.v1.kv_cache_interface import KVCacheConfig, KVCacheGroup, group_kernel_blocks
from vllm.v1.kv_cache_layout import KVCacheLayout

from kvferry.connectors.records import Geometry, Group
from kvferry.tiers.settings import ConfigError


def _refuse(reason: str, fix: str = "") -> ConfigError:
    fix = f"{fix}, or start" if fix else "Start"
    return ConfigError(f"kvferry cannot serve this engine: {reason}. {fix} it without kvferry.")


def read_geometry(config: VllmConfig, cache: KVCacheConfig, chunk_tokens: int) -> Geometry:
    if not cache.kv_cache_groups:
        raise _refuse("the model has no KV cache")
    if cache.kv_cache_layout not in KVCacheLayout.__members__:
        raise _refuse(f"the KV cache layout {cache.kv_cache_layout} is unknown")
    if config.model_config.is_diffusion:
        raise _refuse("a diffusion model rewrites KV that it has already computed")
    if cache.hisparse_host_num_blocks is not None:
        raise _refuse("HiSparse keeps its own host copy of the cache", "Turn HiSparse off")
    groups = {
        group_id: _read_group(config, group) for group_id, group in enumerate(cache.kv_cache_groups)
    }
    align_tokens, hash_tokens = resolve_kv_cache_block_sizes(cache, config)
    if any(group.recurrent for group in groups.values()):
        # vLLM offers recurrent state at only a few block boundaries. Each must end a chunk.
        chunk_tokens = align_tokens
    chunk_tokens = max(1, round(chunk_tokens / align_tokens)) * align_tokens
    return Geometry(groups, hash_tokens, align_tokens, chunk_tokens)


def _read_group(config: VllmConfig, group: KVCacheGroup) -> Group:
    manager, params = group.manager_cls, group.manager_config.params
    dcp = config.parallel_config.decode_context_parallel_size
    block_tokens = resolve_dcp_kv_block_size(group, dcp)
    plain = group.prefix_cacheable and group.enable_kv_transfer
    plain &= all(spec.has_layer_views for spec in group.kv_cache_specs.values())
    # Exact classes: a subclass keeps or frees blocks by rules of its own.
    if plain and manager is managers.FullAttentionManager:
        return Group(block_tokens)
    layers = ", ".join(group.layer_names[:1])
    raise _refuse(f"layers such as {layers} use {manager.__name__}, which is not supported")


def stage_block_bytes(cache: KVCacheConfig) -> list[dict[int, int]]:
    """For each pipeline stage, the size of each group's block on one rank."""
    return [
        {
            group_id: sum(spec.unpadded_page_size_bytes for spec in group.kv_cache_specs.values())
            for group_id, group in enumerate(cache.stage_groups(stage.layers))
        }
        for stage in cache.pipeline_stages
    ]


def group_layers(
    cache: KVCacheConfig, tensors: Mapping[str, torch.Tensor]
) -> dict[int, list[torch.Tensor]]:
    """Returns this rank's tensors by group, indexed by the scheduler's block ids."""
    layers: dict[int, list[torch.Tensor]] = {}
    # The global groups leave out the aliases that the worker adds for KV-sharing layers.
    for group_id, group in enumerate(cache.stage_groups(tensors)):
        layers[group_id] = []
        for name, spec in group.kv_cache_specs.items():
            layer = group_kernel_blocks(tensors[name], cache.num_blocks)
            if layer[0].numel() * layer.element_size() != spec.unpadded_page_size_bytes:
                shape = tuple(tensors[name].shape)
                raise _refuse(f"the KV tensor of {name}, {shape}, does not match its cache spec")
            layers[group_id].append(layer)
    return layers

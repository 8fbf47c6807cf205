"""Builds each half from vLLM's configuration."""

import logging

import torch
from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvferry.connectors.config import Config
from kvferry.connectors.interface import BlockPool
from kvferry.connectors.sizing import Host, Placement, count_slots
from kvferry.connectors.vllm.cache import group_layers, read_geometry, stage_block_bytes
from kvferry.connectors.vllm.fingerprint import find_namespace
from kvferry.scheduler_side.policy import LRU
from kvferry.scheduler_side.scheduler import Scheduler
from kvferry.tiers.directory import Directory
from kvferry.tiers.interface import aligned
from kvferry.tiers.settings import ConfigError, format_size
from kvferry.worker_side.streams import device_of
from kvferry.worker_side.tier_channel import staging_bytes
from kvferry.worker_side.worker import Worker

logger = logging.getLogger(__name__)


class Wiring:
    """Constructing it checks everything that can be checked without opening anything."""

    def __init__(self, vllm_config: VllmConfig, cache: KVCacheConfig, config: Config) -> None:
        self._vllm_config, self._cache, self._config = vllm_config, cache, config
        self._parallel = parallel = vllm_config.parallel_config
        self.geometry = read_geometry(vllm_config, cache, config.chunk_tokens)
        for url in config.urls:
            if url.tier_class().host_local and parallel.nnodes_within_dp > 1:
                raise ConfigError(
                    f"Tier {url} is local to one host, but this engine's ranks span "
                    f"{parallel.nnodes_within_dp} hosts. Use a Redis tier instead."
                )
        stages = [self.geometry.slot_bytes(sizes) for sizes in stage_block_bytes(cache)]
        ranks_per_stage = parallel.world_size // len(stages)
        self._slot_bytes = ranks_per_stage * sum(map(aligned, stages))
        staging = ranks_per_stage * len(config.tiers) * sum(map(staging_bytes, stages))
        num_host_ranks = parallel.local_world_size * max(1, parallel.data_parallel_size_local)
        placement = Placement(parallel.world_size, num_host_ranks)
        self._num_slots = count_slots(
            config.cpu_size, self._slot_bytes, staging, placement, Host.inspect()
        )

    def worker(self, tensors: dict[str, torch.Tensor]) -> Worker:
        return Worker(
            self.geometry,
            group_layers(self._cache, tensors),
            device_of(next(iter(tensors.values()), torch.empty(0))),
            num_slots=self._num_slots,
            rank=self._parallel.rank % self._parallel.world_size,
            tiers=self._config.open_tiers(),
            load_timeout_s=self._config.load_timeout_s,
            model=str(self._vllm_config.model_config.served_model_name),
        )

    def scheduler(self, blocks: BlockPool) -> tuple[Scheduler, Directory]:
        config, namespace = self._config, ""
        if config.tiers:
            namespace = find_namespace(self._vllm_config, self._cache, self.geometry)
        tiers = list(zip(map(str, config.urls), config.open_tiers(), strict=True))
        directory = Directory(tiers, config.lookup_timeout_s)
        num_tokens = self._num_slots // len(self.geometry.groups) * self.geometry.chunk_tokens
        logger.info(
            "kvferry keeps KV in CPU memory (%s, %s tokens)%s.",
            format_size(self._num_slots * self._slot_bytes),
            f"{num_tokens:,}",
            "".join(f", {name}" for name, _ in tiers),
        )
        scheduler = Scheduler(
            self.geometry,
            blocks,
            LRU(),
            directory,
            num_ranks=self._parallel.world_size,
            namespace=namespace,
            lookup_timeout_s=config.lookup_timeout_s,
        )
        return scheduler, directory

"""Names everything about an engine that shapes its KV bytes. Equal engines share chunks.

A worker adds its rank and the layout of its tensors, and a request adds its hashes and scope.
"""

import hashlib
import json
import logging
import os
import secrets
from concurrent.futures import Future
from importlib.metadata import version
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from vllm.config import LoadConfig, ModelConfig, VllmConfig
from vllm.config.utils import normalize_value
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.platforms import current_platform
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core.kv_cache_utils import resolve_none_hash_seed
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvferry.connectors.background import in_background
from kvferry.connectors.file_digests import Unidentified, digest_files, last_change_ns, stamp_files
from kvferry.connectors.records import Geometry
from kvferry.tiers.settings import ConfigError

logger = logging.getLogger(__name__)

_FILE_FORMATS = {
    *("auto", "hf", "mistral", "pt", "safetensors", "sharded_state"),
    *("fastsafetensors", "instanttensor", "runai_streamer", "runai_streamer_sharded"),
}
_MODEL_FIELDS = (
    *("dtype", "quantization", "quantization_config", "disable_sliding_window"),
    *("model_impl", "model_class_overrides", "runner_type", "convert_type"),
)
_MULTIMODAL_FIELDS = (
    *("mm_processor_kwargs", "media_io_kwargs", "mm_hasher_algorithm", "mm_encoder_attn_dtype"),
    *("video_pruning_rate", "video_pruning_method", "mm_device_do_normalize"),
)
_CACHE_FIELDS = (
    *("cache_dtype", "kv_cache_dtype_skip_layers", "sliding_window_cache_dtype"),
    *("mamba_cache_dtype", "mamba_ssm_cache_dtype", "kv_sharing_fast_prefill"),
)
_PARALLEL_FIELDS = (
    *("tensor_parallel_size", "pipeline_parallel_size", "cp_kv_cache_interleave_size"),
    *("decode_context_parallel_size", "prefill_context_parallel_size"),
)
_DRAFT_FIELDS = ("method", "kv_cache_dtype", "draft_tensor_parallel_size", "attention_backend")

_weight_digests: dict[str, Future[list[str]]] = {}


def started_ns(config: VllmConfig) -> int:
    """A moment before any weights were loaded: vLLM's instance id is its config's birth time."""
    born = config.instance_id.partition("_")[0]  # Ray adds the data-parallel rank.
    return int(born) if born.isdigit() else 0


def start_hashing_weights(config: VllmConfig) -> Future[list[str]]:
    if config.instance_id not in _weight_digests:
        _weight_digests[config.instance_id] = in_background(lambda: _digest_weights(config))
    return _weight_digests[config.instance_id]


def _models(config: VllmConfig) -> list[tuple[ModelConfig, LoadConfig]]:
    models = [(config.model_config, config.load_config)]
    draft = config.speculative_config
    if draft and draft.draft_model_config and draft.draft_model_config is not config.model_config:
        models.append((draft.draft_model_config, draft.draft_load_config or config.load_config))
    return models


def _digest_weights(config: VllmConfig) -> list[str]:
    if config.weight_transfer_config is not None:
        raise Unidentified("this engine is set up to receive new weights")
    return [_digest_model(model, load, started_ns(config)) for model, load in _models(config)]


def cached_snapshot(repo_id: str, revision: str | None = None, cache_dir: str | None = None) -> str:
    # vLLM downloads only some of a repository's files, so none may be required.
    return snapshot_download(
        repo_id, revision=revision, cache_dir=cache_dir, allow_patterns=[], local_files_only=True
    )


def _digest_model(model: ModelConfig, load: LoadConfig, not_after_ns: int) -> str:
    if str(load.load_format).lower() not in _FILE_FORMATS:
        raise Unidentified(f"load_format={load.load_format} does not read local weight files")
    source = model.model_weights or model.model
    is_local = os.path.isdir(source)
    if not is_local:
        # The commit that vLLM resolved. A snapshot's files never change.
        revision = getattr(model.hf_config, "_commit_hash", None) or model.revision
        source = cached_snapshot(source, revision, load.download_dir)
    directory = Path(source).absolute()
    files = _weight_files(directory)
    # Remote code decides what the weights mean.
    files += directory.glob("*.py") if model.trust_remote_code else ()
    # vLLM hashes raw media, and these say how they become the model's input.
    files += directory.glob("*processor_config.json") if model.multimodal_config else ()
    stamps = stamp_files(files)
    if is_local and last_change_ns(directory, stamps) > not_after_ns:
        raise Unidentified(f"files in {directory} changed after the engine began to start")
    return digest_files(directory, stamps)


def _weight_files(directory: Path) -> list[Path]:
    """Every file that any loader might read: too many cost a miss, too few the wrong KV."""
    files = [
        path
        for suffix in ("safetensors", "bin", "pt")
        for path in directory.rglob(f"*.{suffix}")
        if not any(part.startswith(".") for part in path.relative_to(directory).parts)
    ]
    if not files:
        raise Unidentified(f"{directory} holds no weight files")
    return files


def _pick(source: object, names: tuple[str, ...]) -> object:
    return source and {name: normalize_value(getattr(source, name)) for name in names}


def _without_provenance(value: Any) -> Any:
    if not isinstance(value, dict):
        return value
    ignored = ("_name_or_path", "name_or_path", "_commit_hash", "transformers_version")
    return {str(k): _without_provenance(v) for k, v in value.items() if k not in ignored}


def _describe_model(model: ModelConfig) -> object:
    hf_config = _without_provenance(model.hf_config.to_dict())
    # LongRoPE picks its frequencies by the configured length.
    length = model.max_model_len if "longrope" in json.dumps(hf_config, default=str) else None
    multimodal = _pick(model.multimodal_config, _MULTIMODAL_FIELDS)
    return [hf_config, length, _pick(model, _MODEL_FIELDS), multimodal]


def describe_kernels(config: VllmConfig) -> str:
    """What writes a worker's KV. Equal shapes can hold other encodings on other hardware."""
    layers = config.compilation_config.static_forward_context.values()
    kernels = {
        (layer.get_attn_backend().__qualname__, str(getattr(layer, "isa", "")))
        for layer in layers
        if isinstance(layer, AttentionLayerBase)
    }
    return repr((current_platform.device_name, current_platform.fp8_dtype(), sorted(kernels)))


def _hash_seed_digest(config: VllmConfig) -> str:
    algorithm = config.cache_config.prefix_caching_hash_algo
    seeds = {resolve_none_hash_seed(get_hash_fn_by_name(algorithm)) for _ in range(2)}
    if len(seeds) > 1:
        raise ConfigError(
            f"--prefix-caching-hash-algo={algorithm} has a new seed in every process, so 'tiers' "
            "would never hit. Use sha256, or give all engines the same PYTHONHASHSEED."
        )
    return hashlib.sha256(f"{algorithm}/{seeds.pop()}".encode()).hexdigest()[:16]


def find_namespace(config: VllmConfig, cache: KVCacheConfig, geometry: Geometry) -> str:
    """Waits for the weights' digest, and returns the namespace of this engine's stored chunks."""
    seed = _hash_seed_digest(config)
    try:
        facts = {
            "vllm": version("vllm").partition("+")[0],
            "weights": start_hashing_weights(config).result(),
            "models": [_describe_model(model) for model, _ in _models(config)],
            "loader": normalize_value(config.load_config.ignore_patterns),
            "draft": _pick(config.speculative_config, _DRAFT_FIELDS),
            "cache": _pick(config.cache_config, _CACHE_FIELDS),
            "layout": cache.kv_cache_layout,
            "groups": [repr(group.kv_cache_specs) for group in cache.kv_cache_groups],
            "stages": [sorted(stage.layers) for stage in cache.pipeline_stages],
            "geometry": normalize_value(geometry),
            "parallel": _pick(config.parallel_config, _PARALLEL_FIELDS),
            "hashes": [seed, config.num_hash_lookahead_tokens],
        }
        text = json.dumps(facts, sort_keys=True, default=str)
    except (Unidentified, OSError, TypeError, ValueError) as reason:
        logger.warning("This engine's stored KV is private to it, because %s.", reason)
        return secrets.token_hex(8)
    namespace = hashlib.sha256(text.encode()).hexdigest()[:16]
    logger.info("Stored KV is shared under fingerprint %s (hash seed digest %s).", namespace, seed)
    return namespace

"""How many bytes of KV a token takes, from a model's Hugging Face configuration alone."""

import json
from pathlib import Path
from typing import Any

from kvferry.connectors.config import Config

_VALUE_BYTES = 2
_INSTEAD = "Give --token-size instead: the bytes in the engine's start-up log, over its tokens."


def token_bytes(model: str) -> int:
    """Takes a config.json, its directory, or a name on the Hub. Assumes 16-bit KV."""
    path = Path(model.strip()).expanduser()
    try:
        if (
            not path.exists()
            and not model.strip().startswith((".", "/", "~"))
            and path.suffix != ".json"
        ):
            from huggingface_hub import hf_hub_download

            path = Path(hf_hub_download(model.strip(), "config.json"))
        config = json.loads((path / "config.json" if path.is_dir() else path).read_bytes())
    except (OSError, ValueError) as error:
        reason = str(error).strip().splitlines()[0]
        raise ValueError(f"Cannot read the config.json of {model!r}: {reason}") from None
    try:
        return round(_count_values(config.get("text_config", config)) * _VALUE_BYTES)
    except (AttributeError, LookupError, TypeError, ZeroDivisionError):
        raise ValueError(f"{model!r} is not a model of attention layers only. {_INSTEAD}") from None


def _count_values(config: dict[str, Any]) -> float:
    if any(name.startswith(("mamba", "linear_", "hybrid_", "ssm_")) for name in config):
        raise LookupError
    if config.get("kv_lora_rank"):
        per_layer = config["kv_lora_rank"] + config["qk_rope_head_dim"]
    else:
        num_heads = config["num_attention_heads"]
        head_values = config.get("head_dim") or config["hidden_size"] // num_heads
        per_layer = 2 * (config.get("num_key_value_heads") or num_heads) * head_values
    # Of each chunk, a sliding layer keeps only its window.
    chunk_tokens = Config().chunk_tokens
    window_share = min(1, (config.get("sliding_window") or chunk_tokens) / chunk_tokens)
    shares = {"full_attention": 1, "chunked_attention": 1, "sliding_attention": window_share}
    kinds = config.get("layer_types") or ["full_attention"] * config["num_hidden_layers"]
    return float(per_layer * sum(shares[kind] for kind in kinds))

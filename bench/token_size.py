"""How many bytes of KV a token takes, from a model's Hugging Face configuration alone."""

import json
from pathlib import Path
from types import SimpleNamespace

from kvferry.bench.model_config import read_attention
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
        text_config = SimpleNamespace(**config.get("text_config", config))
        return round(_count_values(text_config) * _VALUE_BYTES)
    except (AttributeError, LookupError, TypeError, ZeroDivisionError):
        raise ValueError(f"{model!r} has other than uniform attention layers. {_INSTEAD}") from None


def _count_values(config: SimpleNamespace) -> float:
    attention = read_attention(config, ("full_attention", "chunked_attention", "sliding_attention"))
    # Of each chunk, a sliding layer keeps only its window.
    chunk_tokens = Config().chunk_tokens
    window_share = min(1, (attention.window_tokens or chunk_tokens) / chunk_tokens)
    num_layers = attention.kinds.total() - (1 - window_share) * attention.kinds["sliding_attention"]
    return num_layers * attention.num_heads * attention.num_values

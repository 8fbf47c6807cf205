"""KV cache shapes to benchmark, and tensors of those shapes. Needs neither vLLM nor weights."""

import os
from collections import Counter
from dataclasses import dataclass

import torch

LAYOUTS = ("LBNHC", "LBHNC", "LHBNC", "BLHNC", "BLNHC", "BHLNC")
"""vLLM's memory orders of layer, block, head, token (N) and content. The first is its default."""


@dataclass(frozen=True)
class Layers:
    count: int
    num_heads: int
    num_values: int
    """Per head and token, K and V together. For recurrent layers, per head of the state."""
    window_tokens: int | None = None
    recurrent: bool = False


@dataclass(frozen=True)
class Shape:
    """What one rank holds."""

    layers: tuple[Layers, ...]
    dtype: torch.dtype = torch.bfloat16
    block_tokens: int = 16
    replicated: bool = False
    """Whether all tensor-parallel ranks hold the same values, as with MLA."""

    @property
    def token_bytes(self) -> int:
        values = sum(k.count * k.num_heads * k.num_values for k in self.layers if not k.recurrent)
        return values * self.dtype.itemsize


PRESETS = {
    "8b": Shape((Layers(32, 8, 256),)),  # Llama 3.1 8B
    "70b-shard": Shape((Layers(80, 1, 256),)),  # One of eight ranks of Llama 3.1 70B
    "mla": Shape((Layers(61, 1, 576),), block_tokens=64, replicated=True),  # DeepSeek V3
    "hybrid": Shape((Layers(12, 8, 128), Layers(12, 8, 128, window_tokens=128))),  # gpt-oss-20b
    "small": Shape((Layers(30, 3, 128),)),  # SmolLM2 135M
}


def needed_bytes(shape: Shape, num_tokens: int) -> int:
    """The KV that the token after so many reads."""
    values = sum(
        k.count * k.num_heads * k.num_values * min(num_tokens, k.window_tokens or num_tokens)
        for k in shape.layers
    )
    return values * shape.dtype.itemsize


def find_shape(name: str) -> Shape:
    """Returns a preset, or reads a Hugging Face config: a file, a directory or a model's id."""
    if preset := PRESETS.get(name.strip().lower()):
        return preset
    if "/" not in name and not os.path.exists(name):
        raise ValueError(
            f"No shape is called {name!r}. Choose from {', '.join(PRESETS)}, "
            "or give a model's directory, its config.json or its Hugging Face id."
        )
    from transformers import AutoConfig

    config = AutoConfig.from_pretrained(name, trust_remote_code=False).get_text_config()
    if rank := getattr(config, "kv_lora_rank", None):
        latent = Layers(config.num_hidden_layers, 1, rank + config.qk_rope_head_dim)
        return Shape((latent,), block_tokens=64, replicated=True)
    window = getattr(config, "sliding_window", None)
    windows = {"full_attention": None, "sliding_attention": window}
    kinds = Counter(
        getattr(config, "layer_types", None)
        or ["sliding_attention" if window else "full_attention"] * config.num_hidden_layers
    )
    if others := set(kinds) - set(windows):
        raise ValueError(
            f"{name} has {min(others)} layers, which have no shape here. Use a preset."
        )
    num_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return Shape(tuple(Layers(n, num_heads, 2 * size, windows[kind]) for kind, n in kinds.items()))


def fill_randomly(memory: torch.Tensor, seed: int) -> torch.Tensor:
    """Fills contiguous memory with bytes that do not repeat at any power of two."""
    flat = memory.view(-1).view(torch.uint8)
    generator = torch.Generator().manual_seed(seed)
    noise = torch.randint(256, (1_000_003,), dtype=torch.uint8, generator=generator).to(flat.device)
    for turn, part in enumerate(flat.split(len(noise))):
        torch.add(noise[: len(part)], turn % 251, out=part)
    return memory


def view_layers(
    memory: torch.Tensor, shape: Shape, num_blocks: int, layout: str
) -> list[torch.Tensor]:
    """Views bytes as one [block, head, token, content] tensor per layer, as vLLM does."""
    kind = shape.layers[0]
    sizes = {
        "L": sum(layers.count for layers in shape.layers),
        "B": num_blocks,
        "H": kind.num_heads,
        "N": shape.block_tokens,
        "C": kind.num_values,
    }
    physical = memory.view(shape.dtype).view([sizes[axis] for axis in layout])
    return list(physical.permute([layout.index(axis) for axis in "LBHNC"]))

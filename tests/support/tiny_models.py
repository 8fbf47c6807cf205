"""Tiny models with seeded random weights. vLLM's dummy weights answer every prompt alike."""

import random

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

VOCABULARY = 512
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 8192,
    # Far above the usual 0.02, which would make attention nearly blind to the KV that it reads.
    "initializer_range": 0.15,
}
KV_BYTES_PER_TOKEN = 2 * 2 * 2 * 64 * 4
"""Of `save_llama`: keys and values, layers, heads, head size, float32."""


def save_model(directory, config, seed=0):
    """Saves float32 weights, and a tokenizer whose words are the token ids in decimal."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(directory)
    tokenizer = Tokenizer(models.WordLevel({str(i): i for i in range(config.vocab_size)}, "0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(directory)
    return directory


def save_llama(directory, seed=0, **sizes):
    """Serve it with `dtype="float32"`, so that rounding cannot change a greedy answer."""
    return save_model(directory, transformers.LlamaConfig(**SIZES | sizes), seed)


def random_prompt(num_tokens, seed):
    return random.Random(seed).choices(range(VOCABULARY), k=num_tokens)

"""Restores and hook time in vLLM's real engine core, without a GPU.

The model has the shape's KV geometry, a hidden size of 64, random weights and no attention. Each
contender lives in a process of its own, and steps as a server does.
"""

import gc
import json
import multiprocessing
import os
import signal
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from itertools import count
from typing import Any
from unittest import mock

import psutil
import torch
import xxhash
from vllm import SamplingParams
from vllm.distributed.kv_transfer import get_kv_transfer_group
from vllm.engine.arg_utils import EngineArgs
from vllm.v1.engine.core import EngineCore
from vllm.v1.executor import UniProcExecutor
from vllm.v1.request import Request

from kvferry.bench import nogpu
from kvferry.bench.copy import CHUNK_TOKENS, WrongBytes
from kvferry.bench.nogpu.attention import Batch, TorchAttention
from kvferry.bench.offline.engine import IDLE_SLEEP_S
from kvferry.bench.offline.setup import VOCABULARY
from kvferry.bench.offload.compare import Comparison, Skipped
from kvferry.bench.offload.restore import judge_restores, pool_bytes, record_hooks
from kvferry.bench.offload.results import OURS
from kvferry.bench.offload.rig import PEER, PEER_SETTINGS, HookClock, new_prompt, transfer_config

_TIMEOUT_S = 120
_DECODE_STEPS = 6
"""Few, since a large batch is slow without a GPU."""


class _Engine:
    def __init__(self, arguments: dict[str, Any]) -> None:
        self._layers: dict[int, tuple[torch.Tensor, Batch]] = {}
        self._digests: dict[int, int] = {}
        self._ids = count()
        mock.patch.object(TorchAttention, "forward", self._skip_attention).start()
        config = EngineArgs(**arguments).create_engine_config()
        self._core = EngineCore(config, UniProcExecutor, collect_stats=True)
        self._clock = HookClock(self._core.scheduler.get_kv_connector(), get_kv_transfer_group())
        gc.freeze()

    def _skip_attention(
        self,
        layer: object,
        q: object,
        k: object,
        v: object,
        kv: torch.Tensor,
        batch: Batch | None,
        output: torch.Tensor,
        **_: object,
    ) -> torch.Tensor:
        if batch:
            self._layers[id(layer)] = kv, batch
        return output.zero_()

    def _add(self, prompt: Sequence[int], max_tokens: int) -> Request:
        params = SamplingParams(max_tokens=max_tokens, ignore_eos=True, temperature=0)
        hasher = self._core.request_block_hasher
        request = Request(str(next(self._ids)), list(prompt), params, None, block_hasher=hasher)
        self._arrival = time.perf_counter()
        self._core.add_request(request)
        return request

    def _run(self, until: Callable[[], object] | None = None) -> None:
        deadline = time.monotonic() + _TIMEOUT_S
        while not until() if until else self._core.scheduler.has_requests():
            if time.monotonic() > deadline:
                raise TimeoutError(f"The engine is still busy after {_TIMEOUT_S} s.")
            _, ran_model = self._core.step_fn()
            self._core.post_step(ran_model)
            if not ran_model:
                time.sleep(IDLE_SLEEP_S)

    def _ask(self, prompt: Sequence[int]) -> float:
        time.sleep(0.02)  # Lets torch's threads leave the cores.
        request = self._add(prompt, 1)
        self._run(request.is_finished)
        seconds = time.perf_counter() - self._arrival
        self._run()
        return seconds

    def serve(self, prompt: list[int]) -> tuple[float, int, Counter[str]]:
        """Returns the time over a resident prompt's, the bytes read from disk, and hook time."""
        self._core.reset_prefix_cache()
        for kv, _ in self._layers.values():
            kv.fill_(1)
        self._clock.take()
        read_bytes = psutil.Process().io_counters().read_bytes
        seconds = self._ask(prompt)
        read_bytes, hook_ns = (
            psutil.Process().io_counters().read_bytes - read_bytes,
            self._clock.take(),
        )
        digest = xxhash.xxh3_64()
        for kv, batch in self._layers.values():
            block_ids = batch.block_table[0][: (len(prompt) - 1) // kv.size(2)].long()
            for part in block_ids.split(64):
                digest.update(kv[part].contiguous().view(torch.uint8).numpy().data)
        if self._digests.setdefault(hash(tuple(prompt)), digest.intdigest()) != digest.intdigest():
            raise WrongBytes("Restored KV differs from what was computed.")
        return seconds - min(self._ask(prompt) for _ in range(2)), read_bytes, hook_ns

    def decode(self, prompts: list[list[int]]) -> Counter[str]:
        requests = [self._add(prompt, _DECODE_STEPS + 3) for prompt in prompts]
        self._run(lambda: requests[-1].num_output_tokens >= 2)
        self._clock.take()
        self._run(lambda: requests[-1].num_output_tokens >= 2 + _DECODE_STEPS)
        taken = self._clock.take()
        self._run()
        return taken

    def close(self) -> None:
        self._core.shutdown()


@cache
def _engine(arguments: str) -> _Engine:
    return _Engine(json.loads(arguments))


def _call(arguments: str, method: str, *args: object) -> Any:
    return getattr(_engine(arguments), method)(*args)


def _start(run: Comparison, who: str) -> Callable[..., Any]:
    [kind], model, tier = run.site.shape.layers, run.new_directory(), run.new_directory()
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_size": -(-64 // kind.num_heads) * kind.num_heads,
        "intermediate_size": 64,
        "head_dim": kind.num_values // 2,
        "num_attention_heads": kind.num_heads,
        "num_hidden_layers": kind.count,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 2 * run.long_tokens,
    }
    (model / "config.json").write_text(json.dumps(config))
    # The pool holds one pair of prompts, so restoring the other pair sends it back to the disk.
    size = pool_bytes(run, who, run.long_tokens + run.short_tokens - CHUNK_TOKENS, True)
    place = f"{tier.as_uri()}?size=1TB" if who == OURS else str(tier)
    num_tokens = max(run.long_tokens + CHUNK_TOKENS, 64 * run.num_requests)
    arguments = nogpu.ENGINE_ARGS | {
        "model": str(model),
        "load_format": "dummy",
        "skip_tokenizer_init": True,
        "distributed_executor_backend": "uni",
        "max_model_len": run.long_tokens + 16,
        "max_num_batched_tokens": 4096,
        "max_num_seqs": run.num_requests,
        "kv_cache_memory_bytes": num_tokens * run.site.shape.token_bytes,
        "kv_transfer_config": transfer_config(who, size, place),
    }
    # Killed by Ctrl-C, the peer would leave its pool in /dev/shm.
    deaf = partial(signal.signal, signal.SIGINT, signal.SIG_IGN)
    process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), deaf)
    run.stack.enter_context(process)

    def call(method: str, *args: object) -> Any:
        return process.submit(_call, json.dumps(arguments), method, *args).result()

    in_process = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    with mock.patch.dict(os.environ, nogpu.ENVIRONMENT | nogpu.PRIVATE_ENVIRONMENT | in_process):
        call("serve", new_prompt(17))
    run.stack.callback(call, "close")
    return call


def real(run: Comparison) -> None:
    results, shape, lengths = run.results, run.site.shape, (run.short_tokens, run.long_tokens)
    if len(shape.layers) > 1 or shape.replicated:
        raise Skipped("it needs a dense shape")
    engines = {who: _start(run, who) for who in (OURS, list(PEER_SETTINGS)[-1])}
    pairs = [[new_prompt(n + 1) for n in lengths] for _ in range(2)]
    store_ns = {}
    for who, call in engines.items():
        store_ns[who] = [call("serve", prompt)[2] for pair in pairs for prompt in pair][-1]
    turns, step = Counter[str](), f"real engine thread: decode step of {run.num_requests}"
    request = f"real engine thread: store and reload {run.long_tokens}"
    for who, call in results.interleave(engines.items(), run.num_rounds):
        for prompt in pairs[turns[who] % 2]:
            for tier in ("real disk", "real cpu"):
                seconds, read_bytes, hook_ns = call("serve", prompt)
                results.add(f"{tier}: restore {len(prompt) - 1} tokens", "ms", who, 1e3 * seconds)
                share = read_bytes / ((len(prompt) - 1) * shape.token_bytes)
                results.add(f"{tier}: read from the device", "share", who, share)
        record_hooks(results, request, who, store_ns[who] + hook_ns)
        turns[who] += 1
    for who, call in engines.items():
        prompts = [new_prompt(1 + n % 16) for n in range(run.num_requests)]
        record_hooks(results, step, who, call("decode", prompts), _DECODE_STEPS)
    judge_restores(run, ("real cpu", "real disk"))
    for name, goal in ((step, 0.1), (request, 0.5)):
        results.target(f"{name}, share of the peer's", results.ratio(name, OURS, PEER), "<=", goal)

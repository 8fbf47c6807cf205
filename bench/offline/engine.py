"""The engine's loop: vLLM's scheduler, a batch queue, and every rank in one process."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.sampling_params import SamplingParams
from vllm.utils.hashing import get_hash_fn_by_name
from vllm.v1.core import kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine import EngineCoreOutputs, FinishReason
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

from kvferry.bench.offline.runner import Compute, EagerCompute, Runner
from kvferry.bench.offline.setup import Setup, engine_config, plan_cache

IDLE_SLEEP_S = 0.001
"""What a serving engine sleeps after a step without a forward pass."""


@dataclass
class Result:
    request_id: str
    arrival: float = 0.0
    """When the scheduler got the request, by `time.perf_counter`."""
    tokens: list[int] = field(default_factory=list)
    num_local_tokens: int = 0
    num_loaded_tokens: int = 0
    finish_reason: FinishReason | None = None
    kv_transfer_params: dict[str, Any] | None = None


class OfflineEngine:
    def __init__(self, setup: Setup, new_compute: Callable[[], Compute] = EagerCompute) -> None:
        self.config = config = engine_config(setup)
        cache, rank_caches = plan_cache(setup, config)
        block_tokens, hash_tokens = kv_cache_utils.resolve_kv_cache_block_sizes(cache, config)
        hash_fn = get_hash_fn_by_name(config.cache_config.prefix_caching_hash_algo)
        kv_cache_utils.init_none_hash(hash_fn)
        self._hasher = kv_cache_utils.get_request_block_hasher(
            hash_tokens, hash_fn, config.num_hash_lookahead_tokens
        )
        with ExitStack() as stack:
            self.runners = []
            for rank, rank_cache in enumerate(rank_caches):
                self.runners.append(
                    runner := Runner(setup, config, rank_cache, rank, new_compute())
                )
                if runner.connector:
                    stack.callback(runner.connector.shutdown)
            self.scheduler = (AsyncScheduler if setup.runner == "gpu" else Scheduler)(
                config,
                cache,
                StructuredOutputManager(config),
                block_size=block_tokens,
                hash_block_size=hash_tokens,
                collect_stats=True,
            )
            self._workers = stack.pop_all()
        self._aggregator = KVOutputAggregator(len(self.runners))
        self._batches: deque[tuple[SchedulerOutput, list[Callable[[], ModelRunnerOutput]]]] = (
            deque()
        )
        self._ids = count()
        self.num_steps = 0
        self.unfinished: dict[str, Result] = {}
        self.on_connector_stats: Callable[[dict[str, Any]], object] = lambda data: None

    def add(
        self,
        prompt: Sequence[int],
        max_tokens: int = 1,
        kv_transfer_params: dict[str, Any] | None = None,
        prompt_logprobs: int | None = None,
        **request_args: Any,
    ) -> Result:
        """Returns the request's result, which fills in as the engine steps."""
        result = Result(str(next(self._ids)))
        params = SamplingParams(
            max_tokens=max_tokens,
            ignore_eos=True,
            prompt_logprobs=prompt_logprobs,
            extra_args={"kv_transfer_params": kv_transfer_params},
        )
        self.unfinished[result.request_id] = result
        request = Request(
            result.request_id, list(prompt), params, None, block_hasher=self._hasher, **request_args
        )
        result.arrival = time.perf_counter()
        self.scheduler.add_request(request)
        return result

    def abort(self, result: Result) -> None:
        if self.unfinished.pop(result.request_id, None):
            self.scheduler.finish_requests(result.request_id, RequestStatus.FINISHED_ABORTED)
            result.finish_reason = FinishReason.ABORT

    @property
    def has_work(self) -> bool:
        return bool(self._batches) or self.scheduler.has_requests()

    def step(self) -> bool:
        """As vLLM's `step_with_batch_queue`. Returns whether a forward pass was scheduled."""
        ran_model = False
        if self.scheduler.should_schedule():
            step = self.scheduler.schedule()
            self.num_steps += 1
            ran_model = step.total_num_scheduled_tokens > 0
            self._batches.append((step, [runner.execute(step) for runner in self.runners]))
            has_room = len(self._batches) < self.config.max_concurrent_batches
            if has_room and (ran_model or self.scheduler.should_schedule()):
                return ran_model
        if self._batches:
            step, results = self._batches.popleft()
            output = self._aggregator.aggregate([result() for result in results])
            assert output is not None
            for outputs in self.scheduler.update_from_output(step, output).values():
                self._record(outputs)
        return ran_model

    def _record(self, outputs: EngineCoreOutputs) -> None:
        for output in outputs.outputs:
            result = self.unfinished[output.request_id]
            result.tokens += output.new_token_ids
            if stats := output.prefill_stats:
                result.num_local_tokens = stats.num_local_cached_tokens
                result.num_loaded_tokens = stats.num_external_cached_tokens
            if output.finish_reason is not None:
                result.finish_reason = output.finish_reason
                result.kv_transfer_params = output.kv_transfer_params
                del self.unfinished[output.request_id]
        if outputs.scheduler_stats and outputs.scheduler_stats.kv_connector_stats:
            self.on_connector_stats(outputs.scheduler_stats.kv_connector_stats)

    def run(self, until: Callable[[], object] | None = None, timeout_s: float = 60) -> None:
        """Steps as a serving engine does, until the condition holds, or else until it is idle."""
        deadline = time.monotonic() + timeout_s
        while not until() if until else self.has_work:
            if time.monotonic() > deadline:
                raise TimeoutError(f"The engine is still busy after {timeout_s:g} s.")
            if not self.step() and (until or self.scheduler.has_requests()):
                time.sleep(IDLE_SLEEP_S)

    def close(self) -> None:
        self._workers.close()
        self.scheduler.shutdown()

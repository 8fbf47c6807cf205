"""Runs the official vLLM wheel on CPU tensors, for the demo, the tests and the benchmarks.

vLLM's scheduler, model runner and connector hooks are the real ones. Only the compiled CPU kernels
that the wheel lacks are replaced. This module imports nothing, so that it can precede vLLM.
"""

ENVIRONMENT = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "TRITON_INTERPRET": "1",
    "CUDA_VISIBLE_DEVICES": "",
}
"""Must be set before vLLM is imported."""

PRIVATE_ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1"}
"""Keeps a throwaway engine on loopback, with or without a GPU."""

ENGINE_ARGS: dict[str, object] = {
    "worker_cls": "kvferry.bench.nogpu.worker.NoGpuWorker",
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "gpu_memory_utilization": 0.05,
    "block_size": 16,
}

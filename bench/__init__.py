"""Benchmarks, the demo, and the worker that runs vLLM without a GPU."""

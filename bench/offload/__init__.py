"""`kvferry bench` and `kvferry bench compare`. docs/benchmarking.md describes the method."""

import kvferry.bench.offline  # noqa: F401  It picks vLLM's platform, without importing vLLM.

"""The vLLM adapter: the only part of the library that imports vLLM."""

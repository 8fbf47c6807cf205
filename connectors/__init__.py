"""The interface of the two halves, their messages, the config, and the vLLM adapter."""

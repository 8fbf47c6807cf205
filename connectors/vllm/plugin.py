"""The entry point that vLLM calls in each of its processes, whether or not kvferry is used."""

from importlib.metadata import version
from typing import Any

NAME = "KVFerryConnector"
VLLM_VERSION = "0.36.0"


def register() -> None:
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    if NAME not in KVConnectorFactory._registry:
        KVConnectorFactory.register_connector(NAME, __name__, NAME)


def __getattr__(name: str) -> Any:
    """Checks vLLM's version before the adapter's imports can trip over another one."""
    if name != NAME:
        raise AttributeError(name)
    installed = version("vllm")
    if installed.partition("+")[0].partition(".post")[0] != VLLM_VERSION:
        from kvferry.tiers.settings import ConfigError

        raise ConfigError(
            f"kv_connector={NAME} supports vllm {VLLM_VERSION}, but vllm {installed} is installed. "
            f"Install vllm=={VLLM_VERSION}, or remove --kv-transfer-config."
        )
    from kvferry.connectors.vllm.connector import KVFerryConnector

    return KVFerryConnector

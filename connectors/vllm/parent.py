"""What changes when kvferry is one of a MultiConnector's children."""

import inspect

from vllm.config import KVTransferConfig, VllmConfig

from kvferry.connectors.vllm.plugin import NAME
from kvferry.tiers.settings import ConfigError


def engine_transfer_config(own: KVTransferConfig) -> KVTransferConfig:
    """Returns the config that the engine itself obeys. Call it from the connector's constructor.

    A child is handed a copy with no link to its parent, so the callers' arguments are searched.
    """
    frame, found = inspect.currentframe(), own
    while frame := frame and frame.f_back:
        if frame.f_code.co_qualname == "MultiConnector.__init__":
            config: VllmConfig = frame.f_locals["vllm_config"]
            found = config.kv_transfer_config or found
    if found.connector_names().count(NAME) > 1:
        raise ConfigError(
            f"{NAME} is listed twice in 'connectors'. Give one of them all the tiers."
        )
    return found

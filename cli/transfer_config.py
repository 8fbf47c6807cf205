"""Finds kvferry's settings in a `--kv-transfer-config` value, without importing vLLM."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kvferry.connectors.config import Config
from kvferry.connectors.vllm.plugin import NAME
from kvferry.tiers.settings import ConfigError, suggest

# Of vLLM's KVTransferConfig, which minds letter case and spaces.
FIELDS = [
    *("kv_connector", "kv_role", "kv_connector_extra_config", "kv_connector_module_path"),
    *("engine_id", "kv_buffer_device", "kv_port", "kv_load_failure_policy"),
    *("enable_permute_local_kv", "enable_kv_checksum"),
]
ROLES = ["kv_both", "kv_consumer", "kv_producer"]
_MAX_FILE_BYTES = 1 << 20


def read_configs(given: str) -> list[Config]:
    """Takes JSON or a file's path. No error quotes either, as they may hold a password."""
    source: str | bytes = given
    if not given.lstrip().startswith(("{", "[")):
        try:
            with Path(given).expanduser().open("rb") as file:
                source = file.read(_MAX_FILE_BYTES)
        except OSError as error:
            raise ConfigError(
                f"CONFIG is neither a JSON object nor a readable file ({error.strerror})."
            ) from None
    try:
        value = json.loads(source)
    except ValueError as error:
        raise ConfigError(f"CONFIG is not JSON: {error}.") from None
    if not (configs := list(_find(value, "CONFIG"))):
        raise ConfigError(f'CONFIG does not use kvferry. Set "kv_connector": "{NAME}".')
    return configs


def _find(value: Any, where: str) -> Iterator[Config]:
    if not isinstance(value, dict):
        raise ConfigError(f"{where} must be a JSON object.")
    for name in sorted(value.keys() - set(FIELDS)):
        if name in Config.model_fields:
            raise ConfigError(f"{where}: {name!r} belongs inside kv_connector_extra_config.")
        raise ConfigError(f"{where}: vLLM has no setting {name!r}. {suggest(name, FIELDS)}")
    connector, role = value.get("kv_connector"), value.get("kv_role")
    extra = value.get("kv_connector_extra_config", {})
    if connector is not None and role not in ROLES:
        raise ConfigError(f"{where}: bad kv_role={role!r}. {suggest(str(role), ROLES)}")
    if not isinstance(extra, dict):
        raise ConfigError(f"{where}: kv_connector_extra_config must be a JSON object.")
    if connector == NAME:
        yield Config.from_extra_config(extra)
    elif connector == "MultiConnector":
        if not isinstance(children := extra.get("connectors"), list):
            raise ConfigError(f'{where}: MultiConnector needs a list in "connectors".')
        for number, child in enumerate(children):
            yield from _find(child, f"connectors[{number}]")
    elif "kvferry" in str(connector).lower():
        raise ConfigError(f"{where}: vLLM knows no connector {connector!r}. Write {NAME!r}.")

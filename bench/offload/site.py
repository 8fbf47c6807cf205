"""Where a run takes place: its KV memory, and the only directories and keys that it writes."""

import math
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import parse_qsl, urlencode

import psutil
import torch

from kvferry.bench.copy import default_device
from kvferry.bench.shapes import Shape, fill_randomly
from kvferry.connectors.sizing import Host
from kvferry.scheduler_side import costs
from kvferry.tiers.disk.location import locate
from kvferry.tiers.redis.nodes import Nodes
from kvferry.tiers.redis.options import connection_settings, parse_options
from kvferry.tiers.redis.pipeline import Command
from kvferry.tiers.redis.tier import RedisTier
from kvferry.tiers.settings import ConfigError, format_size
from kvferry.tiers.url import TierUrl
from kvferry.worker_side.host_memory import HostMemory

_DIRECTORY_SETTINGS = ("root_dir", "shared_storage_path")


class Site(ExitStack):
    """Leaving it removes all that the run wrote."""

    def __init__(
        self, parent: Path, shape: Shape, layout: str = "LBNHC", scattered: bool = True
    ) -> None:
        super().__init__()
        self.shape, self.layout, self.scattered = shape, layout, scattered
        self.device = default_device()
        self._directories: list[Path] = []
        self.directory = self._directory_in(parent)
        self._kv, self._kv_owner = torch.empty(0), self.enter_context(ExitStack())
        # The stand-in model's digest stays out of the user's cache. vLLM keeps its own.
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        vllm_cache = os.environ.get("VLLM_CACHE_ROOT", str(cache / "vllm"))
        moved = {"XDG_CACHE_HOME": str(self.directory), "VLLM_CACHE_ROOT": vllm_cache}
        self.enter_context(mock.patch.dict(os.environ, moved))
        # Without weights, recomputing takes no time, and kvferry would rightly stop loading.
        self.enter_context(mock.patch.object(costs, "MARGIN_S", math.inf))

    def _directory_in(self, path: Path) -> Path:
        """A new directory on the file system that `path` is, or would be, on."""
        parent = next(p for p in (path.absolute(), *path.absolute().parents) if p.exists())
        scratch = tempfile.TemporaryDirectory(prefix="kvferry-bench-", dir=parent)
        self._directories.append(Path(self.enter_context(scratch)))
        return self._directories[-1]

    def host_memory(self, stack: ExitStack, num_bytes: int) -> torch.Tensor:
        memory = stack.enter_context(closing(HostMemory(self.device, 1, num_bytes)))
        return torch.frombuffer(memory.slot(0)[:num_bytes].numpy(), dtype=torch.uint8)

    def kv_memory(self, num_bytes: int | None = None) -> torch.Tensor:
        """Contenders take turns on the very same bytes. Without a size: the current ones."""
        if num_bytes and num_bytes != len(self._kv):
            self._kv_owner.close()
            if self.device.is_host:
                self._kv = self.host_memory(self._kv_owner, num_bytes)
            else:
                self._kv = torch.empty(num_bytes, dtype=torch.uint8, device="cuda")
            fill_randomly(self._kv, 0)
        return self._kv.view(torch.int8)

    def wipe_kv(self) -> None:
        """So that no block can be right by chance."""
        self._kv.fill_(1)
        if self._kv.is_cuda:
            torch.cuda.synchronize()
        time.sleep(0.01)  # Lets torch's threads leave the cores.

    def require(self, kv_bytes: int, host_bytes: int, disk_bytes: int) -> None:
        free = min(psutil.virtual_memory().available, Host.inspect().container_bytes)
        needs = [("memory", host_bytes + kv_bytes * self.device.is_host, free)]
        needs += [
            (f"disk in {d.parent}", disk_bytes, shutil.disk_usage(d).free)
            for d in self._directories
        ]
        if not self.device.is_host:
            needs.append(("GPU memory", kv_bytes, torch.cuda.mem_get_info()[0]))
        for what, needed, available in needs:
            if needed > 0.9 * available:
                raise ConfigError(
                    f"This run needs {format_size(needed)} of {what}, and {format_size(available)} "
                    "is free. Choose a smaller shape or pool, or fewer tokens."
                )

    def confine(self, value: Any, name: str = "") -> Any:
        """Moves a transfer config's storage to scratch places, on the same disks and servers."""
        name = name.strip().lower()
        if name == "trace_file":  # Made-up requests have no place in a real trace.
            return None
        if isinstance(value, Mapping):
            if name == "secondary_tiers" and value.get("type") != "fs":
                raise _cannot_confine(f"a secondary tier of type {value.get('type')!r}")
            return {key: self.confine(item, key) for key, item in value.items()}
        if isinstance(value, list):
            return [self.confine(item, name) for item in value]
        if not isinstance(value, str):
            return value
        if name == "tiers":
            return self._confine_tier(value)
        if name in _DIRECTORY_SETTINGS:
            return str(self._directory_in(Path(value)))
        if "/" in value:
            raise _cannot_confine(f"the path or URL in {name!r}")
        return value

    def _confine_tier(self, text: str) -> str:
        url = TierUrl.parse(text)
        place, _, options = text.strip().partition("?")
        if url.scheme == "file":
            return f"{self._directory_in(locate(url).parent).as_uri()}?{options}"
        if url.tier_class() is not RedisTier:
            raise _cannot_confine(f"tier {url}")
        # Under the user's prefix, which an ACL may require.
        prefix = f"{parse_options(url).prefix.removesuffix(':')}:bench-{secrets.token_hex(4)}"
        query = [pair for pair in parse_qsl(options) if pair[0].strip().lower() != "prefix"]
        text = f"{place}?{urlencode([*query, ('prefix', prefix)])}"
        nodes = self.enter_context(closing(Nodes(connection_settings(url, parse_options(url)))))

        def remove_keys() -> None:
            for names in nodes.scan(f"{prefix}:*".encode()):
                nodes.run([Command(name, (b"DEL", name)) for name in names])

        with closing(TierUrl.parse(text).open()) as tier:
            try:
                tier.contains([f"{0:016}-{0:032}"])
            except OSError as error:  # It would only show as misses.
                raise ConfigError(f"Tier {url} is down: {error}.") from None
        self.callback(remove_keys)
        return text


def _cannot_confine(what: str) -> ConfigError:
    return ConfigError(
        f"The benchmark cannot keep its writes apart from your data in {what}. "
        "Remove it from --kv-transfer-config."
    )

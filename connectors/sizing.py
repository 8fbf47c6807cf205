"""How large the CPU pool is, given the setting and the host.

Sizes come from limits and never from free memory, because engines on one host start together.
"""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import psutil

from kvferry.tiers.settings import ConfigError, format_size

DEFAULT_SHARE = 0.25
MAX_SHARE = 0.9
"""The engine itself has to live in the rest."""


@dataclass(frozen=True)
class Host:
    memory_bytes: int
    num_gpus: int
    container_bytes: int
    """The host's memory, if there is no lower limit."""
    num_container_gpus: int

    @classmethod
    def inspect(cls, root: Path = Path("/")) -> Self:
        memory_bytes = psutil.virtual_memory().total
        # Counted without the driver, which shows only the GPUs that this engine was given.
        num_gpus = sum(
            (device / "class").read_text().startswith("0x03")
            and (device / "vendor").read_text().strip() == "0x10de"
            for device in root.glob("sys/bus/pci/devices/*")
        )
        num_container_gpus = len(list(root.glob("dev/nvidia[0-9]*")))
        container_bytes = min([memory_bytes, *_cgroup_limits(root)])
        return cls(memory_bytes, num_gpus, container_bytes, num_container_gpus)


def _cgroup_limits(root: Path) -> list[int]:
    """The memory limits of this process's cgroup and of its ancestors, in either version."""
    limits: list[int] = []
    with suppress(OSError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if controllers and "memory" not in controllers.split(","):
                continue
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            path = Path(group.lstrip("/"))
            for level in (path, *path.parents):
                with suppress(OSError, ValueError):  # Absent, or "max".
                    limits.append(
                        int((root / "sys/fs/cgroup" / controllers / level / name).read_text())
                    )
    return limits


@dataclass(frozen=True)
class Placement:
    num_ranks: int
    """Of this engine."""
    num_host_ranks: int
    """On this host, counting those of the other data-parallel engines."""


def count_slots(
    cpu_size: int | None, slot_bytes: int, staging_bytes: int, placement: Placement, host: Host
) -> int:
    """Returns the chunks that fit beside the staging buffers. Sizes cover all ranks together."""
    host_share = placement.num_host_ranks / placement.num_ranks
    if cpu_size is None:
        per_gpu = min(
            host.memory_bytes / max(host.num_gpus, placement.num_host_ranks),
            host.container_bytes / max(host.num_container_gpus, placement.num_host_ranks),
        )
        size = int(DEFAULT_SHARE * per_gpu * placement.num_ranks)
        return max(0, (size - staging_bytes) // slot_bytes)
    if cpu_size * host_share > MAX_SHARE * host.container_bytes:
        owner = "container" if host.container_bytes < host.memory_bytes else "host"
        most = int(MAX_SHARE * host.container_bytes / host_share)
        engines = f" for each of {host_share:g} engines" if host_share > 1 else ""
        raise ConfigError(
            f"kv_connector_extra_config: cpu_size={format_size(cpu_size)}{engines} does not fit in "
            f"this {owner}'s {format_size(host.container_bytes)} of memory. "
            f"Set it below {format_size(most)}."
        )
    if 0 < cpu_size < staging_bytes + slot_bytes:
        raise ConfigError(
            f"kv_connector_extra_config: cpu_size={format_size(cpu_size)} does not hold one chunk. "
            f"Set it above {format_size(staging_bytes + slot_bytes)}, with a unit as in '64GiB'."
        )
    return max(0, (cpu_size - staging_bytes) // slot_bytes)

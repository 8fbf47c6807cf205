"""Runs the sections of the comparison. Each is imported late, since some need no vLLM."""

import gc
import pkgutil
import shutil
import tempfile
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from kvferry.bench.offload.results import Results
from kvferry.bench.offload.site import Site
from kvferry.bench.redis_server import LoopbackRedis

SECTIONS = {
    "cpu": "restore:cpu",
    "disk": "restore:disk",
    "redis": "restore:redis",
    "decode": "serving:decode",
    "throughput": "serving:throughput",
    "concurrent": "serving:concurrent",
    "scaling": "serving:scaling",
    "clients": "storage:redis_clients",
    "lookup": "storage:lookup",
    "matmul": "matmul:matmul",
    "real": "real:real",
}
DEFAULT_SECTIONS = [name for name in SECTIONS if name != "real"]


class Skipped(Exception):
    """This machine lacks what the section needs."""


@dataclass
class Comparison:
    site: Site
    num_rounds: int = 3
    short_tokens: int = 1024
    long_tokens: int = 8192
    num_requests: int = 128
    num_disk_chunks: int = 1_000_000
    results: Results = field(default_factory=Results)
    stack: ExitStack = field(default_factory=ExitStack)
    """Holds what the current section has started."""

    def require(self, sections: Iterable[str]) -> None:
        """Refuses before anything starts. Sizes are in long prompts: KV, host memory, disk."""
        needs = {"disk": (1, 9, 12), "redis": (1, 11, 0), "real": (0, 12, 8), "cpu": (1, 9, 0)}
        needs |= {"concurrent": (4, 5, 7), "throughput": (1, 2, 0), "matmul": (2, 4, 0)}
        unit = (self.long_tokens + self.short_tokens) * self.site.shape.token_bytes
        for name in sections:
            # Its 64 prompts do not shrink with the long one.
            least = 9216 * self.site.shape.token_bytes if name == "concurrent" else 0
            self.site.require(*(count * max(unit, least) for count in needs.get(name, (0, 0, 0))))

    def run(self, section: str) -> None:
        try:
            with self.stack:
                pkgutil.resolve_name(f"{__package__}.{SECTIONS[section]}")(self)
        except Skipped as reason:
            self.results.notes.append(f"Skipped {section}: {reason}.")
        gc.collect()  # Pools go with their engines, which are full of cycles.

    def new_directory(self) -> Path:
        return Path(self.stack.enter_context(tempfile.TemporaryDirectory(dir=self.site.directory)))

    def start_redis(self) -> LoopbackRedis:
        if not (program := shutil.which("redis-server")):
            raise Skipped("redis-server is not on the PATH")
        arguments = ("--maxmemory", "1000gb")  # Without any, kvferry stops at a modest default.
        return self.stack.enter_context(
            LoopbackRedis(*arguments, program=str(Path(program).absolute()))
        )

    def has_lmcache(self) -> bool:
        note = "LMCache is not installed, so its clients are left out."
        if not find_spec("lmcache") and note not in self.results.notes:
            self.results.notes.append(note)
        return note not in self.results.notes

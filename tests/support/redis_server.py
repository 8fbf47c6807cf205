"""Real Redis or Valkey servers on free loopback ports, which a test can kill or freeze."""

import shutil
import signal
import time
from contextlib import ExitStack
from pathlib import Path

import pytest
import redis

from kvferry.bench.redis_server import LoopbackRedis, free_ports

__all__ = ["RedisCluster", "RedisServer", "free_ports", "wait_until"]

_TOOLS = Path(__file__).parents[2] / ".tools" / "bin"


def wait_until(condition, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.005)


class RedisServer(LoopbackRedis):
    """Use as `with RedisServer("--maxmemory", "64mb") as server`."""

    def __init__(self, *arguments, program="redis-server"):
        if not (found := shutil.which(program, path=_TOOLS) or shutil.which(program)):
            stop = pytest.fail if program == "redis-server" else pytest.skip
            stop(f"{program} is missing: run scripts/install-redis")
        super().__init__(*arguments, program=found)

    def client(self, **options):
        """Returns a plain client, for a test to set up or inspect the server."""
        return redis.Redis("127.0.0.1", self.port, retry=None, protocol=2, **options)

    def restart(self):
        """Starts again on the same port, first killing the server if it still runs."""
        self.kill()
        self._start()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)


class RedisCluster:
    """Three primaries that share the slots evenly. `url` names the first."""

    def __init__(self, *arguments, program="redis-server"):
        self._arguments, self._program = arguments, program
        self.nodes = []

    def add_node(self):
        """Starts a node that has no slots, and waits until all nodes know each other."""
        cluster = "--cluster-enabled yes --cluster-port {spare_port} --cluster-node-timeout 1000"
        node = RedisServer(*cluster.split(), *self._arguments, program=self._program)
        self.nodes.append(node)
        self.command(node, "SET-CONFIG-EPOCH", len(self.nodes))
        for other in self.nodes[:-1]:
            self.command(node, "MEET", "127.0.0.1", other.port, other.spare_port)
        node_id = self.command(node, "MYID")
        wait_until(lambda: all(node_id in self.command(other, "NODES") for other in self.nodes))
        return node

    @staticmethod
    def command(node, *words):
        with node.client() as client:
            return client.execute_command("CLUSTER", *words)

    def __enter__(self):
        with ExitStack() as on_failure:
            on_failure.push(self)
            for first, last in ((0, 5460), (5461, 10922), (10923, 16383)):
                self.command(self.add_node(), "ADDSLOTSRANGE", first, last)
            wait_until(lambda: all(b"state:ok" in self.command(n, "INFO") for n in self.nodes))
            on_failure.pop_all()
        self.url = self.nodes[0].url
        return self

    def __exit__(self, *_):
        for node in self.nodes:
            node.close()

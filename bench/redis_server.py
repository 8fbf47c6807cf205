"""A throwaway Redis or Valkey server on a free loopback port. It keeps nothing on disk."""

import shutil
import socket
import subprocess
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Self

_START_S = 30


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


class LoopbackRedis:
    """`spare_port` is free for TLS or the cluster bus: arguments may say `{spare_port}`."""

    def __init__(self, *arguments: object, program: str = "redis-server") -> None:
        self._program = program
        self.port, self.spare_port = free_ports(2)
        self.url = f"redis://127.0.0.1:{self.port}"
        self.directory = Path(tempfile.mkdtemp(prefix="kvferry-redis-"))
        self.socket_path = self.directory / "socket"
        self._arguments = [str(a).format(spare_port=self.spare_port) for a in arguments]
        self._start()

    def _start(self) -> None:
        log = self.directory / "log"
        command = [self._program, "--bind", "127.0.0.1", "--port", str(self.port), "--save", ""]
        command += ["--unixsocket", str(self.socket_path), *self._arguments]
        with log.open("w") as output:
            self._process = subprocess.Popen(
                command, cwd=self.directory, stdout=output, stderr=subprocess.STDOUT
            )
        deadline = time.monotonic() + _START_S
        while "ready to accept connections" not in (text := log.read_text()).lower():
            if self._process.poll() is not None or time.monotonic() > deadline:
                self.close()
                raise RuntimeError(f"{self._program} did not start: {text}")
            time.sleep(0.005)

    def kill(self) -> None:
        self._process.kill()
        self._process.wait()

    def close(self) -> None:
        self.kill()
        shutil.rmtree(self.directory, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

"""Runs a batch of commands on a socket that redis-py has connected, without copying values."""

import socket
import ssl
from collections.abc import Sequence
from typing import NamedTuple

from kvferry.tiers.redis.replies import Reply, ReplyReader

# Replies wait in the server's memory, and are slow to send once they outgrow its CPU cache.
_WINDOW_BYTES = 1 << 20
_SMALL_REPLY_BYTES = 256  # What any reply counts for, so that a window holds at most 4,096.
_MAX_SEND_PARTS = 64


class Command(NamedTuple):
    key: bytes
    """Selects the node."""
    words: tuple[bytes, ...]
    payload: Sequence[memoryview] = ()
    """The parts of one more argument."""
    into: Sequence[memoryview] = ()
    """Where the reply goes."""


class Pipeline:
    """Sends the first commands at once, so that several nodes can work side by side."""

    def __init__(self, sock: socket.socket, commands: Sequence[Command]) -> None:
        self._socket = sock
        self._is_tls = isinstance(sock, ssl.SSLSocket)
        self._commands = commands
        self._reply_bytes: list[int] = []  # At most, for each command sent.
        self._awaited_bytes = 0
        self._send_more()

    def finish(self) -> list[Reply]:
        reader = ReplyReader(self._receive)
        replies = []
        for index, command in enumerate(self._commands):
            if self._awaited_bytes <= _WINDOW_BYTES // 2:
                self._send_more()
            replies.append(reader.read(command.into))
            self._awaited_bytes -= self._reply_bytes[index]
        return replies

    def _send_more(self) -> None:
        parts: list[bytes | memoryview] = []
        text: list[bytes] = []
        while self._awaited_bytes < _WINDOW_BYTES and len(self._reply_bytes) < len(self._commands):
            _, words, payload, into = self._commands[len(self._reply_bytes)]
            text.append(b"*%d\r\n" % (len(words) + bool(payload)))
            text += [b"$%d\r\n%b\r\n" % (len(word), word) for word in words]
            if payload:
                text.append(b"$%d\r\n" % sum(map(len, payload)))
                parts += [b"".join(text), *payload]
                text = [b"\r\n"]
            self._reply_bytes.append(sum(map(len, into), _SMALL_REPLY_BYTES))
            self._awaited_bytes += self._reply_bytes[-1]
        if text:
            self._send([*parts, b"".join(text)])

    def _send(self, parts: list[bytes | memoryview]) -> None:
        if self._is_tls:
            for part in parts:
                self._socket.sendall(part)
            return
        index = 0
        while index < len(parts):
            num_sent = self._socket.sendmsg(parts[index : index + _MAX_SEND_PARTS])
            while index < len(parts) and num_sent >= len(parts[index]):
                num_sent -= len(parts[index])
                index += 1
            if num_sent:
                parts[index] = memoryview(parts[index])[num_sent:]

    def _receive(self, buffers: list[memoryview]) -> int:
        if self._is_tls:
            return self._socket.recv_into(buffers[0])
        return self._socket.recvmsg_into(buffers)[0]

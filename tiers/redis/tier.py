"""Stores each value as one Redis hash whose fields are its pieces. See docs/redis.md.

- One key holds a whole value, so the server can only evict or expire all of it.
- A value of several pieces is built under a staging key, and renamed once it is complete.
- The first piece names the others by a token of that write, so no read mixes two writes.
"""

import logging
import os
import struct
from collections.abc import Iterator, Sequence

from kvferry.tiers.interface import Tier, Value
from kvferry.tiers.redis.nodes import Nodes, SetupError
from kvferry.tiers.redis.options import connection_settings, parse_options
from kvferry.tiers.redis.pipeline import Command
from kvferry.tiers.redis.replies import Refusal
from kvferry.tiers.redis.room import DEFAULT_LIMIT_BYTES, LEASE_S, Room
from kvferry.tiers.settings import ConfigError, format_size
from kvferry.tiers.url import TierUrl

logger = logging.getLogger(__name__)

# Changing any of these four needs a new version, and a way to go on reading the old one.
_VERSION = "v1"
_FIRST = b"0"
_HEAD = struct.Struct("<Q16s")  # The value's length, and the write's token.
# Just short of one of jemalloc's size classes. A power of two would waste a quarter more.
PIECE_BYTES = (1 << 19) - 64

# The staging key may have been evicted part-way, and then holds only the later pieces.
_PUBLISH = b"""
if redis.call('HLEN', KEYS[1]) == tonumber(ARGV[1]) then
  redis.call('RENAMENX', KEYS[1], KEYS[2])
end
redis.call('DEL', KEYS[1])
return redis.call('EXPIRE', KEYS[2], ARGV[2])
"""
_DELETE_IF_HEADLESS = b"""
if redis.pcall('HEXISTS', KEYS[1], ARGV[1]) ~= 1 then redis.call('DEL', KEYS[1]) end
"""
# One harmless use of each command, including those inside scripts. K stands for a key.
_PROBES = (
    "EVAL return 1 K, TIME, HSET K f 0, EXPIRE K 60, HINCRBY K f 0, RENAMENX K K, HGET K f, "
    "HGETALL K, HSCAN K 0, HEXISTS K f, HLEN K, EXISTS K, HDEL K f, DEL K"
)


class RedisTier(Tier):
    def __init__(self, url: TierUrl) -> None:
        self._options = options = parse_options(url)
        self._nodes = Nodes(connection_settings(url, options))
        self._root = f"{options.prefix.removesuffix(':')}:{_VERSION}:".encode()
        self._ttl = b"%d" % options.ttl_s
        self._room = Room(self._nodes, self._root, options)
        try:
            self._check_server(url)
        except SetupError as error:
            self.close()
            raise ConfigError(f"Tier {url}: {error}.") from None
        except ConnectionError:
            pass  # It is down for now, which the first call will report.

    def contains(self, keys: Sequence[str]) -> list[bool]:
        return self._touch(self._names(keys))

    def read(self, keys: Sequence[str], buffers: Sequence[memoryview]) -> list[int]:
        names = self._names(keys)
        heads = [memoryview(bytearray(_HEAD.size)) for _ in names]
        firsts = [
            Command(name, (b"HGET", name, _FIRST), (), (head, buffer[:PIECE_BYTES]))
            for name, head, buffer in zip(names, heads, buffers, strict=True)
        ]
        lengths = [0] * len(names)
        rest: list[tuple[int, Command]] = []
        # What is left of a damaged value would hit in every lookup, and block a new store.
        repairs: dict[int, tuple[bytes, ...]] = {}
        for index, reply in enumerate(self._nodes.run(firsts)):
            name, buffer = names[index], buffers[index]
            length, token = _HEAD.unpack(heads[index])
            if not isinstance(reply, int):
                repairs[index] = (b"EVAL", _DELETE_IF_HEADLESS, b"1", name, _FIRST)
            elif not length or reply != _HEAD.size + min(length, PIECE_BYTES):
                repairs[index] = (b"DEL", name)
            elif length <= len(buffer):
                lengths[index] = length
                for number, start in enumerate(range(PIECE_BYTES, length, PIECE_BYTES), 1):
                    into = (buffer[start : min(start + PIECE_BYTES, length)],)
                    words = (b"HGET", name, b"%b:%d" % (token, number))
                    rest.append((index, Command(name, words, (), into)))
        replies = self._nodes.run([command for _, command in rest])
        for (index, command), reply in zip(rest, replies, strict=True):
            if reply != len(command.into[0]):
                lengths[index] = 0
                if not isinstance(reply, Refusal):
                    repairs[index] = (b"DEL", command.key)
        self._nodes.run([Command(names[index], words) for index, words in repairs.items()])
        return lengths

    def write(self, keys: Sequence[str], values: Sequence[Value]) -> list[bool]:
        names = self._names(keys)
        stored = self._touch(names)
        missing = [index for index, found in enumerate(stored) if not found]
        for node, positions in self._nodes.group([names[index] for index in missing]).items():
            indexes = [missing[position] for position in positions]
            lengths = [sum(map(len, values[index])) for index in indexes]
            with self._room.reserve(node, [names[index] for index in indexes], lengths) as count:
                token = os.urandom(8).hex().encode()
                commands: list[Command] = []
                last_command = {}
                for index, length in zip(indexes[:count], lengths, strict=False):
                    commands += self._store(names[index], values[index], length, token)
                    last_command[index] = len(commands) - 1
                # A redirect would lead to a node where no room is reserved.
                replies = self._nodes.run(commands, follow_redirects=False)
            for index, position in last_command.items():
                stored[index] = replies[position] == 1
        return stored

    def delete(self, keys: Sequence[str]) -> None:
        self._nodes.run([Command(name, (b"DEL", name)) for name in self._names(keys)])

    def close(self) -> None:
        self._nodes.close()

    def _names(self, keys: Sequence[str]) -> list[bytes]:
        return [b"%b{%b}" % (self._root, key.encode()) for key in keys]

    def _touch(self, names: list[bytes]) -> list[bool]:
        commands = [Command(name, (b"EXPIRE", name, self._ttl)) for name in names]
        if names and self._options.size:  # The ledger must outlive the values that it counts.
            ledger, ttl = self._room.ledger, b"%d" % (self._options.ttl_s + LEASE_S)
            commands.append(Command(ledger, (b"EXPIRE", ledger, ttl)))
        return [reply == 1 for reply in self._nodes.run(commands)[: len(names)]]

    def _store(self, name: bytes, value: Value, length: int, token: bytes) -> Iterator[Command]:
        """Yields commands, of which the last returns 1 if the key now holds a value."""
        head = memoryview(_HEAD.pack(length, token))
        if length <= PIECE_BYTES:
            yield Command(name, (b"HSET", name, _FIRST), (head, *value))
            yield Command(name, (b"EXPIRE", name, self._ttl))
            return
        staging = b"%b:%b" % (name, token)
        # After every piece, because a piece that follows an eviction makes a key with no TTL.
        renew = Command(name, (b"EXPIRE", staging, b"%d" % LEASE_S))
        pieces = _split(value)
        for number, piece in enumerate(pieces):
            field = b"%b:%d" % (token, number) if number else _FIRST
            yield Command(name, (b"HSET", staging, field), piece if number else (head, *piece))
            yield renew
        yield Command(
            name, (b"EVAL", _PUBLISH, b"2", staging, name, b"%d" % len(pieces), self._ttl)
        )

    def _check_server(self, url: TierUrl) -> None:
        key = f"{self._root.decode()}{{probe}}:{os.urandom(8).hex()}"
        (node,) = self._nodes.group([key.encode()])
        probes = [[key if w == "K" else w for w in probe.split()] for probe in _PROBES.split(",")]
        self._nodes.check_permitted(node, probes)
        if not self._nodes.info(node, "memory").get("maxmemory") and not self._options.size:
            logger.warning(
                "Tier %s has no maxmemory, so stores stop before a server uses %s. "
                "To store more, set maxmemory on the server or ?size= in the URL.",
                url,
                format_size(DEFAULT_LIMIT_BYTES),
            )


def _split(value: Value) -> list[list[memoryview]]:
    """Regroups a value's parts into pieces, without copying."""
    pieces: list[list[memoryview]] = []
    free = 0
    for part in value:
        while part:
            if not free:
                pieces.append([])
                free = PIECE_BYTES
            taken, part = part[:free], part[free:]
            pieces[-1].append(taken)
            free -= len(taken)
    return pieces

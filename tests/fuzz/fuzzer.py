"""Feeds mutated inputs to one parser, under caps on memory and time.

A target gets a random generator, and returns an input and the check to run on it. The check
returns whether the parser accepted the input, and raises on anything but the parser's own error.
For a longer run: `python tests/fuzz/fuzzer.py TARGET COUNT SEED`.
"""

import faulthandler
import functools
import gzip
import io
import json
import os
import random
import resource
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

import msgpack
import psutil
import xxhash

from kvferry.bench.traces import TraceError, read_trace
from kvferry.connectors.config import Config
from kvferry.tiers import chunk, codec, url
from kvferry.tiers.disk.location import locate
from kvferry.tiers.disk.tier import read_size
from kvferry.tiers.redis.options import connection_settings, parse_options
from kvferry.tiers.redis.replies import ReplyReader
from kvferry.tiers.settings import ConfigError, format_size, parse_size

MEMORY_BYTES = 256 << 20
"""Beyond what the imports took."""
INPUT_TIMEOUT_S = 10

WORDS = [
    *"\0\n\r\t \"'\\/:@?#&=%[]{}~$*.,+-_e0",
    *"\ufeff\u0663\u00b2\u212a\u2100",  # A byte order mark, and look-alikes of ASCII.
    *("\r\n", "%00", "%ff", "%0a", "://", "-1", "1e999", "nan", "inf", "null", "true"),
    *(str(2**power) for power in (16, 31, 32, 63, 64)),
    "9" * 400,
    "9" * 5000,
    "[" * 3000,
]
NUMBERS = [0, 1, -1, 4095, 4096, 2**31, 2**63 - 1, 2**64 - 1, -(2**63), 0.5, 1e308]
VALUES = [*NUMBERS, float("nan"), float("inf"), None, True, "", "raw", [], [1], [[]], {}, {"a": 1}]


def mutated(generator, data, within=None):
    """Up to three edits, among the first `within` bytes."""
    data = bytearray(data)
    for _ in range(generator.randint(0, 3)):
        at = generator.randint(0, min(len(data), within or len(data)))
        new = generator.choice(
            [b"", generator.randbytes(1), generator.choice(WORDS).encode(), data[at // 2 : at]]
        )
        data[at : at + generator.choice([0, 1, len(new), len(new), 8, len(data)])] = new
    return bytes(data)


def mutated_text(generator, text):
    return mutated(generator, text.encode()).decode(errors="replace")


def mutated_fields(generator, fields):
    fields = dict(fields)
    for name in generator.sample(list(fields), generator.randint(0, 2)):
        value = fields.pop(name)
        text = mutated_text(generator, str(value))
        if generator.random() < 0.9:
            spelling = mutated_text(generator, name) if generator.random() < 0.1 else name
            fields[spelling] = generator.choice([text, generator.choice(VALUES)])
    return fields


def accepts(parse, refusal, start="", secret=None):
    try:
        parse()
    except refusal as error:
        message = str(error)
    else:
        return True
    assert message.startswith(start), message
    assert len(message.split()) > 2, f"this explains nothing: {message}"
    assert not secret or secret not in message, f"this shows the password: {message}"
    return False


KEY = chunk.tier_key("0" * 16, "shard", b"key")
PAYLOAD = bytes(random.Random(0).choices(b"\x3d\x3e\x3f\xbe", k=10_000))


@functools.cache
def sealed(compress):
    scratch = memoryview(bytearray(len(PAYLOAD))) if compress else None
    return b"".join(chunk.seal(KEY, memoryview(PAYLOAD), model="m", num_tokens=1, scratch=scratch))


def restores(value, expected=None):
    buffer = memoryview(bytearray(value.ljust(chunk.stored_bytes(len(PAYLOAD)), b"\0")))
    restore = functools.partial(chunk.restore, KEY, buffer, len(value), len(PAYLOAD))
    if ok := accepts(restore, chunk.CorruptChunk):
        assert expected in (None, buffer[chunk.HEADER_BYTES :][: len(PAYLOAD)]), "wrong bytes"
    return ok


def damaged_chunk(generator):
    value = mutated(generator, sealed(generator.random() < 0.5), generator.choice([160, None]))
    return value, lambda: restores(value, PAYLOAD)


def chunk_header(generator):
    """Well-formed headers that hold the wrong things, over a payload whose checksum is right."""
    value = sealed(generator.random() < 0.5)
    header = chunk.read_header(memoryview(value))
    payload = mutated(generator, value[chunk.HEADER_BYTES :][: header["length"]])
    header |= {"length": len(payload), "xxh3": xxhash.xxh3_64(payload).intdigest()}
    page = (b"kvferry\0" + msgpack.packb(mutated_fields(generator, header)))[: chunk.HEADER_BYTES]
    value = page.ljust(chunk.HEADER_BYTES, b"\0") + payload
    value = value.ljust(chunk.stored_bytes(len(payload)), b"\0")
    return value, lambda: restores(value)


def compressed(generator):
    """Edits the zstd frame, and mends the table so that the decoder gets that far."""
    stored, half = bytes(chunk.unseal(KEY, memoryview(sealed(True)))), len(PAYLOAD) // 2
    data = stored[:half] + mutated(generator, stored[half:-4], generator.choice([12, None]))
    data += len(data).to_bytes(4, "little")
    raw_length = generator.choice([len(PAYLOAD), len(PAYLOAD), generator.randint(0, 20_000)])

    def check():
        memory = memoryview(bytearray(data[:raw_length].ljust(raw_length, b"\0") + b"guard"))
        ok = accepts(lambda: codec.decode(memory[:raw_length], len(data)), ValueError)
        assert memory[raw_length:] == b"guard"
        return ok

    return (data, raw_length), check


def size(generator):
    text = mutated_text(generator, generator.choice(["64GiB", " 1.5 tb", "500Mi", "4096", ".5k"]))
    value = generator.choice(VALUES) if generator.random() < 0.1 else text

    def parse():
        assert parse_size(value) >= 0
        format_size(parse_size(value))  # As the messages about a size do.

    return value, lambda: accepts(parse, ValueError)


URLS = [
    "file:///nowhere/kv?size=2GB&compress=on",
    "redis://127.0.0.1:6379/2?size=1GB&ttl_s=60&prefix=a:b&timeout_s=1.5",
    "rediss://[::1]:6380?tls_verify=false&db=1",
    "rediss://localhost?tls_ca=ca.pem&password_env=UNSET",
    "redis+unix:///nowhere/redis.sock?db=2",
]


def read_url(text):
    """All that a tier does with its URL before it opens anything."""
    parsed = url.TierUrl.parse(text)
    parsed.tier_class()
    if parsed.scheme == "file":
        read_size(parsed)
        locate(parsed)
    else:
        connection_settings(parsed, parse_options(parsed))


def tier_url(generator):
    text, secret = mutated_text(generator, generator.choice(URLS)), None
    if generator.random() < 0.3:
        secret = "swordfish"
        before, after = (mutated_text(generator, "pw") for _ in range(2))
        text = f"redis://user:{before}{secret}{after}@{mutated_text(generator, 'localhost:6379')}"
    return text, lambda: accepts(lambda: read_url(text), ConfigError, "Tier ", secret)


def config(generator):
    given = {
        "cpu_size": "64GiB",
        "tiers": generator.choice([URLS[0], URLS[:2], [mutated_text(generator, URLS[1])]]),
        "chunk_tokens": 256,
        "load_timeout_s": 1.5,
        "eviction": "lru",
        "trace_file": "~/trace.jsonl",
    }
    given = mutated_fields(generator, given)
    starts = ("kv_connector_extra_config: ", "Tier ")
    return given, lambda: accepts(lambda: Config.from_extra_config(given), ConfigError, starts)


def trace(generator):
    record = {"timestamp": 5, "input_length": 600, "output_length": 7, "hash_ids": [1, 2]}
    lines = [record, mutated_fields(generator, record | {"block_tokens": 512})]
    data, path = mutated(generator, "\n".join(map(json.dumps, lines)).encode()), Path("trace")
    if generator.random() < 0.3:
        data, path = mutated(generator, gzip.compress(data, mtime=0)), Path("trace.gz")

    def check():
        path.write_bytes(data)
        return accepts(lambda: list(read_trace(path)), TraceError, (path.name, "Cannot read"))

    return (path, data), check


def redis_replies(generator):
    replies = [b":12", b"$-1", b"+OK", b"-OOM no room", b"$5\r\nhello", b"$40\r\n" + bytes(40)]
    data = mutated(generator, b"\r\n".join([*generator.choices(replies, k=3), b""]))
    packet_bytes, is_value = generator.choice([1, 7, 4096]), generator.random() < 0.5

    def check():
        stream, memory = io.BytesIO(data), memoryview(bytearray(32))
        reader = ReplyReader(lambda buffers: stream.readinto(buffers[0][:packet_bytes]))
        into = [memory[:4], memory[4:16]] if is_value else []
        ok = accepts(lambda: [reader.read(into) for _ in range(3)], ConnectionError, "the server")
        assert not any(memory[16:])
        return ok

    return (data, packet_bytes, is_value), check


TARGETS = {
    target.__name__: target
    for target in (
        *(damaged_chunk, chunk_header, compressed),
        *(size, tier_url, config, trace, redis_replies),
    )
}


def fuzz(target, count, seed):
    """Counts the outcomes, and prints the first input that raises at each place."""
    url.entry_points = functools.cache(url.entry_points)  # It reads every package's metadata.
    limit = psutil.Process().memory_info().vms + MEMORY_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
    outcomes, places = Counter(accepted=0, refused=0, crashed=0), set()
    generator = random.Random(seed)
    for _ in range(count):
        given, check = target(generator)
        faulthandler.dump_traceback_later(INPUT_TIMEOUT_S, exit=True)
        try:
            outcomes["accepted" if check() else "refused"] += 1
        except Exception as error:
            outcomes["crashed"] += 1
            if (place := tuple(traceback.format_tb(error.__traceback__))) not in places:
                places.add(place)
                print(f"Input: {given!r}", traceback.format_exc(), sep="\n", file=sys.stderr)
    faulthandler.cancel_dump_traceback_later()
    return outcomes


if __name__ == "__main__":
    name, count, seed = sys.argv[1:]
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        print(json.dumps(fuzz(TARGETS[name], int(count), int(seed))))

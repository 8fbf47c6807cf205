"""The reply reader, on any bytes and any way that the network splits them."""

import io
import itertools
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvferry.tiers.redis.replies import Refusal, ReplyReader

seeded = settings(derandomize=True, deadline=None, database=None)
splits = st.lists(st.integers(1, 40), min_size=1, max_size=4)


def reader(data, sizes=(4096,)):
    stream, sizes = io.BytesIO(data), itertools.cycle(sizes)

    def receive(buffers):
        packet = io.BytesIO(stream.read(min(next(sizes), sum(map(len, buffers)))))
        return sum(packet.readinto(buffer) for buffer in buffers)

    return ReplyReader(receive)


@seeded
@given(st.lists(st.binary(max_size=60) | st.just(b"\r\n$1\r\n"), max_size=4), splits)
def test_replies_survive_any_split(values, sizes):
    bulks = b"".join(b"$%d\r\n%b\r\n" % (len(v), v) for v in values)
    replies = reader(bulks + b":-2\r\n$-1\r\n+OK\r\n-OOM no room\r\n" + bulks, sizes)
    expected = [*values, -2, None, b"OK", Refusal("OOM", "no room")]
    assert [replies.read() for _ in expected] == expected
    for value in values:
        memory = memoryview(bytearray(40))
        assert replies.read([memory[:8], memory[8:30]]) == len(value)
        assert memory == value[:30].ljust(40, b"\0")


@seeded
@given(st.lists(st.sampled_from([*b"$ : - + * 0 1 9".split(), b"\r\n"]) | st.binary()), splits)
def test_any_bytes_end_in_a_connection_error(words, sizes):
    data, memory = b"".join(words), memoryview(bytearray(8))
    replies, count = reader(data, sizes), 0
    with suppress(ConnectionError):
        for count in range(len(data) + 2):
            replies.read([memory[:4]] if count % 2 else [])
    assert count <= len(data)
    assert not any(memory[4:])


@pytest.mark.parametrize(
    ("data", "problem"),
    [
        (b"$2000000\r\n", "announced"),
        (b"$-2\r\n", "announced"),
        (b"$1\r\nab\r\n", "longer"),
        (b"$5\r\nab", "closed"),
        (b"*1\r\n", "RESP2"),
        (b":" + b"9" * 20 + b"\r\n", "RESP2"),
        (b"+" * 5000 + b"\r\n", "overlong"),
    ],
    ids=lambda each: each[:12],
)
def test_a_bad_reply_is_named(data, problem):
    with pytest.raises(ConnectionError, match=problem):
        reader(data).read()


@pytest.mark.parametrize("data", [b":4\r\n", b"$9999999999\r\n"])
def test_a_length_is_never_taken_on_trust(data):
    with pytest.raises(ConnectionError, match=r"in place of|announced"):
        reader(data).read([memoryview(bytearray(4))])

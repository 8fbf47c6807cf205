"""The chunk format and its codec: exact for every value, and a clear error for any damage."""

import mmap

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvferry.tiers import codec
from kvferry.tiers.chunk import HEADER_BYTES, CorruptChunk, restore, seal, stored_bytes
from kvferry.tiers.interface import ALIGNMENT

KEY = "0" * 16 + "-" + "1" * 32


def floats(count, dtype=torch.bfloat16):
    values = torch.randn(count, generator=torch.Generator().manual_seed(0)).to(dtype)
    return values.view(torch.int16).numpy().tobytes()


def noise(num_bytes):
    return np.random.default_rng(0).bytes(num_bytes)


def paged(data, num_bytes):
    buffer = memoryview(mmap.mmap(-1, num_bytes + 1))[:num_bytes]
    buffer[: len(data)] = data
    return buffer


def sealed(payload, compress, in_place=False):
    source = paged(payload, len(payload))
    scratch = (source if in_place else paged(b"", len(payload))) if compress else None
    parts = seal(KEY, source, model="m", num_tokens=256, scratch=scratch)
    assert all(len(part) % ALIGNMENT == 0 for part in parts)
    return b"".join(parts)


def restored(value, raw_length):
    buffer = paged(value, max(len(value), stored_bytes(raw_length)))
    restore(KEY, buffer, len(value), raw_length)
    return bytes(buffer[HEADER_BYTES : HEADER_BYTES + raw_length])


PAYLOADS = {
    "empty": b"",
    "odd": floats(5000) + b"x",
    "noise": noise(40_000),
    "bf16": floats(30_000),
    "every 16-bit pattern, NaNs included": b"".join(
        floats(3072) + np.arange(n, n + 1024, dtype="<u2").tobytes()
        for n in range(0, 1 << 16, 1024)
    ),
    "mixed segments": noise(8192) + floats(8192) + noise(8192) + bytes(8192) + noise(10),
}


@pytest.mark.parametrize("name", PAYLOADS)
@pytest.mark.parametrize(("compress", "in_place"), [(False, False), (True, False), (True, True)])
def test_a_payload_comes_back_bit_for_bit(monkeypatch, name, compress, in_place):
    monkeypatch.setattr(codec, "_SEGMENT_BYTES", 8192)
    payload = PAYLOADS[name]
    value = sealed(payload, compress, in_place)
    assert restored(value, len(payload)) == payload
    assert len(value) <= stored_bytes(len(payload))
    assert (codec.NAME.encode() in value[:200]) == (compress and name not in ("empty", "noise"))


@pytest.mark.parametrize(("dtype", "ratio"), [(torch.bfloat16, 1.4), (torch.float16, 1.1)])
def test_floats_shrink(dtype, ratio):
    payload = floats(3 << 20, dtype)
    value = sealed(payload, compress=True)
    assert len(payload) / len(value) > ratio
    assert restored(value, len(payload)) == payload


def test_padding_holds_nothing_of_the_slots_earlier_contents():
    slot = paged(b"\xff" * 8192, 8192)
    value = b"".join(seal(KEY, slot[:5000], model="m", num_tokens=1))
    assert value[HEADER_BYTES + 5000 :] == bytes(8192 - 5000)


@pytest.mark.parametrize("compress", [False, True])
def test_a_chunk_of_another_shape_is_refused(compress):
    with pytest.raises(CorruptChunk, match="wrong shape"):
        restored(sealed(floats(8192), compress), 8192)


EDITS = st.lists(st.tuples(st.integers(0, 1 << 20), st.binary(min_size=1, max_size=9)), max_size=4)


def edited(data, edits, within):
    data = bytearray(data)
    for position, replacement in edits:
        position %= within
        data[position : position + len(replacement)] = replacement[: len(data) - position]
    return bytes(data)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(EDITS, st.booleans(), st.sampled_from([160, 20_000]), st.integers(0, 9))
def test_damage_gives_an_error_or_changes_nothing(edits, compress, within, cut):
    payload = floats(8192)
    value = sealed(payload, compress)
    value = edited(value, edits, min(within, len(value)))[: len(value) if cut else within]
    try:
        assert restored(value, len(payload)) == payload
    except CorruptChunk as error:
        assert str(error)  # noqa: PT017


@settings(max_examples=300, derandomize=True, deadline=None)
@given(EDITS, st.integers(-20, 20))
def test_the_decoder_stays_within_its_buffer_on_any_input(edits, stretch):
    memory = paged(floats(8192) + b"guard", 16384 + 5)
    buffer = memory[:16384]
    length = codec.encode(buffer, buffer)
    buffer[8192:length] = edited(buffer[8192:length], edits, 16 if stretch % 2 else length - 8192)
    try:
        codec.decode(buffer, length + stretch // 19)
    except ValueError as error:
        assert str(error)  # noqa: PT017
    assert memory[16384:] == b"guard"

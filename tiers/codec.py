"""A lossless codec for 16-bit floats. It works in place, on any bytes at all.

A value's high byte holds its sign and exponent, of which real KV uses very few, and is entropy
coded. The low byte is noise, and is kept as it is. docs/storage.md describes the format.
"""

import struct

import numpy as np

NAME = "planes-zstd"
_SEGMENT_BYTES = 4 << 20  # Bounds the scratch memory, yet takes few calls.
_MIN_SEGMENT_BYTES = 4096
_LENGTH = struct.Struct("<I")


def encode(source: memoryview, target: memoryview) -> int | None:
    """Returns the length written, or None if nothing was gained. `target` may be `source`.

    It must be as long as `source`. After None, `source` is as it was.
    """
    import zstandard

    # Matches are rare in KV and slow to look for. This leaves little but the Huffman stage.
    parameters = zstandard.ZstdCompressionParameters.from_level(1, min_match=7, hash_log=6)
    compressor = zstandard.ZstdCompressor(compression_params=parameters)
    lengths, position = [], 0
    for start in range(0, len(source), _SEGMENT_BYTES):
        segment = source[start : start + _SEGMENT_BYTES]
        parts: list[bytes | memoryview] = [segment]
        if len(segment) >= _MIN_SEGMENT_BYTES and len(segment) % 2 == 0:
            values = np.frombuffer(segment, "<u2")
            frame = compressor.compress((values >> 8).astype(np.uint8).data)
            if len(frame) <= len(values) * 7 // 8:
                parts = [values.astype(np.uint8).data, frame]
        lengths.append(sum(map(len, parts)))
        for part in parts:  # Never ahead of what has been read, since no segment grows.
            _copy(part, target, position)
            position += len(part)
    table = b"".join(map(_LENGTH.pack, lengths))
    if position == len(source):
        return None
    target[position : position + len(table)] = table
    return position + len(table)


def _copy(part: bytes | memoryview, target: memoryview, position: int) -> None:
    """Unlike a slice assignment, this releases the GIL. It allows for overlap."""
    np.frombuffer(target, np.uint8, len(part), position)[:] = np.frombuffer(part, np.uint8)


def decode(buffer: memoryview, length: int) -> None:
    """Expands the first `length` bytes to fill `buffer`. Raises ValueError if they do not."""
    import zstandard

    starts = range(0, len(buffer), _SEGMENT_BYTES)
    end = length - len(starts) * _LENGTH.size
    if not 0 <= end <= length <= len(buffer):
        raise ValueError("the table of segments does not fit")
    lengths = [size for (size,) in _LENGTH.iter_unpack(buffer[end:length])]
    segments = [buffer[start : start + _SEGMENT_BYTES] for start in starts]
    if sum(lengths) != end or any(n > len(s) for n, s in zip(lengths, segments, strict=True)):
        raise ValueError("the table of segments is wrong")
    decompressor = zstandard.ZstdDecompressor(max_window_size=_SEGMENT_BYTES)
    # Last first, so that a segment overwrites only what has been decoded.
    for size, segment in zip(reversed(lengths), reversed(segments), strict=True):
        stored, end = buffer[end - size : end], end - size
        if size == len(segment):
            _copy(stored, segment, 0)
            continue
        values = np.frombuffer(segment, "<u2")
        low, frame = np.frombuffer(stored, np.uint8, len(values)).copy(), stored[len(values) :]
        try:
            if zstandard.frame_content_size(frame) != len(values):  # Before it is allocated.
                raise ValueError("a segment has the wrong size")
            high = np.frombuffer(decompressor.decompress(frame), np.uint8)
        except zstandard.ZstdError as error:
            raise ValueError(str(error)) from None
        np.multiply(high, 256, out=values, dtype=np.uint16)
        np.bitwise_or(values, low, out=values)

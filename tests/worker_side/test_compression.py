import pytest
import torch

from kvferry.worker_side import compression
from kvferry.worker_side.compression import Compression, Meter

MIB = 1 << 20


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def meter(bytes_per_s, call_bytes=32 * MIB, num_threads=1):
    clock = Clock()
    meter = Meter(clock)
    for _ in range(3 * 32 * MIB // call_bytes):
        calls = [meter.timing() for _ in range(num_threads)]
        for call in calls:
            call.__enter__().append(call_bytes)
        clock.now += num_threads * call_bytes / bytes_per_s
        for call in calls:
            call.__exit__(None, None, None)
        clock.now += 100  # Idle time does not count.
    return meter


@pytest.mark.parametrize("num_threads", [1, 4])
def test_a_meter_gives_the_rate_of_all_threads_together(num_threads):
    assert meter(1e9, 8 * MIB, num_threads).bytes_per_s == pytest.approx(1e9)


@pytest.mark.parametrize(
    ("forced", "reads", "writes", "expected"),
    [
        (None, None, None, False),
        (None, None, (1e8,), True),
        (None, None, (5e8,), False),
        (None, (5e9,), (1e8,), False),
        (None, (1e8,), (1e8,), True),
        (None, None, (1e7, 64 << 10), False),
        (True, (5e9,), (5e9,), True),
        (False, (1e8,), (1e8,), False),
    ],
)
def test_only_a_tier_slower_than_the_decoder_is_compressed(
    monkeypatch, forced, reads, writes, expected
):
    monkeypatch.setattr(compression, "_decoding_rate", lambda sample: 4e9)
    choice = Compression(forced, num_readers=1)
    choice.reads, choice.writes = (meter(*way) if way else Meter() for way in (reads, writes))
    assert choice.pays(memoryview(b"")) is expected


def test_kv_that_does_not_shrink_is_never_compressed_by_default():
    pytest.importorskip("zstandard")
    for values, expected in (
        (torch.randn(MIB).bfloat16(), True),
        (torch.randint(256, (MIB,)).byte(), False),
    ):
        choice = Compression(None, num_readers=1)
        choice.writes = meter(1e3)
        assert choice.pays(values.view(torch.uint8).numpy().data) is expected

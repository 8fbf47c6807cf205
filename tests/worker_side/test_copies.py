"""Bytes and ordering, on the CPU, on the stream double, and with `-m gpu` on a GPU."""

import json

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from kvferry.bench import copy as bench_copy
from kvferry.bench.shapes import LAYOUTS, Layers, Shape, fill_randomly, view_layers
from kvferry.cli.main import build_app
from kvferry.connectors.messages import Plan
from kvferry.worker_side import lane, layout
from support.stream_double import LazyDevice, LazyStream

DTYPES = [torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.int8]


def random_bytes(device, *shape, seed=0):
    return fill_randomly(torch.empty(shape, dtype=torch.uint8, device=device.torch_device), seed)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("order", LAYOUTS)
def test_every_layout_and_dtype(make_rig, device, order, dtype):
    # With two heads, fused and split K/V would have equal shapes. Only the strides tell.
    shape = Shape((Layers(3, 2, 24),), dtype)
    layers = view_layers(random_bytes(device, 20 * 16 * shape.token_bytes), shape, 20, order)
    make_rig(device, layers).assert_round_trip()


def test_layers_in_separate_allocations_with_unequal_padded_pages(make_rig, device):
    pages = [random_bytes(device, 20, 1000 + n, seed=n) for n in range(3)]
    layers = [page[:, 3 : 3 + size] for page, size in zip(pages, (656, 132, 7), strict=True)]
    padding = [page[:, 700:].clone() for page in pages]
    make_rig(device, layers).assert_round_trip()
    assert all(torch.equal(page[:, 700:], kept) for page, kept in zip(pages, padding, strict=True))


@settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.permutations(range(5)), st.tuples(*[st.integers(1, 3)] * 3), st.integers(1, 17))
def test_any_strides(make_rig, device, order, sizes, content):
    logical = (sizes[0], 16, *sizes[1:], content)
    memory = random_bytes(device, *(logical[axis] for axis in order))
    rig = make_rig(device, list(memory.permute([order.index(axis) for axis in range(5)])))
    rig.assert_round_trip()
    rig.worker.close()


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_layers_further_apart_than_32_bits_can_count(make_rig, device):
    size = min(40 << 30, torch.cuda.mem_get_info()[0] * 3 // 4 >> 20 << 20)
    memory = torch.empty(size, dtype=torch.uint8, device=device.torch_device)
    layers = [
        fill_randomly(part, n).view(24, -1)
        for n, part in enumerate((memory[: 24 << 16], memory[-24 << 16 :]))
    ]
    make_rig(device, layers).assert_round_trip()


def test_a_block_larger_than_the_device_buffer(make_rig, device, monkeypatch):
    monkeypatch.setattr(layout, "MAX_ROW_BYTES", 300)
    monkeypatch.setattr(lane, "ROUND_BYTES", 700)
    monkeypatch.setattr(lane, "_HOST_ROUND_BYTES", 700)
    make_rig(device).assert_round_trip()


def test_a_contiguous_run_skips_the_gather(make_rig, device, monkeypatch):
    rig = make_rig(device, list(random_bytes(device, 24, 3, 2, 16, 32).transpose(0, 1)))
    if not device.is_host:
        monkeypatch.setattr(lane._Mover, "_index_rows", None)
    rig.assert_round_trip(list(range(2, 10)), list(range(13, 21)))


def test_a_load_can_take_the_middle_of_a_chunk(make_rig, device):
    rig = make_rig(device)
    expected = rig.snapshot()
    expected[[20, 21]] = expected[[5, 3]]
    rig.store(rig.chunks([9, 5, 3, 7]))
    assert rig.load(rig.chunks([20, 21], skip_blocks=1))
    assert torch.equal(rig.snapshot(), expected)


@pytest.mark.parametrize(("block_id", "slot"), [(24, 0), (-1, 0), (1, 8), (1, -1)])
def test_a_block_or_slot_out_of_range_fails_the_copy_and_nothing_else(
    make_rig, device, block_id, slot
):
    rig = make_rig(device)
    before = rig.snapshot()
    assert not rig.load(rig.chunks([block_id], [slot]))
    assert torch.equal(rig.snapshot(), before)
    rig.assert_round_trip()


def store_waits_for_the_forward_pass(rig):
    rig.compute(lambda: [layer[1].fill_(7) for layer in rig.layers])
    rig.store(rig.chunks([1, 2, 3, 4]))
    rig.load(rig.chunks([5, 6, 7, 8]))
    assert (rig.snapshot()[5] == 7).all()


def load_waits_for_the_last_reader_of_its_blocks(rig):
    rig.store(rig.chunks([1, 2, 3, 4]))
    before = rig.layers[0][5].clone()
    read = torch.empty_like(before)
    rig.compute(lambda: read.copy_(rig.layers[0][5]))
    rig.load(rig.chunks([5, 6, 7, 8]))
    rig.snapshot()
    assert torch.equal(read, before)


def a_copy_is_reported_only_once_it_has_landed(rig):
    rig.assert_round_trip()


def a_fence_lands_copies_before_their_blocks_are_reused(rig):
    expected = rig.snapshot()[1]
    rig.compute(lambda: None)
    store_id = rig.start_store(rig.chunks([1, 2, 3, 4]))
    rig.worker.before_step(Plan(fence=True))
    for layer in rig.layers:
        layer[1].zero_()
    rig.wait(lambda: store_id in rig.copied)
    rig.load(rig.chunks([5, 6, 7, 8]))
    assert torch.equal(rig.snapshot()[5], expected)


ORDERINGS = {
    store_waits_for_the_forward_pass: (LazyStream, "wait"),
    load_waits_for_the_last_reader_of_its_blocks: (LazyStream, "wait"),
    a_copy_is_reported_only_once_it_has_landed: (LazyStream, "synchronize"),
    a_fence_lands_copies_before_their_blocks_are_reused: (bench_copy.Worker, "before_step"),
}


@pytest.mark.parametrize("case", ORDERINGS, ids=lambda case: case.__name__)
def test_ordering(make_rig, device, case):
    case(make_rig(device))


@pytest.mark.parametrize("case", ORDERINGS, ids=lambda case: case.__name__)
def test_the_double_catches_a_missing_wait(make_rig, monkeypatch, case):
    monkeypatch.setattr(*ORDERINGS[case], lambda *args: None)
    with pytest.raises(AssertionError, match=r"tensor\("):
        case(make_rig(LazyDevice(max_delay_s=0.05)))


def test_a_short_load_overtakes_a_long_one(make_rig, monkeypatch):
    monkeypatch.setattr(lane, "ROUND_BYTES", 1024)
    rig = make_rig(LazyDevice(max_delay_s=0.002))
    with rig.device.stalled():
        long = rig.start_load(rig.chunks(list(range(4, 24))))
        short = rig.start_load(rig.chunks([1]))
    rig.wait(lambda: rig.finished)
    assert rig.finished == [short]
    rig.wait(lambda: long in rig.finished)


class TestBenchCopy:
    ARGUMENTS = "bench copy --shape small --layout all --mib 1 --repeats 1 --json"

    @pytest.mark.slow
    @pytest.mark.parametrize(
        "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
    )
    def test_reports_every_layout(self, device, monkeypatch):
        monkeypatch.setattr(bench_copy, "default_device", lambda: device)
        results = json.loads(CliRunner().invoke(build_app(), self.ARGUMENTS).stdout)["results"]
        assert [row["layout"] for row in results] == list(LAYOUTS)
        assert all(row["both"]["kvferry"] > 0 < row["load"]["per_block"] for row in results)

    def test_notices_wrong_bytes(self, monkeypatch):
        monkeypatch.setattr(lane._Mover, "enqueue", lambda *args: None)
        result = CliRunner().invoke(build_app(), self.ARGUMENTS)
        assert isinstance(result.exception, bench_copy.WrongBytes)

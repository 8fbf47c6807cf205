"""A slow tier is compressed, and one that is slower than recomputing is skipped."""

import time
from dataclasses import replace

import pytest

from kvferry.scheduler_side import costs, matcher
from kvferry.tiers.directory import Directory
from kvferry.tiers.disk.tier import DiskTier
from kvferry.tiers.settings import ConfigError
from kvferry.tiers.url import TierUrl
from support.offline import DENSE, kvferry, prompt
from support.redis_server import wait_until

pytestmark = pytest.mark.slow
WIDE = replace(DENSE, layers=(replace(DENSE.layers[0], num_values=64),))


@pytest.fixture
def throttle(monkeypatch):
    """Seconds that the disk tier adds to each call."""
    delays = {"read": 0, "contains": 0}

    def slow_down(method):
        original = getattr(DiskTier, method)

        def slowed(*args, **kwargs):
            time.sleep(delays[method])
            return original(*args, **kwargs)

        monkeypatch.setattr(DiskTier, method, slowed)

    for method in delays:
        slow_down(method)
    return delays


@pytest.fixture
def prefill_s(monkeypatch):
    """Fixes the measured prefill rate, so that no test depends on this machine's speed."""

    def fix(seconds_per_token):
        patience = lambda self, num_tokens: 0.05 + num_tokens * seconds_per_token  # noqa: E731
        monkeypatch.setattr(costs.Costs, "patience_s", patience)

    return fix


@pytest.mark.parametrize("cpu_size", [0, "48MiB"])
def test_compressed_and_raw_chunks_load_side_by_side(start, file_url, cpu_size):
    sizes = []
    for length, choice in ((1100, "OFF"), (2100, "on")):
        engine = start(
            kvferry(cpu_size=cpu_size, tiers=[f"{file_url}&Compress={choice}"]), shape=WIDE
        )
        before = engine.gauges["used_bytes", file_url.partition("?")[0]]
        engine.ask(prompt(length))
        sizes.append(engine.gauges["used_bytes", file_url.partition("?")[0]] - before)
    assert sizes[1] < sizes[0] / 1.2
    assert start(kvferry(tiers=[file_url]), shape=WIDE).ask(prompt(2100)).num_loaded_tokens == 2048


def test_an_unknown_choice_is_refused(start, file_url):
    with pytest.raises(ConfigError, match="auto, on or off"):
        start(kvferry(tiers=[f"{file_url}&compress=zstd"]))


def test_a_throttled_tier_is_skipped_counted_probed_and_used_again(
    start, file_url, throttle, prefill_s, monkeypatch
):
    monkeypatch.setattr(costs, "PROBE_INTERVAL_S", 0)
    prefill_s(0.0001)
    engine = start(kvferry(cpu_size=0, tiers=[file_url]))
    cold = engine.ask(prompt(1100), 2)
    throttle["read"] = 0.2
    results = [engine.reload(prompt(1100), 2) for _ in range(3)]
    assert [result.num_loaded_tokens for result in results] == [1024, 1024, 0]
    assert (results[2].tokens, engine.total("skipped_tokens")) == (cold.tokens, 1024)
    throttle["read"] = 0
    wait_until(lambda: engine.reload(prompt(1100)).num_loaded_tokens == 1024)


def test_a_slow_tier_that_still_beats_a_slower_model_is_used(start, file_url, throttle, prefill_s):
    prefill_s(0.01)
    engine = start(kvferry(cpu_size=0, tiers=[file_url]))
    engine.ask(prompt(1100))
    throttle["read"] = 0.08
    assert {engine.reload(prompt(1100)).num_loaded_tokens for _ in range(4)} == {1024}


def test_a_healthy_tier_is_never_skipped_not_even_after_a_stall(start, file_url, throttle):
    engine = start(kvferry(cpu_size=0, tiers=[file_url]))
    engine.ask(prompt(1100))
    for turn in range(30):
        throttle["read"] = 0.2 if turn == 10 else 0
        assert engine.reload(prompt(1100)).num_loaded_tokens == 1024
    assert engine.total("skipped_tokens") == 0


def test_the_nearer_tier_serves_even_if_it_answers_second(
    start, file_url, redis_url, throttle, monkeypatch
):
    monkeypatch.setattr(matcher, "_NEARER_S", 1)
    engine = start(kvferry(cpu_size=0, tiers=[file_url, redis_url]))
    engine.ask(prompt(1100))
    throttle["contains"] = 0.02
    engine.reload(prompt(1100))
    assert engine.totals["hit_tokens", file_url.partition("?")[0]] == 1024


def test_a_farther_tier_stands_in_for_a_skipped_one(
    start, file_url, redis_url, throttle, prefill_s
):
    prefill_s(0.0001)
    engine = start(kvferry(cpu_size=0, tiers=[file_url, redis_url]))
    engine.ask(prompt(1100))
    throttle["read"] = 0.2
    assert {engine.reload(prompt(1100)).num_loaded_tokens for _ in range(3)} == {1024}
    assert engine.totals["hit_tokens", redis_url.partition("?")[0]] == 1024


def test_a_tier_that_beats_recomputing_is_not_left_for_a_farther_one(
    start, file_url, redis_url, throttle, prefill_s
):
    prefill_s(0.01)
    engine = start(kvferry(cpu_size=0, tiers=[file_url, redis_url]))
    engine.ask(prompt(1100))
    throttle["read"] = 0.08
    for _ in range(4):
        engine.reload(prompt(1100))
    assert ("skipped_tokens", file_url.partition("?")[0]) not in engine.totals


def test_a_tier_whose_lookups_are_slow_is_not_waited_for(start, file_url, throttle, prefill_s):
    prefill_s(0)
    engine = start(kvferry(cpu_size=0, tiers=[file_url]))
    engine.ask(prompt(1100))
    throttle["contains"] = 0.1
    for _ in range(3):
        assert engine.reload(prompt(1100)).num_loaded_tokens == 1024
    result = engine.add(prompt(1100, 1), kv_transfer_params={"kvferry_store": False})
    assert engine.half.match(result.request_id, 0) == 0


def test_lookups_that_nobody_waits_for_any_more_are_dropped(file_url, throttle):
    directory = Directory([("disk", TierUrl.parse(file_url).open())], timeout_s=0.2)
    throttle["contains"] = 0.02
    lookups = [directory.look_up("0" * 16, ["shard"], [b"key"]) for _ in range(5000)]
    wait_until(lookups[-1].done, timeout_s=20)
    directory.close()


def test_prefill_is_timed_from_its_first_step_to_its_first_token():
    class Tokens:
        num_tokens = 1000

    now, tokens = [0.0], Tokens()
    measured = costs.Costs(1, lambda: now[0])
    measured.prefill_started("a", tokens, 800)
    measured.prefill_started("aborted", Tokens(), 800)
    now[0] = 1.0
    measured.forget("aborted")
    assert measured.patience_s(1) == float("inf")
    now[0], tokens.num_tokens = 2.0, 1001
    measured.watch_prefills()
    assert measured.patience_s(400) == pytest.approx(1.0 + costs.MARGIN_S)

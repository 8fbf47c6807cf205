"""A failed load is recomputed even when other requests hold, or want, the blocks that it needs."""

from dataclasses import replace

import pytest

from kvferry.bench.shapes import Layers, Shape
from support.offline import kvferry, prompt

FULL = Layers(1, 2, 8)
# Of these 149 blocks, a prompt of 1,030 tokens takes 67 to load, and 130 to compute.
TIGHT = {"shape": Shape((FULL, replace(FULL, window_tokens=32))), "num_blocks": 150}
FIRST, SECOND = prompt(1030, seed=1), prompt(1030, seed=2)


@pytest.fixture
def warm(start):
    def warm(policy="fcfs", **options):
        engine_args = {"max_model_len": 1040, "scheduling_policy": policy}
        engine = start(**TIGHT, engine_args=engine_args, **options)
        answers = [engine.ask(tokens).tokens for tokens in (FIRST, SECOND)]
        engine.forget()
        return engine, answers

    return warm


def fail_a_load(engine, **options):
    """Returns the request once vLLM has heard of the failure, and before it schedules again."""
    engine.devices[0].num_faults = 1000
    result = engine.add(FIRST, **options)
    engine.run(until=lambda: engine.scheduler.failed_recving_kv_req_ids)
    engine.devices[0].num_faults = 0
    return result


@pytest.mark.parametrize("runner", ["gpu", "cpu"])
def test_it_lets_the_loads_behind_it_give_their_blocks_back(warm, runner):
    engine, answers = warm(runner=runner)
    engine.devices[0].num_faults = 1000
    results = [engine.add(tokens) for tokens in (FIRST, SECOND)]
    engine.step()
    assert len(engine.scheduler.kv_holding_waiting) == 2
    engine.run(until=lambda: not engine.unfinished, timeout_s=5)
    engine.devices[0].num_faults = 0
    assert [result.tokens for result in results] == answers


def test_its_reservation_does_not_strand_a_load_that_is_ahead_of_it(warm):
    engine, answers = warm("priority")
    failed = fail_a_load(engine, priority=1)
    urgent = engine.add(SECOND, priority=0)
    engine.run(timeout_s=5)
    assert [failed.tokens, urgent.tokens] == answers
    assert (failed.num_loaded_tokens, urgent.num_loaded_tokens) == (0, 1024)


def test_it_is_not_loaded_again_although_a_tier_still_has_it(warm, tmp_path):
    engine, answers = warm(transfer_config=kvferry(tiers=[f"file://{tmp_path}/kv"]))
    failed = fail_a_load(engine)
    engine.run(timeout_s=5)
    assert (failed.tokens, failed.num_loaded_tokens) == (answers[0], 0)


def test_others_wait_only_until_it_starts(warm):
    engine, _ = warm()
    failed = fail_a_load(engine, max_tokens=9)
    short = engine.add(prompt(5))
    engine.run(until=lambda: short.finish_reason is not None, timeout_s=5)
    assert failed.finish_reason is None


@pytest.mark.parametrize("has_failed", [False, True])
def test_nobody_waits_for_one_that_was_aborted(warm, has_failed):
    engine, _ = warm()
    if has_failed:
        engine.abort(fail_a_load(engine))
    else:
        with engine.devices[0].stalled():
            engine.devices[0].num_faults = 1000
            loading = engine.add(FIRST)
            engine.step()
            engine.abort(loading)
        engine.run(timeout_s=5)
        engine.devices[0].num_faults = 0
    assert engine.ask(SECOND).num_loaded_tokens == 1024

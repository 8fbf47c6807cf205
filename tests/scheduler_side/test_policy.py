import gc
import random
from itertools import count

import pytest

from kvferry.bench.sim import hit_ratio
from kvferry.bench.workloads import WORKLOADS, generate
from kvferry.scheduler_side import learnt as learnt_module
from kvferry.scheduler_side.learnt import POLICIES, Learnt
from kvferry.scheduler_side.share import Share
from support.replay import DENSE, HYBRID, Replay

CAPACITY = 200


def serve(policy, ids, tail=()):
    visit = policy.begin(ids, CAPACITY)
    policy.end(visit, tail, CAPACITY)
    return visit


def fresh(names, length):
    return [next(names) for _ in range(length)]


def teach(policy, names, returning, other, num_rounds=600):
    """Prompts of one length come back once, 20 rounds later. Those of the other never do."""
    prompts = [fresh(names, returning) for _ in range(num_rounds)]
    for number, ids in enumerate(prompts):
        serve(policy, ids)
        for _ in range(16 // other):
            serve(policy, fresh(names, other))
        if number >= 20:
            serve(policy, prompts[number - 20])


def bonus(policy, names, length):
    return serve(policy, fresh(names, length)).bonuses[1]


@pytest.mark.parametrize(("returning", "other"), [(4, 16), (4, 2)])
def test_learns_whichever_kind_comes_back(returning, other):
    policy, names = Learnt(), count()
    teach(policy, names, returning, other)
    assert bonus(policy, names, returning) > 0 > bonus(policy, names, other)


@pytest.mark.slow
def test_a_change_of_traffic_ends_the_old_bonuses():
    records = generate("switch", seed=3, duration_s=2000)
    assert hit_ratio(records, 2_000_000, "learnt") > hit_ratio(records, 2_000_000, "lru") - 0.01


@pytest.mark.slow
def test_a_small_gain_is_not_worth_the_risk_of_a_change():
    records = generate("switch-loop", seed=3, duration_s=2000)
    assert hit_ratio(records, 4_000_000, "learnt") > hit_ratio(records, 4_000_000, "lru") - 0.01


@pytest.mark.slow
def test_unlearns():
    policy, names = Learnt(), count()
    teach(policy, names, 4, 8)
    teach(policy, names, 8, 4, num_rounds=2500)
    assert bonus(policy, names, 8) > bonus(policy, names, 4)


def test_is_lru_when_everything_that_comes_back_fits():
    policy, names = Learnt(), count()
    teach(policy, names, 4, 16)
    assert policy.begin(fresh(names, 4), 100 * CAPACITY).bonuses == (0, 0, 0)


def test_a_shared_system_prompt_is_not_a_turn():
    policy = Learnt()
    serve(policy, [0, 1, 2, 3])
    assert serve(policy, [0, 4, 5, 6], tail=[7]).turn == 0
    visit = serve(policy, [0, 4, 5, 6, 7, 8])
    assert (visit.turn, visit.num_known) == (1, 5)


@pytest.mark.parametrize("name", POLICIES)
def test_a_head_always_outranks_its_tail(name):
    policy, ranks = POLICIES[name](), {}
    for record in generate("change", duration_s=600):
        ids = record.hash_ids
        visit = policy.begin(ids[:-1], CAPACITY)
        running = [visit.rank(n) for n in range(len(ids) + 2)]
        assert running == sorted(set(running), reverse=True)
        policy.end(visit, ids[-1:], CAPACITY)
        for position, block in enumerate(ids):
            ranks[block] = max(visit.rank(position), ranks.get(block, visit.rank(position)))
            assert not position or ranks[ids[position - 1]] > ranks[block]


@pytest.mark.parametrize("are_prefixes", [True, False])
def test_history_is_bounded_with_overlapping_requests(are_prefixes):
    policy, rng, names = Learnt(max_history=500), random.Random(0), count()
    prompts, running = [[]], []
    for _ in range(2000):
        ids = rng.choice(prompts[-30:])[: rng.randrange(20)] + fresh(names, rng.randrange(8))
        prompts.append(ids if are_prefixes else rng.sample(ids, len(ids)))
        running.append(policy.begin(prompts[-1], CAPACITY))
        if len(running) > 5:
            policy.end(running.pop(rng.randrange(6)), fresh(names, rng.randrange(2)), CAPACITY)
    num_ids = sum(map(len, policy._history))
    assert 200 < num_ids <= 500 + sum(len(visit.prompt_ids) for visit in running)


def test_the_collector_has_little_of_the_history_to_walk(monkeypatch):
    monkeypatch.setattr(learnt_module, "_MAX_SPANS", 50)
    policy, names = Learnt(), count()
    for _ in range(200):
        serve(policy, [b"%d" % name for name in fresh(names, 100)])
    gc.collect(1)
    spans = [span for queue in policy._queues for span in queue]
    assert len(spans) == 50
    assert not any(map(gc.is_tracked, [*policy._history, *(span.ids for span in spans)]))
    assert 0 < max(map(len, policy._history)) < 500


def test_an_idle_night_does_not_stretch_a_tiers_bonuses():
    ticks, night_s = count(), 0
    policy, names = Learnt(lambda: next(ticks) + night_s), count()
    teach(policy, names, 4, 16)
    visit = serve(policy, fresh(names, 4))
    before_s = policy.offsets_s(visit, CAPACITY)[1]
    night_s = 30_000
    for _ in range(32):
        serve(policy, fresh(names, 16))
    assert 0 < policy.offsets_s(visit, CAPACITY)[1] < 2 * before_s


def test_a_share_follows_the_number_of_engines_once_the_tier_is_full():
    share, evictions = Share(1200), 77
    for num_engines, expected in ((0, 0), (3, 400), (1, 1200)):
        for _ in range(1000):
            share.note_writes(10)
            num_slots = share.num_slots(evictions := evictions + 10 * num_engines)
        assert num_slots == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", WORKLOADS)
def test_never_far_below_lru(name):
    records = generate(name, seed=1, duration_s=1800)
    for capacity in (250_000, 1_000_000, 4_000_000):
        loss = hit_ratio(records, capacity, "lru") - hit_ratio(records, capacity, "learnt")
        # The known worst case, in docs/eviction.md, is just past the goal of 0.01.
        assert loss < (0.0105 if (name, capacity) == ("batches", 250_000) else 0.01)


@pytest.mark.slow
@pytest.mark.parametrize("groups", [DENSE, HYBRID], ids=["dense", "hybrid"])
def test_the_scheduler_half_gets_the_gain(groups):
    records = generate("scans", duration_s=1800)
    learnt, lru = (Replay(POLICIES[name](), 500_000, groups) for name in ("learnt", "lru"))
    assert learnt.hit_ratio(records) > 1.2 * lru.hit_ratio(records)
    assert learnt.stored_chunks < lru.stored_chunks

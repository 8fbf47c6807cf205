from hypothesis import given, settings
from hypothesis import strategies as st

from kvferry.scheduler_side.index import Index


def filled(*ranks):
    index = Index()
    index.add_slots(len(ranks))
    for rank in ranks:
        assert put(index, b"%d" % rank, rank)
    return index


def put(index, key, rank):
    if entry := index.reserve(key, rank):
        index.publish(entry)
        index.unpin(entry)
    return entry


def test_a_chunk_that_ranks_no_higher_than_all_others_is_refused():
    index = filled(5, 6)
    assert not put(index, b"new", 5)
    assert index.num_evictions == 0


def test_a_rank_never_falls():
    index = filled(1, 2, 3)
    index.touch(b"1", 9)
    index.touch(b"1", 0)
    assert put(index, b"new", 10)
    assert index.get(b"1")
    assert not index.get(b"2")


def test_a_pinned_chunk_is_passed_over_until_it_is_released():
    index = filled(1, 2)
    index.pin(entry := index.get(b"1"))
    assert put(index, b"a", 10)
    assert index.get(b"1") is entry
    index.unpin(entry)
    assert put(index, b"b", 11)
    assert not index.get(b"1")
    index.assert_idle()


def test_a_search_for_a_victim_is_short_and_the_next_one_goes_on_from_it():
    index = filled(*range(6000))
    for rank in range(6000):
        index.touch(b"%d" % rank, 20_000 - rank)
    assert not put(index, b"new", 30_000)
    assert put(index, b"new", 30_000)
    assert not index.get(b"5999")
    index.assert_idle()


def test_forgotten_chunks_do_not_pile_up():
    index = filled(1, 2)
    for _ in range(1000):
        index.clear()
        put(index, b"key", 3)
    assert len(index._heap) <= 5


@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 7), st.integers(0, 30), st.booleans()), min_size=20))
def test_holds_the_chunks_of_highest_rank(uses):
    index, expected = Index(), {}
    index.add_slots(3)
    for number, (name, rank, forgets) in enumerate(uses):
        key, rank = b"%d" % name, (rank << 20) + number
        if not (entry := index.get(key)):
            put(index, key, rank)
        index.touch(key, rank)
        expected[key] = max(rank, expected.get(key, 0))
        if entry and forgets:
            index.forget(entry)
            del expected[key]
        expected = dict(sorted(expected.items(), key=lambda item: item[1])[-3:])
        assert {k: entry.rank for k, entry in index._entries.items()} == expected
    index.assert_idle()

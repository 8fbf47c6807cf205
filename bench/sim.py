"""Replays a trace through the connector's own index and policies, and through the optimum.

A request hits its leading blocks that are all cached. It arrives and ends in one instant.
"""

import heapq
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from kvferry.bench.traces import Record, TraceError, read_trace
from kvferry.scheduler_side.index import Index
from kvferry.scheduler_side.learnt import POLICIES
from kvferry.scheduler_side.policy import Policy

OPTIMUM = "optimum"
MAX_BLOCKS = 20_000_000


def load(path: Path) -> list[Record]:
    """Returns the requests in order of arrival."""
    records: list[Record] = []
    num_blocks = 0
    for record in read_trace(path):
        records.append(record)
        if (num_blocks := num_blocks + len(record.hash_ids) + 20) > MAX_BLOCKS:
            raise TraceError(
                f"{path} is too long to replay. Keep its first {len(records) - 1:,} requests."
            )
    if not any(record.input_length for record in records):
        raise TraceError(f"{path} holds no request with any input.")
    if len({record.block_tokens for record in records}) > 1:
        raise TraceError(f"{path} mixes several values of block_tokens. Split it.")
    return sorted(records, key=lambda record: record.timestamp)


def count_blocks(records: Sequence[Record]) -> int:
    return len({name for record in records for name in record.hash_ids})


def hit_ratio(records: Sequence[Record], capacity_tokens: int, policy: str) -> float:
    capacity = min(capacity_tokens // records[0].block_tokens, count_blocks(records))
    if policy == OPTIMUM:
        hits = _replay_optimum(records, capacity)
    else:
        hits = _replay(records, capacity, POLICIES[policy]())
    hit_tokens = sum(
        min(num_blocks * record.block_tokens, record.input_length)
        for record, num_blocks in zip(records, hits, strict=True)
    )
    return hit_tokens / sum(record.input_length for record in records)


def _leading(keys: Sequence[bytes], find: Callable[[bytes], object]) -> int:
    return next((n for n, key in enumerate(keys) if find(key) is None), len(keys))


def _keys(record: Record) -> list[bytes]:
    return [b"%d" % name for name in record.hash_ids]


def _replay(records: Sequence[Record], capacity: int, policy: Policy) -> Iterable[int]:
    index = Index()
    index.add_slots(capacity)
    for record in records:
        keys = _keys(record)
        yield _leading(keys, index.get)
        # A partial block plays the part of the generated tail: it may never be asked for.
        num_whole = record.input_length // record.block_tokens
        visit = policy.begin(keys[:num_whole], capacity)
        policy.end(visit, keys[num_whole:], capacity)
        ranked = [(key, visit.rank(position)) for position, key in enumerate(keys)]
        for key, rank in ranked:
            index.touch(key, rank)
        for key, rank in ranked:
            if not index.get(key):
                if not (entry := index.reserve(key, rank)):
                    break
                index.publish(entry)
                index.unpin(entry)
    index.assert_idle()


def _replay_optimum(records: Sequence[Record], capacity: int) -> Iterable[int]:
    """Evicts the block that is needed last."""
    next_use: dict[int, int] = {}
    later: list[list[int]] = []
    for number in reversed(range(len(records))):
        later.append([next_use.get(name, len(records)) for name in records[number].hash_ids])
        next_use.update(dict.fromkeys(records[number].hash_ids, number))
    cached: dict[bytes, int] = {}
    heap: list[tuple[int, int, bytes]] = []
    for record in records:
        keys = _keys(record)
        yield _leading(keys, cached.get)
        for position, (key, use) in enumerate(zip(keys, later.pop(), strict=True)):
            cached[key] = use
            heapq.heappush(heap, (-use, -position, key))
        # What a used block left in the heap is in the past, so it never comes to the top.
        while len(cached) > capacity:
            cached.pop(heapq.heappop(heap)[2], None)

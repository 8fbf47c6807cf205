"""Turns a range of a prompt into a transfer: which blocks, which slots, which tiers."""

from collections.abc import Iterable, Mapping, Sequence, Set

from kvferry.connectors.interface import NULL_BLOCK, BlockPool
from kvferry.connectors.messages import Chunk
from kvferry.connectors.records import Geometry
from kvferry.scheduler_side.index import Index
from kvferry.scheduler_side.ledger import Transfer
from kvferry.scheduler_side.prompt import Prompt

Held = Mapping[int, Set[bytes]]
"""For each usable tier, nearest first, the keys that it is known to hold."""


class Planner:
    def __init__(self, geometry: Geometry, index: Index, blocks: BlockPool) -> None:
        self._geometry = geometry
        self._index = index
        self._blocks = blocks

    def load(self, request_id: str, prompt: Prompt, tokens: range, held: Held) -> Transfer:
        """Fills every block of `tokens` from its nearest source, or has no chunks if it cannot."""
        transfer = Transfer()
        for group_id, group in self._geometry.groups.items():
            wanted = range(tokens.start // group.block_tokens, tokens.stop // group.block_tokens)
            block_ids = self._blocks.block_ids(request_id, group_id, wanted)
            # Blocks that are out of a window come first, and are null.
            position = wanted.start + block_ids.count(NULL_BLOCK)
            for end in prompt.ends(position * group.block_tokens):
                if position >= wanted.stop:
                    break
                stored, key = self._geometry.block_range(group_id, end), prompt.key(group_id, end)
                targets = block_ids[position - wanted.start : stored.stop - wanted.start]
                skip = position - stored.start
                chunk = Chunk(key, group_id, len(stored), targets, None, (), skip)
                if skip < 0 or NULL_BLOCK in targets:
                    return Transfer()
                if (entry := self._index.get(key)) and entry.ready:
                    transfer.entries.append(entry)
                    transfer.chunks.append(chunk._replace(slot=entry.slot))
                elif tiers := [tier for tier, keys in held.items() if key in keys]:
                    transfer.chunks.append(chunk._replace(tiers=tiers))
                else:
                    return Transfer()
                position = stored.stop
            if position < wanted.stop:
                return Transfer()
        for entry in transfer.entries:
            self._index.pin(entry)
        return transfer

    def store(
        self,
        request_id: str,
        prompt: Prompt,
        candidates: Sequence[tuple[int, int, int | None]],
        tiers_lacking: Mapping[bytes, Iterable[int]],
    ) -> Transfer:
        """Stores each candidate wherever it is missing and there is room.

        A candidate is a group, an end, and the block that holds it if the table does not say.
        """
        transfer = Transfer()
        keys = [prompt.key(group_id, end) for group_id, end, _ in candidates]
        self._index.touch(keys, request_id)
        has_room = True
        for key, (group_id, end, block_id) in zip(keys, candidates, strict=True):
            tiers = tuple(tiers_lacking.get(key, ()))
            entry = self._index.get(key)
            positions = self._geometry.block_range(group_id, end)
            block_ids: list[int] = []
            if entry:
                if not (tiers and entry.ready):
                    continue
                self._index.pin(entry)
            elif has_room or tiers:
                if block_id is None:
                    block_ids = self._blocks.block_ids(request_id, group_id, positions)
                else:
                    block_ids = [block_id]
                if NULL_BLOCK in block_ids:
                    continue
                entry = self._index.reserve(key, request_id) if has_room else None
                has_room = entry is not None
            if entry:
                transfer.entries.append(entry)
            if entry or tiers:
                slot = entry.slot if entry else None
                transfer.chunks.append(Chunk(key, group_id, len(positions), block_ids, slot, tiers))
        if transfer.entries:
            self._index.touch(keys, request_id)
        return transfer

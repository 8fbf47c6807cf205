"""vLLM's block tables and reference counts, behind the `BlockPool` interface."""

from collections.abc import Sequence

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import BlockHash, make_block_hash_with_group_id


class VllmBlockPool:
    def __init__(self, manager: KVCacheManager) -> None:
        self._tables = manager.coordinator
        self._pool = manager.block_pool

    def block_ids(self, request_id: str, group_id: int, positions: range) -> list[int]:
        # Sliced first: the whole table of a long request has thousands of entries.
        table = self._tables.get_blocks(request_id)[group_id]
        block_ids = [block.block_id for block in table[positions.start : positions.stop]]
        return block_ids + [self._pool.null_block.block_id] * (len(positions) - len(block_ids))

    def pin(self, block_ids: Sequence[int]) -> None:
        self._pool.touch(list(map(self._pool.blocks.__getitem__, block_ids)))

    def unpin(self, block_ids: Sequence[int]) -> None:
        self._pool.free_blocks(map(self._pool.blocks.__getitem__, reversed(block_ids)))

    def holds(self, block_id: int, group_id: int, block_hash: BlockHash) -> bool:
        named = make_block_hash_with_group_id(block_hash, group_id)
        return self._pool.blocks[block_id].block_hash == named

    def forget_contents(self) -> None:
        """Empties vLLM's prefix cache, even of blocks that are in use."""
        self._pool.evict_blocks({b.block_id for b in self._pool.blocks if b.block_hash})

"""Lets the planner choose which document blocks vLLM's pool evicts.

The pool's LRU queue still decides whose turn it is. If the turn falls on a document block, the planner's block of
lowest priority is evicted instead, and the spared block takes that one's position in the queue. So every other
block, such as a long chat's, keeps its position.
"""

from collections.abc import Iterator

from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.kv_cache_utils import KVCacheBlock, get_block_hash

from ctx_engine.planning.eviction import Evictor


def iterate_free_blocks(pool: BlockPool) -> Iterator[bytes | None]:
    block = pool.free_block_queue.fake_free_list_head
    for _ in range(pool.get_num_free_blocks()):
        block = block.next_free_block
        yield block.block_hash and get_block_hash(block.block_hash)


def move_victims_to_front(pool: BlockPool, evictor: Evictor, count: int, num_groups: int) -> None:
    """Prepares the free queue for an allocation of `count` blocks, in a pool whose groups have one block size."""
    queue, victims = pool.free_block_queue, []
    if not evictor.num_holders or count > queue.num_free_blocks:
        return
    try:
        for _ in range(count):
            oldest, blocks = queue.fake_free_list_head.next_free_block, []
            if oldest.block_hash is not None and get_block_hash(oldest.block_hash) in evictor.num_holders:
                blocks = _pop_free_blocks(pool, evictor, num_groups)
            victim, *others = blocks or [oldest]
            queue.remove(oldest)
            if victim is not oldest:
                before, after = victim.prev_free_block, victim.next_free_block
                before.next_free_block = after.prev_free_block = oldest
                oldest.prev_free_block, oldest.next_free_block = before, after
                victim.prev_free_block = victim.next_free_block = None
            victims.append(victim)
            for block in others:  # useless without the victim, so they are next
                pool.evict_blocks({block.block_id})
                queue.remove(block)
                queue.prepend_n([block])
    finally:  # if the evictor raises, no block may leave the queue
        queue.prepend_n(victims)


def _pop_free_blocks(pool: BlockPool, evictor: Evictor, num_groups: int) -> list[KVCacheBlock]:
    """Returns the free blocks, at most one of each group, that have the next hash to evict."""
    while (block_hash := evictor.pop_block()) is not None:
        blocks = (block for index in range(num_groups) for block in pool.get_cached_block(block_hash, [index]) or ())
        if free_blocks := [block for block in blocks if block.ref_cnt == 0 and block.prev_free_block is not None]:
            return free_blocks
    return []

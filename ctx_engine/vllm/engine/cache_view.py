"""Describes vLLM's block pool to the planner: its cache groups, and a connector's tier behind it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager, SlidingWindowManager

from ctx_engine.planning.trie import BlockHash, KVCacheView
from ctx_engine.vllm.engine.connector import ConnectorAdapter
from ctx_engine.vllm.engine.eviction import iterate_free_blocks

LONG_PROMPT_TOKENS = 1 << 30


def build_cache_view(manager: KVCacheManager, block_size: int, connector: ConnectorAdapter | None) -> KVCacheView:
    """`block_size` is the scheduler's, a multiple of every group's."""
    pool, groups = manager.block_pool, manager.coordinator.single_type_managers
    searched = [index for group in getattr(manager.coordinator, "attention_groups", ()) for index in group.group_ids]
    full_ids, state_ids = (
        [index for index in searched or [0] if isinstance(groups[index], types)]
        for types in (FullAttentionManager, (SlidingWindowManager, MambaManager))
    )
    window = max(
        (LONG_PROMPT_TOKENS - groups[i].get_num_skipped_tokens(LONG_PROMPT_TOKENS) for i in state_ids), default=1
    )
    find_block, suffix = pool.cached_block_hash_to_block.get_one_block, partial(make_block_hash_with_group_id, b"")
    first_suffix = suffix((full_ids or [0])[0])
    view = KVCacheView(
        block_size,
        pool.num_gpu_blocks - 1 - manager.watermark_blocks,  # less the null block
        (lambda block: find_block(block + first_suffix)) if full_ids or not state_ids else bool,
        partial(iterate_free_blocks, pool),
        partial(pool.get_cached_block, kv_cache_group_ids=state_ids) if state_ids else None,
        max(-(-window // block_size), 1),
        len(state_ids),
    )
    if connector and (tier := connector.tier):

        def has_blocks(group_ids: Sequence[int], block: BlockHash) -> bool:
            return all(tier.has_block(block, group_id) for group_id in group_ids)

        return _add_tier(
            view, tier.num_blocks, partial(has_blocks, (full_ids or [0])[:1]), partial(has_blocks, state_ids)
        )
    if connector and (estimate := connector.estimate):
        return _add_tier(view, estimate.horizon, estimate.is_offloaded, lambda _: False)
    return view


def _add_tier(
    view: KVCacheView, num_blocks: int, is_cached: Callable[[BlockHash], bool], has_state: Callable[[BlockHash], bool]
) -> KVCacheView:
    is_local, has_local_state = view.is_cached, view.has_state
    both_tiers = replace(
        view,
        num_blocks=max(num_blocks, view.num_blocks),
        is_cached=lambda block: is_local(block) or is_cached(block),
        has_state=(lambda block: has_local_state(block) or has_state(block)) if has_local_state else None,
    )
    return replace(view, both_tiers=both_tiers)

"""The scheduler's side of splicing: presents a `SplicePlan` to vLLM as a cache hit and one chunked prefill.

The hit that vLLM sees ends where just the plan's rows remain, and the worker gives those rows their true positions.
So nothing is rewound, and the scoring pass is a chunk that samples nothing. Source blocks are pinned only within the
step that copies them.
"""

import itertools
import sys
from collections.abc import Iterable, Mapping

import numpy as np
from vllm.v1.core.kv_cache_manager import KVCacheBlocks, KVCacheManager
from vllm.v1.core.kv_cache_utils import KVCacheBlock, make_block_hash_with_group_id
from vllm.v1.request import Request, RequestStatus

from ctx_engine.planning.trie import BlockHash
from ctx_engine.protocol import RowChunk
from ctx_engine.reuse.lineage import tag_block_hashes
from ctx_engine.reuse.store import KVSpan
from ctx_engine.reuse.strategy import SplicePlan
from ctx_engine.vllm.compat.offloading import OffloadTier
from ctx_engine.vllm.compat.patching import Original, Untyped, patch_method
from ctx_engine.vllm.engine.record import RequestRecord


class SpliceScheduler:
    def __init__(
        self, manager: KVCacheManager, block_size: int, records: dict[str, RequestRecord], tier: OffloadTier | None
    ) -> None:
        self._manager, self._pool, self._block_size, self._records = manager, manager.block_pool, block_size, records
        self._prefilling: dict[str, RequestRecord] = {}  # until the last row is scheduled
        self._pinned_blocks: list[KVCacheBlock] = []
        self._moves: list[np.ndarray] = []
        self._tier = tier
        patch_method(manager.coordinator, "cache_blocks", self._cache_blocks)

    def build_cache_hit(self, plan: SplicePlan) -> tuple[KVCacheBlocks, int, int, bool]:
        num_tokens = plan.rows.first_row if plan.rows else len(plan.hit_hashes) * self._block_size
        return self._manager.create_kv_cache_blocks((self._find_blocks(plan.hit_hashes),)), num_tokens, 0, False

    def allocate_slots(
        self, original: Original, record: RequestRecord, plan: SplicePlan, num_new_tokens: int, **kwargs: Untyped
    ) -> KVCacheBlocks | None:
        """Allocates all blocks at once, since the first chunk already reaches the prompt's end, and queues the copy."""
        request, record.tagged_hashes = record.request, []
        if (rows := plan.rows) is None:
            return original(request, num_new_tokens, **kwargs)
        sources = [self._find_blocks(span.block_hashes) for span in plan.spans]
        self._pool.touch(pinned := [*itertools.chain(*sources)])
        kwargs |= {
            "num_new_computed_tokens": rows.head.start,
            "num_external_computed_tokens": rows.first_row - rows.head.start,
            "num_lookahead_tokens": rows.end - rows.first_row - num_new_tokens + kwargs["num_lookahead_tokens"],
        }
        if (blocks := original(request, num_new_tokens, **kwargs)) is None:
            self._pool.free_blocks(reversed(pinned))
            return None
        block_ids = np.array(self._manager.get_block_ids(request.request_id)[0])
        self._moves += map(self._compute_moves, plan.spans, rows.spliced, sources, itertools.repeat(block_ids))
        self._pinned_blocks += pinned
        self._prefilling[request.request_id] = record
        return blocks

    def is_waiting(self, record: RequestRecord) -> bool:
        """Whether an equal prompt, such as another sample's, is being spliced. Its blocks can be hit afterwards."""
        request = record.reuse_request
        others = (other.reuse_request for other in self._prefilling.values() if other is not record)
        return any((other.scope, other.token_ids) == (request.scope, request.token_ids) for other in others)

    def clip_chunk(self, request: Request, start: int, num_tokens: int) -> int:
        """Ends a chunk with the scoring pass, since the selection needs all its layers."""
        record = self._records.get(request.request_id) if start < request.num_tokens - 1 else None
        rows = record and (plan := record.reuse_request.splice) and plan.rows
        return min(num_tokens, rows.second_pass_row - start) if rows and start < rows.second_pass_row else num_tokens

    def finish_step(self, num_scheduled: Mapping[str, int]) -> tuple[np.ndarray | None, dict[str, RowChunk]]:
        """Returns the moves and the rows of a step that has just been scheduled."""
        chunks = {}
        for request_id, record in list(self._prefilling.items()):
            request, plan = record.request, record.reuse_request.splice
            if request.status == RequestStatus.RUNNING and plan and plan.rows:
                if count := num_scheduled.get(request_id):
                    chunks[request_id] = RowChunk(plan.rows, request.num_computed_tokens - count)
                if request.num_computed_tokens < plan.rows.end:
                    continue
            del self._prefilling[request_id]
        if not self._moves:
            return None, chunks
        self._pool.free_blocks(reversed(self._pinned_blocks))  # steps run in order, so the copy precedes any reuse
        moves, self._moves, self._pinned_blocks = np.hstack(self._moves), [], []
        return moves, chunks

    def _cache_blocks(self, original: Original, request: Request, num_tokens: int, *args: Untyped) -> None:
        """Caches approximate blocks under their tagged hashes, and none before its KV is final."""
        record = self._records.get(request.request_id)
        if not (record and (plan := record.reuse_request.splice)):
            if record and self._tier:
                self._tier.limit_stores(request, sys.maxsize)
            return original(request, num_tokens, *args)
        if (rows := plan.rows) and num_tokens < rows.end:
            num_tokens = min(rows.head.start + num_tokens - rows.first_row, rows.head.stop)
        if self._tier:
            self._tier.limit_stores(request, min(num_tokens, plan.lineage[0][0]))
        exact_hashes, tagged = request.block_hashes, record.tagged_hashes
        if len(tagged) < len(exact_hashes):
            tagged += tag_block_hashes(exact_hashes, plan.lineage, self._pool.hash_block_size, len(tagged))
        request.block_hashes = tagged
        try:
            return original(request, num_tokens, *args)
        finally:
            request.block_hashes = exact_hashes

    def _find_blocks(self, block_hashes: Iterable[BlockHash]) -> list[KVCacheBlock]:
        find_block = self._pool.cached_block_hash_to_block.get_one_block
        return [find_block(make_block_hash_with_group_id(block_hash, 0)) for block_hash in block_hashes]

    def _compute_moves(
        self, span: KVSpan, positions: range, source: list[KVCacheBlock], block_ids: np.ndarray
    ) -> np.ndarray:
        """As `StepMetadata.splice_moves`, for the `positions` of `span`. `block_ids` are the destination's."""
        size, delta, dst = (
            self._block_size,
            span.start - span.source_position,
            np.arange(positions.start, positions.stop),
        )
        src = dst - delta - span.shared_len
        src_slots = np.array([block.block_id for block in source])[src // size] * size + src % size
        return np.stack([src_slots, block_ids[dst // size] * size + dst % size, np.full_like(dst, delta)])


def report_admission(record: RequestRecord) -> None:
    """Counts what the plan of an admitted request copies and computes. No work done for it counts as cached."""
    request, report, plan = record.request, record.report, record.reuse_request.splice
    rows, record.num_prefill_rounds = plan and plan.rows, 0
    counts = (rows.num_spliced, rows.num_recomputed, rows.num_scoring) if rows else (0, 0, 0)
    report.num_spliced_tokens, report.num_recomputed_tokens, report.num_scoring_tokens = counts
    if record.reuse_request.is_cache_full:
        report.fallback_reason = report.fallback_reason or "full_cache"
    if (stats := request.prefill_stats) and not request.num_preemptions:
        report.num_computed_tokens = stats.num_computed_tokens + report.num_stored_tokens
        stats.set(request.num_prompt_tokens, max(stats.num_cached_tokens - report.num_stored_tokens, 0), 0)

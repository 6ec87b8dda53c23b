"""Brings missing documents into the block pool, by requests of our own that compute them or load them.

Such a request goes in front of the one that needs it, which holds nothing while it waits, so nothing can deadlock.
Stored blocks wait in the pool's free queue like any cached block.
"""

import itertools
import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

from vllm import SamplingParams
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.kv_cache_utils import make_block_hash_with_group_id
from vllm.v1.request import Request, RequestStatus

from ctx_engine.planning.trie import BlockHash, KVCacheView
from ctx_engine.reuse.store import KVSpan
from ctx_engine.vllm.engine.record import RequestRecord

MAX_PREFILL_ROUNDS = 3  # for one admission, after which a request computes in place what keeps getting evicted


@dataclass(frozen=True, slots=True)
class _Prefill:
    request: Request
    parent: RequestRecord
    computed_span: KVSpan | None  # None if it loads


class StoreScheduler:
    def __init__(self, manager: KVCacheManager, cache: KVCacheView) -> None:
        self._manager, self._cache = manager, cache
        self._pending: dict[tuple[bytes, int], _Prefill] = {}  # by last block hash and priority, until scheduled
        self._request_ids = (f"ctx-splice-{id(self):x}-{index}" for index in itertools.count())

    def create_prefill_requests(
        self, record: RequestRecord, missing: list[KVSpan], prefix: Sequence[BlockHash], can_wait: bool
    ) -> list[Request] | None:
        """Creates a request for each `missing` span, and one for the offloaded `prefix` of the prompt.

        Returns None if `record` must wait for free blocks first.
        """
        request, size = record.request, self._cache.block_size
        missing = [span for span in missing if (span.block_hashes[-1], request.priority) not in self._pending]
        prefix = () if prefix and (prefix[-1], request.priority) in self._pending else prefix
        if missing and record.num_prefill_rounds >= MAX_PREFILL_ROUNDS:
            record.reuse_request.is_cache_full = True
        if not (missing or prefix) or record.num_prefill_rounds >= MAX_PREFILL_ROUNDS:
            return []
        # A load takes steps, in which the requests that wait for it must not lose their blocks to later ones.
        parents = {prefill.parent for prefill in self._pending.values() if self._cache.both_tiers} - {record}
        num_required = sum(other.request.num_tokens // size + 1 for other in (record, *parents))
        num_required += sum(len(span.block_hashes) for span in missing)
        if (can_wait or parents) and num_required > self._manager.block_pool.get_num_free_blocks():
            return None  # the spans would be evicted again before it could use them
        record.num_prefill_rounds += 1
        prefills = []
        for span in missing:
            is_offloaded = span.is_cached(self._cache.largest)
            prefills.append(
                _Prefill(self._create_span_request(record, span, is_offloaded), record, None if is_offloaded else span)
            )
        if prefix:
            token_ids = list(request.all_token_ids[: len(prefix) * size + 1])
            prefills.append(_Prefill(self._create_request(record, token_ids, prefix), record, None))
        self._pending |= {(prefill.request.block_hashes[-1], request.priority): prefill for prefill in prefills}
        record.awaited_prefix = prefix[-1] if prefix else record.awaited_prefix
        return [prefill.request for prefill in prefills]

    def is_waiting(self, record: RequestRecord) -> bool:
        if not self._pending:
            return False
        keys = [span.block_hashes[-1] for span in record.reuse_request.spans if span.splice_start < span.end]
        return any((key, record.request.priority) in self._pending for key in (*keys, record.awaited_prefix))

    def finish_step(self) -> list[Request]:
        """Stores the spans that this step completes. Steps run in order, so they exist for the next.

        Returns the requests that hand them to the connector.
        """
        transfers = []
        for key, prefill in list(self._pending.items()):
            request, span = prefill.request, prefill.computed_span
            is_running = request.status == RequestStatus.RUNNING  # tokens that are still loading count as computed
            if request.is_finished() or (is_running and request.num_computed_tokens >= request.num_prompt_tokens):
                del self._pending[key]
                if request.is_finished():  # aborted
                    continue
                num_transfers = bool(span and self._cache.both_tiers)
                prefill.parent.report.num_stored_tokens += request.prefill_stats.num_computed_tokens + num_transfers
                if span:
                    block = self._manager.get_blocks(request.request_id).blocks[0][len(request.block_hashes) - 1]
                    self._manager.block_pool._insert_block_hash(make_block_hash_with_group_id(key[0], 0), block, None)
                    transfers += [self._create_span_request(prefill.parent, span, True) for _ in range(num_transfers)]
        return transfers

    def _create_span_request(self, parent: RequestRecord, span: KVSpan, is_transfer: bool) -> Request:
        """A connector moves only full blocks, so a transfer pads the last one, hits it, and computes one token."""
        assert parent.reuse_request.spec
        token_ids = [*parent.reuse_request.spec.neutral_prefix, *array("i", span.token_ids)]
        token_ids += token_ids[-1:] * (-len(token_ids) % span.block_size + 1) * is_transfer
        return self._create_request(parent, token_ids, span.get_shared_hashes(span.block_size) + span.block_hashes)

    def _create_request(
        self, parent: RequestRecord, token_ids: list[int], block_hashes: Sequence[BlockHash]
    ) -> Request:
        request = Request(
            next(self._request_ids),
            token_ids,
            SamplingParams(temperature=0, max_tokens=1),
            None,
            client_index=parent.request.client_index,  # which knows no such request, and drops its one token
            arrival_time=math.nextafter(parent.request.arrival_time, 0),
            lora_request=parent.request.lora_request,
            cache_salt=parent.request.cache_salt,
            priority=parent.request.priority,
        )
        request.kv_transfer_params = parent.request.kv_transfer_params and {
            name: value for name, value in parent.request.kv_transfer_params.items() if name == "max_offload_tokens"
        }
        request.block_hashes += block_hashes
        return request

"""vLLM's schedulers, with reuse strategies deciding admission, document order and eviction."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import islice, takewhile
from typing import override

from vllm.platforms import current_platform
from vllm.v1.core.kv_cache_utils import resolve_block_hashes
from vllm.v1.core.sched import async_scheduler
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.request_queue import RequestQueue, SchedulingPolicy
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus

from ctx_engine.planning.offloading import replace_victim
from ctx_engine.planning.planner import Planner
from ctx_engine.planning.trie import BlockHash
from ctx_engine.prompt.tokenization import TokenIds
from ctx_engine.protocol import MESSAGE_KEY, StepMetadata, StepResult, enforce_self_tests
from ctx_engine.request.errors import logger
from ctx_engine.request.settings import Settings
from ctx_engine.reuse.registry import get_allowed_features
from ctx_engine.reuse.store import KVSpan
from ctx_engine.reuse.strategy import CacheLookup
from ctx_engine.vllm.compat.patching import Original, Untyped, patch_method
from ctx_engine.vllm.compat.scheduler import CompatibleScheduler, get_hit_limit
from ctx_engine.vllm.config import raise_if_unsupported
from ctx_engine.vllm.connectors import allows_splicing
from ctx_engine.vllm.engine import checkpoints, peers, probes
from ctx_engine.vllm.engine.binder import OrderBinder
from ctx_engine.vllm.engine.cache_view import build_cache_view
from ctx_engine.vllm.engine.connector import ConnectorAdapter
from ctx_engine.vllm.engine.eviction import move_victims_to_front
from ctx_engine.vllm.engine.prompts import compare_rebound_request, replace_prompt_suffix
from ctx_engine.vllm.engine.record import RequestRecord
from ctx_engine.vllm.engine.splicing import SpliceScheduler, report_admission
from ctx_engine.vllm.engine.storing import StoreScheduler

GPU_MIN_PASS_TOKENS = 512  # a pass with fewer is bound by reading the weights, and by launching kernels


class Scheduler(CompatibleScheduler):
    def __init__(self, *args: Untyped, **kwargs: Untyped) -> None:
        super().__init__(*args, **kwargs)
        enforce_self_tests([compare_rebound_request()])
        self._settings = Settings.from_environment()
        self._records: dict[str, RequestRecord] = {}
        self._unreported: dict[str, RequestRecord] = {}  # from the commit to the first output
        self._selected_request: Request | None = None

        config, manager, size = self.vllm_config, self.kv_cache_manager, self.block_size
        pool, self._adapter = manager.block_pool, None
        if self.connector:
            self._adapter = ConnectorAdapter(self.connector, config, size, pool.num_gpu_blocks, self._records)
        cache = build_cache_view(manager, size, self._adapter)
        evicts_by_reuse = config.cache_config.enable_prefix_caching and self._settings.eviction == "reuse"
        block_sizes = {group.block_size for group in manager.coordinator.single_type_managers}
        if evicts_by_reuse and block_sizes != {self.hash_block_size}:
            logger.warning("ctx-engine: this cache has blocks of several sizes, so eviction stays LRU")
            evicts_by_reuse = False
        self._planner = Planner(cache, evicts_by_reuse, self._settings.displacement_price)
        self._binder = OrderBinder(config, self._settings, self._planner, self._replace_suffix)
        self._splicer = SpliceScheduler(manager, size, self._records, self._adapter.tier if self._adapter else None)
        self._storer = StoreScheduler(manager, cache)
        if cache.has_state:
            is_spliced = allows_splicing(config) and "anywhere" in get_allowed_features(self._settings)
            raise_if_unsupported("anywhere", {"only windowed layers, on this vLLM release": is_spliced})
            patch_method(manager.coordinator, "cache_blocks", partial(checkpoints.cache_blocks, self._records))
        self._min_pass_tokens = 0 if current_platform.is_cpu() else GPU_MIN_PASS_TOKENS
        if self._settings.min_pass_tokens is not None:
            self._min_pass_tokens = self._settings.min_pass_tokens
        patch_method(manager, "allocate_slots", self._allocate_slots)
        if evicts_by_reuse:
            patch_method(pool, "get_new_blocks", self._get_new_blocks)
            if self._adapter and self._adapter.tier and manager.num_kv_cache_groups == 1:
                self._adapter.tier.replace_victims(self._select_tier_victim)

    @override
    def add_request(self, request: Request) -> None:
        if record := None if request.request_id in self.requests else self._binder.receive_request(request):
            self._records[request.request_id] = record
        super().add_request(request)
        if self._adapter and record and record.preset_orders:
            self._adapter.announce_request(record)  # which keeps a prefill peer's blocks leased

    def _replace_suffix(self, request: Request, start: int, token_ids: TokenIds) -> None:
        num_valid_hashes = max(start - self.num_hash_lookahead_tokens, 0) // self.hash_block_size
        replace_prompt_suffix(request, start, token_ids, num_valid_hashes)
        if request.request_id in self.requests:
            self._refresh_queued_workload(request)

    @override
    def _next_waiting_queue(self, take_async_kv: bool) -> RequestQueue | None:
        """Runs before each admission: moves the best request to the front, and before it the spans that it lacks."""
        if self._records and len(self.waiting) > 1 and self.waiting.peek_request() is not self._selected_request:
            with self._binder.catch_planner_errors():
                self._reorder_waiting()
        queue = super()._next_waiting_queue(take_async_kv)
        while queue and (record := self._records.get(queue.peek_request().request_id)) and record.reuse_request.spans:
            if record.is_committed or self._splicer.is_waiting(record):  # its own access is no reason to store
                break
            missing, prefix = list[KVSpan](), list[BlockHash]()
            with self._binder.catch_planner_errors(record):
                missing = record.strategy.reserve_spans(record.reuse_request, lookup := self._build_lookup(record))
                prefix += record.strategy.find_offloaded_prefix(record.reuse_request, lookup)
            if (prefills := self._storer.create_prefill_requests(record, missing, prefix, bool(self.running))) is None:
                return None
            if not prefills:
                break
            self._prepend_requests(prefills)
        return queue

    def _prepend_requests(self, requests: Sequence[Request]) -> None:
        for request in reversed(requests):
            super().add_request(request)
            self.waiting.remove_request(request)
            self.waiting.prepend_request(request)

    def _reorder_waiting(self) -> None:
        window = list(islice(self.waiting, self._settings.window))
        by_priority = self.policy == SchedulingPolicy.PRIORITY
        window = list(takewhile(lambda request: not by_priority or request.priority == window[0].priority, window))
        records = [self._records.get(request.request_id) for request in window]
        planned = [r.reuse_request.planner_request if r and not r.is_committed else None for r in records]
        # vLLM's own cache-aware admission, if it is on, would undo our bound on overtaking.
        max_overtakes = 0 if self.cache_aware_window else self._settings.max_overtakes
        reordered = [window[i] for i in self._planner.window.reorder_requests(planned, max_overtakes)]
        self._selected_request = (reordered or window)[0]
        arrival_time = [self.waiting.pop_request().arrival_time for _ in reordered][-1] if reordered else 0
        for request in reversed(reordered):
            if by_priority:  # that queue is a heap, ordered by priority and then arrival time
                request.arrival_time = arrival_time = min(request.arrival_time, math.nextafter(arrival_time, 0))
            self.waiting.prepend_request(request)

    @override
    def _handle_blocked_waiting_request(self, request: Request) -> bool:
        """False skips this request in this step, and lets those behind it proceed."""
        is_ready = super()._handle_blocked_waiting_request(request)
        if not (is_ready and (record := self._records.get(request.request_id))):
            return is_ready
        is_probe = record.region_bounds if record.is_committed else record.metadata.probe
        is_blocked_probe = is_probe and probes.is_probe_table_full(self._unreported.values())
        return not (is_blocked_probe or self._storer.is_waiting(record) or self._splicer.is_waiting(record))

    @override
    def _get_local_prefix_cache_hit(self, request: Request, max_cache_hit_length: int | None = None) -> object:
        """Runs at each attempt to admit. A committed order is final, also after a preemption."""
        if record := self._records.get(request.request_id):
            self._binder.propose_plan(record, self._build_lookup)
            if self._adapter:
                self._adapter.announce_request(record)
            if splice := record.reuse_request.splice:
                return self._splicer.build_cache_hit(splice)
            if (first_row := probes.get_first_row(record)) is not None:
                max_cache_hit_length = (
                    first_row if max_cache_hit_length is None else min(first_row, max_cache_hit_length)
                )
        return super()._get_local_prefix_cache_hit(request, max_cache_hit_length)

    def _build_lookup(self, record: RequestRecord) -> CacheLookup:
        """A pass of its own costs a request time only if no other prefill fills that pass."""
        request = record.request
        is_busy = (
            record.num_prefill_rounds or len(self.waiting) > 1 or not all(r.num_output_tokens for r in self.running)
        )
        bounds = request.num_tokens - 1, get_hit_limit(request), probes.get_first_row(record)
        max_hit_len = min(bound for bound in bounds if bound is not None)
        limits = max_hit_len, 0 if is_busy else self._min_pass_tokens, self.max_model_len
        return CacheLookup(self._get_block_hashes(request), request.num_tokens, *limits)

    @override
    def _clip_prefill_chunk_end(self, request: Request, num_computed_tokens: int, num_new_tokens: int) -> int:
        num_new_tokens = self._splicer.clip_chunk(request, num_computed_tokens, num_new_tokens)
        return super()._clip_prefill_chunk_end(request, num_computed_tokens, num_new_tokens)

    @override
    def _mamba_block_aligned_split(self, request: Request, num_new_tokens: int, *num_hit_tokens: int) -> int:
        record, start = self._records.get(request.request_id), request.num_computed_tokens + sum(num_hit_tokens)
        return super()._mamba_block_aligned_split(
            request, checkpoints.clip_chunk(record, start, num_new_tokens), *num_hit_tokens
        )

    def _allocate_slots(self, original: Original, request: Request, *args: Untyped, **kwargs: Untyped) -> object:
        is_admitted = request.status == RequestStatus.RUNNING or request.num_computed_tokens  # the latter, by a load
        if is_admitted or (record := self._records.get(request.request_id)) is None:
            return original(request, *args, **kwargs)
        if splice := record.reuse_request.splice:
            blocks = self._splicer.allocate_slots(original, record, splice, *args, **kwargs)
        else:
            blocks = original(request, *args, **kwargs)
        if blocks is not None and record.reuse_request.spans:
            report_admission(record)
        if blocks is not None and not record.is_committed:
            self._unreported[request.request_id] = record
            self._binder.commit_plan(record, block_hashes := self._get_block_hashes(request))
            if self._adapter:
                self._adapter.record_allocation(block_hashes, kwargs)
        return blocks

    def _get_new_blocks(self, original: Original, count: int) -> object:
        if evictor := self._planner.active_evictor:
            with self._binder.catch_planner_errors():
                manager = self.kv_cache_manager
                move_victims_to_front(manager.block_pool, evictor, count, manager.num_kv_cache_groups)
        return original(count)

    def _select_tier_victim(self, oldest: BlockHash, is_evictable: Callable[[BlockHash], bool]) -> BlockHash:
        with self._binder.catch_planner_errors():
            return replace_victim(oldest, self._planner.active_tier_evictor, is_evictable)
        return oldest

    def _get_block_hashes(self, request: Request) -> Sequence[BlockHash]:
        return resolve_block_hashes(request.block_hashes, self.hash_block_size, self._planner.cache.block_size)

    @override
    def schedule(self, *args: Untyped, **kwargs: Untyped) -> SchedulerOutput:
        output = super().schedule(*args, **kwargs)
        self._prepend_requests(self._storer.finish_step())
        moves, chunks = self._splicer.finish_step(output.num_scheduled_tokens)
        if (rows := probes.select_rows(self._unreported, output.num_scheduled_tokens)) or chunks:
            setattr(output, MESSAGE_KEY, StepMetadata(rows, moves, chunks))
        return output

    @override
    def update_from_output(
        self, scheduler_output: SchedulerOutput, runner_output: ModelRunnerOutput, *args: Untyped, **kwargs: Untyped
    ) -> object:
        records = dict(self._unreported)  # a request that ends in this step is freed before its output is returned
        if step := getattr(scheduler_output, MESSAGE_KEY, None):
            result = getattr(runner_output, MESSAGE_KEY, None) or StepResult()
            for request_id in step.probe_rows.keys() & records.keys():
                probes.add_attention(records[request_id], step.probe_rows[request_id], result.attention.get(request_id))
        batches = super().update_from_output(scheduler_output, runner_output, *args, **kwargs)
        for output in (output for batch in batches.values() for output in batch.outputs) if records else ():
            if record := records.pop(output.request_id, None):
                output.kv_transfer_params = (output.kv_transfer_params or {}) | {MESSAGE_KEY: record.report.encode()}
                record.region_bounds, record.attention_sum, record.report.attention = None, 0, None
                self._unreported.pop(output.request_id, None)
        return batches

    @override
    def _free_request(self, request: Request, *args: Untyped, **kwargs: Untyped) -> object:
        if (record := self._records.pop(request.request_id, None)) is None:
            return super()._free_request(request, *args, **kwargs)
        self._unreported.pop(request.request_id, None)
        with self._binder.catch_planner_errors():
            block_hashes = self._get_block_hashes(request)
            record.strategy.release_request(record.reuse_request, request._all_token_ids, block_hashes)
        if self._adapter:
            self._adapter.announce_request(record)  # if it was aborted before any lookup
        result = super()._free_request(request, *args, **kwargs)
        peers.write_binding(record, result[0])
        return result


class AsyncScheduler(Scheduler, async_scheduler.AsyncScheduler):
    pass

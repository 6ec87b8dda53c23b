"""Takes each request with documents through its strategy: on arrival, at each cache lookup, and at its admission.

The cache lookup only proposes an order, since the allocation after it can fail. The allocation commits it.
"""

import time
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from cachetools import LRUCache
from vllm.config import VllmConfig
from vllm.v1.request import Request

from ctx_engine.planning.planner import Planner
from ctx_engine.planning.trie import BlockHash
from ctx_engine.prompt.segments import Orders
from ctx_engine.prompt.tokenization import TokenIds
from ctx_engine.protocol import EngineReport, PromptMetadata
from ctx_engine.request.errors import logger
from ctx_engine.request.settings import Settings
from ctx_engine.reuse.registry import STRATEGIES
from ctx_engine.reuse.strategy import CacheLookup, ReuseRequest, ReuseStrategy
from ctx_engine.vllm.connectors import allows_splicing
from ctx_engine.vllm.engine import peers, probes
from ctx_engine.vllm.engine.detection import create_detector, get_recompute_ratio
from ctx_engine.vllm.engine.record import RequestRecord
from ctx_engine.vllm.requests import compute_scope, get_prompt_metadata


class OrderBinder:
    def __init__(
        self,
        config: VllmConfig,
        settings: Settings,
        planner: Planner,
        replace_suffix: Callable[[Request, int, TokenIds], None],  # of a prompt, from a position on
    ) -> None:
        self._settings, self._replace_suffix = settings, replace_suffix
        self._orders_by_parent = LRUCache[str, Orders](16_384)
        self._placements_by_parent = LRUCache[str, bool](16_384)
        self._allows_splicing, self._has_connector = allows_splicing(config), config.kv_transfer_config is not None
        self.has_logged_error = False
        self._fallback_strategy = ReuseStrategy(planner)
        has_cache = config.cache_config.enable_prefix_caching or planner.cache.both_tiers
        self._strategies = {name: strategy(planner) for name, strategy in STRATEGIES.items() if has_cache}
        detects = settings.detect_documents and self._allows_splicing
        self._detector = create_detector(config, planner.cache.largest) if detects else None

    @contextmanager
    def catch_planner_errors(self, record: RequestRecord | None = None) -> Iterator[None]:
        """An exception in the scheduler would kill the engine. The request then runs exactly, without the planner."""
        try:
            yield
        except Exception:  # noqa: BLE001
            if not self.has_logged_error:
                logger.exception("ctx-engine: planning failed. Further failures only count in its fallbacks metric")
            self.has_logged_error = True
            if record:
                with self.catch_planner_errors():
                    record.strategy.release_request(record.reuse_request, array("i"), [])
                record.strategy, record.report.fallback_reason = self._fallback_strategy, "planner_error"
                splice = record.reuse_request.splice  # an admitted request's blocks stay approximate
                record.reuse_request = ReuseRequest(record.metadata.prompt, record.reuse_request.scope, splice=splice)

    def receive_request(self, request: Request) -> RequestRecord | None:
        """Returns None for a request that is left to vLLM."""
        record = None
        if (metadata := get_prompt_metadata(request)) is None:
            with self.catch_planner_errors():
                record = self._detect_documents(request)
        elif metadata.prompt.length == request.num_prompt_tokens:
            record = self._create_record(request, metadata, array("i", request.prompt_token_ids))
        if peers.drop_foreign_blocks(request, record is not None) and record:
            record.report.fallback_reason = "peer_mismatch"
        return record

    def propose_plan(self, record: RequestRecord, build_lookup: Callable[[RequestRecord], CacheLookup]) -> None:
        """Gives the request its best order as of now, and the record its splice and checkpoints."""
        start_time, request = time.perf_counter(), record.reuse_request
        preset_orders = record.preset_orders or self._orders_by_parent.get(record.metadata.parent_request_id)
        orders = request.splice = None
        with self.catch_planner_errors(record):
            self._apply_orders(record, proposed := record.strategy.propose_orders(request, preset_orders))
            request.splice = record.strategy.propose_splice(request, build_lookup(record)) if request.spec else None
            orders, record.checkpoints = proposed, request.plan.checkpoints if request.plan else ()
        if orders is None:
            self._apply_orders(record, preset_orders or record.metadata.prompt.submitted_orders)
        if self._has_connector:  # which is about to read the prompt
            self._freeze_orders(record)
        record.report.planning_seconds += time.perf_counter() - start_time

    def commit_plan(self, record: RequestRecord, block_hashes: Sequence[BlockHash]) -> None:
        start_time, record.submitted_token_ids = time.perf_counter(), None
        self._freeze_orders(record)
        with self.catch_planner_errors(record):
            record.strategy.commit_admission(record.reuse_request, block_hashes)
        record.report.planning_seconds += time.perf_counter() - start_time

    def _create_record(self, request: Request, metadata: PromptMetadata, token_ids: TokenIds) -> RequestRecord:
        prompt, scope = metadata.prompt, compute_scope(request)
        strategy = self._strategies.get(metadata.reuse, self._fallback_strategy)
        report = EngineReport(prompt, prompt.submitted_orders)
        record = RequestRecord(request, metadata, strategy, ReuseRequest(prompt, scope), report, token_ids)
        if metadata.splice and not self._allows_splicing:
            metadata.splice, report.fallback_reason = None, "connector"
        if self._has_connector and (request.kv_transfer_params or {}).get("do_remote_prefill"):
            self._follow_peer(record)
        else:
            with self.catch_planner_errors(record):
                record.reuse_request = strategy.create_request(prompt, token_ids, scope, metadata.splice)
                self._select_placement(record)
        probes.locate_regions(record)
        return record

    def _follow_peer(self, record: RequestRecord) -> None:
        record.strategy = self._fallback_strategy
        if binding := peers.read_binding(record.request):
            self._select_placement(record, binding.is_alternative)
            with suppress(ValueError):  # its digest then differs
                self._apply_orders(record, binding.orders)
        self._freeze_orders(record)

    def _detect_documents(self, request: Request) -> RequestRecord | None:
        if not self._detector or (ratio := get_recompute_ratio(request, self._settings.recompute_ratio)) == 1:
            return None
        token_ids = array("i", request.prompt_token_ids)
        if (detection := self._detector.detect_documents(token_ids, compute_scope(request), ratio)) is None:
            return None
        metadata = PromptMetadata(detection.prompt, "anywhere", splice=detection.spec)
        record = self._create_record(request, metadata, token_ids)
        record.report.num_detected_tokens = detection.num_tokens
        if record.reuse_request.spec:
            record.reuse_request.spans = detection.spans
        return record

    def _select_placement(self, record: RequestRecord, is_selected: bool | None = None) -> None:
        """Gives the request the alternative prompt, if that is selected."""
        if (alternative := (metadata := record.metadata).alternative) is None:
            return
        prompt, token_ids, report = alternative.prompt, array("i", alternative.token_ids), record.report
        request = record.strategy.create_request(prompt, token_ids, compute_scope(record.request), metadata.splice)
        if is_selected is None and (is_selected := self._placements_by_parent.get(metadata.parent_request_id)) is None:
            is_selected = record.strategy.select_alternative(record.reuse_request, request)
        if metadata.parent_request_id:
            self._placements_by_parent[metadata.parent_request_id] = is_selected
        if is_selected:
            metadata.prompt, metadata.probe = prompt, alternative.probe
            record.reuse_request, record.submitted_token_ids = request, token_ids
            report.prompt, report.orders = prompt, prompt.submitted_orders
            report.alternative_token_ids = alternative.token_ids
            self._replace_suffix(record.request, 0, token_ids)

    def _apply_orders(self, record: RequestRecord, orders: Orders) -> None:
        """Gives the request's tokens the proposed orders. It raises before any change if they are invalid."""
        if (submitted := record.submitted_token_ids) is None or orders == record.report.orders:
            return
        start, changed = record.metadata.prompt.apply_orders(submitted, orders)
        previous_start, record.first_changed_position, record.report.orders = (
            record.first_changed_position,
            start,
            orders,
        )
        if previous_start is not None and previous_start < start:  # undo the previous proposal
            start, changed = previous_start, submitted[previous_start:start] + changed
        self._replace_suffix(record.request, start, changed)
        probes.locate_regions(record)

    def _freeze_orders(self, record: RequestRecord) -> None:
        record.preset_orders = record.report.orders
        if parent_request_id := record.metadata.parent_request_id:
            self._orders_by_parent[parent_request_id] = record.report.orders

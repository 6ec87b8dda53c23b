"""`reuse: prefix`: orders documents along the longest cached path, and computes the prompt exactly."""

from collections.abc import Sequence
from typing import override

from ctx_engine.planning.request import PlannerRequest, split_token_segment
from ctx_engine.planning.trie import BlockHash
from ctx_engine.prompt.segments import Orders, SegmentedPrompt
from ctx_engine.prompt.tokenization import TokenIds
from ctx_engine.protocol import SpliceSpec
from ctx_engine.reuse.strategy import ReuseRequest, ReuseStrategy


class PrefixReuse(ReuseStrategy):
    @override
    def create_request(
        self, prompt: SegmentedPrompt, token_ids: TokenIds, scope: bytes, spec: SpliceSpec | None = None
    ) -> ReuseRequest:
        return ReuseRequest(prompt, scope, PlannerRequest.from_prompt(prompt, token_ids, self._cache.block_size, scope))

    @override
    def select_alternative(self, request: ReuseRequest, alternative: ReuseRequest) -> bool:
        assert request.planner_request and alternative.planner_request
        return self._planner.placement.select_first(alternative.planner_request, request.planner_request)

    @override
    def propose_orders(self, request: ReuseRequest, preset_orders: Orders | None) -> Orders:
        assert request.planner_request
        if preset_orders and request.planner_request.leaf:  # resumed after a preemption
            return preset_orders
        request.plan = self._planner.plan_orders(request.planner_request, preset_orders, request.plan)
        return request.planner_request.convert_to_orders(request.plan.path)

    @override
    def commit_admission(self, request: ReuseRequest, block_hashes: Sequence[BlockHash]) -> None:
        assert request.planner_request and request.plan
        self._planner.commit_plan(request.planner_request, request.plan, block_hashes)
        request.plan = None

    @override
    def release_request(self, request: ReuseRequest, token_ids: TokenIds, block_hashes: Sequence[BlockHash]) -> None:
        assert request.planner_request
        start, block_size = request.planner_request.end, self._cache.block_size
        end = len(block_hashes) * block_size
        suffix = split_token_segment(token_ids, start, end, block_size, request.scope) if start < end else {}
        self._planner.release_request(request.planner_request, suffix, block_hashes)

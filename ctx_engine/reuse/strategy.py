"""The interface of a reuse strategy, which the scheduler and the simulator both call."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from ctx_engine.planning.planner import OrderPlan, Planner
from ctx_engine.planning.request import PlannerRequest
from ctx_engine.planning.trie import BlockHash
from ctx_engine.prompt.segments import Orders, SegmentedPrompt
from ctx_engine.prompt.tokenization import TokenIds
from ctx_engine.protocol import RowPlan, SpliceSpec
from ctx_engine.request.options import Feature
from ctx_engine.reuse.lineage import Lineage
from ctx_engine.reuse.store import KVSpan


@dataclass(frozen=True, slots=True)
class CacheLookup:
    """What an attempt to admit a request knows."""

    block_hashes: Sequence[BlockHash]  # the exact ones of its full blocks
    num_tokens: int  # after a preemption, its output included
    max_hit_len: int
    min_pass_tokens: int = 0  # a forward pass with fewer tokens would take no less time now
    max_model_len: int = sys.maxsize


@dataclass(frozen=True, slots=True)
class SplicePlan:
    """How to compute a request with approximate KV, if it is admitted now."""

    hit_hashes: Sequence[BlockHash]
    lineage: Lineage
    spans: Sequence[KVSpan] = ()  # to copy from stored KV
    rows: RowPlan | None = None  # None without spans: all that follows the hit is then prefilled as usual


@dataclass(slots=True)
class ReuseRequest:
    """A strategy's state for one request."""

    prompt: SegmentedPrompt
    scope: bytes  # a SHA-256 digest of the cache salt and the LoRA
    planner_request: PlannerRequest | None = None  # set if the planner may reorder its admission
    plan: OrderPlan | None = None

    # If it may be approximate:
    spec: SpliceSpec | None = None
    token_ids: TokenIds | None = None
    spans: Sequence[KVSpan] = ()  # every document that is long enough to store; once admitted, the spliced ones
    splice: SplicePlan | None = None  # of the latest lookup
    hit_len: int = 0  # likewise
    is_cache_full: bool = False  # a lookup left out documents, because the cache cannot hold them beside it


class ReuseStrategy:
    """This base class computes a prompt exactly, as submitted. It is the fallback if another strategy raises."""

    required_feature: ClassVar[Feature | None] = None  # what the operator must allow
    is_exact: ClassVar[bool] = True  # otherwise any order hits, and the reply reports the spliced tokens

    def __init__(self, planner: Planner) -> None:
        self._planner, self._cache = planner, planner.cache

    def create_request(
        self, prompt: SegmentedPrompt, token_ids: TokenIds, scope: bytes, spec: SpliceSpec | None = None
    ) -> ReuseRequest:
        return ReuseRequest(prompt, scope)

    def select_alternative(self, request: ReuseRequest, alternative: ReuseRequest) -> bool:
        """Runs once, on arrival. Returns whether to run `alternative`, which has the documents before the history."""
        return False

    def reserve_spans(self, request: ReuseRequest, lookup: CacheLookup) -> list[KVSpan]:
        """Returns the spans to compute and store before `request` is admitted, and delays the others' eviction."""
        return []

    def find_offloaded_prefix(self, request: ReuseRequest, lookup: CacheLookup) -> Sequence[BlockHash]:
        """Returns the exact blocks to load before `request` is admitted, since a spliced request loads none itself."""
        return ()

    def propose_orders(self, request: ReuseRequest, preset_orders: Orders | None) -> Orders:
        """Runs at each cache lookup, so it changes no state that other requests see."""
        return preset_orders or request.prompt.submitted_orders

    def propose_splice(self, request: ReuseRequest, lookup: CacheLookup) -> SplicePlan | None:
        """Follows `propose_orders`, likewise. None leaves the request to vLLM's own lookup."""
        return None

    def commit_admission(self, request: ReuseRequest, block_hashes: Sequence[BlockHash]) -> None:
        """Runs once, when the last proposal first gets its blocks."""

    def release_request(self, request: ReuseRequest, token_ids: TokenIds, block_hashes: Sequence[BlockHash]) -> None:
        """Runs once, when the request ends, admitted or not. `token_ids` include the answer."""

"""A request's life cycle in the planner: `window.reorder_requests`, `plan_orders`, `commit_plan`, `release_request`."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest

from cachetools import FIFOCache

from ctx_engine.planning.checkpoints import select_checkpoints
from ctx_engine.planning.diagnosis import MissDiagnosis
from ctx_engine.planning.eviction import Evictor
from ctx_engine.planning.forecast import HALF_LIFE, AccessHistory, Forecast
from ctx_engine.planning.ledger import SavingsLedger
from ctx_engine.planning.offloading import OffloadIndex
from ctx_engine.planning.placement import PlacementSelector
from ctx_engine.planning.queue import WaitingWindow
from ctx_engine.planning.request import Lengths, PlannerRequest, TrieNode
from ctx_engine.planning.trie import BlockHash, KVCacheView, PrefixTrie
from ctx_engine.prompt.segments import Orders

MAX_RECENT_KEYS = 262_144  # in the paths of recent requests, which a repeat keeps
REUSE_WEIGHT = 9.0  # cache lifetimes that e times the reuse adds to a path's retention, under steady traffic
HORIZON = 5.0  # cache lifetimes over which a well-chosen path pays back
WARM_UP_REQUESTS = 256  # after which forecasts count half
SHARED_GAIN_WEIGHT = 0.7  # of a waiting request's gain; waiting requests also gain from one another
MIN_GAIN = 8  # expected tokens, below which no document moves
STORE_ROOT_KEY = -1  # of the nodes that hold stored documents; digests are not negative
SUFFIX_PRIORITY = -1e15  # added to the eviction priority of a question and its answer


@dataclass(frozen=True, slots=True)
class OrderPlan:
    path: list[int]  # keys in prompt order
    forecast: Forecast
    time: int  # of the access history
    max_cached_tokens: int  # over all paths
    num_cached_tokens: int  # of `path`
    checkpoints: Sequence[int] = ()  # positions at which windowed or recurrent layers are to keep their state


class Planner:
    def __init__(self, cache: KVCacheView, evicts_by_reuse: bool, displacement_price: float) -> None:
        self.cache, self._evicts_by_reuse, self._displacement_price = cache, evicts_by_reuse, displacement_price
        self.trie = PrefixTrie(cache)
        self.evictor = Evictor(self.trie)
        self.window = WaitingWindow(self.trie, self.evictor)
        self._offload_index = cache.both_tiers and OffloadIndex(self.trie, cache.both_tiers)
        self._find_hit = (self._offload_index or self.trie).find_longest_cache_hit
        self.placement = PlacementSelector(self._offload_index or self.trie)
        self._history = AccessHistory()
        self._diagnosis = MissDiagnosis(cache.block_size)
        self._recent_paths = FIFOCache[int, bytes](8 * MAX_RECENT_KEYS, getsizeof=len)
        self._ledger = SavingsLedger(cache.largest)
        self._mean_prompt_len = 0.0

    @property
    def active_evictor(self) -> Evictor | None:
        """None while eviction is left to the pool's LRU."""
        return self.evictor if self._evicts_by_reuse and self._ledger.has_reserve else None

    @property
    def active_tier_evictor(self) -> Evictor | None:
        """The same for a connector's tier."""
        return self._offload_index.evictor if self._offload_index and self.active_evictor else None

    def _count_prompts(self, cache: KVCacheView) -> float:
        """Returns the size of `cache` in prompts, which is its lifetime."""
        return cache.block_size * cache.num_blocks / max(self._mean_prompt_len, 1)

    def plan_orders(
        self, request: PlannerRequest, preset_orders: Orders | None = None, previous: OrderPlan | None = None
    ) -> OrderPlan:
        """Returns `preset_orders` if set. Otherwise extends the longest cached path to maximize expected cache hits.

        It changes no state. The `previous` plan of a blocked request is returned while it is still valid.
        """
        node, num_cached = self._find_hit(request)
        if previous and (previous.time, previous.max_cached_tokens) == (self._history.now, num_cached):
            return previous
        forecast, cached_path = Forecast(request, self._history, self.cache.block_size), node.get_path() if node else []
        if preset_orders:
            path = request.convert_to_path(preset_orders)
        elif not (path := self._get_recent_path(request)):
            path = cached_path
            if not request.first_group.is_fixed and len(path) <= len(request.first_group.lengths):
                path = self._order_first_group(request, forecast, path, num_cached)
            path = request.complete_path(path)
        is_longest = path[: len(cached_path)] == cached_path[: len(path)]
        hit_len = num_cached if is_longest else self._find_hit(request, path)[1]
        checkpoints = []
        if self.cache.has_state and not self._ledger.is_behind:  # they take memory that stock vLLM has for hits
            checkpoints = select_checkpoints(request, path, forecast, hit_len, self.cache.block_size)
        return OrderPlan(path, forecast, self._history.now, num_cached, hit_len, checkpoints)

    def commit_plan(
        self,
        request: PlannerRequest,
        plan: OrderPlan,
        block_hashes: Sequence[BlockHash],
        demands: Sequence[float] | None = None,
    ) -> None:
        """Records an admitted prompt, given the hashes of its blocks in the planned order.

        `demands` replaces the forecast for the path's first nodes. The rest then matter only to a conversation.
        """
        self._history.record_request(request, plan.forecast)
        if demands is None:  # otherwise its documents hit after any prefix
            self._diagnosis.record_request(
                request, plan.forecast.num_past > 0, plan.max_cached_tokens > request.prefix_len
            )
        if self._evicts_by_reuse or self.cache.has_state:
            self._ledger.record_request(request, plan.num_cached_tokens)
        now = self._history.now
        self._mean_prompt_len += ((request.end if demands is None else request.length) - self._mean_prompt_len) / min(
            now, 256
        )
        lengths = {key: length for group in request.groups for key, length in group.lengths.items()}
        root = self.trie.add_root(request.root_key, block_hashes[: request.prefix_len // self.cache.block_size])
        nodes = self._add_path(root, request.prefix_len, [(key, lengths[key]) for key in plan.path], block_hashes)
        rest_priority = now + SUFFIX_PRIORITY * (demands is not None and not request.is_conversation)
        if demands is None:
            demands = [(1 + hits) / n**0.5 for n, hits in enumerate(plan.forecast.count_past_hits(plan.path), 1)]
        for node, demand in zip_longest(nodes, demands):
            # A conversation's next turn needs all of it, which LRU would keep too.
            node.eviction_priority = (
                self._compute_priority(max(demand, request.is_conversation)) if demand else rest_priority
            )
        request.leaf = nodes[-1]
        request.leaf.ref_cnt += 1
        self.evictor.update_node(request.leaf)
        if not all(group.is_fixed for group in request.groups):
            self._recent_paths[_hash_request(request)] = array("q", plan.path).tobytes()
        self.window.update_hits(request, nodes)
        self.window.remove_request(request)
        self._record_offloaded_path(request.leaf)
        self.evictor.trim_nodes(self.trie.max_nodes)

    def release_request(self, request: PlannerRequest, suffix: Lengths, block_hashes: Sequence[BlockHash]) -> None:
        """Ends a request, admitted or not. `suffix` has the chunks after its last group, the answer included."""
        self.window.remove_request(request)
        if (leaf := request.leaf) is None:
            return
        request.leaf = None
        for node in (nodes := self._add_path(leaf, request.end, list(suffix.items()), block_hashes)):
            is_kept = request.is_conversation
            node.eviction_priority = leaf.eviction_priority if is_kept else self._history.now + SUFFIX_PRIORITY
            self.evictor.update_node(node)
        if nodes:
            self._record_offloaded_path(nodes[-1])
        leaf.ref_cnt -= 1
        self.evictor.update_node(leaf)

    def retain_blocks(self, key: int, block_hashes: Sequence[BlockHash], demand: float) -> None:
        """Has the blocks of a stored document evicted by expected reuse, as those of paths are."""
        node = self.trie.add_child(self.trie.add_root(STORE_ROOT_KEY, ()), key, 0)
        self.evictor.acquire_blocks(node, block_hashes)
        node.eviction_priority = self._compute_priority(demand)
        self.evictor.update_node(node)
        self._record_offloaded_path(node)

    def _record_offloaded_path(self, leaf: TrieNode) -> None:
        if self._offload_index:
            self._offload_index.add_path(leaf.list_nodes(), self._history.now)

    def _compute_priority(self, demand: float) -> float:
        weight = (
            REUSE_WEIGHT * self._count_prompts(self.cache) / self._history.burstiness**0.7
            if self._evicts_by_reuse
            else 0
        )
        return self._history.now + weight * math.log(demand)

    def _add_path(
        self, node: TrieNode, position: int, items: list[tuple[int, int]], block_hashes: Sequence[BlockHash]
    ) -> list[TrieNode]:
        """Adds a descendant of `node`, which ends at `position`, for each (key, length)."""
        nodes, block_size = [], self.cache.block_size
        for key, length in items:
            node = self.trie.add_child(node, key, position // block_size)
            position += length
            self.evictor.acquire_blocks(node, block_hashes[node.first_block : position // block_size])
            nodes.append(node)
        return nodes

    def _get_recent_path(self, request: PlannerRequest) -> list[int]:
        """Returns the path that an equal request had before, if all of it is still cached."""
        path = array("q", self._recent_paths.get(_hash_request(request), b"")).tolist()
        trie = self._offload_index.trie if self._offload_index else self.trie
        is_cached = path and request.end - trie.find_longest_cache_hit(request, path)[1] < self.cache.block_size
        return path if is_cached else []

    def _order_first_group(
        self, request: PlannerRequest, forecast: Forecast, cached_path: list[int], num_cached: int
    ) -> list[int]:
        """Compares a few orders by their hit, plus what neighbors would gain from them, less a price on moving."""
        ranked, path = list(request.first_group.lengths), forecast.extend_path(cached_path)
        if path == ranked:
            return path
        now = self._history.now
        past_weight = min(1.0, HORIZON * self._count_prompts(self.cache.largest) / min(now + 1, HALF_LIFE))
        hit_len = max(num_cached - request.prefix_len, 0)
        group_end = request.prefix_len + sum(request.first_group.lengths.values())

        def estimate_gain(candidate: list[int] | None, confidence: float = 1) -> float:
            expected, baseline = forecast.estimate_demand(num_cached, confidence * past_weight, SHARED_GAIN_WEIGHT)
            return float(expected.dot((forecast.count_shared_tokens(candidate) - baseline.clip(0)).clip(0)))

        def find_hit(start: list[int]) -> tuple[list[int], int]:
            node, length = self._find_hit(request, start)
            return (node and node.get_path()) or [], max(length - request.prefix_len, 0)

        # A short hit can strand the rest behind a document that the neighbors lack. Start a new path if they
        # would gain more than this request loses.
        if cached_path and 2 * num_cached <= group_end:
            confidence = now / (now + WARM_UP_REQUESTS)
            if estimate_gain(None, confidence) > (gain := hit_len + estimate_gain(path, confidence)):
                new_path = forecast.extend_path([])
                if (new_hit_len := find_hit(new_path)[1]) + estimate_gain(new_path, confidence) > gain:
                    path, hit_len = new_path, new_hit_len
        value = hit_len + estimate_gain(path)
        if path[0] != ranked[0]:
            start, pinned_hit_len = find_hit(ranked[:1])
            pinned = forecast.extend_path(start[: len(ranked)] or ranked[:1])
            pinned_value = pinned_hit_len + estimate_gain(pinned)
            if value - pinned_value > max(self._displacement_price * group_end, MIN_GAIN):
                return path
            path, value = pinned, pinned_value
        return path if value - find_hit(ranked)[1] - estimate_gain(ranked) > MIN_GAIN else ranked


def _hash_request(request: PlannerRequest) -> int:
    groups = ((group.is_fixed, *group.follows, *group.lengths) for group in request.groups)
    return hash((request.root_key, *groups, *request.suffix))

"""Counts what the planner saves over stock vLLM, so that eviction by reuse stops before it could cost more than that.

Any policy but LRU loses to LRU on some traffic, such as documents that are popular in turn. Stock vLLM's hits are
estimated by an LRU cache of the submitted orders, with one entry for each document or chunk at each position.
"""

from collections import OrderedDict
from itertools import chain, count

from ctx_engine.planning.request import PlannerRequest
from ctx_engine.planning.trie import KVCacheView

RISK = 0.01  # the share of stock's computed tokens that counts as saved, so that eviction alone can start to gain
RESERVE_PROMPTS = 2  # savings that cover the misses which earlier evictions may still cause
RESERVE_SHARE = 0.05  # the same, of the cache


class SavingsLedger:
    """All sizes are in blocks."""

    def __init__(self, cache: KVCacheView) -> None:
        self._block_size, self._capacity = cache.block_size, cache.num_blocks
        self._sizes: OrderedDict[int, int] = OrderedDict()  # by a hash of the path, least recently used first
        self._total_size, self._balance = 0, 0.0
        self._cache, self._checkpoints = cache, set[int]()  # the entries after which stock can resume
        self._question_ids = count()  # a single turn's question is taken to be new
        self.has_reserve = self.is_behind = False

    def record_request(self, request: PlannerRequest, num_cached_tokens: int) -> None:
        """`num_cached_tokens` is the request's hit in the trie."""
        sizes, block_size, position = self._sizes, self._block_size, request.prefix_len
        entries = [(key := request.root_key, num_prefix_blocks := position // block_size)]
        suffix = request.suffix or {next(self._question_ids): request.length - request.end}
        for item, length in chain(*(group.lengths.items() for group in request.groups), suffix.items()):
            entries.append((key := hash((key, item)), (position % block_size + length) // block_size))
            position += length
        stock_hit, resume_limit = 0, self._add_checkpoints(entries) if self._cache.has_state else len(entries)
        for index, (key, size) in reversed([*enumerate(entries)]):  # so a path is evicted from its end
            if size:
                stock_hit += (cached_size := sizes.pop(key, 0)) * (index < resume_limit)
                self._total_size, sizes[key] = self._total_size + size - cached_size, size
        while (excess := self._total_size - self._capacity) > 0:
            key, size = next(iter(sizes.items()))
            self._total_size -= min(size, excess)
            if size > excess:
                sizes[key] -= excess
            else:
                del sizes[key]
                self._checkpoints.discard(key)
        stock_hit, num_blocks = max(stock_hit, num_prefix_blocks), request.length / block_size
        saved = max(num_cached_tokens // block_size, num_prefix_blocks) - stock_hit + RISK * (num_blocks - stock_hit)
        reserve = RESERVE_PROMPTS * num_blocks + RESERVE_SHARE * self._capacity
        # The bounds keep earlier traffic from deciding for long.
        self._balance = min(max(self._balance + saved, -self._capacity), reserve + self._capacity)
        self.has_reserve, self.is_behind = self._balance >= reserve, self._balance < 0

    def _add_checkpoints(self, entries: list[tuple[int, int]]) -> int:
        """Adds stock's checkpoints, at the end of the hit and of the prompt. Returns how many entries it can hit."""
        keys = [(index, key) for index, (key, size) in enumerate(entries) if size]
        resume_limit = max((index + 1 for index, key in keys if key in self._checkpoints), default=0)
        self._checkpoints.update([key for _, key in keys if key in self._sizes][-1:], [key for _, key in keys[-1:]])
        num_blocks = min(self._cache.num_state_blocks, sum(size for _, size in entries))
        entries.append((hash((entries[-1][0], 0)), self._cache.num_state_groups * num_blocks))
        return resume_limit

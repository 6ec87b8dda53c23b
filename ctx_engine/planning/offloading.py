"""The paths that the GPU and a KV connector's tier hold together. They outlive eviction from the GPU."""

from collections.abc import Callable, Sequence
from itertools import takewhile

from cachetools import LRUCache

from ctx_engine.planning.eviction import Evictor
from ctx_engine.planning.request import PlannerRequest, TrieNode
from ctx_engine.planning.trie import BlockHash, KVCacheView, PrefixTrie

LOAD_PRICE = 0.2  # of a token's prefill: an 8B model's 128 KiB at 25 GB/s, against 25 microseconds
MAX_ESTIMATED_BLOCKS = 1 << 19
MAX_CHUNK_TOKENS = 256  # LMCache stores whole chunks, so a shorter miss is no sign of an eviction


class OffloadIndex:
    def __init__(self, local_trie: PrefixTrie, both_tiers: KVCacheView) -> None:
        self._local_trie, self.trie = local_trie, PrefixTrie(both_tiers)
        self.evictor = Evictor(self.trie)
        self._lifetime_ratio = both_tiers.num_blocks / max(local_trie.cache.num_blocks, 1)

    def find_longest_cache_hit(self, request: PlannerRequest, path: Sequence[int] = ()) -> tuple[TrieNode | None, int]:
        """As the trie's, over both tiers. A token that must be loaded counts as less than one on the GPU."""
        local_node, num_local = self._local_trie.find_longest_cache_hit(request, path)
        node, num_tokens = self.trie.find_longest_cache_hit(request, path)
        if node and num_tokens > num_local:
            num_loaded = num_tokens - self._local_trie.find_longest_cache_hit(request, node.get_path())[1]
            if (value := num_tokens - int(LOAD_PRICE * num_loaded)) > num_local:
                return node, value
        return local_node, num_local

    def add_path(self, nodes: Sequence[TrieNode], now: int) -> None:
        """Copies a path of the local trie, from its root on. What reuse adds to a priority grows with the tier."""
        node = self.trie.add_root(nodes[0].key, nodes[0].block_hashes)
        for source in nodes[1:]:
            node = self.trie.add_child(node, source.key, source.first_block)
            self.evictor.acquire_blocks(node, source.block_hashes)
            node.eviction_priority = now + (source.eviction_priority - now) * self._lifetime_ratio
        self.evictor.update_node(node)
        self.evictor.trim_nodes(self.trie.max_nodes)


class OffloadEstimate:
    """Which blocks a connector that cannot be asked holds: those used within a horizon, which its answers correct."""

    def __init__(self, block_size: int, num_blocks: int) -> None:
        self._max_shortfall, self.horizon, self._now = MAX_CHUNK_TOKENS // block_size, num_blocks, 0
        self._use_times = LRUCache[BlockHash, int](MAX_ESTIMATED_BLOCKS)  # time is counted in blocks that missed

    def is_offloaded(self, block_hash: BlockHash) -> bool:
        return self._now - self._use_times.get(block_hash, -self.horizon) < self.horizon

    def record_admission(self, block_hashes: Sequence[BlockHash], num_local: int, num_loaded: int) -> None:
        num_expected, num_hits = len([*takewhile(self.is_offloaded, block_hashes)]), num_local + num_loaded
        if num_expected - num_hits > self._max_shortfall:
            self.horizon = (self.horizon + self._now - self._use_times[block_hashes[num_hits]]) // 2
        elif num_loaded and num_hits > num_expected:
            age = self._now - self._use_times.get(block_hashes[num_expected], self._now)
            self.horizon = max(self.horizon, age + 1)
        self._now += len(block_hashes) - num_hits
        self._use_times.update(dict.fromkeys(block_hashes, self._now))


def replace_victim(
    oldest: BlockHash, evictor: Evictor | None, is_evictable: Callable[[BlockHash], object]
) -> BlockHash:
    """Returns the block to evict when a tier's LRU turn falls on `oldest`, which if spared becomes the newest."""
    if evictor is None or oldest not in evictor.num_holders:
        return oldest
    return next(filter(is_evictable, iter(evictor.pop_block, None)), oldest)

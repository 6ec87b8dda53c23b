"""A trie of the prompts that were served, with the hashes of their blocks.

It only suggests where to look: each search asks the real pool whether a block is cached.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ctx_engine.planning.request import PlannerRequest, TrieNode

type BlockHash = bytes

MAX_NODES = 200_000
MAX_VISITS = 2048  # per search; only a small corpus sent in thousands of fixed orders comes near it


@dataclass(frozen=True, slots=True)
class KVCacheView:
    """A block pool, vLLM's or the simulator's."""

    block_size: int
    num_blocks: int  # that requests can use
    is_cached: Callable[[BlockHash], object]
    iterate_free_blocks: Callable[[], Iterable[BlockHash | None]]  # in the order of allocation; None has no hash
    # Windowed and recurrent layers resume only after `num_state_blocks` consecutive blocks that have their state.
    has_state: Callable[[BlockHash], object] | None = None
    num_state_blocks: int = 1
    num_state_groups: int = 0  # each needs that many blocks
    both_tiers: "KVCacheView | None" = None  # this pool together with a KV connector's

    @property
    def largest(self) -> "KVCacheView":
        return self.both_tiers or self


class PrefixTrie:
    """Its two tables exist before vLLM freezes the heap, so no garbage collection traverses any of it."""

    def __init__(self, cache: KVCacheView) -> None:
        self.cache, self.max_nodes = cache, min(1024 + cache.block_size * cache.num_blocks // 16, MAX_NODES)
        self.roots: dict[int, TrieNode] = {}
        self._edges: dict[int, TrieNode] = {}
        self._edge_bases = itertools.count(step=1 << 65)  # keys have at most 64 bits and a sign

    def __len__(self) -> int:
        return len(self.roots) + len(self._edges)

    def find_longest_cache_hit(self, request: PlannerRequest, path: Sequence[int] = ()) -> tuple[TrieNode | None, int]:
        """Returns the end of the longest cached path through all groups of `request`, and its cached tokens.

        With `path`, it must start with those keys. Of equal paths, the one that starts with better ranks wins: keys
        depend on the salt, so their own order would make the same traffic hit differently.
        """
        root, edges, is_cached = self.roots.get(request.root_key), self._edges, self.cache.is_cached
        if root is None or (root.num_blocks and not is_cached(root.block_hashes[-1])):
            return None, 0
        candidates = (
            [*(({key: 0}, {}) for key in path), *request.candidates[len(path) :]] if path else request.candidates
        )
        best, max_blocks, stack = root, 0, [(root, 0, self.cache.num_state_blocks)]
        for _ in range(MAX_VISITS + len(candidates)):
            if not stack:
                break
            node, depth, run = stack.pop()
            count = node.num_blocks
            if is_cut := count and not is_cached(node.block_hashes[count - 1]):  # a path is evicted from its end
                count = next(index for index, block in enumerate(node.block_hashes) if not is_cached(block))
            if self.cache.has_state:
                count, run = self._find_resume_point(node.block_hashes[:count], run)
            if not is_cut and node.num_children and depth < len(candidates):
                (ranks, successors), base = candidates[depth], node.edge_base
                ranks = successors.get(node.key, ranks)
                keys = reversed(ranks) if node.num_children > 1 else ranks.keys() & {node.child_keys_xor}
                stack += [(edges[edge], depth + 1, run) for key in keys if (edge := base + key) in edges]
            if count and node.first_block + count > max_blocks:
                best, max_blocks = node, node.first_block + count
        return best, max_blocks * self.cache.block_size

    def _find_resume_point(self, block_hashes: Sequence[BlockHash], run: int) -> tuple[int, int]:
        """Returns the most blocks after which the engine can resume, and `run` after all of them.

        `run` counts the consecutive blocks with state that precede them.
        """
        assert self.cache.has_state
        count = 0
        for index, has_state in enumerate(map(self.cache.has_state, block_hashes), 1):
            run = run + 1 if has_state else 0
            count = index if run >= self.cache.num_state_blocks else count
        return count, run

    def add_root(self, key: int, block_hashes: Sequence[BlockHash]) -> TrieNode:
        if (node := self.roots.get(key)) is None:
            node = TrieNode(None, key, next(self._edge_bases), 0, tuple(block_hashes), len(block_hashes))
            self.roots[key] = node
        return node

    def add_child(self, parent: TrieNode, key: int, first_block: int) -> TrieNode:
        if (node := self._edges.get(parent.edge_base + key)) is None:
            node = self._edges[parent.edge_base + key] = TrieNode(parent, key, next(self._edge_bases), first_block)
            parent.num_children += 1
            parent.child_keys_xor ^= key
            parent.heap_entry_id = -1  # no longer a leaf
        return node

    def remove_leaf(self, leaf: TrieNode) -> None:
        if (parent := leaf.parent) is None:
            del self.roots[leaf.key]
        else:
            del self._edges[parent.edge_base + leaf.key]
            parent.num_children -= 1
            parent.child_keys_xor ^= leaf.key

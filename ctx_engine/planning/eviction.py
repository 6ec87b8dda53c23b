"""Chooses the document block to evict next.

A leaf's priority is `last use + reuse weight * log(expected reuse)`: the log of a reuse rate that decays with time,
plus a term that all leaves share. So their order never changes between uses, and a heap holds them.
Leaves that a waiting request will hit go last.
"""

import heapq
import itertools
from collections.abc import Sequence

from ctx_engine.planning.request import TrieNode
from ctx_engine.planning.trie import BlockHash, PrefixTrie


class Evictor:
    def __init__(self, trie: PrefixTrie) -> None:
        self._trie = trie
        self.num_holders: dict[BlockHash, int] = {}  # nodes per block; siblings can share their first block
        self.has_evicted_waiting_hit = False
        self._heap: list[tuple[bool, float, int, TrieNode]] = []
        self._entry_ids = itertools.count()

    def acquire_blocks(self, node: TrieNode, block_hashes: Sequence[BlockHash]) -> None:
        """Gives `node` all its blocks, of which it may still hold the leading ones, or approximate versions."""
        if node.block_hashes[: node.num_blocks] != tuple(block_hashes[: node.num_blocks]):
            for block in node.block_hashes[: node.num_blocks]:
                self._release_block(block)
            node.num_blocks = 0
        for block in block_hashes[node.num_blocks :]:
            self.num_holders[block] = self.num_holders.get(block, 0) + 1
        node.block_hashes, node.num_blocks = tuple(block_hashes), len(block_hashes)

    def update_node(self, node: TrieNode) -> None:
        """Must follow each change to a node's priority, reference counts or children."""
        if node.num_children or node.ref_cnt:
            node.heap_entry_id = -1
            return
        node.heap_entry_id = next(self._entry_ids)
        heapq.heappush(self._heap, (node.num_waiting_reqs > 0, node.eviction_priority, node.heap_entry_id, node))
        if len(self._heap) > 2 * len(self._trie) + 64:
            # An in-place update, since the garbage collector would traverse a new list.
            self._heap[:] = [entry for entry in self._heap if entry[2] == entry[3].heap_entry_id]
            heapq.heapify(self._heap)

    def pop_block(self) -> BlockHash | None:
        """Releases and returns the block of lowest priority, or None if running requests hold all blocks."""
        while (leaf := self._peek_leaf()) is not None:
            if not leaf.num_blocks or leaf.parent is None:
                self._remove_leaf(leaf)
                continue
            leaf.num_blocks -= 1
            if self._release_block(block := leaf.block_hashes[leaf.num_blocks]):
                return block
        return None

    def trim_nodes(self, max_nodes: int) -> None:
        """Removes the nodes of lowest priority. Their blocks stay cached, under the pool's own LRU."""
        while len(self._trie) > max_nodes and (leaf := self._peek_leaf()) is not None:
            self._remove_leaf(leaf)

    def _peek_leaf(self) -> TrieNode | None:
        while self._heap:
            is_waiting_hit, _, entry_id, node = self._heap[0]
            if entry_id == node.heap_entry_id:
                self.has_evicted_waiting_hit |= is_waiting_hit
                return node
            heapq.heappop(self._heap)
        return None

    def _remove_leaf(self, leaf: TrieNode) -> None:
        leaf.heap_entry_id = -1
        leaf.ref_cnt = 1  # keeps it out of the heap when a waiting request's hit moves away
        self._trie.remove_leaf(leaf)
        if leaf.parent is not None:  # a root's blocks are not held: requests without documents share them
            for block in leaf.block_hashes[: leaf.num_blocks]:
                self._release_block(block)
            self.update_node(leaf.parent)

    def _release_block(self, block: BlockHash) -> bool:
        """Returns whether no other node holds `block`."""
        if num_others := self.num_holders.pop(block) - 1:
            self.num_holders[block] = num_others
        return not num_others

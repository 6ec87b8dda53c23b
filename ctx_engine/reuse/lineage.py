"""Hashes for blocks with approximate KV, by which a chat's next turn finds them and no exact request can.

Recomputed KV depends on the question that follows it, which a block's own hash does not cover. So each prompt that
splices has a tag, a digest of all its tokens and its ratio. From its first spliced token on, its blocks are hashed
with that tag. A later prompt gets the tags only by starting with that whole prompt, at the same ratio.
"""

import hashlib
from collections.abc import Sequence

from cachetools import LRUCache

from ctx_engine.planning.trie import BlockHash
from ctx_engine.prompt.tokenization import TokenIds

type Lineage = tuple[tuple[int, bytes], ...]  # ascending: a block boundary, and the tag of the blocks from there on

MAX_PROMPTS = 65_536


def tag_block_hashes(
    block_hashes: Sequence[BlockHash], lineage: Lineage, block_size: int, start: int = 0
) -> list[BlockHash]:
    """Returns the hashes from index `start` on. A tagged one is longer than any of vLLM's."""
    hashes, end = list(block_hashes[start:]), len(block_hashes)
    for position, tag in reversed(lineage):
        if (first := max(position // block_size, start)) < end:
            tagged = [b"~" + hashlib.sha256(tag + block_hash).digest() for block_hash in block_hashes[first:end]]
            hashes[first - start : end - start], end = tagged, first
    return hashes


class LineageTable:
    """`scope` covers the ratio. `block_hashes` are the exact hashes of `token_ids`."""

    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._lineages = LRUCache[bytes, Lineage](16 * MAX_PROMPTS, getsizeof=lambda lineage: 4 + len(lineage))
        self._tail_lens = LRUCache[bytes, int](MAX_PROMPTS)  # by a last full block, a bit set of the tokens after it

    def compute_tag(self, scope: bytes, token_ids: TokenIds, block_hashes: Sequence[BlockHash], end: int) -> bytes:
        tail = memoryview(token_ids)[end - end % self._block_size : end]
        return hashlib.sha256(scope + self._get_last_hash(block_hashes, end) + tail).digest()

    def add_lineage(
        self, scope: bytes, token_ids: TokenIds, block_hashes: Sequence[BlockHash], end: int, lineage: Lineage
    ) -> None:
        """Records that of the prompt `token_ids[:end]`."""
        self._lineages[self.compute_tag(scope, token_ids, block_hashes, end)] = lineage
        key = self._get_last_hash(block_hashes, end)
        self._tail_lens[key] = self._tail_lens.get(key, 0) | 1 << end % self._block_size

    def find_lineage(self, scope: bytes, token_ids: TokenIds, block_hashes: Sequence[BlockHash], end: int) -> Lineage:
        """Returns that of the longest recorded prompt with which `token_ids[:end]` starts."""
        for start in reversed(range(0, end + 1, self._block_size)):
            tail_lens = self._tail_lens.get(self._get_last_hash(block_hashes, start), 0) & (2 << end - start) - 1
            while tail_lens:
                tail_lens ^= 1 << (tail_len := tail_lens.bit_length() - 1)
                if lineage := self._lineages.get(self.compute_tag(scope, token_ids, block_hashes, start + tail_len)):
                    return lineage
        return ()

    def _get_last_hash(self, block_hashes: Sequence[BlockHash], end: int) -> BlockHash:
        return block_hashes[end // self._block_size - 1] if end >= self._block_size else b""

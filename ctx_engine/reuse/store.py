"""Which documents have KV of their own in the block pool, which are worth that, and how long each is kept."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

from cachetools import LRUCache

from ctx_engine.planning.planner import Planner
from ctx_engine.planning.trie import BlockHash, KVCacheView

MAX_DOCUMENTS = 262_144  # whose accesses are remembered, over all salts
HALF_LIFE = 8.0  # of an access, in cache lifetimes
MAX_INTERVAL = 2.0  # since its last access, in cache lifetimes for each access, within which a document is stored


@dataclass
class KVSpan:
    """A document of a prompt. Its stored KV is computed behind the neutral prefix alone."""

    token_ids: bytes  # that are stored, of which the prompt may have only a prefix
    start: int  # in the prompt
    splice_start: int  # the tokens before it are computed in place
    end: int
    scope: bytes
    source_position: int  # the length of the neutral prefix
    block_size: int
    is_recent: bool = False  # its text is known to have come lately, even if no access is recorded

    def __post_init__(self) -> None:
        self.key, self.length = hashlib.sha256(self.scope + self.token_ids).digest(), len(self.token_ids) // 4
        # The neutral prefix's full blocks, which all documents of a scope share.
        self.shared_len = self.source_position - self.source_position % self.block_size

    @cached_property
    def block_hashes(self) -> list[BlockHash]:
        """Of the blocks that store it, after the shared ones. They are longer than any of vLLM's."""
        starts = range(self.shared_len, self.source_position + self.length, self.block_size)
        return [self.key + start.to_bytes(8) for start in starts]

    def is_cached(self, cache: KVCacheView) -> bool:
        return all(map(cache.is_cached, self.block_hashes))

    def get_shared_hashes(self, hash_block_size: int) -> list[BlockHash]:
        return [self.scope + end.to_bytes(8) for end in range(hash_block_size, self.shared_len + 1, hash_block_size)]


def count_prefill_tokens(spans: Sequence[KVSpan], cache: KVCacheView) -> int:
    """Counts the tokens that storing or loading `spans` computes."""
    shared_hashes = spans[0].get_shared_hashes(cache.block_size) if spans else []
    num_shared_hits = len([*takewhile(cache.largest.is_cached, shared_hashes)])
    count = cache.block_size * (len(shared_hashes) - num_shared_hits)
    for index, span in enumerate(spans):
        length = span.source_position + span.length - span.shared_len
        hashes = span.block_hashes[: (length - 1) // cache.block_size]
        can_hit = index or num_shared_hits == len(shared_hashes)
        if cache.both_tiers:  # a transfer in either direction computes one token
            count += 1
            if can_hit and span.is_cached(cache.both_tiers):
                continue
        count += length - cache.block_size * len([*takewhile(cache.largest.is_cached, hashes)] if can_hit else ())
    return count


class DocumentStore:
    """Time is counted in cache lifetimes, in each of which requests send as many document tokens as the cache holds."""

    def __init__(self, planner: Planner) -> None:
        self._planner, self._now = planner, 0.0
        self._accesses = LRUCache[bytes, tuple[float, float]](MAX_DOCUMENTS)  # a decayed count, and its time

    def is_recurring(self, span: KVSpan) -> bool:
        count, time = self._accesses.get(span.key, (0, 0))
        return self._now - time < count * MAX_INTERVAL if count else span.is_recent

    def retain_span(self, span: KVSpan) -> None:
        """Sets its eviction priority for an access now, which is not yet recorded."""
        self._planner.retain_blocks(
            int.from_bytes(span.key[:8]), span.block_hashes, 1 + (self._count_accesses(span.key) or span.is_recent)
        )

    def record_accesses(self, spans: Sequence[KVSpan]) -> None:
        cache = self._planner.cache.largest
        self._now += sum(span.length for span in spans) / (cache.block_size * cache.num_blocks)
        for span in spans:
            self._record_access(span.key, span.is_recent)

    def record_first_access(self, span: KVSpan, prefix_key: int) -> float:
        """Returns how often the document has stood first after that prefix, where its exact KV is hit."""
        return self._record_access(span.key + prefix_key.to_bytes(8))

    def _record_access(self, key: bytes, min_earlier: float = 0) -> float:
        self._accesses[key] = (count := 1 + (self._count_accesses(key) or min_earlier)), self._now
        return count

    def _count_accesses(self, key: bytes) -> float:
        count, time = self._accesses.get(key, (0, 0))
        return count * 2 ** ((time - self._now) / HALF_LIFE)

"""vLLM's block pool, reduced to block hashes and their reference counts."""

from collections import OrderedDict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, count, repeat, takewhile

from ctx_engine.planning.eviction import Evictor
from ctx_engine.planning.offloading import replace_victim
from ctx_engine.planning.trie import BlockHash, KVCacheView
from ctx_engine.prompt.tokenization import TokenIds

HASH_SIZE = 8
MAX_CHUNK_TOKENS = 8192  # of a prefill, all of which a windowed layer holds at once


@dataclass(frozen=True, slots=True)
class CacheLayout:
    """What a cache has besides one group of full-attention layers on the GPU."""

    offload_tokens: int = 0
    num_state_groups: int = 0  # of windowed or recurrent layers, each as large as the full-attention group
    sliding_window: int = 0  # 0 if they are recurrent


PLAIN_LAYOUT = CacheLayout()


class BlockPool:
    """A state group's block has the hash of its position, with the group's index appended."""

    def __init__(self, num_blocks: int, block_size: int, layout: CacheLayout = PLAIN_LAYOUT) -> None:
        self._ref_counts: dict[BlockHash, int] = {}  # of every cached block
        self._free_queue: OrderedDict[int, BlockHash] = OrderedDict()  # by slot, least recently used first
        self._slots: dict[BlockHash, int] = {}
        self._slot_ids, self._num_unhashed = count(), 0
        self.view = KVCacheView(block_size, num_blocks, self._ref_counts.__contains__, self._iterate_free_blocks)
        self._layout, self._offloaded = layout, OrderedDict[BlockHash, None]()  # least recently used first
        self._suffixes = [b"/%d" % index for index in range(layout.num_state_groups)]
        if self._suffixes:
            num_state_blocks = max(-(-(layout.sliding_window - 1) // block_size), 1)
            sizes = {"num_state_blocks": num_state_blocks, "num_state_groups": layout.num_state_groups}
            self.view = replace(self.view, has_state=self._has_state, **sizes)  # type: ignore[arg-type]
        if layout.offload_tokens:
            size = max(layout.offload_tokens // block_size, num_blocks)
            self.view = replace(self.view, both_tiers=replace(self.view, num_blocks=size, is_cached=self._is_available))

    def _has_state(self, block: BlockHash) -> bool:
        return all(block + suffix in self._ref_counts for suffix in self._suffixes)

    def _is_available(self, block: BlockHash) -> bool:
        return block in self._ref_counts or block in self._offloaded

    def _iterate_free_blocks(self) -> Iterator[BlockHash | None]:
        num_blank = self.view.num_blocks - len(self._ref_counts) - self._num_unhashed
        return chain(repeat(None, num_blank), self._free_queue.values())

    def hash_blocks(self, token_ids: TokenIds, salt: bytes = b"") -> list[BlockHash]:
        data, size = token_ids.tobytes(), self.view.block_size * token_ids.itemsize
        contents = (data[end - size : end] for end in range(size, len(data) + 1, size))
        return list(accumulate(contents, lambda *pair: hash(pair).to_bytes(HASH_SIZE, signed=True), initial=salt))[1:]

    def count_hits(self, block_hashes: Sequence[BlockHash], may_load: bool = False) -> int:
        return len([*takewhile((self.view.largest if may_load else self.view).is_cached, block_hashes)])

    def plan_states(
        self, block_hashes: Sequence[BlockHash], num_hits: int, num_tokens: int, checkpoints: Sequence[int]
    ) -> tuple[int, list[BlockHash], int]:
        """Returns how many of `num_hits` a prompt resumes after, the state blocks that it caches, and its others."""
        size, window = self.view.block_size, self.view.num_state_blocks
        ends = range(num_hits, -1, -1)
        start = next(end for end in ends if all(map(self._has_state, block_hashes[max(end - window, 0) : end])))
        ends_kept = {start, num_hits, (num_tokens - 1) // size, *(position // size for position in checkpoints)}
        indices = {index for end in ends_kept if end >= start for index in range(max(end - window, 0), end)}
        num_held = min(num_tokens // size + 1 - start, MAX_CHUNK_TOKENS // size + window)
        num_others = max(num_held - sum(index >= start for index in indices), 1) if self._layout.sliding_window else 1
        hashes = [block_hashes[index] + suffix for index in sorted(indices, reverse=True) for suffix in self._suffixes]
        return start, hashes, num_others * len(self._suffixes)

    def offload_blocks(self, block_hashes: Sequence[BlockHash], evictor: Evictor | None) -> None:
        if capacity := self._layout.offload_tokens // self.view.block_size:
            for block in reversed(block_hashes):
                self._offloaded[block] = self._offloaded.pop(block, None)
            for _ in range(len(self._offloaded) - capacity):
                self._offloaded.move_to_end(oldest := next(iter(self._offloaded)))
                del self._offloaded[replace_victim(oldest, evictor, self._offloaded.__contains__)]

    def can_allocate(self, block_hashes: Sequence[BlockHash], num_blocks: int) -> bool:
        num_used = len(self._ref_counts) - len(self._slots) + self._num_unhashed
        num_shared = sum(map(bool, map(self._ref_counts.get, block_hashes))) if num_used else 0
        return num_used + num_blocks - num_shared <= self.view.num_blocks

    def allocate_blocks(self, block_hashes: Sequence[BlockHash], num_blocks: int, evictor: Evictor | None) -> None:
        """Allocates `num_blocks`, of which `block_hashes` stay cached when they are freed."""
        ref_counts, slots, queue = self._ref_counts, self._slots, self._free_queue
        for block in block_hashes:
            if block in slots:
                del queue[slots.pop(block)]
            ref_counts[block] = ref_counts.get(block, 0) + 1
        self._num_unhashed += num_blocks - len(block_hashes)
        while len(ref_counts) + self._num_unhashed > self.view.num_blocks:
            victim = oldest = queue.popitem(last=False)[1]
            # As `move_victims_to_front` does.
            if evictor and (oldest[:HASH_SIZE] if self._suffixes else oldest) in evictor.num_holders:
                victim = next((block for block in iter(evictor.pop_block, None) if block in slots), oldest)
            if (slot := slots.pop(victim)) in queue:
                queue[slot], slots[oldest] = oldest, slot
            del ref_counts[victim]
            for state in (victim + suffix for suffix in self._suffixes if evictor and victim + suffix in slots):
                del queue[slots.pop(state)], ref_counts[state]

    def free_blocks(self, block_hashes: Sequence[BlockHash], num_blocks: int) -> None:
        self._num_unhashed -= num_blocks - len(block_hashes)
        for block in reversed(block_hashes):
            self._ref_counts[block] = ref_count = self._ref_counts[block] - 1
            if not ref_count:
                self._slots[block] = slot = next(self._slot_ids)
                self._free_queue[slot] = block

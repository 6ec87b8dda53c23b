"""The window of waiting requests: what each would hit now, what they share, and which is admitted next."""

from collections.abc import Sequence
from itertools import filterfalse, islice, pairwise

from ctx_engine.planning.eviction import Evictor
from ctx_engine.planning.request import PlannerRequest, TrieNode
from ctx_engine.planning.trie import BlockHash, PrefixTrie


class WaitingWindow:
    def __init__(self, trie: PrefixTrie, evictor: Evictor) -> None:
        self._trie, self._evictor, self._block_size = trie, evictor, trie.cache.block_size
        self.requests: dict[PlannerRequest, None] = {}  # ordered, so that results never depend on addresses

    def reorder_requests(self, waiting: Sequence[PlannerRequest | None], max_overtakes: int) -> list[int]:
        """Moves to the front the request whose hit would lose most by the first one's admission, if any would.

        Returns the new order of the leading indices of `waiting`.
        None is a request that we do not plan. It keeps its index, and the others are permuted around it.
        """
        planned = [(index, request) for index, request in enumerate(waiting) if request]
        if len(waiting) < 2 or waiting[0] is None:
            return []
        self._update_window([request for _, request in planned])
        cache = self._trie.cache
        # With recurrent state or a large offload tier, an eviction does not cost what the gains below assume.
        if cache.has_state or cache.largest.num_blocks >= 2 * cache.num_blocks:
            return []
        head, best, max_gain = waiting[0], 0, 0
        victims = self._find_victims(head)
        for position, ((previous_index, previous), (index, request)) in enumerate(pairwise(planned), 1):
            if previous.num_overtakes + index - previous_index > max_overtakes:  # it would move back to `index`
                break
            if (gain := _count_lost_blocks(request, victims)) > max_gain:
                gain -= _count_lost_blocks(head, self._find_victims(request))
                best, max_gain = (position, gain) if gain > max_gain else (best, max_gain)
        order = [planned[best][0], *range(1, planned[best][0] + 1)]
        for (index, request), (new_index, _) in pairwise(planned[: best + 1]):
            order[new_index] = index
            request.num_overtakes += new_index - index
        return order if best else []

    def remove_request(self, request: PlannerRequest) -> None:
        if self.requests.pop(request, True) is None:
            for other in request.shared_lens:
                del other.shared_lens[request]
            request.shared_lens = {}
            self._set_hit(request, None, 0)

    def update_hits(self, admitted: PlannerRequest, nodes: Sequence[TrieNode]) -> None:
        """Updates the waiting requests that can hit `nodes`, the path that `admitted` is about to cache."""
        for other, shared_len in admitted.shared_lens.items():
            if shared_len <= other.num_cached_tokens:
                continue
            last = None
            for node, (ranks, successors) in zip(nodes, other.candidates, strict=False):
                if node.parent and node.key not in successors.get(node.parent.key, ranks):
                    break
                last = node if node.num_blocks else last
            if last and (length := (last.first_block + last.num_blocks) * self._block_size) > other.num_cached_tokens:
                self._set_hit(other, last, length)

    def _find_victims(self, request: PlannerRequest) -> set[BlockHash | None] | None:
        """Returns the blocks that LRU would evict for `request`, or None if it must wait for running requests."""
        own_blocks, node = set[BlockHash](), request.hit_node  # an admission takes its own hit out of the queue
        while node is not None:
            own_blocks.update(node.block_hashes[: node.num_blocks])
            node = node.parent
        count = -((request.num_cached_tokens - request.length) // self._block_size)
        victims = list(
            islice(filterfalse(own_blocks.__contains__, self._trie.cache.iterate_free_blocks()), max(count, 0))
        )
        return set(victims) if len(victims) >= count else None

    def _update_window(self, requests: Sequence[PlannerRequest]) -> None:
        """Only the difference from the previous window costs time."""
        current = set(requests)
        for request in [request for request in self.requests if request not in current]:
            self.remove_request(request)
        is_stale, self._evictor.has_evicted_waiting_hit = self._evictor.has_evicted_waiting_hit, False
        for request in requests:
            if request not in self.requests:
                self._add_request(request)
            elif not is_stale:
                continue
            self._set_hit(request, *self._trie.find_longest_cache_hit(request))

    def _add_request(self, request: PlannerRequest) -> None:
        lengths = request.first_group.lengths
        for other in self.requests:
            if other.root_key == request.root_key and (common := lengths.keys() & other.first_group.lengths.keys()):
                length = request.prefix_len + sum(map(lengths.__getitem__, common))
                request.shared_lens[other] = other.shared_lens[request] = length - length % self._block_size
        self.requests[request] = None

    def _set_hit(self, request: PlannerRequest, node: TrieNode | None, num_tokens: int) -> None:
        for changed, increment in ((request.hit_node, -1), (node, 1)):
            if changed is not None:
                changed.num_waiting_reqs += increment
                self._evictor.update_node(changed)
        request.hit_node = node
        request.num_cached_tokens = max(num_tokens, request.prefix_len - request.prefix_len % self._block_size)


def _count_lost_blocks(request: PlannerRequest, victims: set[BlockHash | None] | None) -> int:
    """Counts the blocks of its hit among `victims`, which are any if None. A path is evicted from its end."""
    node, count = request.hit_node, 0
    while node is not None and node.parent is not None:
        blocks = node.block_hashes[: node.num_blocks]
        count += (num_lost := len(blocks if victims is None else victims.intersection(blocks)))
        node = node.parent if num_lost == len(blocks) else None
    return count

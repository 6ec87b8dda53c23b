"""Decides whether a chat's top-level documents stand before its history, or in its last turn.

In the last turn they cost what pasting them there does: the documents, and the history once. Before the history they
can be hit, but the history after a missed document is computed again, and a later last-turn prompt still lacks it. So
they stand first only if that costs less than the documents and the question alone, or if the same set keeps returning.
"""

from cachetools import FIFOCache

from ctx_engine.planning.offloading import OffloadIndex
from ctx_engine.planning.request import PlannerRequest
from ctx_engine.planning.trie import PrefixTrie

MIN_REPEATS = 2  # earlier requests that had the same set in their last turn
INVESTMENT_SHARE = 0.5  # of the tokens that those computed, which moving the set before the history may cost


class PlacementSelector:
    def __init__(self, trie: PrefixTrie | OffloadIndex) -> None:
        self._trie = trie
        self._repeats = FIFOCache[int, tuple[int, int]](65_536)  # by document set: requests, and their tokens

    def select_first(self, first: PlannerRequest, last: PlannerRequest) -> bool:
        """Returns whether `first`, which has the documents before the history, is to replace `last`."""
        last_cost = last.length - max(self._trie.find_longest_cache_hit(last)[1], last.transient_start)
        loss = first.length - max(self._trie.find_longest_cache_hit(first)[1], first.prefix_len) - last_cost
        count, num_tokens = self._repeats.pop(
            key := hash((first.root_key, frozenset(first.first_group.lengths))), (0, 0)
        )
        if loss < 0 or (count >= MIN_REPEATS and loss <= INVESTMENT_SHARE * num_tokens):
            return True
        self._repeats[key] = count + 1, num_tokens + last_cost
        return False

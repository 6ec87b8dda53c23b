"""A request as the planner sees it: keys and lengths, without text."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Self

from msgspec import Struct

from ctx_engine.prompt.ordering import split_sequences
from ctx_engine.prompt.segments import DocumentGroup, Orders, SegmentedPrompt
from ctx_engine.prompt.tokenization import TokenIds, compute_digest

type Lengths = dict[int, int]  # key -> number of tokens. Keys include the cache salt and the LoRA
# The keys allowed at one depth of the trie, with their ranks; and by parent key, the only key allowed after it.
type Candidates = tuple[dict[int, int], dict[int, dict[int, int]]]

MAX_CHUNK_BLOCKS = 4


class TrieNode(Struct, eq=False, gc=False):
    """One document or chunk of tokens at one position. It holds the blocks that end inside it.

    The garbage collector does not track nodes, so they refer to their parent only, and form no cycle.
    """

    parent: "TrieNode | None"
    key: int
    edge_base: int  # plus a child's key, that child's key in the trie's edge table
    first_block: int
    block_hashes: tuple[bytes, ...] = ()
    num_blocks: int = 0  # of `block_hashes`, the leading ones that were not evicted
    num_children: int = 0
    child_keys_xor: int = 0  # the key of an only child
    eviction_priority: float = float("-inf")
    ref_cnt: int = 0  # running requests whose path ends here
    num_waiting_reqs: int = 0  # waiting requests whose cache hit ends here
    heap_entry_id: int = -1

    def get_path(self) -> list[int]:
        """Returns the keys from below the root down to this node."""
        return [node.key for node in self.list_nodes()[1:]]

    def list_nodes(self) -> list["TrieNode"]:
        """Returns the nodes from the root down to this one."""
        nodes = [node := self]
        while node.parent is not None:
            nodes.append(node := node.parent)
        return nodes[::-1]


@dataclass(slots=True)
class KeyGroup:
    """A document group, best first, or the chunks of a token segment."""

    lengths: Lengths
    is_fixed: bool = False
    has_documents: bool = True
    follows: Sequence[bool] = ()  # as in `DocumentGroup`
    ranks: dict[int, int] = field(init=False)  # by key
    sequences: dict[int, list[int]] = field(init=False)  # by key, for those that move together with others

    def __post_init__(self) -> None:
        keys = list(self.lengths)
        self.ranks = {key: rank for rank, key in enumerate(keys)}
        sequences = split_sequences(self.follows, len(keys)) if self.follows else ()
        self.sequences = {key: run for run in ([keys[rank] for rank in ranks] for ranks in sequences) for key in run}

    def complete_order(self, keys: Iterable[int]) -> list[int]:
        """Returns `keys`, followed by the others in rank order. A sequence stands where its first mention does."""
        order, sequences = dict.fromkeys([*keys, *self.lengths]), self.sequences
        if not sequences:
            return list(order)
        return [key for head in dict.fromkeys(sequences[key][0] for key in order) for key in sequences[head]]

    def list_candidates(self) -> list[Candidates]:
        """Returns the keys that each position allows."""
        if self.is_fixed:
            return [({key: 0}, {}) for key in self.lengths]
        if not self.sequences:
            return [(self.ranks, {})] * len(self.ranks)
        heads = {key: rank for key, rank in self.ranks.items() if not self.follows[rank]}
        successors = {a: {b: 0} for a, b in pairwise(self.lengths) if b not in heads}
        return [(heads, {}), *[(heads, successors)] * (len(self.ranks) - 1)]


def get_scoped_lengths(group: DocumentGroup, scope: bytes) -> Lengths:
    mask = compute_digest(scope)
    return {digest ^ mask: length for digest, length in zip(group.digests, group.lengths, strict=True)}


def split_token_segment(token_ids: TokenIds, start: int, end: int, block_size: int, scope: bytes) -> Lengths:
    """Cuts `token_ids[start:end]` at its 1st and 2nd block boundary and then at every 4th, into at least one chunk.

    Segments with a common beginning, such as a turn and the history that it becomes, thus share their first nodes.
    """
    chunks: Lengths = {}
    view, origin, stride = memoryview(token_ids), start - start % block_size, block_size
    while not chunks or start < end:
        stop = min(origin + stride, end)
        chunks[compute_digest(scope, start.to_bytes(8), view[start:stop])] = stop - start
        start, stride = stop, stride + min(stride, MAX_CHUNK_BLOCKS * block_size)
    return chunks


@dataclass(eq=False, slots=True)
class PlannerRequest:
    """A prompt up to the end of its last document group.

    Only the first group can follow a prefix that other conversations share, so forecasts cover that group alone.
    """

    root_key: int  # of the tokens before the first group
    prefix_len: int
    groups: list[KeyGroup]
    length: int  # of the whole prompt
    is_conversation: bool = False
    has_history_prefix: bool = False
    suffix: Lengths = field(default_factory=dict)  # of a conversation; searched, but added to the trie only at the end
    transient_start: int = 0  # the position of a transient group, if there is one

    first_group: KeyGroup = field(init=False)
    end: int = field(init=False)  # the position after the last group
    candidates: list[Candidates] = field(init=False)  # for each depth in the trie

    # While it waits in the planner's window:
    hit_node: TrieNode | None = field(default=None, init=False)  # the end of its longest cached path
    num_cached_tokens: int = field(default=0, init=False)
    shared_lens: dict["PlannerRequest", int] = field(default_factory=dict, init=False)  # longest possible prefixes
    num_overtakes: int = field(default=0, init=False)

    leaf: TrieNode | None = field(default=None, init=False)  # while it runs

    def __post_init__(self) -> None:
        self.first_group = self.groups[0]
        self.end = self.prefix_len + sum(sum(group.lengths.values()) for group in self.groups)
        self.candidates = [row for g in (*self.groups, KeyGroup(self.suffix, True)) for row in g.list_candidates()]

    @classmethod
    def from_prompt(cls, prompt: SegmentedPrompt, token_ids: TokenIds, block_size: int, scope: bytes) -> Self:
        groups, end, transient_start = list[KeyGroup](), prompt.prefix_len, 0
        for start, group in prompt.locate_groups():
            if groups:
                groups.append(KeyGroup(split_token_segment(token_ids, end, start, block_size, scope), True, False))
            groups.append(KeyGroup(get_scoped_lengths(group, scope), group.is_fixed, follows=group.follows))
            end, transient_start = start + group.length, start if group.is_transient else transient_start
        root_key = compute_digest(scope, memoryview(token_ids)[: prompt.prefix_len])
        suffix = (
            split_token_segment(token_ids, end, len(token_ids), block_size, scope) if prompt.is_conversation else {}
        )
        flags = prompt.is_conversation, prompt.has_history_prefix
        return cls(root_key, prompt.prefix_len, groups, len(token_ids), *flags, suffix, transient_start)

    def complete_path(self, path: list[int]) -> list[int]:
        """Returns `path`, followed by the other keys of each group in rank order."""
        keys: list[int] = []
        for group in self.groups:
            keys += group.complete_order(path[len(keys) : len(keys) + len(group.lengths)])
        return keys

    def convert_to_orders(self, path: list[int]) -> Orders:
        keys = iter(path)
        orders = [(group, [group.ranks[next(keys)] for _ in group.ranks]) for group in self.groups]
        return [order for group, order in orders if group.has_documents]

    def convert_to_path(self, orders: Orders) -> list[int]:
        path, remaining_orders = list[int](), iter(orders)
        for group in self.groups:
            keys = list(group.lengths)
            path += [keys[rank] for rank in next(remaining_orders)] if group.has_documents else keys
        return path

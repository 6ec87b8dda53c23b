"""A tokenized prompt as a list of typed segments, and the permutation of its documents."""

from array import array
from itertools import accumulate

from msgspec import Struct

from ctx_engine.prompt.tokenization import TokenIds

type Orders = list[list[int]]  # for each document group, its ranks in prompt order


class TokenSegment(Struct, frozen=True, array_like=True, tag=0):
    """Tokens that do not move."""

    length: int


class DocumentGroup(Struct, frozen=True, array_like=True, tag=1):
    """Consecutive documents. Unless `is_fixed`, they are submitted best first and may be permuted."""

    digests: list[int]
    lengths: list[int]
    is_fixed: bool = False
    follows: list[bool] = []  # whether each must directly follow the previous one; empty if none must
    is_transient: bool = False  # top-level documents in a chat's last turn, which the next turn will not have

    @property
    def length(self) -> int:
        return sum(self.lengths)


class SegmentedPrompt(Struct, frozen=True, array_like=True):
    """Token segments alternate with document groups. The first segment is a `TokenSegment`, and so is the last."""

    segments: list[TokenSegment | DocumentGroup]
    is_conversation: bool = False  # the tokens after the documents are likely to be sent again
    has_history_prefix: bool = False  # earlier turns precede the first group

    @property
    def length(self) -> int:
        return sum(segment.length for segment in self.segments)

    @property
    def prefix_len(self) -> int:
        return self.segments[0].length

    @property
    def submitted_orders(self) -> Orders:
        return [list(range(len(s.lengths))) for s in self.segments if isinstance(s, DocumentGroup)]

    def locate_groups(self) -> list[tuple[int, DocumentGroup]]:
        """Returns each group with its start position."""
        starts = accumulate((segment.length for segment in self.segments), initial=0)
        pairs = zip(starts, self.segments, strict=False)
        return [(start, segment) for start, segment in pairs if isinstance(segment, DocumentGroup)]

    def get_slices(self, orders: Orders) -> tuple[int, list[slice]]:
        """Returns the first position that `orders` changes, and the slices of the submitted tokens that follow it."""
        if list(map(sorted, orders)) != self.submitted_orders:
            raise ValueError(f"orders must have one permutation for each group; got {orders}")
        remaining_orders, slices, position = iter(orders), list[slice](), 0
        for segment in self.segments:
            if isinstance(segment, DocumentGroup):
                bounds = list(accumulate(segment.lengths, initial=position))
                slices += [slice(bounds[rank], bounds[rank + 1]) for rank in next(remaining_orders)]
            else:
                slices.append(slice(position, position + segment.length))
            position += segment.length
        position = 0
        for index, part in enumerate(slices):
            if part.start != position:
                return position, slices[index:]
            position = part.stop
        return position, []

    def apply_orders(self, token_ids: TokenIds, orders: Orders) -> tuple[int, TokenIds]:
        """Returns the first position that `orders` changes in the submitted `token_ids`, and the tokens from there."""
        (start, slices), view = self.get_slices(orders), memoryview(token_ids)
        return start, array("i", b"".join([view[part] for part in slices]))

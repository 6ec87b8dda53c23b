"""The orders that need no cache. Each returns ranks (0 is best) in prompt order."""

from collections.abc import Callable, Sequence
from itertools import chain

from ctx_engine.request.options import Order


def split_sequences(follows: Sequence[bool], count: int) -> list[list[int]]:
    """Groups `count` ranks into those that move as one. `follows[rank]` ties it to the previous; empty ties none."""
    sequences: list[list[int]] = []
    for rank in range(count):
        if follows and follows[rank]:
            sequences[-1].append(rank)
        else:
            sequences.append([rank])
    return sequences


def sort_sequences(follows: Sequence[bool], count: int, key: Callable[[list[int]], tuple[float, ...]]) -> list[int]:
    return list(chain.from_iterable(sorted(split_sequences(follows, count), key=key)))


def get_fixed_order(
    order: Order, digests: Sequence[int], lengths: Sequence[int], follows: Sequence[bool] = ()
) -> list[int]:
    """The arguments are by rank. Without a scheduler, `cache` means `stable`."""
    ranks = list(range(len(digests)))
    match order:
        case "as-sent":
            return ranks
        case "u-curve":
            return ranks[::2] + ranks[1::2][::-1]
        case "asymmetric":
            return ranks[:3] + ranks[5:] + ranks[3:5]
        case "stable" | "cache":
            # If all are equally likely to recur, longest first maximizes the expected prefix hit.
            return sort_sequences(follows, len(ranks), lambda run: (-sum(lengths[r] for r in run), digests[run[0]]))

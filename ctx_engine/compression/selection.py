"""Selects spans within a token budget, and joins them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ctx_engine.prompt.outline import NO_PARENT, Unit
from ctx_engine.prompt.sentences import Span

TOLERANCE = 0.03  # share of the tokens by which the budget may be exceeded to keep a better unit
GAP_MARKER = "..."


@dataclass(frozen=True)
class TokenScores:
    ends: np.ndarray  # of each token in the text, in characters
    values: np.ndarray  # [token, feature]


def select_nodes(
    priorities: np.ndarray, costs: np.ndarray, parents: Sequence[int], budget: float, tolerance: float
) -> np.ndarray:
    """Returns a mask of the nodes with the highest priority that fit `budget`, each with its ancestors.

    At least one node is kept. A lower priority replaces one that does not fit only if the rate would otherwise be
    missed by `tolerance`, since that favors short nodes.
    """
    mask, sizes = [False] * len(costs), costs.tolist()
    for rank, index in enumerate(np.argsort(-priorities, kind="stable").tolist()):
        path, cost = [], 0
        while index != NO_PARENT and not mask[index] and (not rank or cost <= budget + tolerance):
            path.append(index)
            cost, index = cost + sizes[index], parents[index]
        if not rank or cost <= budget + min(tolerance, cost / 2):
            budget -= cost
            for node in path:
                mask[node] = True
        elif budget <= 0:
            break
    return np.array(mask, bool)


def drop_nodes(
    priorities: np.ndarray, values: np.ndarray, costs: np.ndarray, parents: Sequence[int], budget: float
) -> list[bool]:
    """Returns a mask that fits `budget` and loses little value. A node is dropped with its descendants.

    Nodes go by ascending priority while more must go. Each one that would suffice is a candidate for the last, and
    the cheapest candidate wins: a short text has few sentences, and its worst may be far longer than the excess.
    """
    sizes, losses = costs.tolist(), values.tolist()  # of what remains of each subtree
    for index, parent in reversed(list(enumerate(parents))):
        if parent != NO_PARENT:
            sizes[parent], losses[parent] = sizes[parent] + sizes[index], losses[parent] + losses[index]
    order, dropped, candidates = np.argsort(-priorities, kind="stable").tolist(), list[int](), []
    size, loss, limit = costs.sum(), 0.0, budget + TOLERANCE * costs.sum()
    for index in reversed(order) if size > budget else ():
        if losses[index] == np.inf or sizes[index] >= size:
            continue
        if size - sizes[index] <= limit:
            candidates.append((loss + losses[index], len(dropped), index))
            continue
        dropped.append(index)
        node_size, node_loss = sizes[index], losses[index]
        size, loss = size - node_size, loss + node_loss
        while (index := parents[index]) != NO_PARENT:
            sizes[index], losses[index] = sizes[index] - node_size, losses[index] - node_loss
    if candidates:
        _, count, last = min(candidates)
        dropped[count:] = [last]
    mask = np.isin(np.arange(len(costs)), dropped, invert=True).tolist()
    for index, parent in enumerate(parents):
        mask[index] &= parent == NO_PARENT or mask[parent]
    spare, sizes = budget - costs[mask].sum(), costs.tolist()
    for index in order:  # the last one may have left room
        if not mask[index] and sizes[index] <= spare and (parents[index] == NO_PARENT or mask[parents[index]]):
            mask[index], spare = True, spare - sizes[index]
    return mask


def join_units(
    text: str, units: Sequence[Unit], mask: Sequence[bool], deletions: Sequence[Span], marks_all_gaps: bool
) -> list[Span | str]:
    """Returns the kept spans of `text`, and gap markers. `deletions` are sorted, and lie inside kept units.

    The widest whitespace of a gap stands for it. A gap in a list or table is always marked, since it would otherwise
    look complete.
    """
    pieces, remaining = list[Span | str](), list(reversed(deletions))
    space, end, is_marked = (0, 0), 0, False

    def append_span(start: int, stop: int) -> None:
        if pieces and isinstance(last := pieces[-1], tuple) and last[1] == start:
            pieces[-1] = last[0], stop
        elif start < stop:
            pieces.append((start, stop))

    for unit, is_kept in zip(units, mask, strict=True):
        space = max((end, unit.start), space, key=lambda span: (text.count("\n", *span), span[0] < span[1]))
        end = unit.end
        if not is_kept:
            is_marked |= marks_all_gaps or unit.kind in ("item", "row", "entry")
            continue
        if pieces:
            if is_marked:
                pieces.append(
                    ("\n" if "\n" in text[slice(*space)] else " ") + GAP_MARKER + " " * (space[0] == space[1])
                )
            append_span(*space)
        elif is_marked and not marks_all_gaps:
            pieces.append(f"{GAP_MARKER}\n")
        start, space, is_marked = unit.start, (0, 0), False
        while remaining and remaining[-1][0] < unit.end:
            append_span(start, remaining[-1][0])
            start = remaining.pop()[1]
        append_span(start, unit.end)
    if pieces and is_marked and not marks_all_gaps:
        pieces.append(f"\n{GAP_MARKER}")
    return pieces

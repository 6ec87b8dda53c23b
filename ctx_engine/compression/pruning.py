"""Compresses one text without a question, from the odds of its words."""

import numpy as np

from ctx_engine.compression.deletions import find_optional_spans
from ctx_engine.compression.priorities import Words
from ctx_engine.compression.selection import drop_nodes, join_units
from ctx_engine.prompt.compressed import Compressed
from ctx_engine.prompt.outline import NO_PARENT, Unit, split_units
from ctx_engine.prompt.sentences import Span
from ctx_engine.request.options import Keep

REPEAT_WEIGHT = 0.3  # of a repeated word's odds
COPY_WEIGHT = 0.05  # of a node that has only repeated words, such as a quoted mail
ROW_ODDS = 4.0  # of a word that occurs once, in a row of a table or a log
LOG_NUMBER_WEIGHT = 0.05  # most numbers in a log are times and ids
AUTO_DENSITY = 0.15  # under "auto", the odds per token below which a node is dropped; an average word has 1


def prune_text(text: str, words: Words, odds: np.ndarray, token_ends: np.ndarray, keep: Keep) -> Compressed:
    """Keeps the parts of `text` with the highest odds per token.

    The nodes are the units, and then their optional spans.
    """
    whole = Compressed.from_pieces(text, [(0, len(text))], len(token_ends), len(token_ends))
    if keep == 1 or not (units := split_units(text)):
        return whole
    owners = np.repeat(np.arange(len(units)), np.diff([0, *(unit.end for unit in units[:-1]), len(text)]))
    parents, spans = [unit.parent for unit in units], list[Span]()
    for index, unit in enumerate(units):
        for start, end in find_optional_spans(text[unit.start : unit.end]) if unit.kind in ("sentence", "item") else ():
            spans.append((unit.start + start, unit.start + end))
            parents.append(index)
            owners[slice(*spans[-1])] = len(parents) - 1
    costs = np.bincount(owners[np.maximum(token_ends - 1, 0)], minlength=len(parents))
    values = _compute_values(units, words, odds, owners[words.spans[:, 0]], len(parents))
    priorities = _prioritize_nodes(values.tolist(), costs.tolist(), parents)
    if keep == "auto":
        mask = (priorities >= min(AUTO_DENSITY, priorities.max())).tolist()
    else:
        mask = drop_nodes(priorities, values, costs, parents, keep * costs.sum())
    if all(mask):
        return whole
    deletions = [span for node, span in enumerate(spans, len(units)) if mask[parents[node]] and not mask[node]]
    pieces = join_units(text, units, mask[: len(units)], deletions, marks_all_gaps=False)
    return Compressed.from_pieces(text, pieces, int(costs[mask].sum()), len(token_ends))


def _compute_values(units: list[Unit], words: Words, odds: np.ndarray, owners: np.ndarray, count: int) -> np.ndarray:
    """Returns the value of each of `count` nodes. `owners` holds each word's node.

    The scorers have seen prose only, and rank a log's one error below its ids. So a row's words count by their rarity.
    """
    kinds = np.array([unit.kind for unit in units] + [""] * (count - len(units)))
    rarity = ROW_ODDS / words.counts * np.where(words.is_number & (kinds[owners] == "entry"), LOG_NUMBER_WEIGHT, 1)
    weights = np.where(
        np.isin(kinds, ["row", "entry"])[owners], rarity, odds * np.where(words.is_repeat, REPEAT_WEIGHT, 1)
    )
    is_novel = np.bincount(owners, ~words.is_repeat, count) > 0
    return np.where(
        kinds == "structured", np.inf, np.bincount(owners, weights, count) * np.where(is_novel, 1, COPY_WEIGHT)
    )


def _prioritize_nodes(values: list[float], costs: list[int], parents: list[int]) -> np.ndarray:
    """A node's priority is its value per token, together with its parent if that has less."""
    densities = [value / max(cost, 1) for value, cost in zip(values, costs, strict=True)]
    priorities = densities.copy()
    for index, parent in reversed(list(enumerate(parents))):
        if parent != NO_PARENT:
            if densities[parent] < densities[index] == priorities[index]:
                priorities[index] = (values[index] + values[parent]) / max(costs[index] + costs[parent], 1)
            priorities[parent] = max(priorities[parent], priorities[index])
    return np.array(priorities)

"""Compresses documents to the sentences that bear on a question."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import TYPE_CHECKING

import numpy as np

from ctx_engine.compression.selection import TOLERANCE, join_units, select_nodes
from ctx_engine.prompt.compressed import Compressed
from ctx_engine.prompt.outline import NO_PARENT, Unit, split_units
from ctx_engine.prompt.sentences import hash_terms

if TYPE_CHECKING:
    from ctx_engine.compression.encoders import CrossEncoder

RANK_BONUS = 2.0  # logits added for the top-ranked document
LINK_BONUS = 5.0  # logits added for a document whose subject the best sentences name: the second hop of a question
NUM_LINK_SOURCES = 2
MAX_TITLE_CHARS, MAX_SUBJECT_TERMS, NUM_OPENING_TERMS = 200, 16, 4


@dataclass(frozen=True)
class SentenceTable:
    """All that does not depend on the question, so that a document is split and tokenized once."""

    text: str
    units: list[Unit]
    token_ids: np.ndarray  # of each unit behind the title, concatenated and cut to the scorer's limit
    lengths: np.ndarray  # of each unit in `token_ids`
    costs: np.ndarray  # the unit's own tokens
    parents: np.ndarray
    subject: frozenset[int]  # the terms of the title, or else the text's first


def build_tables(documents: Sequence[tuple[str, str]], scorer: "CrossEncoder") -> list[SentenceTable]:
    """From (title, text) pairs."""
    outlines, tables = [split_units(text) for _, text in documents], []
    parts = [
        part
        for (title, text), units in zip(documents, outlines, strict=True)
        for part in (title and f"{title[:MAX_TITLE_CHARS]}:", *(text[unit.start : unit.end] for unit in units))
    ]
    encoded = (encoding.ids for encoding in scorer.encode_texts(parts))
    for (title, text), units in zip(documents, outlines, strict=True):
        title_ids, *rows = islice(encoded, 1 + len(units))
        passages = [(title_ids + row)[: scorer.max_passage_tokens] for row in rows]
        columns = chain(*passages), map(len, passages), map(len, rows), (unit.parent for unit in units)
        token_ids, lengths, costs, parents = (np.fromiter(column, np.int32) for column in columns)
        subject = hash_terms(title[:MAX_TITLE_CHARS])[:MAX_SUBJECT_TERMS] or hash_terms(text[:80])[:NUM_OPENING_TERMS]
        tables.append(SentenceTable(text, units, token_ids, lengths, costs, parents, frozenset(subject)))
    return tables


def prune_by_question(
    tables: Sequence[SentenceTable], question: str, keep: float, scorer: "CrossEncoder", is_shared: bool
) -> list[Compressed]:
    """`tables` are best first. Unless the budget `is_shared`, each is compressed as if alone."""
    token_ids, lengths = np.concatenate([t.token_ids for t in tables]), np.concatenate([t.lengths for t in tables])
    logits = np.split(scorer.score_tokens(question, token_ids, lengths), _locate_tables(tables)[1:-1])
    if is_shared:
        return _select_sentences(tables, _prioritize_sentences(tables, logits, question), keep)
    return [_select_sentences([table], [row], keep)[0] for table, row in zip(tables, logits, strict=True)]


def _locate_tables(tables: Sequence[SentenceTable]) -> np.ndarray:
    """Returns the index of each table's first unit among all, and then their count."""
    return np.cumsum([0, *(len(table.units) for table in tables)])


def _prioritize_sentences(tables: Sequence[SentenceTable], logits: list[np.ndarray], question: str) -> list[np.ndarray]:
    """A bridging document does not resemble the question, but the sentences that do name its subject."""
    rows, starts = [row + RANK_BONUS / (1 + rank) for rank, row in enumerate(logits)], _locate_tables(tables)
    asked, named, sources = set(hash_terms(question[-2000:])), set[int](), set[int]()
    for index in np.argsort(-np.concatenate(rows), kind="stable")[:NUM_LINK_SOURCES]:
        sources.add(rank := int(starts.searchsorted(index, "right")) - 1)
        unit = tables[rank].units[index - starts[rank]]
        named.update(hash_terms(tables[rank].text[unit.start : unit.end][:2000]))
    for rank, table in enumerate(tables):
        if rank not in sources and (subject := table.subject - asked):
            rows[rank] += LINK_BONUS * len(subject & named) / len(subject)
    return rows


def _select_sentences(tables: Sequence[SentenceTable], priorities: list[np.ndarray], keep: float) -> list[Compressed]:
    starts, costs = _locate_tables(tables), np.concatenate([table.costs for table in tables])
    parents = np.concatenate(
        [
            np.where(t.parents == NO_PARENT, NO_PARENT, t.parents + start)
            for t, start in zip(tables, starts, strict=False)
        ]
    )
    total, results = int(costs.sum()), []
    selected = select_nodes(np.concatenate(priorities), costs, parents.tolist(), keep * total, TOLERANCE * total)
    for table, mask, row in zip(tables, np.split(selected, starts[1:-1]), priorities, strict=True):
        pieces = [(0, len(table.text))] if mask.all() else join_units(table.text, table.units, mask.tolist(), [], True)
        counts = int(table.costs[mask].sum()), int(table.costs.sum())
        results.append(Compressed.from_pieces(table.text, pieces, *counts, float(row.max(initial=-np.inf))))
    return results

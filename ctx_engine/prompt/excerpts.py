"""Selects the sentences that `ctx.excerpts` repeats before the question, by term overlap, rank and position."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from ctx_engine.prompt.outline import NO_PARENT, split_units
from ctx_engine.prompt.sentences import get_term_lengths, hash_terms, split_sentence
from ctx_engine.prompt.tokenization import estimate_num_tokens

TAG_SHARE = 0.1  # approximate share of that budget used by tags
TAG_TOKENS = 14
MAX_QUESTION_CHARS = 4096  # characters read from each end of the question

# The model trusts an excerpt even if it is wrong, so the retrieval rank is a prior. The best term overlap scores 1.
RANK_BONUS = 2 / 3
LEAD_BONUS = 1 / 3  # documents tend to start with their main fact
MARGIN = 0.45  # below the best score; weaker sentences cost tokens and rarely hold the answer
# Indexed by term length. Function words are usually short, and in a few documents "who" has a high IDF.
WEIGHTS = np.array([0, 0.1, 0.1, 0.25, 0.5, 0.75, 1])


@dataclass(frozen=True, slots=True)
class SentenceIndex:
    """Arrays are stored as bytes, so that one `join` concatenates them across documents."""

    sentences: list[str]
    lead_ins: list[int]  # as `find_lead_ins` returns them
    terms: bytes  # uint32: each sentence's distinct terms, one sentence after another
    sizes: bytes  # uint32: the term count of each sentence


def find_lead_ins(text: str) -> tuple[list[str], list[int]]:
    """Returns the units as `split_sentence` cuts them, and for each piece the index of the one it requires, or -1.

    The later pieces of a long unit require its first, and that the last piece of the unit's parent.
    """
    pieces, lead_ins, last_indices = list[str](), list[int](), {NO_PARENT: -1}
    for index, unit in enumerate(split_units(text)):
        first_index = len(pieces)
        pieces += split_sentence(text, unit.start, unit.end)
        lead_ins += [last_indices[unit.parent], *[first_index] * (len(pieces) - first_index - 1)]
        last_indices[index] = len(pieces) - 1
    return pieces, lead_ins


def index_sentences(text: str, title: str = "") -> SentenceIndex:
    """The terms of `title` are added to every sentence, since pronouns often refer to it."""
    title_terms = set(hash_terms(title)[:16])
    (sentences, lead_ins), packed, sizes = find_lead_ins(text), array("I"), array("I")
    for sentence in sentences:
        if len(term_set := title_terms.union(hash_terms(sentence))) == len(title_terms):
            term_set = set()  # a repeated heading has a high overlap and no information
        packed.extend(term_set)
        sizes.append(len(term_set))
    return SentenceIndex(sentences, lead_ins, packed.tobytes(), sizes.tobytes())


def select_excerpts(question: str, documents: Sequence[SentenceIndex], budget: int) -> list[tuple[int, str]]:
    """Returns (rank, excerpt) pairs, best last. `budget` is in estimated tokens, tags included.

    A sentence is selected together with its lead-ins, or not at all.
    """
    if len(question) > 2 * MAX_QUESTION_CHARS:
        question = f"{question[:MAX_QUESTION_CHARS]} {question[-MAX_QUESTION_CHARS:]}"
    overlaps = _compute_overlaps(question, documents)
    if not overlaps.any():
        return []
    counts = [len(document.sentences) for document in documents]
    ranks = np.arange(len(documents)).repeat(counts)
    indices = np.arange(len(ranks)) - np.cumsum([0, *counts[:-1]]).repeat(counts)
    scores = overlaps / overlaps.max() + RANK_BONUS / (1 + ranks) + LEAD_BONUS / (1 + indices)

    selected: dict[int, list[int]] = {}
    seen = set()
    candidates = np.flatnonzero((overlaps > 0) & (scores >= scores.max() - MARGIN))
    candidates = candidates[np.argsort(-scores[candidates], kind="stable")]
    for rank, index in zip(ranks[candidates].tolist(), indices[candidates].tolist(), strict=True):
        document, cost, chain = documents[rank], TAG_TOKENS * (rank not in selected), []
        while index >= 0 and cost <= budget and index not in selected.get(rank, ()):
            chain.append(index)
            cost += math.ceil(estimate_num_tokens(document.sentences[index]))
            index = document.lead_ins[index]
        if chain and cost <= budget and (texts := tuple(document.sentences[i] for i in chain)) not in seen:
            selected.setdefault(rank, []).extend(chain)
            seen.add(texts)
            budget -= cost
    return [(rank, _join_sentences(documents[rank].sentences, selected[rank])) for rank in reversed(selected)]


def score_documents(question: str, documents: Sequence[SentenceIndex]) -> list[float]:
    """Lexical retrieval: returns each document's highest sentence overlap with `question`."""
    offsets = np.cumsum([len(document.sentences) for document in documents[:-1]], dtype=int)
    return [float(row.max(initial=0)) for row in np.split(_compute_overlaps(question, documents), offsets)]


def _compute_overlaps(question: str, documents: Sequence[SentenceIndex]) -> np.ndarray:
    """Returns, per sentence, the IDF-weighted sum of the question terms that it contains."""
    query_terms = np.array(sorted(set(hash_terms(question))), np.uint32)
    all_terms = np.frombuffer(b"".join(document.terms for document in documents), np.uint32)
    sizes = np.frombuffer(b"".join(document.sizes for document in documents), np.uint32)
    # A lookup table on the low 12 bits rejects most terms before the slower binary search.
    prefilter = np.zeros(4096, bool)
    prefilter[query_terms & 4095] = True
    hits = np.flatnonzero(prefilter.take(all_terms & 4095))
    term_ids = query_terms.searchsorted(all_terms[hits]) % max(len(query_terms), 1)
    exact = query_terms[term_ids] == all_terms[hits]
    hits, term_ids = hits[exact], term_ids[exact]
    frequency = np.bincount(term_ids, minlength=len(query_terms))
    idf = np.log1p((len(sizes) - frequency + 0.5) / (frequency + 0.5))
    weights = WEIGHTS[get_term_lengths(query_terms)] * np.sqrt(idf)
    return np.bincount(sizes.cumsum(dtype=np.int64).searchsorted(hits, "right"), weights[term_ids], len(sizes))


def _join_sentences(sentences: Sequence[str], indices: list[int]) -> str:
    """Joins the sentences at `indices` in document order, with "..." at each gap."""
    runs = groupby(enumerate(sorted(indices)), lambda pair: pair[1] - pair[0])
    return " ... ".join(" ".join(sentences[index] for _, index in run) for _, run in runs)

"""Converts a scorer's outputs to the odds that each word is part of an answer."""

import functools
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import numpy as np
import regex

from ctx_engine.compression.selection import TokenScores
from ctx_engine.prompt.english import FUNCTION_WORDS
from ctx_engine.prompt.sentences import UNSPACED
from ctx_engine.request.files import read_json

WEIGHTS_PATH = Path(__file__).with_name("weights.json")  # written by benchmarks/fit_salience.py
NUM_LEXICAL_FEATURES = 7
POSITION_WEIGHT, MAX_POSITION = -0.2, 150  # passages tend to start with their main fact; it saturates at that word
NGRAM_LENGTH = 4  # a word is a repeat if it is part of a run of this many words that occurred earlier

_WORD = regex.compile(rf"[{UNSPACED}]|[\w--[{UNSPACED}]]++(?:[.,:-]\d++)*+", regex.V1)
_YEAR = regex.compile(r"(?:1\d|20)\d\d")


class Words(NamedTuple):
    spans: np.ndarray  # [word, start|end]
    features: np.ndarray  # [word, NUM_LEXICAL_FEATURES]
    is_repeat: np.ndarray
    counts: np.ndarray  # of each word's occurrences in the text
    is_number: np.ndarray


@functools.cache
def load_weights() -> dict[str, np.ndarray]:
    return {name: np.array(values, np.float32) for name, values in read_json(WEIGHTS_PATH)["weights"].items()}


def find_words(text: str) -> Words:
    matches, seen, features = list(_WORD.finditer(text)), set[str](), []
    terms = [match[0].lower() for match in matches]
    for match, term in zip(matches, terms, strict=True):
        is_function, is_number = term in FUNCTION_WORDS, not term.isalpha()
        is_name = not is_function and match[0][0].isupper()
        is_year, is_derived = is_number and bool(_YEAR.fullmatch(term)), term.endswith(("ed", "ing", "ly"))
        features.append((is_function, is_name, is_number, is_year, is_derived, term in seen, min(len(term), 12) / 6))
        seen.add(term)
    is_repeat, first_indices = np.zeros(len(terms), bool), dict[tuple[str, ...], int]()
    for index, ngram in enumerate(zip(*(terms[offset:] for offset in range(NGRAM_LENGTH)), strict=False)):
        if first_indices.setdefault(ngram, index) != index:
            is_repeat[index : index + NGRAM_LENGTH] = True
    spans = np.array([match.span() for match in matches], int).reshape(-1, 2)
    table, counts = np.array(features, np.float32).reshape(-1, NUM_LEXICAL_FEATURES), Counter(terms)
    return Words(spans, table, is_repeat, np.array([counts[term] for term in terms], int), table[:, 2] > 0)


def average_by_word(words: Words, scores: TokenScores) -> np.ndarray:
    """Returns [word, feature], the mean over each word's tokens."""
    sums = np.vstack([np.zeros(scores.values.shape[1]), scores.values.cumsum(0, dtype=float)])
    first = np.searchsorted(scores.ends, words.spans[:, 0], "right")
    stop = np.minimum(np.searchsorted(scores.ends, words.spans[:, 1]) + 1, len(scores.ends))
    return (sums[stop] - sums[first]) / np.maximum(stop - first, 1)[:, None]


def compute_positions(words: Words) -> np.ndarray:
    return np.log1p(np.minimum(np.arange(len(words.spans)), MAX_POSITION) / 15)


def compute_odds(words: Words, scores: TokenScores, weights: np.ndarray) -> np.ndarray:
    """`weights` are for the lexical features, then for those of `scores`, and last the intercept."""
    logits = np.hstack([words.features, average_by_word(words, scores)]) @ weights[:-1] + weights[-1]
    return np.exp(logits + POSITION_WEIGHT * compute_positions(words))

"""Finds the passages of a prompt that its scope has sent before, on token ids and for any prompt format.

New text enters a ring buffer, and a sample of its n-grams a hash table. An n-gram that a later prompt shares only
suggests a match, which is then extended in both directions by comparing tokens. Where a match starts, the buffer gets a
passage, so that later prompts agree on its extent and thus on its stored KV.

A prompt may use any prefix of a passage, and no other part: the KV of each token then depends only on tokens that also
precede it in that prompt. Text after an edit is thus a passage of its own.
"""

import functools
from bisect import bisect_left
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ctx_engine.prompt.tokenization import TokenEncoder, TokenIds

type Tokens = NDArray[np.int32]

MIN_PASSAGE_TOKENS = 32
NGRAM_LEN, SAMPLE_BITS = 16, 3  # one n-gram in eight is an anchor, chosen by its hash
MAX_WRAPPER_TOKENS = 48  # of markup and shared words, which two adjacent matches can both cover
MAX_TRIMMED_TOKENS = 16
MIN_CAPACITY, MAX_CAPACITY = 1 << 20, 1 << 24  # tokens, which take 12 bytes each
SEPARATOR = -1  # equals no token, so no match crosses it
_MULTIPLIERS = np.random.default_rng(0).integers(1 << 63, size=NGRAM_LEN, dtype=np.uint64) << 1 | 1


class Passage(NamedTuple):
    start: int  # in the prompt
    end: int
    token_ids: bytes  # of the whole passage, of which the prompt may have only a prefix
    age: int  # tokens of new text since it entered the buffer


class PassageIndex:
    """Positions in the buffer are absolute: they keep growing when it wraps around."""

    def __init__(self, encoder: TokenEncoder, capacity: int) -> None:
        self._capacity = self._head = 1 << (min(max(capacity, MIN_CAPACITY), MAX_CAPACITY) - 1).bit_length()
        self._head *= 2  # so that an empty slot's position, 0, is too old
        self._tokens, self._passage_lens = np.zeros((2, self._capacity), np.int32)
        self._anchor_hashes = np.zeros(self._capacity // 4, np.uint64)
        self._anchor_positions = np.zeros(self._capacity // 4, np.int64)
        self._is_control = np.isin(np.arange(max(encoder.control_ids, default=0) + 2), encoder.control_ids)
        self._has_letter = functools.cache(encoder.has_letter)

    def find_controls(self, token_ids: TokenIds | Tokens) -> NDArray[np.intp]:
        """Returns the positions of the chat template's tokens, which no passage contains."""
        return self._is_control.take(np.frombuffer(token_ids, np.int32), mode="clip").nonzero()[0]

    def find_passages(self, token_ids: TokenIds, scope: bytes, is_stored: Callable[[bytes], bool]) -> list[Passage]:
        """Also records the prompt's new text. A passage that `is_stored` keeps its extent; others adapt."""
        tokens = np.frombuffer(token_ids, np.int32)
        if len(tokens) < MIN_PASSAGE_TOKENS:
            return []
        anchors, hashes = _sample_anchors(tokens, scope)
        matches, passages, limit = list(self._find_matches(tokens, anchors, hashes)), list[Passage](), len(tokens)
        for start, end, shift in reversed(matches):  # a passage's start is fixed, while its end can yield
            passages += reversed([*self._split_match(start, min(end, limit), shift, is_stored)])
            limit = passages[-1].start if passages else limit
        # Text that is still in use moves to the head before it is overwritten.
        old = [match for match in matches if self._head - match[0] - match[2] > self._capacity // 2]
        lens = [
            self._passage_lens[(start + shift) % self._capacity :][: end - start].copy() for start, end, shift in old
        ]
        for (start, end, _), passage_lens in zip(old, lens, strict=True):
            self._append_text(
                tokens, anchors, hashes, start, end, 0, np.minimum(passage_lens, np.arange(end - start, 0, -1))
            )
        for start, end in zip(
            [0, *(match[1] for match in matches)], [*(match[0] for match in matches), len(tokens)], strict=True
        ):
            if end - start >= MIN_PASSAGE_TOKENS:
                self._append_text(tokens, anchors, hashes, start, end, MAX_WRAPPER_TOKENS)
        return passages[::-1]

    def _find_matches(
        self, tokens: Tokens, anchors: NDArray[np.intp], hashes: NDArray[np.uint64]
    ) -> Iterator[tuple[int, int, int]]:
        """Yields the start and end of each maximal match, and what to add to them for its position in the buffer."""
        slots = hashes & len(self._anchor_hashes) - 1
        sources = self._anchor_positions[slots]
        is_hit = (self._anchor_hashes[slots] == hashes) & (sources >= self._head - self._capacity)
        hits, shifts = anchors[is_hit].tolist(), (sources - anchors)[is_hit].tolist()
        index = floor = previous_end = 0
        while index < len(hits):
            anchor, source = hits[index], (hits[index] + shifts[index]) % self._capacity
            start = anchor - _count_equal(tokens[floor:anchor][::-1], self._tokens[:source][::-1])
            end = anchor + _count_equal(tokens[anchor:], self._tokens[source:])
            if end - start >= MIN_PASSAGE_TOKENS and end - previous_end >= NGRAM_LEN:
                yield start, end, shifts[index]
                floor, previous_end = max(end - MAX_WRAPPER_TOKENS, start + 1), end
            index = bisect_left(hits, max(end - NGRAM_LEN // 2, anchor + NGRAM_LEN // 2), index)

    def _split_match(self, start: int, end: int, shift: int, is_stored: Callable[[bytes], bool]) -> Iterator[Passage]:
        """Yields the passages that start within a match, and creates those that it still lacks."""
        source, length = (start + shift) % self._capacity, max(end - start, 0)
        lens, tokens, offset = self._passage_lens[source:], self._tokens[source:], 0
        offsets = [*lens[:length].nonzero()[0].tolist(), length]
        while length - offset >= MIN_PASSAGE_TOKENS:
            known = offsets[index := bisect_left(offsets, offset)]
            if known - offset >= MIN_PASSAGE_TOKENS + MAX_TRIMMED_TOKENS * (known < length):
                # Digits and punctuation before the first word are likely to have matched by chance.
                leading = tokens[offset : offset + MAX_TRIMMED_TOKENS].tolist()
                offset += next((n for n, token in enumerate(leading) if self._has_letter(token)), 0)
                count = known - offset
            elif known < length:
                offset, count = known, int(lens[known])
                next_start = offsets[bisect_left(offsets, known + MIN_PASSAGE_TOKENS, index, len(offsets) - 1)]
                if count > next_start - offset and not is_stored(tokens[offset : offset + count].tobytes()):
                    count = next_start - offset
            else:
                return
            if min(count, length - offset) >= MIN_PASSAGE_TOKENS:
                lens[offset], age = count, self._head - start - shift
                yield Passage(
                    start + offset, min(start + offset + count, end), tokens[offset : offset + count].tobytes(), age
                )
            offset += count

    def _append_text(
        self,
        tokens: Tokens,
        anchors: NDArray[np.intp],
        hashes: NDArray[np.uint64],
        start: int,
        end: int,
        margin: int,  # on each side, since a passage's first and last tokens may have matched other text
        passage_lens: Tokens | None = None,
    ) -> None:
        first, count = max(start - margin, 0), min(end + margin, len(tokens)) - max(start - margin, 0)
        if count > self._capacity // 2:
            return
        if self._head % self._capacity + count + 2 > self._capacity:
            self._head += -self._head % self._capacity
        target = self._tokens[self._head % self._capacity :][: count + 2]
        target[1:-1] = text = tokens[first : first + count]
        target[0] = target[-1] = target[1 + self.find_controls(text)] = SEPARATOR
        lens = self._passage_lens[self._head % self._capacity :][: count + 2]
        lens[:], lens[1:-1] = 0, 0 if passage_lens is None else passage_lens
        # Reversed, so that the first of equal n-grams wins, whose match is the longest.
        own = slice(*anchors.searchsorted([start, end - NGRAM_LEN + 1]))
        slots = hashes[own][::-1] & len(self._anchor_hashes) - 1
        self._anchor_hashes[slots] = hashes[own][::-1]
        self._anchor_positions[slots] = anchors[own][::-1] + (self._head + 1 - first)
        self._head += count + 2


def _sample_anchors(tokens: Tokens, scope: bytes) -> tuple[NDArray[np.intp], NDArray[np.uint64]]:
    """Returns the positions and the hashes of the sampled n-grams. Only the hashes depend on `scope`."""
    hashes, step = (tokens.astype(np.uint64) + 1) * _MULTIPLIERS[0], 1
    hashes ^= hashes >> 29
    while step < NGRAM_LEN:
        hashes, step = hashes[:-step] * _MULTIPLIERS[step] + hashes[step:], 2 * step
    anchors = (hashes < 1 << 64 - SAMPLE_BITS).nonzero()[0]
    return anchors, hashes[anchors] ^ np.uint64(int.from_bytes(scope[:8]))


def _count_equal(first: Tokens, second: Tokens) -> int:
    """Counts the leading elements that are equal, in time that is linear in the result."""
    start, step, limit = 0, 512, min(len(first), len(second))
    while start < limit:
        differs = first[start : (end := min(start + step, limit))] != second[start:end]
        if differs[index := int(differs.argmax())]:
            return start + index
        start, step = end, 2 * step
    return limit

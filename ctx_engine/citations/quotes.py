"""Finds a quote in a document as a run of whole tokens.

Tokenizing is slow, so a search over the text's letters alone finds the segments that can hold the quote.
"""

from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from itertools import accumulate, pairwise

import regex
import stringzilla

from ctx_engine.citations.tokens import TOKEN, changes_meaning, compute_key, compute_skeleton
from ctx_engine.prompt.sentences import Span

SEGMENT_LENGTH = 256  # characters, at least
MAX_WINDOWS = 8  # that a search tokenizes apart, before it tokenizes the whole text
_BREAK = regex.compile(r"(?<=[.,;!?]\s)\p{L}|(?<=[。，；]).|(?<=\n\n)\p{L}")  # no token crosses these


class Quote:
    def __init__(self, text: str) -> None:
        self.tokens = TOKEN.findall(text := text.replace("\0", "\ufffd"), concurrent=False)
        self.key, self.skeleton = b"\0" + compute_key(self.tokens), compute_skeleton(text)


class QuoteIndex:
    def __init__(self, text: str) -> None:
        self._text, self._starts = text.replace("\0", "\ufffd"), [0]
        while match := _BREAK.search(text, self._starts[-1] + SEGMENT_LENGTH):
            self._starts.append(match.start())
        self._starts.append(len(text))
        skeletons = [compute_skeleton(self._text[start:end]) for start, end in pairwise(self._starts)]
        self._skeleton, self._skeleton_starts = b"".join(skeletons), list(accumulate(map(len, skeletons), initial=0))
        self._segments: dict[int, tuple[list[regex.Match[str]], bytes]] = {}

    def find_spans(self, quote: Quote, start: int = 0) -> Iterator[Span]:
        """Yields each match that starts at or after the character `start`, in order."""
        count, segment = len(self._starts) - 1, max(bisect_right(self._starts, start) - 2, 0)
        for num_windows in range(MAX_WINDOWS + 1):
            if not quote.tokens or segment >= count:
                return
            if (offset := stringzilla.find(self._skeleton, quote.skeleton, self._skeleton_starts[segment])) < 0:
                return
            if num_windows == MAX_WINDOWS or not quote.skeleton:
                first, end, (key, key_starts) = 0, count, self._whole_key
                bounds = key_starts[segment], len(key)
            else:
                # Punctuation that opens or ends the quote can lie in a neighbor.
                first = max(self._find_segment(offset - 1), segment)
                last = self._find_segment(offset)
                end = min(self._find_segment(self._skeleton_starts[last + 1] + len(quote.skeleton)) + 1, count)
                key, key_starts = self._join_keys(first, end if not self._has_only(quote, offset, last) else last + 1)
                bounds, segment = (0, key_starts[last + 1 - first]), last + 1
            yield from (span for span in self._search_key(quote, key, key_starts, first, *bounds) if span[0] >= start)
            if num_windows == MAX_WINDOWS or not quote.skeleton:
                return

    def _has_only(self, quote: Quote, offset: int, segment: int) -> bool:
        """Whether no candidate from `offset` on reaches the end of `segment`."""
        end, size = self._skeleton_starts[segment + 1], len(quote.skeleton)
        return stringzilla.find(self._skeleton, quote.skeleton, max(end - size, offset), end + size - 1) < 0

    def _find_segment(self, skeleton_offset: int) -> int:
        return min(max(bisect_right(self._skeleton_starts, skeleton_offset) - 1, 0), len(self._starts) - 2)

    def _tokenize_segment(self, index: int) -> tuple[list[regex.Match[str]], bytes]:
        if index not in self._segments:
            matches = list(
                TOKEN.finditer(self._text, pos=self._starts[index], endpos=self._starts[index + 1], concurrent=False)
            )
            self._segments[index] = matches, compute_key([match[0] for match in matches])
        return self._segments[index]

    def _join_keys(self, first: int, end: int) -> tuple[bytes, list[int]]:
        """Returns the segments' keys after one NUL, and the offset of the NUL before each."""
        keys = [self._tokenize_segment(index)[1] for index in range(first, end)]
        return b"".join([b"\0", *keys]), list(accumulate(map(len, keys), initial=0))

    @cached_property
    def _whole_key(self) -> tuple[bytes, list[int]]:
        return self._join_keys(0, len(self._starts) - 1)

    def _search_key(
        self, quote: Quote, key: bytes, key_starts: list[int], first: int, start: int, end: int
    ) -> Iterator[Span]:
        """`key` is of the segments from `first` on. Matches start between its offsets `start` and `end`."""
        offset = start - 1
        while 0 <= (offset := stringzilla.find(key, quote.key, offset + 1)) < end:
            segment = bisect_right(key_starts, offset) - 1
            matches, index = self._tokenize_segment(first + segment)[0], key.count(0, key_starts[segment], offset)
            previous, found = matches[index - 1][0] if index else " ", matches[index : index + len(quote.tokens)]
            while len(found) < len(quote.tokens):
                found += self._tokenize_segment(first + (segment := segment + 1))[0][: len(quote.tokens) - len(found)]
            originals = [match[0] for match in found]
            if originals == quote.tokens or not any(
                quoted != original and changes_meaning(quoted, original, before[-1].isdigit())
                for quoted, original, before in zip(quote.tokens, originals, [previous, *originals], strict=False)
            ):
                yield found[0].start(), found[-1].end()

"""The result of compressing a document. The compressor itself is an argument of the prompt builder."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Self

from ctx_engine.prompt.sentences import Span


@dataclass(frozen=True)
class Compressed:
    text: str  # the original's `spans`, with "..." at each marked gap
    spans: tuple[Span, ...]
    tokens: int  # of `text` and of the original, by the scorer's tokenizer
    original_tokens: int
    score: float = 0  # relevance to the question; 0 without a question
    offsets: tuple[int, ...] = ()  # in `text`, of each of `spans`

    @classmethod
    def from_pieces(
        cls, original: str, pieces: Sequence[Span | str], tokens: int, original_tokens: int, score: float = 0
    ) -> Self:
        """A piece is a span of `original`, or a gap marker, which adds a token to `tokens`."""
        parts = [piece if isinstance(piece, str) else original[slice(*piece)] for piece in pieces]
        starts = accumulate(map(len, parts), initial=0)
        spans = {piece: start for piece, start in zip(pieces, starts, strict=False) if not isinstance(piece, str)}
        tokens += len(pieces) - len(spans)
        return cls("".join(parts), tuple(spans), tokens, original_tokens, score, tuple(spans.values()))

    def locate_offset(self, offset: int) -> int:
        """Maps an offset in the original to the one in `text` at which the kept text from there on starts."""
        index = bisect_right(self.spans, offset, key=lambda span: span[1])
        return (
            self.offsets[index] + max(offset - self.spans[index][0], 0) if index < len(self.spans) else len(self.text)
        )

    def original_span(self, start: int, end: int) -> Span:
        """Maps `text[start:end]` to its span in the original, including any text deleted inside it."""
        first, last = bisect_right(self.offsets, start) - 1, bisect_right(self.offsets, end - 1) - 1
        return self._map_offset(first, start), self._map_offset(last, end)

    def _map_offset(self, index: int, offset: int) -> int:
        """An offset in a gap marker maps to the nearest end of a span."""
        (start, end), text_start = self.spans[max(index, 0)], self.offsets[max(index, 0)]
        return min(start + max(offset - text_start, 0), end)

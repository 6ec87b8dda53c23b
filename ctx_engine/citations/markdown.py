"""Where an answer has code, and where blockquotes."""

from bisect import bisect_right
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import regex
from markdown_it import MarkdownIt

from ctx_engine.prompt.sentences import Span

_HAS_BLOCKS = regex.compile(r"```|~~~|    |\t|(?m:^)[ *+\d.)-]{0,12}>")
_LINE_END = regex.compile(r"\r\n?|\n")
_CODE_SPAN = regex.compile(r"(?<![`\\])(`{1,8}+)(?!`)(?:(?!\n\s*\n).){1,2000}?(?<!`)\1(?!`)", regex.S)


class SpanSet:
    def __init__(self, spans: Iterable[Span]) -> None:
        """`spans` do not overlap."""
        self.spans = sorted(spans)

    def __contains__(self, position: int) -> bool:
        index = bisect_right(self.spans, (position + 1,))
        return index > 0 and position < self.spans[index - 1][1]


@dataclass(frozen=True)
class Structure:
    code: SpanSet
    blockquotes: list[Span]  # one for each of their paragraphs


@cache
def _create_parser() -> MarkdownIt:
    """It gives lines for blocks, and no position for inline code. An HTML block would hide the code inside our tags."""
    return MarkdownIt().disable(["inline", "html_block"])


def parse_structure(text: str) -> Structure:
    blocks, blockquotes, depth = list[Span](), list[Span](), 0
    if _HAS_BLOCKS.search(text):
        starts = [0, *(match.end() for match in _LINE_END.finditer(text)), len(text)]
        for token in _create_parser().parse(text):
            depth += token.nesting * token.type.startswith("blockquote")
            if token.map and (token.type in ("fence", "code_block") or (depth and token.type == "paragraph_open")):
                span = starts[token.map[0]], starts[token.map[1]]
                (blockquotes if token.type == "paragraph_open" else blocks).append(span)
    gaps = zip([0, *(end for _, end in blocks)], [*(start for start, _ in blocks), len(text)], strict=True)
    spans = [match.span() for gap in gaps for match in _CODE_SPAN.finditer(text, *gap)] if "`" in text else []
    return Structure(SpanSet(blocks + spans), blockquotes)

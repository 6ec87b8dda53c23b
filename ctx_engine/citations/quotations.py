"""Finds what an answer presents as quoted: text in quotation marks, and blockquotes."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence

import regex

from ctx_engine.citations.abridgements import NEGATION
from ctx_engine.citations.markdown import SpanSet
from ctx_engine.citations.scanner import Marker
from ctx_engine.prompt.sentences import UNSPACED, Span

MIN_WORDS, MIN_CHARACTERS = 3, 4  # shorter ones are mostly names. Characters count in scripts without spaces
_WORD = rf"[\w--[{UNSPACED}]]"
_TEXT = r"(?:(?!\n[^\S\n]*+\n)[^{0}]){{1,4000}}+"
_APOSTROPHE = rf"(?<={_WORD})['’](?={_WORD}|(?<=s.) [^‘'’.\n]{{1,200}}+\.?(?<!\s)['’](?!{_WORD}))"  # can't, or tenants'
_SINGLE = rf"(?:(?!\n[^\S\n]*+\n)[^‘'’]|{_APOSTROPHE}){{1,4000}}+"
_PAIRS = (
    ("“", '”"'),
    ("„", '“”"'),
    ("”", "”"),
    ("«", "»"),
    ("»", "«"),
    ("‹", "›"),
    ("「", "」"),
    ("『", "』"),
    ("＂", "＂"),
    ("〝", "〞〟"),
)
_OTHERS = "|".join(f"{opening}({_TEXT.format(opening + closing)})[{closing}]" for opening, closing in _PAIRS)
_OTHERS += rf"|(?<!{_WORD})['‘‚](?=\S)({_SINGLE})(?<=\S)['’‘](?!{_WORD})"
QUOTED = regex.compile(rf'(?|(?<!\d)"({_TEXT.format(chr(34) + "”")})["”]|{_OTHERS})', regex.V1)
_QUOTED_IN_JSON = regex.compile(rf'(?|\\"((?:[^"\\]|\\[^"]){{1,4000}}+)\\"|{_OTHERS})', regex.V1)
_UNSPACED = regex.compile(rf"[{UNSPACED}]")
_ATTRIBUTION = regex.compile(r"(?m)(?:^[ >]*+|(?<=[.!?\"”*]) )(?:[—–―]|--|Source:)[^\n]{0,100}+\n?\Z")
_CALLOUT = regex.compile(r"(?i)[\s>*_]*+(?:\[!|(?:note|tip|warning|important|caution)[*_]*+:)")
_CONTENT = regex.compile(r"(?s)[^\s>*_.,;:)].*(?<![\s>*_(])")


def is_long_enough(quote: str) -> bool:
    num_words = len(quote.split())
    if num_words >= MIN_WORDS or len(_UNSPACED.findall(quote)) >= MIN_CHARACTERS:
        return True
    return num_words == 2 and bool(NEGATION.search(quote) or regex.search(r"\d", quote))


def find_quoted_spans(text: str, gaps: Sequence[Span], code: SpanSet, in_json: bool) -> list[Span]:
    """Returns the spans inside quotation marks, within `gaps`."""
    matches = (match for gap in gaps for match in (_QUOTED_IN_JSON if in_json else QUOTED).finditer(text, *gap))
    return [m.span(1) for m in matches if m.start() not in code and (m[0][0] == "「" or is_long_enough(m[1]))]


def split_blockquote(text: str, span: Span, markers: Sequence[Marker]) -> Iterator[Span]:
    """Yields the quotes of a blockquote's paragraph, which its markers separate."""
    start, end = span
    if _CALLOUT.match(text, start):
        return
    end = attribution.start() if (attribution := _ATTRIBUTION.search(text, max(start, end - 110), end)) else end
    first, last = (bisect_left(markers, position, key=lambda marker: marker.start) for position in (start, end))
    for piece_end, next_start in [*((marker.start, marker.end) for marker in markers[first:last]), (end, end)]:
        if (content := _CONTENT.search(text, start, max(piece_end, start))) and is_long_enough(content[0]):
            quoted = QUOTED.match(text, *content.span())
            yield (
                quoted.span(1)
                if quoted and len(text[quoted.end() : content.end()].split()) < MIN_WORDS
                else content.span()
            )
        start = next_start

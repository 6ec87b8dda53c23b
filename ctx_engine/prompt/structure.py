"""Detects code, tables and data, which must not be split."""

from collections.abc import Iterator

import regex

from ctx_engine.prompt.sentences import Span

_ENCLOSED = regex.compile(
    r"^[^\S\n]*+(```++|~~~++).*?(?:^[^\S\n]*+\1[`~]*+|\Z)"  # a fence, which a chunker may have left open
    r"|<(table|pre|code|script|style)\b.*?(?:</\2>|\Z)"
    r"|^\$\$.*?(?:\$\$|\Z)",
    regex.MULTILINE | regex.DOTALL | regex.IGNORECASE,
)
_PARAGRAPH = regex.compile(r"^[^\S\n]*+\S.*+(?:\n[^\S\n]*+\S.*+)*+", regex.MULTILINE)
_ROW = regex.compile(
    r"\|.*\||\S\t|\S {3,}+\S.*\S {3,}+\S|^[^|]*+\|[^|]*+$|^[-=+|: ]{4,}$|^(?:[^,;]{0,40}+[,;](?! )){2}"
)
_CODE = regex.compile(
    r"""[{}\[(]\s*$|[)\]\w"'];\s*$|^\s*+[{}\]]|^\s*+\[\s*+["{\[]|"\s*+:\s*+["\d\[{tfn-]"""
    r"|^\s*+[\w.\[\]]++\s*+[-+*/:]?=\s*+\S|^\s*+[\w.]++\(.*\)\s*$|^\s*+(?:[$#>]{1,3} [a-z]|</?\w|#include|@\w++$)"
    r"|^\s*+(?:def|class|if|elif|else|for|while|try|except|with)\b.*:\s*$|^\s*+(?:import|from) [\w.]++(?:$| import| as)"
    r"|^\s*+(?:return|raise|const|let|var|SELECT|FROM|WHERE|INSERT|UPDATE|CREATE)\b"
    r"|^\s*+(?:- )?[a-z_][\w-]*+:(?: \S++)?\s*$"
    r"|^(?: {4}|\t)(?![-*•\d])"
)
_PLAIN_WORD = regex.compile(r"""(?<!\S)[("“‘']?\p{L}[\p{L}\p{M}'’-]*+[,.;:!?)"”’，。]*+(?!\S)""")
_STOP = regex.compile(r"\p{L}[)\"”]?\p{Sentence_Terminal}(?!\w)|;\s++(?:and|or)\b|,\s++\p{L}++\s++\p{L}++\s")
_TIMESTAMP = r"(?:\d{4}[-/]\d\d[-/]\d\d[T ]|\p{Lu}\p{Ll}{2} ++\d++ )?\d\d:\d\d:\d\d(?:[.,]\d++)?"
_LOG_LINE = regex.compile(rf"[^\n]{{0,40}}?{_TIMESTAMP}")
_RECORD = regex.compile(r"\{.*\},?")
_RULE = regex.compile(r"[-=+|: ]{4,}")
_PROSE = regex.compile(r"(?:\b\p{L}++,? ){7}.*[.!?]\s*$")


def find_structured_spans(text: str) -> Iterator[Span]:
    """Yields sorted, disjoint spans."""
    start = 0
    for match in _ENCLOSED.finditer(text):
        yield from _find_structured_lines(text, start, match.start())
        yield match.span()
        start = match.end()
    yield from _find_structured_lines(text, start, len(text))


def is_log_line(line: str) -> bool:
    return bool(_LOG_LINE.match(line))


def split_rows(text: str, start: int, end: int) -> list[Span]:
    """Returns the lines of a table, a log or JSON lines, and any other structured span whole.

    A table's rule stays with its header, and a log's indented lines with their entry.
    """
    lines, rows = list(regex.compile(r"\S(?:.*\S)?").finditer(text, start, end)), list[Span]()
    is_log = is_log_line(lines[0][0])
    if not (is_log or all(_ROW.search(m[0][:400]) or _RECORD.fullmatch(m[0]) for m in lines)) or _ENCLOSED.match(
        text, start
    ):
        return [(start, end)]
    for line in lines:
        if rows and (not is_log_line(line[0]) if is_log else _RULE.fullmatch(line[0])):
            rows[-1] = rows[-1][0], line.end()
        else:
            rows.append(line.span())
    return rows


def _is_wrapped_prose(paragraph: str) -> bool:
    """Indentation and final semicolons are signs of code only where most words are not plain ones."""
    num_words = len(paragraph.split())
    return (
        num_words >= 4 * paragraph.count("\n")
        and len(_PLAIN_WORD.findall(paragraph)) >= 0.75 * num_words
        and not regex.search(r"[|={}]|\S\t", paragraph)
        and (num_words <= 8 or bool(_STOP.search(paragraph)))
        and not (num_words <= 8 and _CODE.search(paragraph.strip()))
    )


def _find_structured_lines(text: str, start: int, end: int) -> Iterator[Span]:
    """Yields, per paragraph, the span from the first to the last line that matches `_ROW` or `_CODE`."""
    for paragraph in _PARAGRAPH.finditer(text, start, end):
        if _is_wrapped_prose(paragraph[0]):
            continue
        spans, position = [], paragraph.start()
        for line in paragraph[0].split("\n"):
            sample = line if len(line) <= 400 else f"{line[:200]} {line[-200:]}"
            is_data = (_ROW.search(sample) or _CODE.search(sample)) and not _PROSE.search(sample[-200:])
            if is_data or is_log_line(sample):
                spans.append((position, position + len(line.rstrip())))
            position += len(line) + 1
        if spans:
            yield spans[0][0], spans[-1][1]

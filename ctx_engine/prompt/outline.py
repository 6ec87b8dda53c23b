"""Splits a text into units, each with the unit that it cannot stand without: its heading, lead-in or antecedent."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, NamedTuple

import regex

from ctx_engine.prompt.english import AMENDMENT, ANAPHOR, FUNCTION_WORDS, LEAD_IN
from ctx_engine.prompt.sentences import Span, find_sentence_spans
from ctx_engine.prompt.structure import find_structured_spans, is_log_line, split_rows

MAX_HEADING_CHARS = 60
NO_PARENT = -1

_TERMINATED = regex.compile(r"""(?r)\p{Sentence_Terminal}[\p{Pe}\p{Pf}"'*_]*+(?:\[\w++\])*+\Z""")
_BULLET = regex.compile(r"(?:[-*+•–▪◦]|\(?(?:\d{1,3}(?:\.\d{1,3})*+|[a-zA-Z]|[ivx]{2,5})[.)]|\d+(?:\.\d+)++)(?=\s|\Z)")
_BULLET_LINE = regex.compile(rf"\n[^\S\n]*+(?={_BULLET.pattern})")
_LAST_WORD = regex.compile(r"(?r)(?:\w++|[,;(-])\Z")
_QUOTE_PREFIX = regex.compile(r"[>\s]*+")


type Kind = Literal["sentence", "heading", "item", "row", "entry", "structured"]  # an entry is a row of a log


class Unit(NamedTuple):
    """A span that is kept or dropped as one."""

    start: int
    end: int
    parent: int  # the index of an earlier unit that must be kept with it, or NO_PARENT
    kind: Kind


def split_units(text: str) -> list[Unit]:
    """Returns sorted units that cover all of `text` except whitespace."""
    outline, start = _Outline(text), 0
    for first, last in [*find_structured_spans(text), (len(text), len(text))]:
        for span in _group_sentences(text, start, first):
            outline.add_prose(*span)
        if first < last:
            outline.add_structured(first, last)
        start = last
    return outline.units


def _group_sentences(text: str, start: int, end: int) -> Iterator[Span]:
    """Joins spans that may be one sentence, such as wrapped lines, or that qualify one another."""
    group: Span | None = None
    bounds = [start, *(match.end() for match in _BULLET_LINE.finditer(text, start, end)), end]
    last_span, is_quoting = (0, 0), False
    for first, last in (span for pair in pairwise(bounds) for span in find_sentence_spans(text, *pair)):
        if group and not _continues_group(text, last_span, (first, last), is_quoting):
            yield group
            group, is_quoting = None, False
        group, last_span = (group[0] if group else first, last), (first, last)
        is_quoting ^= sum(text.count(mark, first, last) for mark in '"“”') % 2 == 1
    if group:
        yield group


def _continues_group(text: str, previous_span: Span, span: Span, is_quoting: bool) -> bool:
    previous, current = text[slice(*previous_span)], text[slice(*span)]
    line_breaks = text.count("\n", previous_span[1], span[0])
    if _BULLET.fullmatch(previous):
        return True
    if line_breaks > 1:  # a page break can stand inside a sentence
        return current[0].islower() and not (_TERMINATED.search(previous) or _BULLET.match(current))
    if _TERMINATED.search(previous):
        if line_breaks and _BULLET.match(current):
            return False
        is_answer = previous.endswith(("?", "？"))
        return is_answer or (is_quoting and not line_breaks) or current[0].isdigit() or bool(AMENDMENT.search(current))
    if not line_breaks:
        return True
    word = match[0] if (match := _LAST_WORD.search(previous)) else ""
    if _BULLET.match(current):  # a number and a stop can end a wrapped sentence
        return current[0].isdigit() and word in FUNCTION_WORDS and word not in ("and", "or")
    if previous.endswith((":", "：")):
        return False
    is_wrapped = len(previous) > MAX_HEADING_CHARS or word in FUNCTION_WORDS or word in (",", ";", "(", "-")
    return is_wrapped and not previous.startswith("#")


@dataclass
class _Outline:
    text: str
    units: list[Unit] = field(default_factory=list)
    headings: list[tuple[int, int]] = field(default_factory=list)  # (level, unit index), outermost first
    lists: list[tuple[tuple[int, str], int]] = field(default_factory=list)  # ((indent, bullet style), lead-in's index)
    item: int = NO_PARENT  # the latest list item, whose further sentences require it
    lead_in: int = NO_PARENT  # the unit that announces what follows, until a list or a heading ends its scope

    def add_structured(self, start: int, end: int) -> None:
        """Rows require the first, which is their header."""
        header, *rows = split_rows(self.text, start, end)
        kind: Kind = "structured" if not rows else "entry" if is_log_line(self.text[slice(*header)]) else "row"
        index = self._append_unit(*header, self._get_scope(), kind)
        self.units += [Unit(*row, index, kind) for row in rows]
        self.lead_in = NO_PARENT

    def add_prose(self, start: int, end: int) -> None:
        sentence, previous = self.text[start:end], self.units[-1] if self.units else None
        gap = self.text[previous.end if previous else 0 : start]
        starts_line, indent = "\n" in gap or not previous, len(gap) - gap.rfind("\n") - 1
        bullet = _BULLET.match(sentence) if starts_line else None
        if starts_line and (level := self._get_heading_level(sentence, end, bullet)):
            self._add_heading(start, end, level, gap.count("\n") > 1)
        elif bullet:
            self._add_item(start, end, (indent, regex.sub(r"\d+", "1", regex.sub(r"\p{L}+", "a", bullet[0]))))
        else:
            if starts_line and self.lists and indent <= self.lists[0][0][0]:
                self.lists, self.item = [], NO_PARENT
            parent = self._get_scope()
            if previous and parent < len(self.units) - 1 and ANAPHOR.match(sentence):
                is_chained = ANAPHOR.match(self.text, previous.start) and previous.parent > parent
                parent = previous.parent if is_chained else len(self.units) - 1
            self._append_unit(start, end, parent, "sentence")
        if LEAD_IN.search(sentence):
            self.lead_in = len(self.units) - 1

    def _get_scope(self) -> int:
        return max(self.item, self.lead_in, self.headings[-1][1] if self.headings else NO_PARENT)

    def _append_unit(self, start: int, end: int, parent: int, kind: Kind) -> int:
        self.units.append(Unit(start, end, parent, kind))
        return len(self.units) - 1

    def _get_heading_level(self, sentence: str, end: int, bullet: regex.Match[str] | None) -> int:
        """Returns 0 for no heading. Markdown's levels are above capitals and numbers, and those above a short line."""
        if sentence.startswith("#"):
            return len(sentence) - len(sentence.lstrip("#"))
        if len(sentence) > MAX_HEADING_CHARS or (bullet and not bullet[0][0].isalnum()):
            return 0
        following = _QUOTE_PREFIX.match(self.text, end)
        assert following
        if "\n" not in following[0]:
            return 0
        if sentence.isupper() or sentence.startswith(("**", "__")):
            return 7
        if _TERMINATED.search(sentence) or sentence.endswith((":", "：", ";", ",")):
            return 0
        if bullet:  # a numbered line is an item if more of them follow
            return 0 if self.lists or _BULLET.match(self.text, following.end()) else 8
        return 0 if self.lead_in != NO_PARENT and self.lead_in == len(self.units) - 1 else 9

    def _add_heading(self, start: int, end: int, level: int, follows_blank_line: bool) -> None:
        """Consecutive lines of one level may be a list without bullets, or one wrapped line, so they are joined."""
        if self.headings and self.headings[-1] == (level, len(self.units) - 1) and level > 6:
            self.units[-1] = self.units[-1]._replace(end=end)
            return
        self.headings, self.lists, self.item = [row for row in self.headings if row[0] < level], [], NO_PARENT
        if level < 9 or follows_blank_line:  # else it may be an item of that lead-in
            self.lead_in = NO_PARENT
        self.headings.append((level, self._append_unit(start, end, self._get_scope(), "heading")))

    def _add_item(self, start: int, end: int, style: tuple[int, str]) -> None:
        """A new style of bullet opens a list under the unit before it."""
        styles, previous = [row[0] for row in self.lists], len(self.units) - 1
        if style in styles and (self.lead_in != previous or style[1][-1] in ".)"):
            del self.lists[styles.index(style) + 1 :]
        else:
            self.lists.append((style, previous))
        self.item, self.lead_in = self._append_unit(start, end, self.lists[-1][1], "item"), NO_PARENT

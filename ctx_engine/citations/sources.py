"""Verifies a citation's document, page and quote."""

import html
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, islice
from typing import Literal

from ctx_engine.citations.abridgements import find_abridgement, locate_pieces
from ctx_engine.citations.names import DocumentNames
from ctx_engine.citations.quotes import Quote, QuoteIndex
from ctx_engine.citations.tokens import blank_links
from ctx_engine.prompt.sentences import Span, find_sentence_spans
from ctx_engine.prompt.spec import PromptSpec
from ctx_engine.request.pages import find_label

type Problem = Literal[
    "unknown_document", "wrong_page", "misattributed", "altered", "abridged", "empty", "unclosed", "uncited",
    "uncited_claim", "unsupported", "unread",
]  # fmt: skip

MAX_OCCURRENCES = 64  # of one quote in one document, whose pages are compared
_ENTITY = re.compile(r"&#?\w{1,32};")
_EXCERPT = re.compile(r"<excerpt[^<>]*>(.*?)</excerpt>", re.S)
_NO_PAGE = ("", "n/a", "na", "none", "unknown", "-", "?")
_PAGES = re.compile(r"(\d{1,9})(?:\s*[-–]\s*(\d{1,9}))?")


@dataclass(frozen=True)
class Source:
    """Offsets are in characters of the caller's original text."""

    id: str | None
    document_index: int | None
    cited_text: str | None = None
    start_char_index: int | None = None
    end_char_index: int | None = None
    verified: bool | None = None  # None: the document and page exist, and there is no quote to verify
    problem: Problem | None = None
    # JSON has the following only where they are set.
    message_index: int | None = None  # of the message whose `documents` has it; None for the top-level list
    quote_start: int | None = None  # in the answer, of a quote inside a claim
    quote_end: int | None = None
    page: str | None = None  # on which the quote starts, in a document with several
    section: str | None = None
    ambiguous: bool | None = None  # the quote occurs on several pages, and the citation names none
    omitted: list[str] | None = None  # by an abridged quote
    name: str = field(default="", compare=False)  # as the answer's text has it


def unescape(text: str) -> str:
    return _ENTITY.sub(lambda entity: html.unescape(entity[0]), text)


def is_within(page: str, outer: str) -> bool:
    """Either may be a range."""
    page, outer = page.strip().lower(), outer.strip().lower()
    if (inner := _PAGES.fullmatch(page)) and (bounds := _PAGES.fullmatch(outer)):
        return int(bounds[1]) <= int(inner[1]) <= int(inner[2] or inner[1]) <= int(bounds[2] or bounds[1])
    return page == outer or (not outer and page in _NO_PAGE)


class Sources:
    def __init__(self, spec: PromptSpec, names: DocumentNames) -> None:
        self._spec, self._names, self._indexes = spec, names, dict[str, QuoteIndex]()
        self._unlinked: dict[int, str] = {}
        self._results: dict[tuple[str | None, str | None, str | None], Source] = {}

    def verify_citation(self, name: str | None, page: str | None = None, quote: str | None = None) -> Source:
        """Without a `name`, `quote` may be from any document."""
        if (key := (name, page, quote)) not in self._results:
            self._results[key] = self._verify_citation(name, page, quote)
        return self._results[key]

    def has_page(self, index: int, page: str | None) -> bool:
        document = self._spec.documents[index]
        if page is None:
            return True
        if labels := [label for _, label in document.page_starts]:
            return any(is_within(page, label) for label in (*labels, f"{labels[0]}-{labels[-1]}")) or is_within(
                page, ""
            )
        return is_within(page, document.get_attributes(self._spec.options.layout).get("page", ""))

    def _verify_citation(self, name: str | None, page: str | None, text: str | None) -> Source:
        candidates = self._names.indices if name is None else self._names.resolve_name(name)
        if name is not None and not candidates:
            return Source(name or None, None, text, verified=False, problem="unknown_document", name=name)
        if not (on_page := [index for index in candidates if self.has_page(index, page)]) and candidates:
            return self._build_source(candidates[0], text, "wrong_page")
        cited = None if name is None else on_page[0]
        if text is None:
            return self._build_source(cited)
        if not any(character.isalnum() or ord(character) > 0x2200 for character in text):
            return self._build_source(cited, text, "empty")
        variants = [*map(Quote, dict.fromkeys((text, unescape(text))))]
        for index in on_page:
            if spans := [
                *islice(
                    self._find_spans(index, variants), MAX_OCCURRENCES if self._spec.documents[index].page_starts else 1
                )
            ]:
                return self._locate_quote(index, spans, page)
        is_excerpt = any(next(self._excerpts.find_spans(quote), None) for quote in variants)
        for index in on_page:
            original, plain = self._spec.documents[index].text, unescape(text)
            if is_excerpt and (spans := locate_pieces(self._get_index(original), _split_excerpt(plain), sys.maxsize)):
                return self._locate_quote(index, [(spans[0][0], spans[-1][1])], page)  # we omitted the rest ourselves
            if abridgement := find_abridgement(self._get_index(original), original, plain):
                source = self._locate_quote(index, [abridgement[0]], page)
                return replace(source, verified=False, problem=source.problem or "abridged", omitted=abridgement[1])
        others = (index for index in self._names.indices if index not in on_page)
        is_elsewhere = any(next(self._find_spans(index, variants), None) for index in others)
        return self._build_source(cited, text, "misattributed" if is_elsewhere else "altered")

    def _locate_quote(self, index: int, spans: Sequence[Span], page: str | None) -> Source:
        """Selects the first of a quote's occurrences that lies on the cited `page`."""
        document, (message_index, document_index) = self._spec.documents[index], self._spec.locations[index]
        pages = [[find_label(document.page_starts, offset) for offset in (start, end - 1)] for start, end in spans]
        is_open = page is None or is_within(page, "") or not document.page_starts
        matching = [
            n for n, (first, last) in enumerate(pages)
            if is_open or any(is_within(str(label), str(page)) for label in (first, last))
        ]  # fmt: skip
        (start, end), first_page = spans[best := (matching or [0])[0]], pages[best][0]
        return Source(
            document.id,
            document_index,
            message_index=message_index,
            name=self._names.get_name(index),
            cited_text=document.text[start:end],
            start_char_index=start,
            end_char_index=end,
            verified=bool(matching),
            problem=None if matching else "wrong_page",
            page=first_page,
            section=find_label(document.section_starts, start),
            ambiguous=len({pages[n][0] for n in matching}) > 1 or None,
        )

    def _build_source(self, index: int | None, quote: str | None = None, problem: Problem | None = None) -> Source:
        verified = False if problem else None
        if index is None:
            return Source(None, None, quote, verified=verified, problem=problem)
        (message_index, document_index), name = self._spec.locations[index], self._names.get_name(index)
        return Source(
            self._spec.documents[index].id,
            document_index,
            quote,
            None,
            None,
            verified,
            problem,
            message_index,
            name=name,
        )

    def _find_spans(self, index: int, variants: Sequence[Quote]) -> Iterator[Span]:
        """Searches the original text, that without link targets, and the compressed one. Offsets are the original's."""
        text = self._spec.documents[index].text
        yield from chain.from_iterable(map(self._get_index(text).find_spans, variants))
        if index not in self._unlinked:
            self._unlinked[index] = blank_links(text) if "](" in text else ""
        if unlinked := self._unlinked[index]:
            yield from chain.from_iterable(map(self._get_index(unlinked).find_spans, variants))
        if compressed := self._spec.compressed_by_index.get(index):
            spans = chain.from_iterable(map(self._get_index(compressed.text).find_spans, variants))
            yield from (compressed.original_span(*span) for span in spans)

    def _get_index(self, text: str) -> QuoteIndex:
        if text not in self._indexes:
            self._indexes[text] = QuoteIndex(text)
        return self._indexes[text]

    @cached_property
    def _excerpts(self) -> QuoteIndex:
        return QuoteIndex(" \ufffd ".join(map(unescape, _EXCERPT.findall("".join(self._spec.suffixes.values())))))


def _split_excerpt(text: str) -> list[str]:
    return [part[start:end] for part in text.split(" ... ") for start, end in find_sentence_spans(part)]

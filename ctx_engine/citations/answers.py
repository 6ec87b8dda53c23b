"""Converts the citation markers in an answer to verified citations."""

import json
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any

import regex

from ctx_engine.citations.claims import Claim, find_claims
from ctx_engine.citations.markdown import SpanSet, Structure, parse_structure
from ctx_engine.citations.markers import find_bare_markers
from ctx_engine.citations.names import DocumentNames, Reference
from ctx_engine.citations.quotations import QUOTED, find_quoted_spans, split_blockquote
from ctx_engine.citations.quotes import Quote, QuoteIndex
from ctx_engine.citations.scanner import Marker, MarkerScanner, Style, list_gaps
from ctx_engine.citations.sources import Problem, Source, Sources, unescape
from ctx_engine.citations.strict import Finding, StrictChecker, find_unread_documents
from ctx_engine.prompt.instructions import NO_EVIDENCE
from ctx_engine.prompt.sentences import Span
from ctx_engine.prompt.spec import PromptSpec
from ctx_engine.request.messages import get_question

_ATTRIBUTE = regex.compile(r"""(\w++)\s*+=\s*+(?:["“”](.*?)["“”]|'(.*?)'|([^\s/]++))""")
_JSON_STRING = regex.compile(r'(?:[^"\\]|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+\Z')
_JSON_SYNTAX = regex.compile(
    r'"(?:[^"\\]|\\.)*+"(?=\s*+:)|"(?:[^"\\]|\\.)*+"?(*SKIP)(*FAIL)|[^"]++'
)  # all but string values
_FINAL_PUNCTUATION = regex.compile(r"(?r)(?:[,;:。，；]|(?<![. ])\.)\Z")
_EMPTY_RESULT = regex.compile(
    rf"(?i)\W*?(?:<quotes>\s*+</quotes>\s*+<answer>\s*+)?{NO_EVIDENCE[:-1]}\W*?(?:</answer>)?\s*+"
)
_OPTIONAL_FIELDS = "message_index", "quote_start", "quote_end", "page", "section", "ambiguous", "omitted"
_FEEDBACK = "An earlier answer was rejected because it {}. Use the documents' own ids, pages and words."
_PROBLEM_DESCRIPTIONS = {
    "unknown_document": "cited an id that no document has",
    "wrong_page": "gave a wrong page",
    "misattributed": "credited a quote to the wrong document",
    "altered": "changed the words of a quote",
    "abridged": "shortened a quote",
    "uncited_claim": "had a claim without a citation",
    "unsupported": "gave a number, date or name that the cited document lacks",
    "unread": "cited a document that it had hardly read",
    "empty": "had an empty quote",
    "unclosed": "left a quote open",
    "uncited": "cited nothing",
}


@dataclass(frozen=True)
class Citation:
    """A quote, or the claim before a citation marker. `text` is `answer[start:end]`."""

    start: int
    end: int
    text: str
    sources: list[Source]


@dataclass(frozen=True)
class Answer:
    text: str  # labels are replaced by the caller's ids
    citations: list[Citation]
    problems: list[Problem]  # distinct; empty if every citation is valid
    findings: list[Finding] = field(default_factory=list)  # of the strict check

    @property
    def fields(self) -> dict[str, Any]:
        """The fields to add to the response message."""
        citations = [vars(citation) | {"sources": [*map(_get_fields, citation.sources)]} for citation in self.citations]
        findings = {"citation_findings": [vars(finding).copy() for finding in self.findings]} if self.findings else {}
        return {"citations": citations, "citation_problems": self.problems} | findings

    @property
    def feedback(self) -> str:
        """The retry instruction, or "" without `problems`. It contains no model output or document text."""
        reasons = " and ".join(_PROBLEM_DESCRIPTIONS[problem] for problem in self.problems)
        return reasons and _FEEDBACK.format(reasons)


def _get_fields(source: Source) -> dict[str, Any]:
    fields = vars(source).items()
    return {key: value for key, value in fields if key != "name" and (value is not None or key not in _OPTIONAL_FIELDS)}


class CitationParser:
    """Parses one answer, complete or streamed in chunks."""

    def __init__(
        self, spec: PromptSpec, style: Style = "text", live: bool = True, attention: Sequence[Mapping[str, Any]] = ()
    ) -> None:
        """`attention` is that of the reply's `ctx`, if a probe ran."""
        self._unread = find_unread_documents(attention)
        self._spec, self._names, self._style = spec, DocumentNames(spec, live), style
        self._sources, self._must_cite = Sources(spec, self._names), spec.options.cites or not live
        self._scanner = MarkerScanner(self._names, style)
        self.feed, self._in_json = self._scanner.feed, False

    @cached_property
    def _question_index(self) -> QuoteIndex:
        return QuoteIndex(get_question(self._spec.messages))

    def parse(self, text: str) -> Answer:
        self.feed(text, final=True)
        return self.build_answer()

    def build_answer(self, calls_tools: bool = False) -> Answer:
        text = self._scanner.text
        if not (self._must_cite or self._scanner.markers):
            return Answer(text, [], [])
        self._in_json = self._style != "text" and text.lstrip()[:1] in ("{", "[", '"')
        structure = (
            Structure(SpanSet(m.span() for m in _JSON_SYNTAX.finditer(text)), [])
            if self._in_json
            else parse_structure(text)
        )
        markers, quotes = self._find_markers(text, structure)
        tags = [
            (a, b if b and b.kind == "close" else None)
            for a, b in pairwise([*markers, None])
            if a and a.kind == "quote"
        ]
        tagged = [self._parse_tagged_quote(text, *pair) for pair in tags]
        claims = find_claims(text, markers, quotes, self._in_json)
        citations = sorted([*tagged, *self._parse_claims(text, claims)], key=lambda citation: citation.start)
        problems = [source.problem for citation in citations for source in citation.sources if source.problem]
        if self._must_cite and not (markers or calls_tools or _EMPTY_RESULT.fullmatch(text)):
            problems.append("uncited")
        findings = []
        if self._spec.options.strict:
            hidden = [(marker.start, marker.end) for marker in markers] + [(quote.start, quote.end) for quote in tagged]
            quoted = [index for quote in tagged for index in self._names.resolve_name(quote.sources[0].name)]
            findings = [
                *StrictChecker(self._spec, self._names).check_answer(text, claims, hidden, structure.code, quoted)
            ]
            for citation in citations:  # a quote that is found was read
                if any(
                    s.verified is None and (s.message_index, s.document_index) in self._unread for s in citation.sources
                ):
                    findings.append(Finding(citation.start, citation.end, citation.text, "unread"))
        return Answer(
            text, citations, list(dict.fromkeys([*problems, *(finding.problem for finding in findings)])), findings
        )

    def _find_markers(self, text: str, structure: Structure) -> tuple[list[Marker], list[Span]]:
        """Returns all markers, and the quotes that have no tags, each in order."""
        code, gaps = structure.code, list_gaps(self._scanner.markers, len(text))
        markers = [marker for marker in self._scanner.markers if marker.kind != "bare" or marker.start not in code]
        tags = [marker for marker in markers if marker.kind in ("quote", "close")]
        quoted = find_quoted_spans(text, list_gaps(tags, len(text)), code, self._in_json)
        if self._must_cite:
            known_ends = {marker.end for marker in markers}
            markers += find_bare_markers(text, gaps, self._names, code, SpanSet(quoted), known_ends)
            markers.sort(key=lambda marker: marker.start)
        paragraphs = SpanSet(span for span in structure.blockquotes if "<quote" not in text[slice(*span)])
        quotes = [quote for span in paragraphs.spans for quote in split_blockquote(text, span, markers)]
        marker_starts = [marker.start for marker in markers]
        for start, end in (span for span in quoted if span[0] not in paragraphs):
            inside = markers[bisect_left(marker_starts, start) : bisect_left(marker_starts, end)]
            bounds = zip([start, *(m.end for m in inside)], [*(m.start for m in inside), end], strict=True)
            quotes += [(a, b) for a, b in bounds if not inside or regex.search(r"\w", text, pos=a, endpos=max(a, b))]
        return markers, sorted(quotes)

    def _parse_tagged_quote(self, text: str, marker: Marker, closing: Marker | None) -> Citation:
        pairs = _ATTRIBUTE.findall(self._decode_json_string(marker.body))
        attributes = {key.lower(): unescape("".join(value)) for key, *value in pairs}
        name = attributes.get("doc") or attributes.get("id") or attributes.get("source") or ""
        end = closing.start if closing else len(text) if marker.opens_quote else marker.end
        quote = self._decode_json_string(text[marker.end : end]).strip()
        source = self._sources.verify_citation(name, attributes.get("page"), quote)
        if source.problem == "altered" and (wrapped := QUOTED.fullmatch(quote)):
            source = self._sources.verify_citation(name, attributes.get("page"), wrapped[1])
        if marker.opens_quote and not closing:
            names = {"message_index": source.message_index, "name": source.name}
            source = Source(source.id, source.document_index, quote, verified=False, problem="unclosed", **names)  # type: ignore[arg-type]
        return Citation(marker.end, end, text[marker.end : end], [source])

    def _parse_claims(self, text: str, claims: Sequence[Claim]) -> Iterator[Citation]:
        """A quote must occur in a document that its sentence cites, or if that cites none, in any."""
        used = set[tuple[int, Reference]]()
        for claim in claims:
            sources = []
            for (start, end), markers in claim.quotes:
                quote = self._decode_json_string(text[start:end]).strip()
                quote = quote[:-1] if _FINAL_PUNCTUATION.match(quote) else quote
                references = self._parse_references(markers)
                checks = [self._sources.verify_citation(*pair, quote) for _, pair in references]
                checks = checks or [self._sources.verify_citation(None, None, quote)]
                best = min(
                    range(len(checks)), key=lambda n: (not checks[n].verified, checks[n].start_char_index is None)
                )
                if not markers and checks[best].problem and any(self._question_index.find_spans(Quote(quote))):
                    continue  # it repeats the user's words
                used.update(references[best : best + 1])
                fields: dict[str, Any] = vars(checks[best]) | {"quote_start": start, "quote_end": end}
                sources.append(Source(**fields))
            unused = [pair for position, pair in self._parse_references(claim.markers) if (position, pair) not in used]
            if sources := sources + [self._sources.verify_citation(*pair) for pair in unused]:
                yield Citation(claim.start, claim.end, text[claim.start : claim.end], sources)

    def _parse_references(self, markers: Sequence[Marker]) -> list[tuple[int, Reference]]:
        """Returns each reference with its marker's position."""
        return [
            (m.start, pair) for m in markers for pair in self._names.parse_references(self._decode_json_string(m.body))
        ]

    def _decode_json_string(self, text: str) -> str:
        return json.loads(f'"{text}"', strict=False) if self._in_json and _JSON_STRING.match(text) else text

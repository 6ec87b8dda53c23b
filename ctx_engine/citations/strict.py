"""The strict check: each claim cites a document, and that document has the claim's numbers, dates and names."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import regex

from ctx_engine.citations.claims import Claim, find_covering_claims
from ctx_engine.citations.facts import collect_keys, find_facts
from ctx_engine.citations.markdown import SpanSet
from ctx_engine.citations.names import DocumentNames
from ctx_engine.citations.quotations import is_long_enough
from ctx_engine.citations.sources import Problem, is_within
from ctx_engine.prompt.sentences import Span, find_sentence_spans
from ctx_engine.prompt.spec import PromptSpec

UNREAD_SHARE = 0.5  # of an equal share of the relevance, below which a document was hardly read
_TAG = regex.compile(r"</?(?:quotes|answer)>")
_LIST_PREFIX = regex.compile(r"(?:[\s>*+•-]|\d{1,3}[.)](?!\S))*+")
_NO_CLAIM = regex.compile(
    r"(?is)#.*|\*\*[^*]+\*\*|.*[?？:：]\W*"
    r"|(?:I|We)(?:['’]m| am| hope| do not| don['’]t| cannot| can['’]t| could not| couldn['’]t)\b.*"
    r"|(?:let me know|feel free|hope this|thank you|here (?:is|are))\b.*"
    r"|.{0,40}\b(?:documents?|sources?|context)(?: provided)? (?:do|does|did)(?: not|n['’]t) "
    r"(?:answer|say|mention|state|specify|contain)\b.*"
)


@dataclass(frozen=True)
class Finding:
    """A claim or a fact that fails the strict check. `text` is `answer[start:end]`."""

    start: int
    end: int
    text: str
    problem: Problem


def find_unread_documents(attention: Sequence[Mapping[str, Any]]) -> set[tuple[int | None, int | None]]:
    """Returns their message and document indices. `attention` is a reply's, which needs a calibration for this."""
    rows = [row for row in attention if row.get("relevance") is not None]
    threshold = UNREAD_SHARE / max(sum(row.get("region") == "document" for row in rows), 1)
    return {(row.get("message_index"), row.get("document_index")) for row in rows if row["relevance"] < threshold}


class StrictChecker:
    def __init__(self, spec: PromptSpec, names: DocumentNames) -> None:
        self._spec, self._names, self._keys = spec, names, dict[tuple[int, str | None], set[object]]()

    def check_answer(
        self, text: str, claims: Sequence[Claim], hidden: Sequence[Span], code: SpanSet, quoted: Sequence[int]
    ) -> Iterator[Finding]:
        """`hidden` are the spans of markers and tagged quotes. `quoted` has those quotes' documents."""
        characters = list(_TAG.sub(lambda tag: "\n" * len(tag[0]), text))
        for start, end in (*hidden, *code.spans):
            characters[start:end] = " " * (end - start)
        prose, claims = "".join(characters), [claim for claim in claims if claim.markers]
        spans, starts = (
            [*find_sentence_spans(prose), (len(text), len(text))],
            [claim.markers[0].start for claim in claims],
        )
        for index, ((start, end), (next_start, _)) in enumerate(pairwise(spans)):
            # A marker after the full stop still cites this sentence.
            covering = find_covering_claims(
                claims, starts, start if index else 0, next_start - 1 + (next_start == len(text))
            )
            references = [
                pair for claim in covering for m in claim.markers for pair in self._names.parse_references(m.body)
            ]
            cited = [(index, page) for name, page in references for index in self._names.resolve_name(name)]
            cited += [(index, None) for index in quoted if not covering]
            start = (
                prefix.end()
                if (prefix := _LIST_PREFIX.match(prose, start, end)) and prose[start : start + 2] != "**"
                else start
            )
            if cited:
                supported = [self._get_keys(*pair) for pair in dict.fromkeys(cited)]
                facts = (fact for fact in find_facts(prose, start, end) if all(map(fact.keys.isdisjoint, supported)))
                yield from (Finding(fact.start, fact.end, text[fact.start : fact.end], "unsupported") for fact in facts)
            elif not covering and is_long_enough(prose[start:end]) and not _NO_CLAIM.fullmatch(prose, start, end):
                yield Finding(start, end, text[start:end], "uncited_claim")

    def _get_keys(self, index: int, page: str | None) -> set[object]:
        document = self._spec.documents[index]
        if (key := (index, page if document.page_starts else None)) not in self._keys:
            bounds = pairwise([*document.page_starts, (len(document.text), "")])
            parts = [document.text[a:b] for (a, label), (b, _) in bounds if page and is_within(label, page)]
            attributes = (*document.get_content("provenance")[1:6], *document.get_attributes("provenance").values())
            self._keys[key] = collect_keys("\n\n".join([*(parts or [document.text]), *attributes, document.id or ""]))
        return self._keys[key]

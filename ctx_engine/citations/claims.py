"""Pairs an answer's bare and `[Source: ...]` markers with the sentence and the quotes that each one cites."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field

import regex

from ctx_engine.citations.scanner import Marker
from ctx_engine.prompt.sentences import Span, find_sentence_spans

WORD = regex.compile(r"[\w\"“«„「『‘$€£]")
_ATTACHMENT = regex.compile(
    r"\W*+(?:(?<=(?:[—–―]|--) ?)[^\n]{1,100}+)?"
)  # punctuation, or a line that names the author


@dataclass
class Claim:
    """Markers with no word between them, and what they cite."""

    start: int
    end: int
    markers: list[Marker]
    quotes: list[tuple[Span, list[Marker]]] = field(default_factory=list)  # each with the markers that may cite it


def find_claims(text: str, markers: Sequence[Marker], quotes: Sequence[Span], in_json: bool) -> list[Claim]:
    """`markers` include quote tags, which end a claim and have none. A quote that no marker cites is a claim too."""
    claims, previous_end = list[Claim](), 0
    for index, marker in enumerate(markers):
        if marker.kind in ("bare", "source"):
            is_adjacent = index and claims and claims[-1].markers[-1] is markers[index - 1]
            if is_adjacent and not WORD.search(text, previous_end, marker.start):
                claims[-1].markers.append(marker)
            else:
                claims.append(Claim(*_find_sentence(text, previous_end, marker, in_json), [marker]))
        previous_end = marker.end
    starts, uncited = [claim.markers[0].start for claim in claims], []
    for start, end in quotes:
        index = bisect_left(starts, end)
        before, after = claims[index - 1] if index else None, claims[index] if index < len(claims) else None
        is_attached = after and _ATTACHMENT.fullmatch(text, end, after.markers[0].start)
        owners = [after] if after and (is_attached or after.start <= end) else []
        if before and not is_attached and _continues_sentence(text, before.markers[-1].end, start):
            owners.insert(0, before)
        if not owners:
            uncited.append(Claim(start, end, [], [((start, end), [])]))
            continue
        owner = owners[0]
        owner.quotes.append(((start, end), [marker for claim in owners for marker in claim.markers]))
        owner.start, owner.end = min(owner.start, start), max(owner.end, end)
    return sorted(claims + uncited, key=lambda claim: claim.start)


def _find_sentence(text: str, min_start: int, marker: Marker, in_json: bool) -> Span:
    """Returns the sentence before `marker`, or without one, the marker itself."""
    if in_json and (value_start := text.rfind('": "', min_start, marker.start)) >= 0:
        min_start = value_start + 4
    spans = [span for span in find_sentence_spans(text, min_start, marker.start) if WORD.search(text, *span)]
    word = WORD.search(text, *spans[-1]) if spans else None
    return (word.start(), spans[-1][1]) if word else (marker.start, marker.end)


def _continues_sentence(text: str, start: int, end: int) -> bool:
    """Whether no sentence ends between a marker and a quote. A colon carries it over to the next paragraph."""
    between = text[start:end].rstrip("\"'“”‘„«»「『\\>*_ \n") if end - start < 1000 else "."
    return not regex.search(r"[.!?。](?:\s|\Z)|。|\n", between)


def find_covering_claims(claims: Sequence[Claim], starts: Sequence[int], start: int, end: int) -> Sequence[Claim]:
    """Returns the claims whose first marker, at `starts`, lies between `start` and `end`."""
    return claims[bisect_left(starts, start) : bisect_right(starts, end)]

"""Tells a bare citation marker, such as `[lease]` or `【2】`, from code, links and brackets in prose."""

from collections.abc import Iterator, Sequence

import regex

from ctx_engine.citations.markdown import SpanSet
from ctx_engine.citations.names import DocumentNames
from ctx_engine.citations.scanner import CLOSING, OPENING, Marker

_BARE = regex.compile(rf"{OPENING}([^\[\]【】［］〔〕\n]{{1,200}}+){CLOSING}")
_LINK = regex.compile(r"\([^\s()]*[/.#][^\s()]*\)")
# A reversed pattern, with (?r), matches at the end of the searched range.
_OPERAND = regex.compile(r"(?r)(?:\?\.|[=({,]\s?(?<=[=({]\s?|\],\s?)|\w\([^()\n]{0,80}\)|\])\Z")
_CALL = regex.compile(r"(?r)\w\(")
_IDENTIFIER = regex.compile(r"(?r)[\w.$--\p{Lo}]{1,64}+(?<=\w)\Z", regex.V1)
_CODE_NAME = regex.compile(
    r".*(?:[_$]|\p{L}\.\p{L}|\p{Ll}\p{Lu}).*|\p{L}\d?|arr|array|argv|args|buf|lst|nums|str|vec|xs"
)
_CONTAINER_NAME = regex.compile(r"items|list|rows?|cols|data|matrix|grid|values|results|parts|lines|tokens|shape|match")
_PUNCTUATION = regex.compile(r"(?:\[\w+\])*+\s*+(?:[.,;:!?]|\Z)")
_OPERATOR = regex.compile(r"\.[\p{L}_]|\(|\s?(?:[-+*/<>!=]?=|[+*/] )")
_CLAIM_END = regex.compile(rf"[*_)]*+(?:\s*+(?:[^\w\s]|\Z)|[^\S\n]*+\n|\s*+{OPENING})")
_LEAD_IN = regex.compile(r"(?ri)(?:according to|see|per|in|from|source|document|laut|selon|según|根据|[.!?。\"”]) ?\Z")
_EDITORIAL = regex.compile(
    r"(?i)sic|[x ]|\W*|.*\b(?:added|omitted|needed|redacted|inaudible|translated|edit|your|insert|here)\b.*"
)
_ID = regex.compile(r"\d{1,3}|(?i:doc(?:ument)?|source|ref)[ _:-]{0,2}\w{1,8}|\^\d+|\p{L}[\w-]*\d[\w.-]*")


def _get_shape(name: str) -> str:
    return regex.sub(r"[\p{L}\d]++", lambda run: "0" if run[0].isdigit() else "a", name)


def find_bare_markers(
    text: str,
    gaps: Sequence[tuple[int, int]],
    names: DocumentNames,
    code: SpanSet,
    quotes: SpanSet,
    known_ends: set[int],
) -> Iterator[Marker]:
    """Searches `gaps`. `known_ends` has the end of each other marker, and gains these. No marker is in `code`."""
    shapes: set[str] = set()
    for match in (match for gap in gaps for match in _BARE.finditer(text, *gap)):
        start, end = match.span()
        if start in code:
            continue
        references = [name for name, _ in names.parse_references(match[1])]
        num_known, follows_marker = sum(map(bool, map(names.resolve_name, references))), start in known_ends
        if (
            match[0][0] == "["
            and not follows_marker
            and is_subscript(text, start, end, num_known > 0 and not references[0].isdigit())
        ):
            continue
        is_last = bool(_CLAIM_END.match(text, end))
        if start in quotes and not (num_known and is_last):
            continue  # the quoted document's own footnote
        if not num_known:
            shapes = shapes or {_get_shape(name) for name in names.by_name}
            is_placed = follows_marker or is_last or _LEAD_IN.match(text, max(start - 16, 0), start)
            is_id = all(_ID.fullmatch(name) for name in references) and (is_placed or len(references) == 1)
            is_similar = is_placed and all(_get_shape(name) in shapes for name in references)
            if _EDITORIAL.fullmatch(match[1]) or _LINK.match(text, end) or not (is_id or is_similar):
                continue
        known_ends.add(end)
        yield Marker("bare", match[1], start, end)


def is_subscript(text: str, start: int, end: int, is_named: bool) -> bool:
    """Whether the brackets at `start` are code that Markdown does not mark. `is_named` if they hold a real id."""
    first = max(start - 96, 0)
    if (operand := _OPERAND.match(text, first, start)) and not (operand[0][0] == "(" and text[end : end + 1] == ")"):
        return True
    if _CALL.match(text, first, start):
        return True
    if not (identifier := _IDENTIFIER.match(text, first, start)):
        return False
    if _OPERATOR.match(text, end) or "=" in text[first:start].rpartition("\n")[2][-len(identifier[0]) - 3 :]:
        return True
    is_container = _CONTAINER_NAME.fullmatch(identifier[0]) and not _PUNCTUATION.match(text, end)
    return not is_named and bool(is_container or _CODE_NAME.fullmatch(identifier[0]))

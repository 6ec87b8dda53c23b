"""Gives earlier answers back the labels that the model wrote. With the caller's ids there, it would cite those."""

from collections import ChainMap
from dataclasses import replace

import regex

from ctx_engine.citations.markdown import SpanSet, parse_structure
from ctx_engine.citations.markers import find_bare_markers
from ctx_engine.citations.names import DocumentNames
from ctx_engine.citations.scanner import OPENING, Marker, MarkerScanner, list_gaps
from ctx_engine.citations.sources import unescape
from ctx_engine.prompt.spec import PromptSpec
from ctx_engine.request.messages import get_text_parts, replace_text

_BRACKET = regex.compile(f"<|{OPENING}")
_QUOTE_NAME = regex.compile(r"""\b(?:doc|id|source)\s*=\s*(?|"([^"]*)"|'([^']*)')""")


def restore_labels(spec: PromptSpec) -> PromptSpec:
    """An answer cites only the top-level documents and earlier turns', so later turns leave it as it is."""
    if not any(message.get("role") == "assistant" for message in spec.messages):
        return spec
    messages, names, by_name = list(spec.messages), DocumentNames(spec, live=False), dict[str, list[int]]()
    names.by_name = ChainMap(names.index_list(None), by_name)
    message_indices = {group.turn: group.message_index for group in spec.groups if group.message_index is not None}
    for turn, message in enumerate(spec.messages):
        if turn in message_indices:
            by_name |= names.index_list(message_indices[turn])
        for part_index, text in enumerate(get_text_parts(message) if message.get("role") == "assistant" else ()):
            if text and _BRACKET.search(text):
                messages[turn] = replace_text(messages[turn], part_index, _restore_text(text, names))
    alternative = spec.alternative and replace(spec.alternative, messages=messages)
    return replace(spec, messages=messages, alternative=alternative)


def _restore_text(text: str, names: DocumentNames) -> str:
    scanner, parts, position = MarkerScanner(names, "frozen"), list[str](), 0
    scanner.feed(text, final=True)
    ends = {marker.end for marker in scanner.markers}
    bare = find_bare_markers(
        text, list_gaps(scanner.markers, len(text)), names, parse_structure(text).code, SpanSet([]), ends
    )
    for marker in sorted([*scanner.markers, *bare], key=lambda marker: marker.start):
        parts += text[position : marker.start], _restore_marker(text[marker.start : marker.end], marker, names)
        position = marker.end
    return "".join([*parts, text[position:]])


def _restore_marker(text: str, marker: Marker, names: DocumentNames) -> str:
    if marker.kind == "quote":
        match = _QUOTE_NAME.search(text)
        label = match and names.find_label(unescape(match[1]))
        return text[: match.start(1)] + label + text[match.end(1) :] if match and label else text
    position = text.rindex(marker.body)
    for name, page in names.parse_references(marker.body) if marker.kind != "close" else ():
        if (start := text.find(name, position)) >= 0:
            label = names.find_label(name) or name
            text, position = text[:start] + label + text[start + len(name) :], start + len(label)
            position += (
                len(match[0])
                if page and (match := regex.match(rf"\D{{0,12}}{regex.escape(page)}", text, pos=position))
                else 0
            )
    return text

"""Extracts Open WebUI's inline `<source>` elements from a request's messages."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from ctx_engine.request.documents import Document
from ctx_engine.request.errors import InputError
from ctx_engine.request.messages import (
    Message,
    get_message_text,
    get_question,
    get_text_parts,
    get_user_turns,
    read_messages,
    replace_text,
)
from ctx_engine.request.settings import Settings

SOURCES_PLACEHOLDER = "The sources are the documents."
_FIRST_SOURCE = re.compile(r'(?:^|(?<=<context>))<source id="\d', re.MULTILINE)
_SOURCE = re.compile(r'<source id="(\d{1,9})"((?: [\w-]{1,64}="[^"]{0,4096}"){0,16})>(.*)', re.DOTALL)
_NAME = re.compile(r' name="([^"]*)"')


class Chunk(Document):
    shares_id: ClassVar[bool] = True  # with the other chunks of its file


@dataclass(frozen=True)
class ExtractedSources:
    messages: list[Message]
    documents: list[Chunk]
    question: str  # without the template around it


def has_sources(messages: Sequence[Any]) -> bool:
    return any("</source>" in get_message_text(message) for message in messages if isinstance(message, dict))


def extract_sources(messages: Sequence[Any], settings: Settings) -> ExtractedSources | None:
    """Returns None unless exactly one message has sources, in one content part, and they parse unambiguously."""
    try:
        copies = read_messages(messages)
    except InputError:
        return None
    found = [
        (turn, part_index, text)
        for turn, message in enumerate(copies)
        for part_index, text in enumerate(get_text_parts(message))
        if text and "</source>" in text
    ]
    turns = get_user_turns(copies)
    if len(found) != 1 or turns[0] <= found[0][0] != turns[-1]:
        return None
    turn, part_index, text = found[0]
    if not (first := _FIRST_SOURCE.search(text)):
        return None
    start, end = first.start(), text.rindex("</source>") + len("</source>")
    matches = [*filter(None, map(_SOURCE.fullmatch, f"{text[start:end]}\n".split("</source>\n")))]
    if "\n".join(f'<source id="{m[1]}"{m[2]}>{m[3]}</source>' for m in matches) != text[start:end]:
        return None
    if not matches or any("<source" in m[3] or "</source" in m[3] or not m[3].strip() for m in matches):
        return None
    if end - start > settings.max_characters or len(matches) > settings.max_documents:
        return None
    chunks = [Chunk(id=m[1], text=m[3], source=name[1] if (name := _NAME.search(m[2])) else None) for m in matches]
    copies[turn] = replace_text(copies[turn], part_index, text[:start] + SOURCES_PLACEHOLDER + text[end:])
    question = get_question(copies).rpartition(SOURCES_PLACEHOLDER)[2].replace("</context>", "")
    return ExtractedSources(copies, chunks, question)

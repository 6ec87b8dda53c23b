"""Anthropic's `document` and `search_result` blocks as documents, and checked citations in Anthropic's form."""

import re
import uuid
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from typing import Any

from pydantic import ValidationError

from ctx_engine.citations.answers import Answer
from ctx_engine.prompt.spec import PromptSpec
from ctx_engine.request.attachments import Attachment, validate_message_fields
from ctx_engine.request.documents import Document
from ctx_engine.request.errors import InputError
from ctx_engine.request.messages import Message, get_text_parts

type Block = dict[str, Any]

BLOCK_TYPES = ("document", "search_result")


class BlockDocument(Document):
    location_type: str  # of its citations
    number: int  # among the request's blocks of its type
    offsets: tuple[int, ...]  # in `text`, of each text block and of the end; one line break lies between two blocks
    is_cited: bool


class BlockExtractor:
    """Replaces each run of document blocks with a marker, which survives vLLM's conversion to chat messages."""

    def __init__(self) -> None:
        self._marker, self._counts = uuid.uuid4().hex, Counter[str]()
        self._attachments: list[Attachment] = []
        self.has_citations = False

    def replace_blocks(self, message: Message, index: int) -> list[Block]:
        """Returns the content of `message`, which is the request's at `index`."""
        field, self._num_documents = f"messages[{index}]", 0
        content = message["content"]
        content = [{"type": "text", "text": content}] if isinstance(content, str) else content
        markers = []
        if validate_message_fields(message, field):
            markers.append(self._add_attachment(message["documents"], f"{field}.documents", index))
        blocks = self._replace_runs(content, f"{field}.content", index)
        if self._num_documents and message["role"] != "user":
            raise InputError(f"{field}.content", "document blocks belong in a user message or its tool results")
        return markers + blocks

    def restore_documents(self, message: Message) -> Message:
        """Turns the markers in a converted chat message into its `documents`."""
        parts, attachments, content = list[Block](), [], message.get("content") or []
        content = [{"type": "text", "text": content}] if isinstance(content, str) else list(content)
        for part, text in zip(content, get_text_parts({"content": content}), strict=True):
            if text is None or self._marker not in text:
                parts.append(part)
                continue
            for position, piece in enumerate(re.split(rf"\n?{self._marker}(\d+);\n?", text)):
                if position % 2:
                    attachments.append(replace(self._attachments[int(piece)], part_index=len(parts)))
                elif piece:
                    parts.append({"type": "text", "text": piece})
        return message | {"content": parts or "", "documents": attachments} if attachments else message

    def _replace_runs(self, blocks: Sequence[Block], field: str, message_index: int) -> list[Block]:
        result = []
        for is_document, run in groupby(enumerate(blocks), lambda pair: pair[1].get("type") in BLOCK_TYPES):
            if is_document:
                documents = [self._convert_block(block, f"{field}[{index}]") for index, block in run]
                result.append(self._add_attachment(documents, field, message_index))
                continue
            for index, block in run:
                if block.get("type") == "tool_result" and isinstance(content := block.get("content"), list):
                    block = block | {"content": self._replace_runs(content, f"{field}[{index}].content", message_index)}
                result.append(block)
        return result

    def _add_attachment(self, documents: object, field: str, message_index: int) -> Block:
        self._attachments.append(Attachment(documents, field, message_index, first_index=self._num_documents))
        self._num_documents += len(documents) if isinstance(documents, list) else 0
        return {"type": "text", "text": f"{self._marker}{len(self._attachments) - 1};"}

    def _convert_block(self, block: Block, field: str) -> BlockDocument:
        kind, source, citations = block["type"], block.get("source"), block.get("citations")
        fields = {"title": block.get("title"), "context": block.get("context"), "number": self._counts[kind]}
        if kind == "search_result":
            content, content_field = block.get("content"), f"{field}.content"
            fields |= {"id": f"result-{fields['number']}", "source": source, "location_type": "search_result_location"}
        elif isinstance(source, Mapping) and source.get("type") in ("text", "content"):
            name, location_type = ("data", "char") if source["type"] == "text" else ("content", "content_block")
            content, content_field = source.get(name), f"{field}.source.{name}"
            fields |= {"id": f"document-{fields['number']}", "location_type": f"{location_type}_location"}
        else:
            raise InputError(f"{field}.source", "must have the type `text` or `content`; extract a PDF's text first")
        texts = get_text_parts({"content": content}) if isinstance(content, str | list) else []
        if None in texts or not (text := "\n".join(part or "" for part in texts)).strip():
            raise InputError(content_field, "must be text, and not empty")
        is_cited = isinstance(citations, Mapping) and bool(citations.get("enabled"))
        self._counts[kind], self.has_citations = self._counts[kind] + 1, self.has_citations or is_cited
        offsets = tuple(accumulate((len(part or "") + 1 for part in texts), initial=0))
        try:
            return BlockDocument.model_validate(fields | {"text": text, "offsets": offsets, "is_cited": is_cited})
        except ValidationError as error:
            raise InputError.from_pydantic(field, error) from None


def convert_citations(answer: Answer, spec: PromptSpec) -> Iterator[Block]:
    """Yields the valid citations of blocks that enable them. One without a quote covers its whole document."""
    documents = dict(zip(spec.locations, spec.documents, strict=True))
    for source in (source for citation in answer.citations for source in citation.sources if not source.problem):
        document = documents.get((source.message_index, source.document_index))  # type: ignore[call-overload]
        if not (isinstance(document, BlockDocument) and document.is_cited):
            continue
        start, end = source.start_char_index or 0, source.end_char_index or len(document.text)
        span = {"start_char_index": start, "end_char_index": end}
        if document.location_type != "char_location":
            first, last = bisect_right(document.offsets, start) - 1, bisect_left(document.offsets, end)
            span, start, end = (
                {"start_block_index": first, "end_block_index": last},
                document.offsets[first],
                document.offsets[last] - 1,
            )
        names: Block = {"document_index": document.number, "document_title": document.title}
        if document.location_type == "search_result_location":
            names = {"search_result_index": document.number, "source": document.source or "", "title": document.title}
        yield {"type": document.location_type, "cited_text": document.text[start:end]} | names | span

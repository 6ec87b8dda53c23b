"""Haystack."""

from dataclasses import replace
from typing import Any

from haystack import Document, component
from haystack.dataclasses import ChatMessage

from ctx_engine.integrations import common


def attach_documents(message: ChatMessage, documents: list[Document], *, attributes: bool = False) -> ChatMessage:
    """Returns a copy of a user or tool message with `documents`, which `chat_body` sends."""
    fields, converted = message.to_dict(), common.build_documents(_build_rows(documents), attributes)
    return ChatMessage.from_dict(fields | {"meta": message.meta | {"documents": converted}})


def chat_body(messages: list[ChatMessage], **ctx: Any) -> dict[str, Any]:
    """The `extra_body` in an `OpenAIChatGenerator`'s `generation_kwargs`. That would drop the messages' documents."""
    converted = [message.to_openai_dict_format() | common.get_documents_field(message.meta) for message in messages]
    return common.build_extra_body(ctx, messages=converted)


@component
class CtxEngineDocuments:
    """Connect `generation_kwargs` to an `OpenAIChatGenerator` on a ctx-engine server."""

    def __init__(self, ctx: dict[str, Any] | None = None, attributes: bool = False) -> None:
        self.ctx, self.attributes = ctx, attributes

    @component.output_types(generation_kwargs=dict[str, Any])
    def run(self, documents: list[Document]) -> dict[str, Any]:
        converted = common.build_documents(_build_rows(documents), self.attributes)
        return {"generation_kwargs": {"extra_body": common.build_extra_body(self.ctx, documents=converted)}}


@component
class CtxEngineRanker:
    """Orders and compresses documents for a prompt builder."""

    def __init__(self, ctx: dict[str, Any] | None = None) -> None:
        self.ctx = ctx

    @component.output_types(documents=list[Document])
    def run(self, documents: list[Document], query: str = "") -> dict[str, Any]:
        ordered = common.order_documents(_build_rows(documents), query, self.ctx)
        return {"documents": [replace(documents[index], content=text) for index, text in ordered]}


def _build_rows(documents: list[Document]) -> list[common.Row]:
    return [common.Row(document.id, document.content, document.meta, document.score) for document in documents]

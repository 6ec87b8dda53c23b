"""LangChain."""

from collections.abc import Sequence
from typing import Any

from langchain_core.documents import BaseDocumentCompressor, Document
from langchain_core.messages import BaseMessage, convert_to_openai_messages

from ctx_engine.integrations import common


def extra_body(documents: Sequence[Document], *, attributes: bool = False, **ctx: Any) -> dict[str, Any]:
    """For `ChatOpenAI.invoke(question, extra_body=...)`, against a ctx-engine server."""
    return common.build_extra_body(ctx, documents=common.build_documents(_build_rows(documents), attributes))


def attach_documents(message: BaseMessage, documents: Sequence[Document], *, attributes: bool = False) -> BaseMessage:
    """Returns a copy of a human or tool message with `documents`, which `chat_body` sends."""
    converted = common.build_documents(_build_rows(documents), attributes)
    return message.model_copy(update={"additional_kwargs": message.additional_kwargs | {"documents": converted}})


def chat_body(messages: Sequence[BaseMessage], *, attributes: bool = False, **ctx: Any) -> dict[str, Any]:
    """For `ChatOpenAI.invoke(messages, extra_body=...)`, which would drop the messages' documents.

    A retriever tool's `artifact` replaces its message's content, which holds the same text pasted.
    """
    converted = []
    for message in messages:
        fields, artifact = common.get_documents_field(message.additional_kwargs), getattr(message, "artifact", None)
        if (
            not fields
            and isinstance(artifact, list)
            and artifact
            and all(isinstance(item, Document) for item in artifact)
        ):
            fields = {"content": "", "documents": common.build_documents(_build_rows(artifact), attributes)}
        *leading, last = convert_to_openai_messages([message])
        converted += [*leading, last | fields]
    return common.build_extra_body(ctx, messages=converted)


class CtxEngineCompressor(BaseDocumentCompressor):
    """Orders and compresses documents for a chain that writes them into its own prompt."""

    ctx: dict[str, Any] | None = None

    def compress_documents(self, documents: Sequence[Document], query: str, callbacks: object = None) -> list[Document]:
        ordered = common.order_documents(_build_rows(documents), query, self.ctx)
        return [documents[index].model_copy(update={"page_content": text}) for index, text in ordered]


def _build_rows(documents: Sequence[Document]) -> list[common.Row]:
    return [common.Row(document.id, document.page_content, document.metadata) for document in documents]

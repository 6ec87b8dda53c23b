"""LlamaIndex."""

from collections.abc import Sequence
from typing import Any

from llama_index.core.llms import ChatMessage
from llama_index.core.postprocessor.types import BaseNodePostprocessor
from llama_index.core.schema import NodeWithScore, QueryBundle

from ctx_engine.integrations import common


def extra_body(nodes: Sequence[NodeWithScore], *, attributes: bool = False, **ctx: Any) -> dict[str, Any]:
    """For `OpenAILike.chat(messages, extra_body=...)`, against a ctx-engine server."""
    return common.build_extra_body(ctx, documents=common.build_documents(_build_rows(nodes), attributes))


def attach_documents(message: ChatMessage, nodes: Sequence[NodeWithScore], *, attributes: bool = False) -> ChatMessage:
    """Returns a copy of a user or tool message with `nodes` as its documents. `chat_body` sends them."""
    documents = common.build_documents(_build_rows(nodes), attributes)
    return message.model_copy(update={"additional_kwargs": message.additional_kwargs | {"documents": documents}})


def chat_body(messages: Sequence[ChatMessage], **ctx: Any) -> dict[str, Any]:
    """For `OpenAILike.chat(messages, extra_body=...)`, which would drop the messages' documents."""
    from llama_index.llms.openai.utils import to_openai_message_dict  # installed with OpenAILike

    converted = [
        to_openai_message_dict(message) | common.get_documents_field(message.additional_kwargs) for message in messages
    ]
    return common.build_extra_body(ctx, messages=converted)


class CtxEnginePostprocessor(BaseNodePostprocessor):
    """Orders and compresses nodes for a query engine that writes them into its own prompt."""

    ctx: dict[str, Any] | None = None

    def _postprocess_nodes(
        self, nodes: list[NodeWithScore], query_bundle: QueryBundle | None = None
    ) -> list[NodeWithScore]:
        results, question = [], query_bundle.query_str if query_bundle else ""
        for index, text in common.order_documents(_build_rows(nodes), question, self.ctx):
            node = nodes[index].node.model_copy()  # the index keeps the original
            node.set_content(text)
            results.append(NodeWithScore(node=node, score=nodes[index].score))
        return results


def _build_rows(nodes: Sequence[NodeWithScore]) -> list[common.Row]:
    rows = ((node, node.node.excluded_llm_metadata_keys) for node in nodes)
    return [
        common.Row(n.node_id, n.get_content(), {k: v for k, v in n.metadata.items() if k not in skip}, n.score)
        for n, skip in rows
    ]

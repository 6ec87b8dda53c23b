"""What vLLM's request types do with `documents`: pass it to us, or reject it."""

from typing import Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BaseModel, Field
from pydantic.fields import FieldInfo
from vllm.entrypoints.anthropic import protocol as anthropic
from vllm.entrypoints.openai.chat_completion.protocol import BatchChatCompletionRequest, ChatCompletionRequest
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest
from vllm.entrypoints.serve.tokenize.protocol import TokenizeChatRequest
from vllm.exceptions import VLLMValidationError

from ctx_engine.integrations.anthropic import BLOCK_TYPES
from ctx_engine.vllm.compat.patching import Untyped

WRONG_ROUTE = "documents: this route would ignore them; send them to /v1/chat/completions"


def _reject_documents(documents: object) -> None:
    if documents:
        raise VLLMValidationError(WRONG_ROUTE, parameter="documents")


def _reject_message_documents(conversations: list[list[Untyped]]) -> object:
    _reject_documents([m for messages in conversations for m in messages if isinstance(m, dict) and m.get("documents")])
    return conversations


def _set_optional_fields(model: type[BaseModel], **annotations: Untyped) -> None:
    for name, annotation in annotations.items():
        model.model_fields[name] = FieldInfo.from_annotated_attribute(annotation, None)
    model.model_rebuild(force=True)


def patch_request_types() -> None:
    # The original type takes only strings. We validate the field ourselves, and answer with its name.
    for request_type in (ChatCompletionRequest, TokenizeChatRequest, ResponsesRequest):
        _set_optional_fields(request_type, documents=Any)
    BatchChatCompletionRequest.model_fields["messages"].metadata.append(AfterValidator(_reject_message_documents))
    for request_type in (BatchChatCompletionRequest, CompletionRequest):
        _set_optional_fields(
            request_type, documents=Annotated[Any, AfterValidator(_reject_documents), Field(exclude=True)]
        )

    # Anthropic's types ignore unknown fields. Each is rebuilt after those that it contains.
    block_type = anthropic.AnthropicContentBlock.model_fields["type"]
    block_type.annotation = Literal[(*get_args(block_type.annotation), *BLOCK_TYPES)]
    _set_optional_fields(
        anthropic.AnthropicContentBlock, source=dict | str | None, title=Any, context=Any, citations=Any
    )
    for model in (
        anthropic.AnthropicMessage,
        anthropic.AnthropicMessagesRequest,
        anthropic.AnthropicCountTokensRequest,
    ):
        _set_optional_fields(model, documents=Any, document=Any, ctx=Any)
    _set_optional_fields(anthropic.AnthropicMessagesResponse, ctx=Any)

"""Gives Anthropic's /v1/messages document blocks, `documents`, `ctx` and citations. vLLM serves it as a chat."""

import functools
import json
from collections.abc import AsyncIterator
from itertools import islice

from vllm.entrypoints.anthropic.protocol import AnthropicMessage, AnthropicMessagesRequest
from vllm.entrypoints.anthropic.serving import AnthropicServingMessages as Handler
from vllm.entrypoints.anthropic.serving import wrap_data_with_event
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest, ChatCompletionResponse
from vllm.exceptions import VLLMValidationError

from ctx_engine.integrations.anthropic import BLOCK_TYPES, BlockExtractor, convert_citations
from ctx_engine.request.errors import InputError
from ctx_engine.request.settings import Settings
from ctx_engine.vllm.api.rendering import convert_input_errors
from ctx_engine.vllm.api.request_context import RequestContext, get_context
from ctx_engine.vllm.compat.patching import Original, Untyped, patch_method


@functools.cache
def patch_messages_handler() -> None:
    default_cites = Settings.from_environment().cites
    patch_method(Handler, "to_chat_completion_request", functools.partial(_convert_request, default_cites))
    patch_method(Handler, "create_messages", _return_errors)
    patch_method(Handler, "count_tokens", _return_errors)
    patch_method(Handler, "chat_completion_full_generator", _build_chat_reply)
    patch_method(Handler, "messages_full_converter", _convert_reply)
    patch_method(Handler, "chat_completion_stream_generator", _build_stream)


async def _return_errors(original: Original, handler: Handler, *args: Untyped, **kwargs: Untyped) -> object:
    """The route logs an exception as a crash."""
    try:
        return await original(handler, *args, **kwargs)
    except VLLMValidationError as error:
        return handler.create_error_response(error)


def _has_our_fields(message: AnthropicMessage) -> bool:
    blocks = [] if isinstance(message.content, str) else message.content
    nested = (item for block in blocks if isinstance(block.content, list) for item in block.content)
    types = (*(block.type for block in blocks), *(item.get("type") for item in nested))
    return bool(message.documents or message.document or message.ctx is not None) or any(
        t in BLOCK_TYPES for t in types
    )


def _convert_request(
    default_cites: bool, original: Original, request: AnthropicMessagesRequest, **kwargs: Untyped
) -> ChatCompletionRequest:
    extractor, messages = BlockExtractor(), list(request.messages)
    with convert_input_errors():
        if isinstance(request.system, list) and any(block.type in BLOCK_TYPES for block in request.system):
            raise InputError("system", "document blocks belong in a user message or its tool results")
        for index, message in enumerate(messages):
            blocks = [] if isinstance(message.content, str) else message.content
            if any(block.type == "image" and isinstance(block.source, str) for block in blocks):
                raise InputError(f"messages[{index}].content", "an image's `source` must be an object")
            if _has_our_fields(message):
                content = extractor.replace_blocks(message.model_dump(exclude_none=True), index)
                messages[index] = AnthropicMessage(role=message.role, content=content)
    chat = original(request.model_copy(update={"messages": messages}), **kwargs)
    if any(new is not old for new, old in zip(messages, request.messages, strict=True)):
        chat.messages = [*map(extractor.restore_documents, chat.messages)]
    ctx = request.ctx
    if extractor.has_citations and not default_cites and isinstance(ctx, dict | None):
        ctx = (ctx or {}) | {"layout": (ctx or {}).get("layout") or "provenance"}
    chat.documents = request.documents
    chat.model_extra.update(ctx=ctx, document=request.document)
    return chat


async def _build_chat_reply(
    original: Original, handler: Handler, request: ChatCompletionRequest, *args: Untyped, **kwargs: Untyped
) -> object:
    reply = await original(handler, request, *args, **kwargs)
    if isinstance(reply, ChatCompletionResponse):
        reply.model_extra["context"] = get_context(request)
    return reply


def _convert_reply(original: Original, handler: Handler, reply: ChatCompletionResponse) -> object:
    result = original(handler, reply)
    if context := reply.model_extra.get("context"):
        result.ctx = _build_final_ctx(context)
        for block in (block for block in result.content if block.type == "text"):
            block.citations = [*convert_citations(context.answers[0], context.spec)] or None
    return result


def _build_final_ctx(context: RequestContext) -> dict[str, object]:
    assert context.spec
    answer = context.answers[0]
    return context.reply_ctx | (answer.fields if answer.citations or context.spec.options.cites else {})


def _build_stream(
    original: Original, handler: Handler, request: ChatCompletionRequest, *args: Untyped, **kwargs: Untyped
) -> object:
    events, context = original(handler, request, *args, **kwargs), get_context(request)
    return _annotate_events(context, events) if context else events


async def _annotate_events(context: RequestContext, events: AsyncIterator[str]) -> AsyncIterator[str]:
    """vLLM has serialized the events. A text block gains the citations that are new when it ends."""
    is_text, num_sent = False, 0
    async for event in events:
        name, _, data = event.removeprefix("event: ").partition("\ndata: ")
        if name == "content_block_start":
            is_text = json.loads(data)["content_block"]["type"] == "text"
        elif name == "content_block_stop" and is_text and context.spec:
            for citation in islice(
                convert_citations(context.get_parser(0).build_answer(), context.spec), num_sent, None
            ):
                delta = {"type": "content_block_delta", "delta": {"type": "citations_delta", "citation": citation}}
                yield wrap_data_with_event(json.dumps(json.loads(data) | delta), "content_block_delta")
                num_sent += 1
        elif name == "message_start":
            fields = json.loads(data)
            fields["message"]["ctx"] = context.reply_ctx
            event = wrap_data_with_event(json.dumps(fields), name)
        elif name == "message_delta" and context.answers:
            event = wrap_data_with_event(json.dumps(json.loads(data) | {"ctx": _build_final_ctx(context)}), name)
        yield event

"""Gives /v1/responses `documents` and `ctx`: at the top level, on user messages and on tool outputs."""

import functools
from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from typing import Any

from openai.types.responses import ResponseTextDeltaEvent
from openai.types.responses.response_output_text import AnnotationFileCitation
from vllm import RequestOutput
from vllm.entrypoints.openai.responses import utils
from vllm.entrypoints.openai.responses.protocol import ResponsesRequest, ResponsesResponse
from vllm.entrypoints.openai.responses.serving import OpenAIServingResponses as Handler
from vllm.renderers.online_renderer import OnlineRenderer

from ctx_engine.citations.answers import Answer
from ctx_engine.request.attachments import Attachment, get_attachments, validate_message_fields
from ctx_engine.request.errors import InputError
from ctx_engine.request.messages import Message
from ctx_engine.vllm.api import rendering
from ctx_engine.vllm.api.frontend import get_frontend
from ctx_engine.vllm.api.request_context import RequestContext, get_context
from ctx_engine.vllm.compat.patching import Original, Untyped, patch_method


@functools.cache
def patch_responses_handler() -> None:
    patch_method(Handler, "_create_responses", _create_response)
    patch_method(OnlineRenderer, "render_responses", _render_response)
    patch_method(utils, "_construct_message_from_response_item", _convert_item)
    patch_method(OnlineRenderer, "preprocess_chat", _render_messages)
    patch_method(ResponsesRequest, "to_sampling_params", _build_sampling_params)
    patch_method(Handler, "responses_full_generator", _build_response)
    patch_method(Handler, "responses_stream_generator", _build_stream)


def _get_item_fields(item: Untyped) -> dict[str, Any]:
    return item if isinstance(item, dict) else item.model_extra or {}


def _attach_documents(request: ResponsesRequest, stored_messages: Sequence[Message] | None) -> bool:
    """Marks each input item's documents with its index. Returns whether the conversation has any."""
    is_found = rendering.has_documents(request, stored_messages)
    for index, item in enumerate([] if isinstance(request.input, str) else request.input):
        fields = _get_item_fields(item)
        is_output = str(fields.get("type") or getattr(item, "type", "")).endswith("_call_output")
        if validate_message_fields(fields | {"role": "tool"} if is_output else fields, f"input[{index}]"):
            fields["documents"], is_found = get_attachments(fields, index, "input"), True
    return is_found


async def _create_response(original: Original, handler: Handler, request: ResponsesRequest, *args: Untyped) -> object:
    with rendering.convert_input_errors():
        if not _attach_documents(request, handler.msg_store.get(request.previous_response_id)):
            return await original(handler, request, *args)
    *earlier, response = await rendering.run_attempts(request, lambda attempt: original(handler, attempt, *args))
    for usage in (attempt.usage for attempt in earlier):
        for name in ("input_tokens", "output_tokens", "total_tokens"):
            setattr(response.usage, name, getattr(response.usage, name) + getattr(usage, name))
        response.usage.input_tokens_details.cached_tokens += usage.input_tokens_details.cached_tokens
    return response


def _render_response(
    original: Original, online: OnlineRenderer, request: ResponsesRequest, **kwargs: Untyped
) -> object:
    stored = kwargs.get("previous_messages")
    with rendering.convert_input_errors():
        if (is_found := _attach_documents(request, stored)) and online.use_harmony:
            raise InputError("documents", "with a gpt-oss model, send them to /v1/chat/completions or /v1/messages")
    if is_found and stored:  # no index of this request's `input` names these, so they count back from its start
        kwargs["previous_messages"] = [_renumber_message(m, index - len(stored)) for index, m in enumerate(stored)]
    return original(online, request, **kwargs)


def _renumber_message(message: Message, index: int) -> Message:
    attachments: list[Attachment] = [replace(row, message_index=index) for row in get_attachments(message, index)]
    return message | {"documents": attachments} if attachments else message


def _convert_item(original: Original, item: Untyped, *args: Untyped, **kwargs: Untyped) -> Message | None:
    message, documents = original(item, *args, **kwargs), _get_item_fields(item).get("documents")
    return message | {"documents": documents} if message and documents is not None else message


def _render_messages(
    original: Original, online: OnlineRenderer, request: Untyped, messages: list[Message], **kwargs: Untyped
) -> object:
    """`messages` keep their documents, since vLLM stores them for `previous_response_id`."""
    if isinstance(request, ResponsesRequest) and rendering.has_documents(request, messages):
        return rendering.render_request(
            get_frontend(online.renderer),
            request,
            rendering.get_request_fields(request, messages),
            lambda rendered: original(online, request, rendered, **kwargs),
        )
    return original(online, request, messages, **kwargs)


def _build_sampling_params(original: Original, request: ResponsesRequest, *args: Untyped, **kwargs: Untyped) -> object:
    rendering.reject_reserved_keys(request)
    params = original(request, *args, **kwargs)
    if (context := get_context(request)) and context.submission:
        params.extra_args = (params.extra_args or {}) | context.submission.extra_args
    return rendering.add_detection_args(request, params)


def _observe_outputs(context: RequestContext, conversation: Untyped) -> None:
    def append_output(original: Original, output: RequestOutput) -> None:
        if context.observe_output(output):
            context.record_prompt()
        original(output)

    patch_method(conversation, "append_output", append_output)


async def _build_response(
    original: Original, handler: Handler, request: ResponsesRequest, *args: Untyped, **kwargs: Untyped
) -> object:
    """Also ends a stream, whose items are parsed already."""
    if (context := get_context(request)) and not request.stream:
        _observe_outputs(context, args[2])
    response = await original(handler, request, *args, **kwargs)
    if context and isinstance(response, ResponsesResponse):
        response.ctx, calls_tools = context.reply_ctx, any(item.type.endswith("_call") for item in response.output)
        for item in response.output:
            for part in item.content[:1] if item.type == "message" else ():
                if not request.stream:
                    context.get_parser(item.id).feed(part.text, final=True)
                part.model_extra.update(context.finish_answer(item.id, calls_tools))
                _annotate_part(part, context.answers[-1])
    return response


def _annotate_part(part: Untyped, answer: Answer) -> None:
    """Gives `part` the final text, and OpenAI's annotation for each valid citation."""
    part.text, part.annotations = (
        answer.text,
        [
            AnnotationFileCitation(type="file_citation", file_id=source.name, filename=source.name, index=citation.end)
            for citation in answer.citations
            for source in citation.sources
            if not source.problem
        ],
    )


def _build_stream(
    original: Original, handler: Handler, request: ResponsesRequest, *args: Untyped, **kwargs: Untyped
) -> object:
    events = original(handler, request, *args, **kwargs)
    if (context := get_context(request)) is None:
        return events
    _observe_outputs(context, args[2])
    return _annotate_events(context, events)


async def _annotate_events(context: RequestContext, events: AsyncIterator[Untyped]) -> AsyncIterator[object]:
    num_inserted = 0
    async for event in events:
        if event.type == "response.output_text.delta":
            event.delta = context.get_parser(event.item_id).feed(event.delta)
        elif event.type == "response.output_text.done":
            parser = context.get_parser(event.item_id)
            if delta := parser.feed("", final=True):
                fields = event.model_dump(exclude={"type", "text"})
                fields["sequence_number"] += num_inserted
                yield ResponseTextDeltaEvent(type="response.output_text.delta", delta=delta, **fields)
                num_inserted += 1
            event.text = parser.build_answer().text
        elif event.type == "response.content_part.done" and event.item_id in context.parsers:
            _annotate_part(event.part, context.parsers[event.item_id].build_answer())  # its item shares the part
        event.sequence_number += num_inserted
        yield event

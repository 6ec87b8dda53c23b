"""Gives vLLM's chat handler `documents` and `ctx`. Patching the handler, not a route, also covers run-batch."""

import functools
import itertools
from collections.abc import Iterator

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest as ChatRequest
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.completion.protocol import CompletionRequest
from vllm.entrypoints.serve.engine.protocol import ErrorResponse, PromptTokenUsageInfo
from vllm.entrypoints.serve.tokenize.serving import ServingTokenization
from vllm.exceptions import VLLMValidationError
from vllm.renderers.online_renderer import OnlineRenderer

from ctx_engine.integrations import open_webui
from ctx_engine.request.messages import Message
from ctx_engine.vllm.api import metrics, rendering, routes
from ctx_engine.vllm.api.detection import DetectionContext
from ctx_engine.vllm.api.frontend import get_frontend
from ctx_engine.vllm.api.request_context import RequestContext, get_context
from ctx_engine.vllm.compat.patching import Original, Untyped, patch_method
from ctx_engine.vllm.compat.streams import edit_chunks, patch_chat_stream

type Handler = OpenAIServingChat


@functools.cache
def patch_chat_handler() -> None:
    patch_method(OpenAIServingChat, "__init__", _initialize_handler)
    patch_method(OpenAIServingChat, "create_chat_completion", _create_completion)
    patch_method(OnlineRenderer, "render_chat", _render_chat)
    patch_method(OpenAIServingChat, "chat_completion_full_generator", _build_reply)
    patch_chat_stream(_build_stream)
    patch_method(ServingTokenization, "create_tokenize", _tokenize_chat)
    patch_method(CompletionRequest, "to_sampling_params", _build_sampling_params)
    patch_method(ChatRequest, "to_sampling_params", _build_chat_params)


def _initialize_handler(original: Original, handler: Handler, *args: Untyped, **kwargs: Untyped) -> None:
    original(handler, *args, **kwargs)
    if handler.renderer.tokenizer is not None and not hasattr(handler.renderer, "ctx_frontend"):
        get_frontend(handler.renderer).warm_up()


def _build_sampling_params(original: Original, request: CompletionRequest, *args: Untyped, **kwargs: Untyped) -> object:
    rendering.reject_reserved_keys(request)
    return rendering.add_detection_args(request, original(request, *args, **kwargs))


def _build_chat_params(original: Original, request: ChatRequest, *args: Untyped, **kwargs: Untyped) -> object:
    return rendering.add_detection_args(request, original(request, *args, **kwargs))


def _get_observer(request: ChatRequest) -> RequestContext | DetectionContext | None:
    return get_context(request) or (DetectionContext() if rendering.get_settings().detect_documents else None)


def _has_documents(request: ChatRequest) -> bool:
    with rendering.convert_input_errors():
        return rendering.has_documents(request, getattr(request, "messages", None))


async def _create_completion(
    original: Original, handler: Handler, request: ChatRequest, *args: Untyped, **kwargs: Untyped
) -> object:
    rendering.reject_reserved_keys(request)
    is_found, question, frontend = _has_documents(request), "", getattr(handler.renderer, "ctx_frontend", None)
    if not is_found and type(handler) is OpenAIServingChat and frontend and frontend.settings.open_webui:
        if sources := open_webui.extract_sources(request.messages, frontend.settings):
            is_found, question = True, sources.question
            request.messages, request.documents = sources.messages, sources.documents
        elif open_webui.has_sources(request.messages):
            metrics.FALLBACKS.labels("inline_sources").inc()
    if not is_found:
        # Cohere's route passes documents to the chat template, and only Cohere's own templates read them.
        is_cohere = type(handler).__name__.startswith("Cohere") and (request.chat_template_kwargs or {}).get(
            "documents"
        )
        if is_cohere and not handler.model_config.hf_config.model_type.startswith("cohere"):
            # Returned, since that route logs an exception as a crash.
            return handler.create_error_response(VLLMValidationError(routes.WRONG_ROUTE, parameter="documents"))
        return await original(handler, request, *args, **kwargs)

    *earlier, reply = await rendering.run_attempts(
        request, lambda attempt: original(handler, attempt, *args, **kwargs), question
    )
    for usage in (attempt.usage for attempt in earlier):
        for name in ("prompt_tokens", "completion_tokens", "total_tokens"):
            setattr(reply.usage, name, getattr(reply.usage, name) + getattr(usage, name))
        reply.usage.prompt_tokens_details.cached_tokens += usage.prompt_tokens_details.cached_tokens
    return reply


async def _render_chat(original: Original, online: OnlineRenderer, request: ChatRequest, **kwargs: Untyped) -> object:
    if not _has_documents(request):
        return await original(online, request, **kwargs)

    def render_messages(messages: list[Message]) -> Untyped:
        request.messages, request.documents = messages, None  # or a template that knows the field would print it
        return original(online, request, **kwargs)

    fields = rendering.get_request_fields(request, request.messages)
    result = await rendering.render_request(get_frontend(online.renderer), request, fields, render_messages)
    if (context := get_context(request)) and context.submission:
        request.vllm_xargs = (request.vllm_xargs or {}) | context.submission.extra_args
    return result


async def _tokenize_chat(
    original: Original, handler: ServingTokenization, request: ChatRequest, *args: Untyped, **kwargs: Untyped
) -> object:
    """Tokenizes the prompt as `pack` lays it out."""
    if _has_documents(request):
        fields = rendering.get_request_fields(request, getattr(request, "messages", None))
        with rendering.convert_input_errors():
            spec = await rendering.build_spec(get_frontend(handler.renderer), request, fields)
        request.messages, request.documents = spec.render(spec.get_orders()), None
    return await original(handler, request, *args, **kwargs)


async def _build_reply(
    original: Original, handler: Handler, request: ChatRequest, outputs: Untyped, *args: Untyped, **kwargs: Untyped
) -> object:
    context = _get_observer(request)
    reply = await original(handler, request, context.observe_outputs(outputs) if context else outputs, *args, **kwargs)
    if context and not isinstance(reply, ErrorResponse):
        _annotate_reply(context, reply)
        for choice in reply.choices:
            _add_citations(context, choice, choice.message)
    return reply


def _build_stream(
    original: Original, handler: Handler, request: ChatRequest, outputs: Untyped, *args: Untyped, **kwargs: Untyped
) -> object:
    if (context := _get_observer(request)) is None:
        return original(handler, request, outputs, *args, **kwargs)
    chunks = original(handler, request, context.observe_outputs(outputs), *args, **kwargs)
    return edit_chunks(chunks, functools.partial(_annotate_chunk, context, itertools.count()))


def _annotate_chunk(context: RequestContext | DetectionContext, indices: Iterator[int], chunk: Untyped) -> None:
    if next(indices) == 0 or chunk.usage is not None:
        _annotate_reply(context, chunk)
    for choice in chunk.choices:
        _add_citations(context, choice, choice.delta)


def _annotate_reply(context: RequestContext | DetectionContext, reply: Untyped) -> None:
    reply.ctx = context.reply_ctx
    if reply.usage is not None and reply.usage.prompt_tokens_details is None:
        reply.usage.prompt_tokens_details = PromptTokenUsageInfo(cached_tokens=context.output.num_cached_tokens)


def _add_citations(context: RequestContext | DetectionContext, choice: Untyped, message: Untyped) -> None:
    """Rewrites a message, or a stream's delta. The one that ends a choice gains its citations."""
    if isinstance(context, DetectionContext):
        return
    is_final = choice.finish_reason is not None
    if (text := context.get_parser(choice.index).feed(message.content or "", is_final)) or message.content:
        message.content = text
    if is_final:
        fields = context.finish_answer(choice.index, choice.finish_reason == "tool_calls" or bool(message.tool_calls))
        message.model_extra.update(fields)
        message.model_fields_set.update(fields)

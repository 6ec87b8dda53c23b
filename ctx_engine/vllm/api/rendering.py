"""What the server's routes share: rendering a request with documents, and its attempts."""

import asyncio
import functools
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

from vllm.entrypoints.serve.engine.protocol import ErrorResponse
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import SamplingParams, StructuredOutputsParams

from ctx_engine.citations.grammar import build_answer_pattern
from ctx_engine.citations.retries import RetryLoop
from ctx_engine.prompt.spec import PromptSpec
from ctx_engine.protocol import PEER_KEY
from ctx_engine.request import attachments
from ctx_engine.request.attachments import reject_truncation
from ctx_engine.request.errors import InputError
from ctx_engine.request.messages import Message
from ctx_engine.request.settings import Settings
from ctx_engine.reuse.registry import resolve_options, uses_scorer
from ctx_engine.vllm.api import metrics
from ctx_engine.vllm.api.detection import build_extra_args
from ctx_engine.vllm.api.frontend import Frontend
from ctx_engine.vllm.api.request_context import RequestContext, get_context, get_output_format
from ctx_engine.vllm.api.submission import render_submission
from ctx_engine.vllm.compat.patching import Untyped

get_settings = functools.cache(Settings.from_environment)  # of the server, for code that vLLM gives no handler


@contextmanager
def convert_input_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise VLLMValidationError(str(error), parameter=error.field) from None


def reject_reserved_keys(request: Untyped) -> None:
    if any(key == "ctx" or key.startswith("ctx_") for key in request.vllm_xargs or ()):
        message = "vllm_xargs: keys that start with `ctx_` are reserved; options go in `ctx`"
        raise VLLMValidationError(message, parameter="vllm_xargs")


def add_detection_args(request: Untyped, params: SamplingParams) -> SamplingParams:
    """For a request without documents, on any route."""
    with convert_input_errors():
        if get_context(request) is None and (args := build_extra_args(get_settings(), request.model_extra.get("ctx"))):
            params.extra_args = (params.extra_args or {}) | args
    return params


def has_documents(request: Untyped, messages: object) -> bool:
    context = get_context(request)
    ctx = context.ctx if context else request.model_extra.get("ctx")
    return attachments.has_documents(get_request_fields(request, messages) | {"ctx": ctx}, get_settings().cites)


def get_request_fields(request: Untyped, messages: object) -> dict[str, Any]:
    """Returns what the pipeline reads of one of vLLM's requests."""
    fields = {name: getattr(request, name, None) for name in ("documents", "model", "cache_salt")}
    return fields | {"messages": messages, "document": request.model_extra.get("document")}


async def run_attempts(
    request: Untyped, create_reply: Callable[[Untyped], Awaitable[Untyped]], question: str = ""
) -> list[Untyped]:
    """Returns the reply of each attempt that `ctx.retries` makes."""
    loop = RetryLoop[Untyped]()
    while loop.is_pending:
        with loop.start_attempt(VLLMValidationError):
            attempt = request.model_copy()
            context = attempt.model_extra["ctx"] = RequestContext(request, question, loop.next_spec)
            reply = await create_reply(attempt)
            if not (loop.replies and isinstance(reply, ErrorResponse)):
                loop.record_reply(reply, context.spec, context.answers)
    return loop.replies


async def build_spec(frontend: Frontend, request: Untyped, fields: dict[str, Any]) -> PromptSpec:
    context = get_context(request)
    options = resolve_options(frontend.settings, context.ctx if context else request.model_extra.get("ctx"))
    reject_truncation(getattr(request, "truncate_prompt_tokens", None))
    if context and options.retries:
        values = {
            "stream": request.stream,
            "n": _count_samples(request),
            "background": getattr(request, "background", 0),
        }
        if values["stream"] or values["n"] > 1 or values["background"]:
            got = ", ".join(f"{name}={value}" for name, value in values.items() if value)
            raise InputError("ctx.retries", f"requires stream=false, n=1 and background=false; got {got}")
    start = time.perf_counter()
    # In a thread, since new documents take long enough to stall other requests' streams.
    spec = await asyncio.get_running_loop().run_in_executor(
        frontend.get_executor(options),
        frontend.pipeline.build_spec,
        fields,
        options,
        context.question if context else "",
    )
    if uses_scorer(options):
        metrics.SCORING.observe(time.perf_counter() - start)
    return spec


async def render_request(
    frontend: Frontend, request: Untyped, fields: dict[str, Any], render: Callable[[list[Message]], Awaitable[Untyped]]
) -> Untyped:
    """`render` is vLLM's own step, which returns the conversation and its engine inputs, or an error."""
    context = get_context(request)
    if context and context.submission:  # a later round of a built-in tool, whose sampling parameters are fixed
        context = None
    if PEER_KEY in (request.kv_transfer_params or ()):  # the engine arrives at the same tokens, and reports their order
        request.kv_transfer_params.pop("prompt_token_ids", None)
    text_fields = "echo", "return_prompt_text", "return_token_offsets", "use_beam_search"
    requires_text = (
        context is None  # also a route that only renders: its tokens leave this server
        or any(getattr(request, name, None) for name in text_fields)
        or getattr(request, "prompt_logprobs", None) is not None
        or "prompt_token_ids" in (request.kv_transfer_params or ())  # from a prefill peer; vLLM reads them only once
    )
    with convert_input_errors():
        spec = (context and context.spec) or await build_spec(frontend, request, fields)
        if spec.options.constrain and not (context is None and get_context(request)):
            pattern = build_answer_pattern(spec, get_output_format(request))
            request.structured_outputs = StructuredOutputsParams(regex=pattern)
        template_key = repr((getattr(request, "chat_template", None), request.chat_template_kwargs))
        steps = render_submission(
            frontend, spec, _count_samples(request), bool(request.tools), requires_text, template_key
        )
        try:
            result = await render(next(steps))
            while not isinstance(result, ErrorResponse):
                result = await render(steps.send(result[1][0]))
        except StopIteration as stop:
            if context:
                context.submission, context.spec = stop.value, stop.value.prompt.spec
    return result


def _count_samples(request: Untyped) -> int:
    return getattr(request, "n", None) or 1

"""Documents for vLLM's offline `LLM`."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import Any, NamedTuple

from jinja2 import TemplateError
from vllm import LLM, RequestOutput, SamplingParams
from vllm.exceptions import VLLMClientError
from vllm.inputs import EngineInput
from vllm.lora.request import LoRARequest
from vllm.sampling_params import StructuredOutputsParams

from ctx_engine.api.pipeline import run_steps
from ctx_engine.citations.answers import Answer, CitationParser
from ctx_engine.citations.grammar import build_answer_pattern
from ctx_engine.citations.retries import RetryLoop
from ctx_engine.citations.scanner import get_id_style
from ctx_engine.planning.merging import BatchPlanner
from ctx_engine.prompt.spec import PromptSpec
from ctx_engine.request.attachments import has_documents
from ctx_engine.request.errors import InputError
from ctx_engine.reuse.registry import STRATEGIES, resolve_options, uses_scorer
from ctx_engine.vllm.api import detection
from ctx_engine.vllm.api.frontend import get_frontend
from ctx_engine.vllm.api.outputs import get_engine_report
from ctx_engine.vllm.api.reply import Reply
from ctx_engine.vllm.api.submission import Submission, render_submission

type Body = Mapping[str, Any]

_FIELDS = {"model", "messages", "documents", "ctx", "cache_salt", "tools", "chat_template_kwargs"}
# What vLLM raises for malformed messages, which it does not validate offline.
_REQUEST_ERRORS = ValueError, TypeError, LookupError, AttributeError, RecursionError, TemplateError, VLLMClientError


class PreparedRequest(NamedTuple):
    prompt: EngineInput
    params: SamplingParams
    submission: Submission | None  # None without documents


def chat(
    llm: LLM,
    requests: Iterable[Body],
    sampling_params: SamplingParams | Sequence[SamplingParams] | None = None,
    *,
    lora_request: LoRARequest | Sequence[LoRARequest | None] | None = None,
    use_tqdm: bool = True,
    return_exceptions: bool = False,
) -> list[Any]:
    """`llm.chat` for request bodies. Returns a `Reply` for each, in their order.

    `sampling_params` and `lora_request` are one for all, or one for each. The first invalid request raises InputError
    before any runs. With `return_exceptions`, that error stands in place of its reply, and the others run.
    """
    if isinstance(requests, Mapping):
        raise InputError("requests", "must be a list; wrap a single request in [ ]")
    bodies = list(requests)
    all_params = llm._params_to_seq(sampling_params or llm.get_default_sampling_params(), len(bodies))
    loras = llm._lora_request_to_seq(lora_request, len(bodies))
    pending, errors = _prepare_requests(llm, bodies, all_params, loras, return_exceptions)
    loops = {index: RetryLoop[Reply]() for index in pending}
    while pending:
        indices, retries = _plan_execution(pending, loras), {}
        outputs = llm._render_and_run_requests(
            (pending[index].prompt for index in indices),
            [pending[index].params for index in indices],
            RequestOutput,
            lora_requests=[loras[index] for index in indices],
            use_tqdm=use_tqdm,
        )
        for index, output in zip(indices, outputs, strict=True):
            submission, loop = pending[index].submission, loops[index]
            reply = _build_reply(llm, submission, output, bodies[index], all_params[index])
            loop.record_reply(reply, submission.get_bound_spec(output)[0] if submission else None, reply.answers)
            if loop.is_pending:
                with loop.start_attempt(InputError):
                    retries[index] = prepare_request(llm, bodies[index], all_params[index], loop.next_spec)
        pending = retries
    return [errors.get(index) or loops[index].replies[-1] for index in range(len(bodies))]


def _prepare_requests(
    llm: LLM,
    requests: Sequence[Body],
    all_params: Sequence[SamplingParams],
    loras: Sequence[LoRARequest | None],
    return_exceptions: bool,
) -> tuple[dict[int, PreparedRequest], dict[int, InputError]]:
    """Returns the valid requests and the others' errors, by index. Scoring runs ahead, to share batches."""
    frontend, engine = get_frontend(llm.renderer), llm.llm_engine
    prepared, errors, futures = {}, dict[int, InputError](), dict[int, Future[PromptSpec]]()

    @contextmanager
    def record_error(index: int) -> Iterator[None]:
        try:
            yield
        except _REQUEST_ERRORS as error:
            field, problem = (f".{error.field}", error.problem) if isinstance(error, InputError) else ("", str(error))
            errors[index] = InputError(f"requests[{index}]{field}", problem)
            if not return_exceptions:
                raise errors[index] from error

    try:
        for index, request in enumerate(requests):
            with record_error(index):
                if not isinstance(request, Mapping):
                    raise TypeError(f"must be a dictionary; got {type(request).__name__}")
                if has_documents(request, frontend.settings.cites):
                    options = resolve_options(frontend.settings, request.get("ctx"))
                    if uses_scorer(options):
                        executor = frontend.get_executor(options)
                        futures[index] = executor.submit(frontend.pipeline.build_spec, request, options)
        for index in (index for index in range(len(requests)) if index not in errors):
            with record_error(index):
                spec = futures[index].result() if index in futures else None
                entry = prepare_request(llm, requests[index], all_params[index], spec)
                # vLLM's own checks, which would otherwise abort the whole list when it reaches this request.
                engine.input_processor.process_inputs(
                    "", entry.prompt, entry.params, engine.get_supported_tasks(), lora_request=loras[index]
                )
                prepared[index] = entry
    finally:
        for future in futures.values():
            future.cancel()
    return prepared, errors


def _plan_execution(requests: Mapping[int, PreparedRequest], loras: Sequence[LoRARequest | None]) -> list[int]:
    """Returns the indices in an order in which requests that share documents are adjacent.

    The scheduler still binds each one's documents, since it also knows what earlier calls left in the cache.
    """
    planner, planned, others = BatchPlanner(), [], []
    for index, (prompt, _, submission) in requests.items():
        if not (submission and (groups := submission.prompt.metadata.prompt.locate_groups())):
            others.append(index)
            continue
        (start, group), lora = groups[0], loras[index]
        scope = submission.prompt.token_ids[:start].tobytes(), prompt.get("cache_salt"), lora and lora.lora_name
        is_exact = STRATEGIES[submission.prompt.metadata.reuse].is_exact
        pairs = list(zip(group.digests, group.lengths, strict=True))[: 1 if group.is_fixed and is_exact else None]
        planner.add_request({hash((scope, digest)): length for digest, length in pairs})
        planned.append(index)
    return others + ([planned[index] for index, _ in planner.plan_requests()] if len(planned) > 2 else planned)


def prepare_request(llm: LLM, request: Body, params: SamplingParams, spec: PromptSpec | None = None) -> PreparedRequest:
    if unknown := sorted(request.keys() - _FIELDS):
        raise InputError(unknown[0], "is not read here; sampling options go in `sampling_params`")

    def render_messages(messages: object) -> EngineInput:
        template_kwargs = request.get("chat_template_kwargs")
        (prompt,) = llm._preprocess_chat([messages], tools=request.get("tools"), chat_template_kwargs=template_kwargs)
        return prompt | {"cache_salt": salt} if (salt := request.get("cache_salt")) else prompt

    frontend = get_frontend(llm.renderer)
    if not has_documents(request, frontend.settings.cites):
        if extra_args := detection.build_extra_args(frontend.settings, request.get("ctx")):
            params = params.clone()
            params.extra_args = (params.extra_args or {}) | extra_args
        return PreparedRequest(render_messages(request.get("messages")), params, None)
    spec, params = spec or frontend.pipeline.build_spec(request), params.clone()
    if spec.options.constrain:
        pattern = build_answer_pattern(spec, _get_output_format(request, params))
        params.structured_outputs = StructuredOutputsParams(regex=pattern)
    requires_text, template_key = params.prompt_logprobs is not None, repr(request.get("chat_template_kwargs"))
    steps = render_submission(frontend, spec, params.n, bool(request.get("tools")), requires_text, template_key)
    submission = run_steps(steps, render_messages)
    params.extra_args = (params.extra_args or {}) | submission.extra_args
    return PreparedRequest(submission.prompt.template_output, params, submission)


def _build_reply(
    llm: LLM, submission: Submission | None, output: RequestOutput, request: Body, params: SamplingParams
) -> Reply:
    if submission is None:
        ctx = detection.build_reply_ctx(output) if get_engine_report(output) else {}
        answers = [Answer(sample.text, [], []) for sample in output.outputs]
    else:
        style, ctx = get_id_style(_get_output_format(request, params)), submission.build_reply_ctx(output)
        create_parser = partial(CitationParser, submission.prompt.spec, style, attention=ctx.get("attention", ()))
        answers = [create_parser().parse(sample.text) for sample in output.outputs]
    return Reply(output, ctx, answers, llm.model_config.served_model_name)


def _get_output_format(request: Body, params: SamplingParams) -> dict[str, Any]:
    structure = params.structured_outputs and asdict(params.structured_outputs)
    return {"tools": request.get("tools"), "structured_outputs": structure}

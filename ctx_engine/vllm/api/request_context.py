"""The state of one request in vLLM's handlers, from which its reply gains `ctx` and citations."""

from collections.abc import AsyncIterator, Hashable
from functools import cached_property
from typing import Any

from vllm import RequestOutput

from ctx_engine.citations.answers import Answer, CitationParser
from ctx_engine.citations.scanner import get_id_style
from ctx_engine.prompt.spec import PromptSpec
from ctx_engine.vllm.api import metrics
from ctx_engine.vllm.api.submission import Submission
from ctx_engine.vllm.compat.patching import Untyped


def get_output_format(request: Untyped) -> dict[str, Any]:
    """Returns the fields that shape the answer, as a chat request's JSON has them."""
    names = {name for name in ("response_format", "structured_outputs", "tools") if getattr(request, name, None)}
    fields = request.model_dump(include=names, exclude_none=True, exclude_defaults=True, by_alias=True) if names else {}
    if text_format := getattr(getattr(request, "text", None), "format", None):  # of /v1/responses
        fields["response_format"] = text_format.model_dump(by_alias=True)
    return fields


class RequestContext:
    """It replaces `ctx` in the request, to travel with it. Each attempt has its own."""

    def __init__(self, request: Untyped, question: str, spec: PromptSpec | None) -> None:
        self.ctx, self.question, self.spec = request.model_extra.get("ctx"), question, spec
        self.submission: Submission | None = None
        self.output: RequestOutput = None  # the engine's first
        self.answers: list[Answer] = []
        self.parsers: dict[Hashable, CitationParser] = {}  # by choice index or output item id
        self._id_style = get_id_style(get_output_format(request))

    @cached_property
    def reply_ctx(self) -> dict[str, Any]:
        assert self.submission
        return self.submission.build_reply_ctx(self.output)

    def observe_output(self, output: RequestOutput) -> bool:
        """Returns whether it is the first."""
        if self.output is not None or self.submission is None:
            return False
        self.output, self.spec = output, self.submission.get_bound_spec(output)[0]
        return True

    def record_prompt(self) -> None:
        assert self.submission
        metrics.record_prompt(self.submission, self.output)

    async def observe_outputs(self, outputs: AsyncIterator[RequestOutput]) -> AsyncIterator[RequestOutput]:
        async for output in outputs:
            is_first = self.observe_output(output)
            yield output
            if is_first:  # after the first token has been sent
                self.record_prompt()

    def get_parser(self, key: Hashable) -> CitationParser:
        assert self.spec
        if key not in self.parsers:
            attention = self.reply_ctx.get("attention", ()) if self.output is not None else ()
            self.parsers[key] = CitationParser(self.spec, self._id_style, attention=attention)
        return self.parsers[key]

    def finish_answer(self, key: Hashable, calls_tools: bool) -> dict[str, Any]:
        """Returns the fields that the message gains."""
        assert self.spec
        self.answers.append(answer := self.get_parser(key).build_answer(calls_tools))
        metrics.record_answer(answer)
        return answer.fields if answer.citations or self.spec.options.cites else {}


def get_context(request: Untyped) -> RequestContext | None:
    return context if isinstance(context := request.model_extra.get("ctx"), RequestContext) else None

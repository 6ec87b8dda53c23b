"""Checks an answer's citations without a server."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ctx_engine.api.pipeline import get_text_pipeline
from ctx_engine.citations.answers import Answer, CitationParser
from ctx_engine.citations.scanner import get_id_style
from ctx_engine.prompt.spec import PromptSpec
from ctx_engine.prompt.tokenization import TokenizerSource
from ctx_engine.request.errors import InputError
from ctx_engine.request.messages import get_message_text
from ctx_engine.request.settings import Settings
from ctx_engine.reuse.registry import resolve_options, scores_excerpts

type Json = Mapping[str, Any]


def check_reply(
    request: Json, reply: str | Json, settings: Settings, tokenizer: TokenizerSource | None = None
) -> tuple[PromptSpec, Answer]:
    """Returns the prompt that the model read, and its checked answer."""
    text, reply_ctx = (reply, {}) if isinstance(reply, str) else _read_reply(reply)
    rows = [reply_ctx, *reply_ctx.get("messages", ())]
    if (is_reported := any("dropped" in row for row in rows)) and isinstance(ctx := request.get("ctx") or {}, dict):
        # Only the server's tokenizer could tell what fitted.
        request, settings = {**request, "ctx": ctx | {"budget": None}}, settings.model_copy(update={"budget": None})
    if scores_excerpts(resolve_options(settings, request.get("ctx"))):  # which would load a model
        request = {**request, "ctx": (request.get("ctx") or {}) | {"excerpts": 0}}
    spec = get_text_pipeline(settings, tokenizer).build_spec(request)
    if is_reported:
        dropped = {(row.get("message_index"), index) for row in rows for index in row.get("dropped", ())}
        groups = []
        for group in spec.groups:
            ranks = [rank for rank, index in enumerate(group.indices) if spec.locations[index] not in dropped]
            groups.append(
                replace(group, indices=[group.indices[r] for r in ranks], documents=[group.documents[r] for r in ranks])
            )
        spec = replace(spec, groups=groups)
    parser = CitationParser(spec, get_id_style(request), live=False, attention=reply_ctx.get("attention", ()))
    parser.feed(text, final=True)
    return spec, parser.build_answer(calls_tools=not (text or isinstance(reply, str)))


def verify(
    request: Json, answer: str | Json, settings: Settings | None = None, tokenizer: TokenizerSource | None = None
) -> Answer:
    """Checks an answer that cites the request's documents by the caller's ids or by the prompt's labels.

    `answer` is its text, or the server's whole reply, which also tells which documents `budget` dropped.
    For the text of a packed request, pass the `tokenizer` that `pack` had.
    """
    return check_reply(request, answer, settings or Settings(), tokenizer)[1]


def _read_reply(reply: Json) -> tuple[str, Json]:
    try:
        ctx = dict(reply.get("ctx") or {})
        ctx |= {name: [dict(row) for row in ctx.get(name) or ()] for name in ("messages", "attention")}
        if "choices" in reply:
            return get_message_text(reply["choices"][0]["message"]), ctx
        items = [item for item in reply.get("output", [reply]) if item.get("type", "message") == "message"]
        return "".join(get_message_text({"content": item["content"]}) for item in items), ctx
    except (LookupError, TypeError, AttributeError, ValueError):
        raise InputError("answer", "must be text, or a reply of a chat, response or message") from None

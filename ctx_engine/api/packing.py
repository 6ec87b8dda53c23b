"""Turns a request with documents into an ordinary one, for a server without ctx-engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ctx_engine.api.pipeline import get_text_pipeline
from ctx_engine.citations.grammar import build_answer_pattern
from ctx_engine.prompt.tokenization import TokenizerSource
from ctx_engine.request.attachments import has_documents, reject_truncation, strip_documents
from ctx_engine.request.errors import InputError
from ctx_engine.request.settings import Settings


@dataclass(frozen=True)
class Packed:
    request: dict[str, Any]  # for any OpenAI-compatible server
    order: list[int]  # the indices of the top-level documents, in prompt order
    dropped: list[int] = field(default_factory=list)  # by `budget`, or by `compress: question`
    kept: float = 1.0  # the share of tokens that compression kept
    messages: list[dict[str, Any]] = field(default_factory=list)  # as `ctx.messages` of a reply
    placement: str | None = None  # as `ctx.placement`
    spans: list[dict[str, Any]] = field(default_factory=list)  # as `ctx.spans`, if the request asks for them
    budget_estimated: bool = False  # `budget` counted four bytes per token, since there was no tokenizer

    @property
    def dropped_by_field(self) -> dict[str, list[int]]:
        """The indices left out of each list that lost any, by its path in the request."""
        rows = {f"messages[{row['message_index']}].documents": row.get("dropped") for row in self.messages}
        return {path: indices for path, indices in (rows | {"documents": self.dropped}).items() if indices}


def pack(
    request: Mapping[str, Any], settings: Settings | None = None, tokenizer: TokenizerSource | None = None
) -> Packed:
    """Writes a request's `documents` into its `messages`. Without a scheduler, `cache` means `stable` and `first`."""
    plain = {key: value for key, value in request.items() if key not in ("documents", "ctx")}
    if not has_documents(request, (settings or Settings()).cites):
        if not isinstance(request.get("messages"), list | tuple):
            raise InputError("messages", "must be a list")
        return Packed(plain | {"messages": strip_documents(plain["messages"])}, [])
    reject_truncation(request.get("truncate_prompt_tokens"))
    spec = get_text_pipeline(settings or Settings(), tokenizer).build_spec(request)
    orders = spec.get_orders()
    if spec.options.constrain:
        plain["structured_outputs"] = {"regex": build_answer_pattern(spec, request)}
    fields: dict[str, Any] = spec.get_reply_fields(orders) | {
        "budget_estimated": bool(spec.options.budget) and tokenizer is None
    }
    return Packed(plain | {"messages": spec.render(orders)}, **fields)

"""Finds a request's document lists: the top-level one, and those of its user and tool messages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ctx_engine.request.errors import InputError
from ctx_engine.request.messages import Message

DOCUMENT_ROLES = ("user", "tool")
_EMPTY: tuple[object, ...] = (None, [], ())


@dataclass(frozen=True)
class Attachment:
    """One unvalidated document list. A route that converts its messages puts a list of these in `documents`."""

    documents: object
    field: str = "documents"  # its path in the caller's request
    message_index: int | None = None  # in the caller's request; None for the top-level list
    part_index: int = 0  # the content part that it precedes
    first_index: int = 0  # of its first document, among those of its message


def has_documents(request: Mapping[str, Any], default_cites: bool = False) -> bool:
    """An empty list counts under a layout that cites, whose rules must hold when retrieval finds nothing.

    Raises InputError for a misplaced field, which vLLM would otherwise ignore.
    """
    if request.get("document") not in _EMPTY:
        raise InputError("document", "unknown field; send a list in `documents`")
    messages, is_found = request.get("messages"), request.get("documents") not in _EMPTY
    for index, message in enumerate(messages if isinstance(messages, list | tuple) else ()):
        is_found |= isinstance(message, Mapping) and validate_message_fields(message, f"messages[{index}]")
    if is_found:
        return True
    holders = [request, *(m for m in messages if isinstance(m, Mapping))] if isinstance(messages, list | tuple) else []
    ctx = value if isinstance(value := request.get("ctx"), Mapping) else {}
    cites = default_cites if ctx.get("layout") is None else ctx["layout"] != "compact"
    return bool(cites or ctx.get("constrain")) and any(holder.get("documents") in ([], ()) for holder in holders)


def reject_truncation(truncate_prompt_tokens: object) -> None:
    if truncate_prompt_tokens is not None:
        raise InputError("truncate_prompt_tokens", "would cut into `documents`; send fewer of them instead")


def validate_message_fields(message: Mapping[str, Any], field: str) -> bool:
    """Returns whether `message` has documents."""
    if message.get("ctx") is not None:
        raise InputError(f"{field}.ctx", "belongs at the top level of the request, beside `model`")
    if message.get("document") not in _EMPTY:
        raise InputError(f"{field}.document", "unknown field; send a list in `documents`")
    if (is_found := message.get("documents") not in _EMPTY) and message.get("role") not in DOCUMENT_ROLES:
        raise InputError(f"{field}.documents", "belongs on a user or tool message, or at the top level of the request")
    return is_found


def get_attachments(message: Mapping[str, Any], message_index: int, field: str = "messages") -> list[Attachment]:
    if (documents := message.get("documents")) in _EMPTY:
        return []
    if isinstance(documents, list) and isinstance(documents[0], Attachment):
        return documents
    return [Attachment(documents, f"{field}[{message_index}].documents", message_index)]


def list_attachments(request: Mapping[str, Any]) -> list[tuple[int | None, Attachment]]:
    """Returns each list with its index in `messages`. The top-level list is last, with None."""
    messages = request.get("messages")
    attachments: list[tuple[int | None, Attachment]] = [
        (index, attachment)
        for index, message in enumerate(messages if isinstance(messages, list | tuple) else ())
        if isinstance(message, Mapping)
        for attachment in get_attachments(message, index)
    ]
    return attachments + [(None, Attachment(request.get("documents")))] * (request.get("documents") not in _EMPTY)


def strip_documents(messages: Sequence[Message]) -> list[Message]:
    return [{key: m[key] for key in m if key != "documents"} if isinstance(m, dict) else m for m in messages]

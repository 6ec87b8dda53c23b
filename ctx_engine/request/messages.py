"""Validates and reads the `messages` field."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ctx_engine.request.errors import InputError

type Message = dict[str, Any]

_SYSTEM_ROLES = ("system", "developer")


def read_messages(raw: object) -> list[Message]:
    """Returns a shallow copy, into which documents can be inserted."""
    if not isinstance(raw, list | tuple):
        raise InputError("messages", "must be a list")
    messages = []
    for index, message in enumerate(raw):
        if not isinstance(message, Mapping):
            raise InputError(f"messages[{index}]", "must be an object")
        messages.append(dict(message))
        content = message.get("content")
        if content is None or isinstance(content, str):
            continue
        if isinstance(content, Mapping) or not isinstance(content, Iterable):
            raise InputError(f"messages[{index}].content", "must be a string or a list of parts")
        messages[-1]["content"] = list(content)
    if not get_user_turns(messages):
        raise InputError("messages", "`documents` requires a user message")
    return messages


def get_user_turns(messages: Sequence[Message]) -> list[int]:
    return [index for index, message in enumerate(messages) if message.get("role") == "user"]


def get_text_parts(message: Message) -> list[str | None]:
    """The text of each part, and None for an image or other media."""
    content = message.get("content") or []
    parts = [content] if isinstance(content, str) else content
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in parts]
    return [text if isinstance(text, str) else None for text in texts]


def replace_text(message: Message, part_index: int, text: str) -> Message:
    """Returns `message` with `text` in place of a text part, or of its content if that is no list."""
    if not isinstance(content := message.get("content"), list):
        return message | {"content": text}
    part = content[part_index] if isinstance(content[part_index], Mapping) else {"type": "text"}
    return message | {"content": [*content[:part_index], {**part, "text": text}, *content[part_index + 1 :]]}


def get_message_text(message: Message) -> str:
    return "\n".join(filter(None, get_text_parts(message)))


def get_question(messages: Sequence[Message]) -> str:
    return get_message_text(messages[get_user_turns(messages)[-1]])


def get_system_text(messages: Sequence[Message]) -> str:
    leading = messages[: get_user_turns(messages)[0]]
    return "\n\n".join(get_message_text(message) for message in leading if message.get("role") in _SYSTEM_ROLES).strip()


def split_system(messages: Sequence[Message], marker: str) -> tuple[list[Message], str]:
    """Removes the text from `marker` on from the leading system messages. Returns the messages and that text."""
    first_user = get_user_turns(messages)[0]
    kept: list[Message] = []
    moved: list[str] = []
    for message in messages[:first_user]:
        if message.get("role") not in _SYSTEM_ROLES or None in get_text_parts(message):
            kept.append(message)
        elif moved:
            moved.append(get_message_text(message))
        elif marker not in get_message_text(message):
            kept.append(message)
        else:
            fixed, _, changing = get_message_text(message).partition(marker)
            kept += [message | {"content": fixed.rstrip()}] if fixed.strip() else []
            moved.append(marker + changing)
    return [*kept, *messages[first_user:]], "".join(f"{text.strip()}\n\n" for text in moved)

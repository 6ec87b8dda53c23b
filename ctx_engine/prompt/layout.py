"""The text of documents, references and excerpts, and their insertion into a conversation.

Each text ends with a line break, where tokenizers split. So documents are tokenized once, and joined in any order.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise

from ctx_engine.prompt.escaping import escape, escape_attribute
from ctx_engine.request.documents import Document
from ctx_engine.request.messages import Message, get_text_parts, replace_text
from ctx_engine.request.options import Layout

LABEL_LENGTH, LONG_LABEL = 3, 12
LABEL_LETTERS = "bcdfghjklmnpqrstvwxz"  # no vowels, so no words
NUM_OPENING_WORDS = 8
MAX_WORD_BYTES = 8  # bounds the opening words of a script without spaces

type Control = re.Pattern[str] | None


def create_label(digest: int, length: int = LABEL_LENGTH) -> str:
    base = len(LABEL_LETTERS)
    return "".join(LABEL_LETTERS[digest // base**power % base] for power in range(length))


def render_document(document: Document, text: str, label: str, layout: Layout, control: Control) -> str:
    """`text` is the document's own, or what compression left of it."""
    closing = "\n\n" if layout == "compact" else "\n</doc>\n"
    return render_document_start(document, text, label, layout, control, len(text) + 1) + closing


def render_document_start(document: Document, text: str, label: str, layout: Layout, control: Control, end: int) -> str:
    """Renders a document up to the offset `end` of `text`."""
    attributes, body = document.get_attributes(layout), text[:end]
    if layout == "compact":
        facts = (f"page {value}" if key == "page" else value for key, value in attributes.items())
        heading = ", ".join(filter(None, (document.title, *facts)))
        return escape("\n".join(filter(None, (heading, document.context, body))), control)
    if layout == "provenance" and document.page_starts and text == document.text:  # so that it can cite the page
        bounds = pairwise([*document.page_starts, (len(text), "")])
        pages = [f"Page {label}:\n{body[start:stop].strip()}" for (start, label), (stop, _) in bounds if start < end]
        body = "\n\n".join(filter(None, [body[: document.page_starts[0][0]], *pages]))
    pairs = "".join(f' {key}="{escape_attribute(value, control)}"' for key, value in attributes.items())
    lines = "\n".join(filter(None, (document.title, document.context, body)))
    return f'<doc id="{label}"{pairs}>\n{escape(lines, control)}'


def get_opening_words(text: str, count: int = NUM_OPENING_WORDS) -> str:
    max_bytes = count * MAX_WORD_BYTES
    words = " ".join(text.lstrip()[: 2 * max_bytes].split()[:count])
    return words.encode(errors="replace")[:max_bytes].decode(errors="ignore") + "..."


def render_reference(name: str, layout: Layout, control: Control) -> str:
    """`name` is a label, or under `compact` a title or opening words."""
    return f"See above: {escape(name, control)}\n\n" if layout == "compact" else f'<doc id="{name}">See above.</doc>\n'


def render_excerpts(excerpts: Iterable[tuple[str, str]], control: Control = None) -> str:
    """From (name, text) pairs. A name may be empty."""
    pairs = [(name and f' from="{escape_attribute(name, control)}"', escape(text, control)) for name, text in excerpts]
    return "".join(f"<excerpt{attribute}>{text}</excerpt>\n" for attribute, text in pairs) + "\n" * bool(pairs)


def prepend_texts(messages: Sequence[Message], texts: Mapping[tuple[int, int], str]) -> list[Message]:
    """Inserts each text before the content part at its key, a (message index, part index) pair."""
    result = list(messages)
    for (index, part_index), text in sorted(texts.items(), reverse=True):
        message, following = result[index], [*get_text_parts(result[index]), None][part_index]
        if text and following is None and isinstance(content := message.get("content"), list):
            parts = [*content[:part_index], {"type": "text", "text": text}, *content[part_index:]]
            result[index] = message | {"content": parts}
        elif text:
            result[index] = replace_text(message, part_index, text + (following or ""))
    return result

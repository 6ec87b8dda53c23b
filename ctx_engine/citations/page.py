"""A self-contained HTML page on which a click on a citation highlights its source."""

import base64
import hashlib
import json
from collections.abc import Sequence
from pathlib import Path

from ctx_engine.citations.answers import Answer
from ctx_engine.citations.names import DocumentNames
from ctx_engine.prompt.spec import PromptSpec
from ctx_engine.request.messages import get_question

type PageEntry = tuple[str, PromptSpec, Answer]  # with its name in a log

TEMPLATE = Path(__file__).with_name("page.html")


def _describe_entry(name: str, spec: PromptSpec, answer: Answer) -> dict[str, object]:
    names, keys = DocumentNames(spec, live=False), {"title", "source", "page", "date", "text"}
    rows = [
        document.model_dump(include=keys) | location.get_fields() | {"id": names.get_name(index)}
        for index, (document, location) in enumerate(zip(spec.documents, spec.locations, strict=True))
    ]
    return {
        "name": name,
        "question": get_question(spec.messages),
        "answer": answer.text,
        "documents": rows,
    } | answer.fields


def render_page(entries: Sequence[PageEntry], summary: Sequence[str] = ()) -> str:
    """User text is embedded only as JSON. The Content Security Policy allows only the template's script."""
    data = json.dumps({"summary": "\n".join(summary), "entries": [_describe_entry(*entry) for entry in entries]})
    template = TEMPLATE.read_text(encoding="utf-8")
    script = template.rpartition("<script>")[2].partition("</script>")[0]
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return template.replace("{DIGEST}", digest).replace("{DATA}", data.replace("<", "\\u003c"))

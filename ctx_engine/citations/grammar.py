"""Builds the regular expression that constrains decoding to a layout's format and to valid labels."""

import re
from collections.abc import Mapping
from typing import Any

from ctx_engine.citations.scanner import get_id_style
from ctx_engine.prompt.instructions import NO_EVIDENCE
from ctx_engine.prompt.spec import PromptSpec
from ctx_engine.request.errors import InputError

MAX_QUOTES = 8
_NON_SPACE, _TEXT = r"[^< \t\r\n]", r"(?:[^<]|<[ 0-9=])*"  # allows `<` as a comparison, but not as a tag
_PAGE = re.compile(r"[\w .-]{1,32}")


def build_answer_pattern(spec: PromptSpec, request: Mapping[str, Any]) -> str:
    if get_id_style(request) != "text" or request.get("tools"):
        raise InputError("ctx.constrain", "cannot be combined with `tools`, `response_format` or `structured_outputs`")
    labels = {rendered.label: spec.documents[index] for index, rendered in spec.list_documents()}
    no_evidence = _escape_dots(NO_EVIDENCE)
    if not labels:
        return (
            no_evidence
            if spec.options.layout == "provenance"
            else f"<quotes>\\n</quotes>\\n<answer>{no_evidence}</answer>"
        )
    if spec.options.layout == "quote-first":
        quote = f'<quote doc="(?:{"|".join(labels)})">{_NON_SPACE}{_TEXT}</quote>\\n'
        with_quotes = f"(?:{quote}){{1,{MAX_QUOTES}}}</quotes>\\n<answer>{_NON_SPACE}{_TEXT}"
        return f"<quotes>\\n(?:{with_quotes}|</quotes>\\n<answer>{no_evidence})</answer>"
    sources = []
    for label, document in labels.items():
        pages = [page for _, page in document.page_starts] or [document.get_attributes("provenance").get("page", "")]
        choices = "|".join(_escape_dots(page) for page in dict.fromkeys(pages) if _PAGE.fullmatch(page))
        sources.append(f"{label}, Page: (?:{choices})" if choices else label)
    return rf"(?:[^\[\]]+\[Source: (?:{'|'.join(sources)})\])+\.?|{no_evidence}"


def _escape_dots(text: str) -> str:
    return text.replace(".", r"\.")

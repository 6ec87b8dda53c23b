"""Finds the markers that can hold labels in streamed text, and replaces the labels with the caller's ids."""

import html
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import regex

from ctx_engine.citations.names import DocumentNames
from ctx_engine.prompt.layout import LABEL_LENGTH, LABEL_LETTERS, LONG_LABEL

# How ids replace labels: verbatim, JSON-escaped, or not at all ("frozen") if a schema might reject them.
type Style = Literal["text", "json", "frozen"]

_LABEL = rf"[{LABEL_LETTERS}]{{{LABEL_LENGTH}}}(?:[{LABEL_LETTERS}]{{{LONG_LABEL - LABEL_LENGTH}}})?"
_LABELS = regex.compile(rf"(?<![\w./-]){_LABEL}(?![\w./-])")
OPENING, CLOSING = r"[\[【［〔]", r"[\]】］〕]"
_SOURCE_MARKER = (
    rf"{OPENING} ?(?i:sources? ?[:：])(?P<source>(?:[^\[\]】］〕\n]|\[[^\[\]\n]{{0,200}}\]){{0,2000}}+){CLOSING}"
)
_QUOTE_OPEN = r"<(?i:quote)(?P<quote>\s[^<>]{0,2000}+|/?)>"
_PAGE = r"(?:,? (?i:pages?:?|pp?\.) ?[\w–-]{1,16})?"
_BARE_MARKER = rf"{OPENING}(?P<bare>(?:doc |\^)?{_LABEL}{_PAGE}(?:[,;，；、] ?{_LABEL}{_PAGE}){{0,31}}){CLOSING}"
_MARKER = regex.compile(f"{_SOURCE_MARKER}|{_QUOTE_OPEN}|{_BARE_MARKER}")
_QUOTE_CLOSE = regex.compile(r"<\\?/(?P<close>(?i:quote))\s{0,8}>")
_SPECIAL = regex.compile(rf"<|{OPENING}")
_STRING_CONSTRAINTS = ('"pattern"', '"enum"', '"const"', '"format"', '"minLength"', '"maxLength"')


def get_id_style(request: Mapping[str, Any]) -> Style:
    """Returns the id style that keeps the answer valid under the request's output format."""
    form, structure = (request.get(name) or {} for name in ("response_format", "structured_outputs"))
    if not (isinstance(form, Mapping) and isinstance(structure, Mapping)):
        return "frozen"
    if form.get("type", "text") == "text" and not structure:
        return "text"
    is_json = form.get("type") in ("json_object", "json_schema") or any(map(structure.get, ("json", "json_object")))
    rules = json.dumps([form, structure], default=str).replace('\\"', '"')
    return "json" if is_json and not any(rule in rules for rule in _STRING_CONSTRAINTS) else "frozen"


@dataclass(frozen=True, slots=True)
class Marker:
    kind: str  # source, bare, quote or close
    body: str  # as generated, before label replacement
    start: int  # in the output
    end: int

    @property
    def opens_quote(self) -> bool:
        return self.kind == "quote" and not self.body.endswith("/")


def list_gaps(markers: Sequence[Marker], length: int) -> list[tuple[int, int]]:
    """Returns the spans of a text that are neither one of `markers` nor inside a quote's tags."""
    starts = [0, *(None if marker.opens_quote else marker.end for marker in markers)]
    ends = [*(marker.start for marker in markers), length]
    return [(start, end) for start, end in zip(starts, ends, strict=True) if start is not None]


class MarkerScanner:
    """The output is independent of chunk boundaries. Only a possible marker prefix is buffered."""

    def __init__(self, names: DocumentNames, style: Style = "text") -> None:
        self._names, self._style = names, style
        self.markers: list[Marker] = []
        self._parts: list[str] = []
        self._buffer, self._length = "", 0

    @property
    def text(self) -> str:
        return "".join(self._parts)

    def feed(self, chunk: str, final: bool = False) -> str:
        text, self._buffer, index, part_count = self._buffer + chunk, "", 0, len(self._parts)
        while index < len(text):
            special = _SPECIAL.search(text, index)
            if (stop := special.start() if special else len(text)) > index:
                self._emit(text[index:stop])
                index = stop
                continue
            in_quote = self.markers and self.markers[-1].opens_quote
            match = (_QUOTE_CLOSE if in_quote else _MARKER).match(text, index, partial=not final)
            if match and match.partial:
                self._buffer = text[index:]
                break
            if match and self._is_marker(match):
                start = self._length
                self._emit(self._replace_labels(match))
                self.markers.append(Marker(match.lastgroup or "", match[match.lastgroup or 0], start, self._length))
                index = match.end()
            else:
                self._emit(text[index])
                index += 1
        return "".join(self._parts[part_count:])

    def _emit(self, text: str) -> None:
        self._parts.append(text)
        self._length += len(text)

    def _is_marker(self, match: regex.Match[str]) -> bool:
        """Other text can look like a label."""
        return match.lastgroup != "bare" or any(label in self._names.labels for label in _LABELS.findall(match[0]))

    def _replace_labels(self, match: regex.Match[str]) -> str:
        def replace_label(label: regex.Match[str]) -> str:
            if label[0] not in self._names.labels:
                return label[0]
            name = self._names.get_name(self._names.resolve_name(label[0])[0])
            name = html.escape(name) if match.lastgroup == "quote" else name
            return json.dumps(name, ensure_ascii=False)[1:-1] if self._style == "json" else name

        return match[0] if self._style == "frozen" else _LABELS.sub(replace_label, match[0])

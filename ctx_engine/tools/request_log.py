"""Streams a log of requests, as bodies for /v1/chat/completions or /v1/completions.

A line is a request body, or a row that wraps one: of `vllm run-batch`, or of a gateway's export such as LiteLLM's.
"""

import json
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ctx_engine.request.errors import InputError
from ctx_engine.request.files import parse_object, read_lines
from ctx_engine.tools.request_formats import Json, convert_request

WRAPPER_KEYS = "body", "request", "request_body", "proxy_server_request", "standard_logging_object", "kwargs"
PARAMETER_KEYS = "model_parameters", "optional_params"  # where LiteLLM keeps a request's other fields
ANSWER_KEYS = "answers", "answer", "expected", "expected_answer", "expected_output"
REPLY_KEYS = "response", "reply", "response_body", "answer"
MAX_NAMED_LINES, MAX_DEPTH = 5, 3


@dataclass(frozen=True)
class LoggedRequest:
    line: int
    body: Json  # with `messages` or `prompt`
    answers: tuple[str, ...]  # of which a right reply contains one
    reply: str | Json | None = None  # that was logged with it


@dataclass
class SkippedLines:
    count: int = 0
    first_lines: list[int] = field(default_factory=list)


class RequestLog:
    def __init__(self, path: Path) -> None:
        self.path, self.skipped = path, dict[str, SkippedLines]()  # by reason, which holds no text of the log

    def __iter__(self) -> Iterator[LoggedRequest]:
        line = 0
        try:
            for line, data in read_lines(self.path):
                try:
                    yield from _parse_row(parse_object(data, self.path, line), line)
                except InputError as error:
                    self.skip_line(line, error.problem.partition(":")[0].partition(";")[0])
        except (EOFError, zlib.error):  # as when the log is still being written
            self.skip_line(line + 1, "the compressed file ends here, or is damaged")

    def skip_line(self, line: int, reason: str) -> None:
        skipped = self.skipped.setdefault(reason, SkippedLines())
        skipped.count, skipped.first_lines = skipped.count + 1, [*skipped.first_lines, line][:MAX_NAMED_LINES]

    def describe_skipped(self) -> list[str]:
        return [
            f"Skipped {row.count:,} (line {', '.join(map(str, row.first_lines))}"
            f"{' and others' * (row.count > len(row.first_lines))}): {reason}."
            for reason, row in self.skipped.items()
        ]

    def raise_if_empty(self, num_requests: int) -> None:
        if not num_requests:
            raise InputError(str(self.path), " ".join(["has no usable request.", *self.describe_skipped()]))


def _parse_row(row: Json, line: int) -> Iterator[LoggedRequest]:
    if (body := _find_body(row, MAX_DEPTH)) is None:
        raise InputError("", "no `messages`, `prompt` or `input`")
    kind = " ".join(str(source.get(key, "")) for source in (row, body) for key in ("url", "call_type", "model"))
    if "input" in body and ("embed" in kind.lower() or "encoding_format" in body):
        raise InputError("", "an embedding request")
    try:
        bodies = convert_request(body)
    except (TypeError, LookupError, AttributeError, RecursionError):
        raise InputError("", "malformed messages or tools") from None
    sources = (source for source in (row, body, row.get("metadata")) if isinstance(source, dict))
    value: object = next((source[key] for source in sources for key in ANSWER_KEYS if source.get(key) is not None), [])
    values = value if isinstance(value, list) else [value]
    answers = tuple(str(answer) for answer in values if isinstance(answer, str | int | float) and answer != "")
    reply = next((row[key] for key in REPLY_KEYS if isinstance(row.get(key), str | dict)), None)
    reply = reply.get("body", reply) if isinstance(reply, dict) else reply  # as `vllm run-batch` wraps it
    yield from (LoggedRequest(line, converted, answers, reply) for converted in bodies)


def _find_body(row: Any, depth: int) -> Json | None:
    if isinstance(row, str):  # a database's export has its JSON columns as text
        with suppress(ValueError, RecursionError):
            row = json.loads(row)
    if not isinstance(row, dict):
        return None
    for key in WRAPPER_KEYS if depth else ():
        if (body := _find_body(row.get(key), depth - 1)) is not None:
            return body
    if not any(isinstance(row.get(key), str | list) and row[key] for key in ("messages", "prompt", "input")):
        return None
    return next((row[key] for key in PARAMETER_KEYS if isinstance(row.get(key), dict)), {}) | row

"""Plans a `vllm run-batch` file as a whole: the order of its requests, and of each one's documents."""

import os
import tempfile
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from msgspec import MsgspecError, Raw
from msgspec.json import decode, encode

from ctx_engine.api import packing
from ctx_engine.planning.merging import BatchPlanner
from ctx_engine.prompt.ordering import split_sequences
from ctx_engine.prompt.tokenization import TokenizerSource, estimate_num_tokens
from ctx_engine.request.attachments import has_documents
from ctx_engine.request.documents import Document, DocumentList, find_sequences, parse_document_lists, sort_by_rank
from ctx_engine.request.errors import InputError
from ctx_engine.request.files import BUFFER_SIZE, parse_object, read_lines, write_atomically
from ctx_engine.request.messages import get_question, get_user_turns, read_messages, split_system
from ctx_engine.request.options import Layout
from ctx_engine.request.positions import names_position
from ctx_engine.request.settings import Settings
from ctx_engine.reuse.registry import STRATEGIES, resolve_options

type Row = dict[str, Any]

CHAT = "/v1/chat/completions"
DELIMITER_TOKENS = 2
# Besides the leading messages, these decide which requests can share a prefix.
_SCOPE_FIELDS = ("model", "cache_salt", "tools", "chat_template", "chat_template_kwargs", "reasoning_effort")
_SEPARATOR = b"\n"  # never occurs in compact JSON


@dataclass
class BatchSummary:
    planned: int = 0
    passed_through: int = 0
    # With `pack`: by `custom_id` and then by field, the indices of the documents that were left out.
    dropped: dict[str, dict[str, list[int]]] = field(default_factory=dict)
    budget_estimated: bool = False  # as in `Packed`, for any row


def plan_batch(
    source: str | Path | Iterable[Mapping[str, Any]],
    target: str | Path,
    *,
    pack: bool = False,
    settings: Settings | None = None,
    tokenizer: TokenizerSource | None = None,
) -> BatchSummary:
    """Writes `target` whole, or raises InputError with the first bad row and writes nothing.

    `source` is a file, or yields its rows or bare requests, whose `custom_id` is then their index.
    With `pack`, documents are written into the messages, for an engine without ctx-engine.
    """
    target, settings, summary = Path(target), settings or Settings(), BatchSummary()
    planner, offsets, numbers, number_by_id = BatchPlanner(), array("q", [0]), array("q"), dict[str, int]()
    lines, format_location = _open_source(source)
    directory = None if target.exists() and not target.is_file() else target.parent  # not beside a FIFO or a device
    with write_atomically(target) as output, tempfile.TemporaryFile(buffering=BUFFER_SIZE, dir=directory) as spool:

        def write_row(line: bytes) -> None:
            output.write((_pack_row(line, settings, tokenizer, summary) if pack else line) + b"\n")

        for number, line in lines:
            with _locate_errors(format_location(number)):
                row = _decode_row(line)
                if (first := number_by_id.setdefault(row["custom_id"], number)) != number:
                    raise InputError("custom_id", f"is also that of {format_location(first)}")
                if planned := _split_row(row, settings):
                    planner.add_request(planned[0])
                    offsets.append(offsets[-1] + spool.write(planned[1]))
                    numbers.append(number)
                else:
                    write_row(line)
        spool.flush()
        for index, ranks in planner.plan_requests():
            line, *parts = os.pread(spool.fileno(), offsets[index + 1] - offsets[index], offsets[index]).split(
                _SEPARATOR
            )
            if parts:
                line = b"%b[%b]%b" % (line, b",".join([parts[1 + rank] for rank in ranks]), parts[0])
            with _locate_errors(format_location(numbers[index])):
                write_row(line)
    summary.planned, summary.passed_through = len(numbers), len(number_by_id) - len(numbers)
    return summary


def _open_source(
    source: str | Path | Iterable[Mapping[str, Any]],
) -> tuple[Iterator[tuple[int, bytes]], Callable[[int], str]]:
    """Returns the numbered rows as JSON, and a function that names a number in an error."""
    if isinstance(source, str | os.PathLike):
        return read_lines(Path(source)), lambda number: f"{source}:{number}"
    if isinstance(source, Mapping):
        raise InputError("requests", "must be a list; wrap a single request in [ ]")

    def encode_rows() -> Iterator[tuple[int, bytes]]:
        for index, row in enumerate(source):
            if isinstance(row, Mapping) and "body" not in row:
                row = {"custom_id": str(index), "method": "POST", "url": CHAT, "body": row}
            with _locate_errors(f"requests[{index}]"):
                line = encode(row, enc_hook=_dump_document)
            yield index, line

    return encode_rows(), "requests[{}]".format


def _dump_document(value: object) -> Row:
    if not isinstance(value, Document):
        raise ValueError(f"JSON cannot hold a value of type {type(value).__name__}")
    return value.model_dump(exclude_none=True)


@contextmanager
def _locate_errors(location: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, MsgspecError, RecursionError) as error:
        raise InputError(location, str(error)) from None


def _decode_row(line: bytes) -> Row:
    try:
        row = decode(line, type=dict)
    except (ValueError, MsgspecError, RecursionError):
        try:
            parse_object(line, Path(), 1)
        except InputError as error:  # a syntax error is worded as in every command
            raise ValueError(error.problem) from None
        raise
    for name, kind in (("custom_id", str), ("url", str), ("body", dict)):
        if not isinstance(row.get(name), kind):
            raise InputError(name, f"must be {'a string' if kind is str else 'an object'}")
    return row


def _split_row(row: Row, settings: Settings) -> tuple[dict[int, int], bytes] | None:
    """For a row with documents, returns their keys and estimated tokens, and its JSON.

    If the order is ours to choose, that is in parts: before the documents, after them, and each document or sequence,
    best first. Otherwise the row is whole, and is planned by its first document.
    """
    body = row["body"]
    if row["url"] != CHAT or not has_documents(body | {"ctx": None}):  # an empty list has no order
        return None
    options, messages = resolve_options(settings, body.get("ctx")), read_messages(body.get("messages"))
    listed, *others = parse_document_lists(body, settings, options)
    is_fixed = options.order != "cache" or options.by_question or not STRATEGIES[options.reuse].is_exact
    is_fixed = is_fixed or bool(others) or listed.turn is not None or names_position(get_question(messages))
    if options.system_split:
        messages, _ = split_system(messages, options.system_split)
    formatting = options.layout, options.framing, options.untrusted, options.keep
    scope = hash(encode([messages[: get_user_turns(messages)[0]], formatting, *map(body.get, _SCOPE_FIELDS)]))
    if is_fixed:
        return dict([_measure_documents(listed.documents[:1], options.layout, scope)]), encode(row)

    documents = _encode_documents(listed)
    body["ctx"], body["documents"] = (body.get("ctx") or {}) | {"order": "as-sent"}, Raw(_SEPARATOR)
    lengths, parts = dict[int, int](), [encode(row)]
    for ranks in split_sequences(find_sequences(listed.documents, listed.ranked), len(listed.ranked)):
        key, num_tokens = _measure_documents([listed.documents[listed.ranked[r]] for r in ranks], options.layout, scope)
        while key in lengths:  # equal texts with different metadata
            key += 1
        lengths[key] = num_tokens
        parts.append(b",".join([documents[listed.ranked[rank]] for rank in ranks]))
    return lengths, _SEPARATOR.join(parts)


def _measure_documents(documents: Iterable[Document], layout: Layout, scope: int) -> tuple[int, int]:
    """Returns a key and the estimated tokens. Only equality of keys matters, so they may differ between processes."""
    key, num_tokens = scope, 0
    for document in documents:
        key = hash((key, document.get_content(layout)))
        num_tokens += DELIMITER_TOKENS + int(estimate_num_tokens(document.text))
    return key, num_tokens


def _encode_documents(listed: DocumentList) -> dict[int, bytes]:
    """By index. `rank` keeps the ranking for `budget` and the layouts, and `index` the numbering of the reply.

    An engine without ctx-engine refuses both, where it would otherwise drop the documents and answer without them.
    """
    raw: Any = listed.attachment.documents
    return {
        index: encode(
            ({"text": raw[index]} if isinstance(raw[index], str) else raw[index])
            | {"rank": rank, "index": listed.get_reported_index(index)}
        )
        for rank, index in enumerate(sort_by_rank(listed.documents), 1)
    }


def _pack_row(line: bytes, settings: Settings, tokenizer: TokenizerSource | None, summary: BatchSummary) -> bytes:
    row = decode(line)
    if row["url"] != CHAT or not has_documents(row["body"], settings.cites):
        return line
    packed = packing.pack(row["body"], settings, tokenizer)
    if dropped := packed.dropped_by_field:
        summary.dropped[row["custom_id"]] = dropped
    summary.budget_estimated |= packed.budget_estimated
    return encode(row | {"body": packed.request})

"""Reading and writing users' files."""

import gzip
import json
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

from ctx_engine.request.errors import InputError, encode_utf8

BUFFER_SIZE = 1 << 20


def open_input(path: Path) -> AbstractContextManager[BinaryIO]:
    """Opens a file, a `.gz` file, or standard input for `-`, in binary mode."""
    if str(path) == "-":
        return nullcontext(sys.stdin.buffer)
    return gzip.open(path) if path.suffix == ".gz" else path.open("rb", BUFFER_SIZE)  # type: ignore[return-value]


def _decode_utf8(data: bytes, location: str) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(location, "not UTF-8 text; save the file as UTF-8") from None


def read_text(path: Path) -> str:
    with open_input(path) as file:
        return _decode_utf8(file.read(), str(path)).replace("\r\n", "\n")


def encode_json(value: object, indent: int | None = None) -> bytes:
    return json.dumps(value, ensure_ascii=False, indent=indent).encode(errors="backslashreplace")


def parse_object(data: bytes, path: Path, line: int = 0) -> dict[str, Any]:
    """Parses `data` as one JSON object. `line` is its line number in `path`, or 0 for the entire file."""
    line, hint = line or 1, "; each line must hold one whole JSON object" if line else ""
    text = _decode_utf8(data, f"{path}:{line}")
    try:
        value = json.loads(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{line + error.lineno - 1}", f"invalid JSON: {error.msg}{hint}") from None
    except (RecursionError, ValueError):
        raise InputError(f"{path}:{line}", "JSON is nested too deeply, or a number is too long") from None
    if not isinstance(value, dict):
        raise InputError(f"{path}:{line}", f"expected a JSON object{hint}")
    return value


def read_json(path: Path) -> dict[str, Any]:
    with open_input(path) as file:
        return parse_object(file.read(), path)


def read_lines(path: Path) -> Iterator[tuple[int, bytes]]:
    """Yields (line number, line) for each non-blank line."""
    with open_input(path) as file:
        for line_number, line in enumerate(file, 1):
            if line := line.removeprefix(b"\xef\xbb\xbf").strip():
                yield line_number, line


def read_jsonl(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for line_number, line in read_lines(path):
        yield line_number, parse_object(line, path, line_number)


def read_texts(path: Path) -> Iterator[dict[str, Any]]:
    """Yields JSONL rows, and requires a string `text` in each."""
    for line_number, row in read_jsonl(path):
        if not isinstance(row.get("text"), str):
            raise InputError(f"{path}:{line_number}", "text: must be a string")
        encode_utf8(row["text"], f"{path}:{line_number}")
        yield row


@contextmanager
def write_atomically(path: Path | None) -> Iterator[BinaryIO]:
    """Replaces the file at `path` on success, keeping its mode and any symlink to it. An exception leaves it unchanged.

    None and `-` mean standard output. That, a FIFO or a device cannot be replaced, and is written directly.
    """
    if path is None or str(path) == "-":
        yield sys.stdout.buffer
        return
    with ExitStack() as stack:
        if path.exists() and not path.is_file():
            file: BinaryIO = stack.enter_context(path.open("wb", BUFFER_SIZE))
        else:
            file = stack.enter_context(_replace_on_success(path.resolve()))
        yield stack.enter_context(gzip.open(file, "wb")) if path.suffix == ".gz" else file  # type: ignore[misc]


@contextmanager
def _replace_on_success(path: Path) -> Iterator[BinaryIO]:
    temp_path = path.with_name(f".ctx-engine-{uuid.uuid4().hex}.partial")
    try:
        with temp_path.open("xb", BUFFER_SIZE) as file:
            if path.exists():
                shutil.copymode(path, temp_path)  # before any content, which may be private
            yield file
        temp_path.replace(path)
    finally:
        temp_path.unlink(missing_ok=True)

"""File input for each command: encodings, line endings and malformed JSON."""

import json
import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

from ctx_engine import InputError, pack
from ctx_engine.cli import app
from ctx_engine.request.files import read_texts, write_atomically
from ctx_engine.tools.measure.corpus import read_corpus
from tests.helpers import request

BODY = request("") | {"documents": [{"id": 7, "text": "Налог — 20 %。", "title": None}, {"id": 8.0, "text": "Two."}]}
ROW = {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": BODY}
FILES = {
    "request.json": json.dumps(BODY, ensure_ascii=False, indent=1),
    "answer.txt": '<quote doc="7">налог —\n20 %</quote> [Source: 8]',
    "batch.jsonl": json.dumps(ROW, ensure_ascii=False),
    "corpus.jsonl": '{"id": 7, "text": "Налог.", "title": null, "tokens": 90}\n{"id": "b", "text": "B.", "tokens": 70}',
    "requests.jsonl": '{"id": 1, "documents": [7, "b"]}\n{"id": 2, "documents": ["b", "7"], "question": null}',
}
COMMANDS = {
    "pack request.json": "request.json",
    "verify request.json answer.txt --json": "answer.txt",
    "batch batch.jsonl -o out": "batch.jsonl",
    "simulate . --json": "requests.jsonl",
}


def run_command(directory, command_line, encode):
    for name, text in FILES.items():
        (directory / name).write_bytes(encode(name, text))
    result = CliRunner().invoke(app, command_line.split(), catch_exceptions=False)
    return result.exit_code, result.stdout, (directory / "out").read_bytes() if (directory / "out").exists() else None


@pytest.mark.parametrize("command_line", COMMANDS)
def test_bom_crlf_and_blank_lines_are_ignored_and_utf_16_is_rejected(tmp_path, monkeypatch, command_line):
    def encode_windows_style(name, text):
        return (f"\n{text}\n\n" if name.endswith("l") else text).replace("\n", "\r\n").encode("utf-8-sig")

    monkeypatch.chdir(tmp_path)
    expected = run_command(tmp_path, command_line, lambda name, text: text.encode())
    assert expected[0] == 0 and run_command(tmp_path, command_line, encode_windows_style) == expected
    with pytest.raises(InputError, match=f"{COMMANDS[command_line]}.*save the file as UTF-8"):
        run_command(
            tmp_path,
            command_line,
            lambda name, text: text.encode("utf-16" if name == COMMANDS[command_line] else "utf-8"),
        )


def test_text_rows_are_parsed_and_validated(tmp_path):
    (file := tmp_path / "rows.jsonl").write_bytes(FILES["corpus.jsonl"].replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert [(passage.id, passage.text) for passage in read_corpus(file).passages] == [("7", "Налог."), ("b", "B.")]
    file.write_text('{"text": "Fine."}\n\n{"text": "\\ud83d"}')
    with pytest.raises(InputError, match=r"rows\.jsonl:3: contains an unpaired surrogate"):
        list(read_texts(file))
    for indent in (None, 1):
        file.write_text(json.dumps([{"text": "In a list."}], indent=indent))
        with pytest.raises(InputError, match=r"rows\.jsonl:1: .*each line must hold one whole JSON object"):
            list(read_texts(file))


KEYS = st.sampled_from("text id page rank metadata role content type layout budget constrain index".split())  # noqa: SIM905
SCALARS = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["user", "provenance", "\ud83d", "", "x"])
)
JSON = st.recursive(
    SCALARS, lambda children: st.lists(children, max_size=3) | st.dictionaries(KEYS, children, max_size=3)
)


@given(st.sampled_from(["messages", "documents", "ctx", "response_format", "cache_salt"]), JSON)
def test_any_json_in_any_field_is_packed_or_rejected(field, value):
    body = request("a", ctx={"layout": "provenance", "index": True, "constrain": True}) | {field: value}
    try:
        assert "documents" not in pack(body).request
    except InputError as error:
        assert error.field


def test_deeply_nested_metadata_is_rejected():
    deep = json.loads("[" * 500 + "]" * 500)
    with pytest.raises(InputError, match="nested too deeply"):
        pack(request("", ctx={"layout": "provenance"}) | {"documents": [{"text": "a", "metadata": {"k": deep}}]})


def test_an_output_keeps_its_mode_and_its_symlink(tmp_path):
    (target := tmp_path / "private.jsonl").touch(0o600)
    (link := tmp_path / "link.jsonl").symlink_to(target)
    with write_atomically(link) as file:
        file.write(b"new")
    assert link.is_symlink() and target.read_bytes() == b"new" and stat.S_IMODE(target.stat().st_mode) == 0o600


def test_a_fifo_and_standard_output_are_written_directly(tmp_path, monkeypatch, capfdbinary):
    monkeypatch.chdir(tmp_path)
    os.mkfifo(fifo := Path("fifo"))
    with ThreadPoolExecutor(1) as pool:
        received = pool.submit(fifo.read_bytes)
        for path in (fifo, Path("-")):
            with write_atomically(path) as file:
                file.write(b"data")
                file.flush()
    assert received.result() == capfdbinary.readouterr().out == b"data" and os.listdir() == ["fifo"] and fifo.is_fifo()


def test_a_terminated_command_leaves_no_partial_file(tmp_path):
    os.mkfifo(source := tmp_path / "in.jsonl")
    command = [sys.executable, "-m", "ctx_engine", "batch", source, "-o", tmp_path / "out.jsonl"]
    with subprocess.Popen(command) as process, source.open("wb"):  # opens once the command reads it
        assert len(list(tmp_path.iterdir())) == 2
        process.send_signal(signal.SIGTERM)
        assert process.wait() == 143
    assert list(tmp_path.iterdir()) == [source]

"""Compatibility with the released journal format. The sample was written by version 0.1.0; never regenerate it."""

import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from ctx_engine.cli import app
from ctx_engine.request.errors import InputError
from ctx_engine.tools import journal
from tests.helpers import read_jsonl

DATA_DIRECTORY = Path(__file__).parents[1] / "data"


def test_released_version_1_journal_resumes_without_requests(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "send_requests", lambda *_: pytest.fail("a request's key is not in the journal"))
    chunks, output = DATA_DIRECTORY / "contextualize-chunks.jsonl", tmp_path / "output.jsonl"
    shutil.copy(DATA_DIRECTORY / "contextualize-v1.journal", tmp_path / "output.jsonl.journal")
    # This window splits the first parent, so the keys also cover the prompt of a later window.
    arguments = ["contextualize", str(chunks), "-o", str(output), "--model", "sample", "--window", "60"]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    assert read_jsonl(output) == [row | {"context": f"Note {n}."} for n, row in enumerate(read_jsonl(chunks), 1)]


@pytest.mark.parametrize("row", [b'{"text": "no key"}', b'{"key": "a", "unknown": 1}'])
def test_a_malformed_row_is_reported_with_its_line_number(tmp_path, row):
    path = tmp_path / "journal"
    path.write_bytes(b"\n".join([journal.HEADER, b"", row, b""]))
    with pytest.raises(InputError, match=r"journal:3.*is not a journal row"):
        journal.Journal(path, "", "model", 1).fetch_results([], lambda count: None)

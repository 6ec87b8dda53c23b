import gzip
import json
import shutil

import pytest

from benchmarks.models import TOKENIZER
from ctx_engine import Settings
from ctx_engine.tools.request_log import RequestLog
from ctx_engine.tools.simulate.log import LogTokenizer, simulate_log
from tests.helpers import generate_retrievals, open_page, paste, request, run_command, write_jsonl

MESSAGES = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
BODY = {"messages": MESSAGES}
TOOL = {"type": "function", "function": {"name": "search", "description": "Finds.", "parameters": {"type": "object"}}}
CALL = {"id": "c", "type": "function", "function": {"name": "search", "arguments": '{"q": 1}'}}
AGENT = {
    "messages": [
        *MESSAGES,
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "c", "content": "Because."},
    ],
    "tools": [TOOL],
}


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (BODY | {"temperature": 1, "stream": True}, BODY),
        ({"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": BODY}, BODY),
        ({"call_type": "acompletion", "messages": AGENT["messages"], "model_parameters": {"tools": [TOOL]}}, AGENT),
        ({"messages": {}, "proxy_server_request": json.dumps({"body": BODY})}, BODY),
        ({"messages": json.dumps(MESSAGES)}, BODY),
        ({"messages": [MESSAGES[0], {"role": "user", "content": [{"type": "text", "text": "Why?"}]}]}, BODY),
        ({"instructions": "Be brief.", "input": "Why?"}, BODY),
        ({"prompt": ["Why?"]}, {"prompt": "Why?"}),
        ({"prompt": [5, 6]}, {"prompt": [5, 6]}),
        (
            {
                "system": [{"type": "text", "text": "Be brief."}],
                "messages": [
                    MESSAGES[1],
                    {
                        "role": "assistant",
                        "content": [{"type": "tool_use", "id": "c", "name": "search", "input": {"q": 1}}],
                    },
                    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": "Because."}]},
                ],
                "tools": [{"name": "search", "description": "Finds.", "input_schema": {"type": "object"}}],
            },
            AGENT,
        ),
        (
            {
                "input": [
                    *MESSAGES,
                    {"type": "function_call", "call_id": "c"} | CALL["function"],
                    {"type": "function_call_output", "call_id": "c", "output": "Because."},
                ],
                "tools": [{"type": "function"} | TOOL["function"]],
            },
            AGENT,
        ),
    ],
)
def test_each_format_gives_the_same_request(tmp_path, row, expected):
    (logged,) = RequestLog(write_jsonl(tmp_path / "log.jsonl", [row | {"expected": 42}]))
    assert (logged.body, logged.answers) == (expected, ("42",))


def test_lines_that_are_no_requests_are_counted_and_named(tmp_path, tokenizer):
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:"}}]}
    rows = [BODY, [1], {"level": "info"}, {"url": "/v1/embeddings", "body": {"input": "a"}}, {"messages": [image]}]
    rows += [{"messages": [7]}, {"prompt": [-1]}, {"prompt": "\ud800"}, BODY | {"documents": [3]}, BODY]
    data = b"\xef\xbb\xbf" + b"\r\n".join([*(json.dumps(row).encode() for row in rows), b"", b"INFO secret", b"\xff"])
    (path := tmp_path / "log.jsonl.gz").write_bytes(gzip.compress(data + b"\n") + gzip.compress(data)[:20])
    prompts = list(LogTokenizer(tokenizer, Settings()).generate_prompts(log := RequestLog(path), None))
    assert len(prompts) == 2 and prompts[0] == prompts[1]
    assert sorted(line for row in log.skipped.values() for line in row.first_lines) == [*range(2, 10), 12, 13, 14]
    assert len(log.skipped) == 11 and "secret" not in " ".join(log.describe_skipped())


def simulate_rows(tokenizer, path, rows):
    source = LogTokenizer(tokenizer, Settings())
    summary = simulate_log(
        source.generate_prompts(RequestLog(write_jsonl(path, rows)), None), source.encoder, Settings(), None, 64
    )
    computed = summary.computed_tokens[summary.cache_tokens]
    return {level: count / computed["stock"] for level, count in computed.items()}


def test_what_each_level_gains_depends_on_the_traffic(tmp_path, tokenizer):
    path, lists = tmp_path / "log.jsonl", list(generate_retrievals(60, topics=2, k=6))
    changing = simulate_rows(tokenizer, path, (paste(names, nonce) for nonce, names in enumerate(lists)))
    assert changing["detection"] < 0.6 and changing["reordering"] == pytest.approx(1, abs=0.02)
    for rows in ([paste(names, "Fixed") for names in lists], [*map(request, lists)]):
        fixed = simulate_rows(tokenizer, path, rows)
        assert fixed["detection"] < 0.7 and fixed["reordering"] < 0.8
    salted = simulate_rows(tokenizer, path, (paste("abc", 0, cache_salt=str(salt)) for salt in range(5)))
    assert salted == {"stock": 1, "reordering": 1, "detection": 1}


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_the_command_writes_json_and_a_page(tmp_path):
    rows = [paste(names, nonce) for nonce, names in enumerate(generate_retrievals(40, topics=2, k=6))]
    log = write_jsonl(tmp_path / "<img src=x>.jsonl", [*rows, {"level": "info"}])
    result = run_command("simulate", log, "--tokenizer", TOKENIZER, "--json", "--html", tmp_path / "page.html")
    summary = json.loads(result.stdout)
    assert summary["requests"] == 40 and summary["repeated_share"] > 0.7 and len(summary["by_cache_size"]) == 3
    assert [row["first_lines"] for row in summary["skipped"].values()] == [[41]]
    with open_page(tmp_path / "page.html") as page:
        assert page.text_content("#verdict").startswith("Detection would save") and page.locator("img").count() == 0
        assert log.name in page.title() and "CTX_ENGINE_DETECT_DOCUMENTS=1" in page.text_content("pre")
        stock, _, detection = (bar.bounding_box()["width"] for bar in page.locator(".bar").all())
        computed = summary["computed_tokens"]
        assert detection / stock == pytest.approx(computed["detection"] / computed["stock"], abs=0.01)


@pytest.mark.parametrize(("flags", "word"), [([], "--tokenizer"), (["--batch"], "--batch: applies to a workload")])
def test_flags_that_do_not_fit_a_log_are_named(tmp_path, flags, word):
    result = run_command("simulate", write_jsonl(tmp_path / "log.jsonl", [BODY]), *flags)
    assert result.returncode == 2 and word in result.stderr

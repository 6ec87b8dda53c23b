"""Random weights cite nothing by themselves, so these tests constrain what the model may say."""

import json
import re

import pytest

import ctx_engine
from ctx_engine import Settings
from ctx_engine.api.pipeline import Pipeline
from tests.helpers import get_cached_tokens, read_jsonl, request, run_command, text, write_jsonl
from tests.vllm.conftest import MAX_LEN
from tests.vllm.engine.test_scheduler import build_greedy_params

FREE = {"max_tokens": 200, "ignore_eos": False}


def force_answer(body, template):
    labels = [document.label for document in Pipeline(Settings()).build_spec(body).groups[0].documents]
    return body | FREE | {"structured_outputs": {"choice": [template.format(*labels)]}}


def test_citations_whole_and_streamed(client):
    quote = text("b")[:-1].split(". ")[1]
    body = force_answer(
        request("ab", ctx={"layout": "quote-first"}), f'Yes [Source: {{0}}]. <quote doc="{{1}}">{quote}</quote>'
    )
    message = client.chat(body)["choices"][0]["message"]
    claim, quoted = (citation["sources"][0] for citation in message["citations"])
    assert (claim["id"], quoted["id"], quoted["verified"], message["citation_problems"]) == ("a", "b", True, [])
    assert text("b")[quoted["start_char_index"] : quoted["end_char_index"]] == quote
    for index in (0, 1):
        chunks = client.stream(body | {"n": 2, "temperature": 1})
        deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"] if choice["index"] == index]
        assert "".join(delta.get("content") or "" for delta in deltas) == message["content"]
        assert deltas[-1]["citations"] == message["citations"]


@pytest.mark.parametrize(("layout", "closer"), [("provenance", "["), ("quote-first", "</")])
def test_constrained_answers_are_well_formed_and_speak_the_callers_ids(client, tokenizer, layout, closer):
    body = request(["first", "second"], ctx={"layout": layout, "constrain": True}, temperature=1, seed=1) | FREE
    body["documents"][0]["page"] = 3
    nudges = {closer: 60, "quote": 30, "\n": -50, "The": -50, "T": -50, "Th": -50, tokenizer.eos_token: 100}
    nudges |= {"<": 80} if layout == "quote-first" else {}
    body["logit_bias"] = {tokenizer.encode(piece)[0]: bias for piece, bias in nudges.items()}
    message = client.chat(body)["choices"][0]["message"]
    form = (
        r".+\[Source: (first, Page: 3|second)\]"
        if layout == "provenance"
        else '<quotes>\n<quote doc="(first|second)">.+'
    )
    assert re.match(form, message["content"], re.DOTALL), message
    assert message["citations"] and not {"unknown_document", "wrong_page"} & set(message["citation_problems"])
    chunks = client.stream(body)
    assert "".join(c["delta"].get("content") or "" for chunk in chunks for c in chunk["choices"]) == message["content"]


def test_retries_are_bounded_counted_and_cached(client, tokenizer):
    body = request("abc", ctx={"layout": "provenance", "retries": 2})
    reply = client.chat(body)
    assert reply["ctx"]["attempts"] == 3 and reply["choices"][0]["message"]["citation_problems"] == ["uncited"]
    assert reply["usage"]["completion_tokens"] == 3 * 8 and get_cached_tokens(reply) >= 2 * 448
    assert tokenizer.decode(reply["prompt_token_ids"]).count("rejected because it cited nothing") == 1
    assert client.chat(force_answer(body, "Yes [Source: {0}]"))["ctx"]["attempts"] == 1
    assert client.post(body | {"stream": True}).json()["error"]["param"] == "ctx.retries"


def build_long_request(body, tokens):
    """From a prompt of so many tokens, one that leaves room for an answer and none for feedback."""
    return request("ab", "Why" + " so" * (MAX_LEN - tokens - 10), ctx=body["ctx"])


def test_an_answer_stands_when_its_retry_would_not_fit(client):
    body = request("ab", "Why", ctx={"layout": "provenance", "retries": 2, "order": "as-sent"})
    tokens = len(client.chat(body | {"ctx": body["ctx"] | {"retries": 0}})["prompt_token_ids"])
    reply = client.chat(build_long_request(body, tokens))
    assert (reply["ctx"]["attempts"], reply["choices"][0]["message"]["citation_problems"]) == (1, ["uncited"])


@pytest.mark.parametrize("layout", ["provenance", "quote-first"])
def test_layouts_are_exact_and_keep_their_cache_under_any_tail(client, assert_exact, layout):
    client.chat(request("abcd", ctx={"layout": layout}))
    varying = {"layout": layout, "index": True, "conflicts": "report-all", "reminder": True, "budget": 450}
    reply = client.chat(request("cbad", "And the harbour?", ctx=varying))
    assert reply["ctx"] == {"order": [2, 1, 0], "dropped": [3]} and get_cached_tokens(reply) >= 448
    assert_exact(reply)


def test_offline_citations_and_retries(make_llm):
    llm, body = make_llm(), request("ab", ctx={"layout": "provenance", "retries": 1})
    from vllm.sampling_params import StructuredOutputsParams

    good = build_greedy_params(
        50, structured_outputs=StructuredOutputsParams(**force_answer(body, "Yes [Source: {1}]")["structured_outputs"])
    )
    good.ignore_eos = False
    failed, passed = ctx_engine.chat(llm, [body, body], [build_greedy_params(4), good])
    assert (failed.ctx["attempts"], failed.answers[0].problems) == (2, ["uncited"])
    assert passed.ctx["attempts"] == 1 and passed.answers[0].citations[0].sources[0].id == "b"

    body = request("ab", "Why", ctx=body["ctx"] | {"order": "as-sent"})
    (plain,) = ctx_engine.chat(llm, [body | {"ctx": body["ctx"] | {"retries": 0}}], build_greedy_params(1))
    replies = ctx_engine.chat(
        llm, [build_long_request(body, len(plain.output.prompt_token_ids)), body], build_greedy_params(4)
    )
    assert [reply.ctx["attempts"] for reply in replies] == [1, 2]


def test_contextualize_keeps_the_parent_cached_and_resumes(stock, tmp_path):
    chunks = [{"id": n, "parent": n % 2, "text": text(n)} for n in range(6)] + [{"text": "Has one.", "context": "Mine"}]
    chunks.append({"parent": "huge", "text": text("huge", 300)})
    source, target = write_jsonl(tmp_path / "in.jsonl", chunks), tmp_path / "out.jsonl"
    arguments = "contextualize", source, "-o", target, "--base-url", stock.server.url
    hits = stock.read_metric("vllm:prefix_cache_hits_total")
    assert run_command(*arguments).returncode == 1 and not target.exists()
    assert stock.read_metric("vllm:prefix_cache_hits_total") - hits >= 4 * 384

    journal = tmp_path / "out.jsonl.journal"
    journal.write_bytes(journal.read_bytes()[:-9])  # as if killed while writing
    write_jsonl(source, chunks[:-1])
    served = stock.read_metric("vllm:request_success_total")
    assert run_command(*arguments).returncode == 0 and not journal.exists()
    assert stock.read_metric("vllm:request_success_total") == served + 1
    rows = read_jsonl(target)
    assert [row | {"context": ""} for row in rows] == [chunk | {"context": ""} for chunk in chunks[:-1]]
    assert all(row["context"] for row in rows) and rows[-1]["context"] == "Mine"


def test_measure_runs_a_grid_on_a_stock_server_and_resumes(stock, tmp_path):
    (tmp_path / "corpus").mkdir()
    for n in range(3):
        (tmp_path / "corpus" / f"{n}.txt").write_text(f"{text(n, 36)} The keeper was Ann{n}.", encoding="utf-8-sig")
    questions = write_jsonl(tmp_path / "questions.jsonl", [{"question": "Who was the keeper?", "answers": "Ann1"}])
    arguments = [
        *("measure", tmp_path / "corpus", "--base-url", stock.server.url, "--journal", tmp_path / "journal", "--json"),
        *("--lengths", "800,all", "--depths", "0,1", "--seeds", 1, "--tasks", "tracking", "--questions", questions),
        *("--compare", "top=2", "--compare", "layout=provenance,order=u-curve", "--max-tokens", 2),
    ]
    result = run_command(*arguments, "--plot", tmp_path / "grid.png")
    assert result.returncode == 0, result.stderr
    found = {(one["task"], one["variant"]): one for one in json.loads(result.stdout)["findings"]}
    assert len(found) == 6 and {one["cause"] for one in found.values()} == {"task", "inconclusive"}
    _, short, whole = found["tracking", "baseline"]["by_length"].values()
    assert 700 < short["prompt_tokens"] < 1000 < whole["prompt_tokens"] and short["median_ttft_ms"] > 0
    assert list(found["questions", "top=2"]["by_length"].values())[-1]["prompt_tokens"] < 500
    served = stock.read_metric("vllm:request_success_total")
    assert run_command(*arguments).stdout == result.stdout and stock.read_metric("vllm:request_success_total") == served
    assert (tmp_path / "grid.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses", "/v1/messages"])
def test_empty_documents_keep_the_constraint(client, path):
    body = request("", ctx={"layout": "provenance", "constrain": True}, max_tokens=60, ignore_eos=False)
    question = body.pop("messages")[1:]
    response = client.post(
        body | ({"input": question, "max_output_tokens": 60} if "responses" in path else {"messages": question}), path
    )
    assert response.status_code == 200 and "The documents do not answer this question." in response.text


def test_a_retry_acts_on_the_strict_check(client):
    reply = client.chat(request("a", ctx={"layout": "provenance", "strict": True, "retries": 1}, max_tokens=30))
    message = reply["choices"][0]["message"]
    assert reply["ctx"]["attempts"] == 2 and "uncited_claim" in message["citation_problems"]
    assert all(message["content"][f["start"] : f["end"]] == f["text"] for f in message["citation_findings"])

"""Whole jobs on the offline `LLM`."""

import json
import pickle
import random
import runpy
from pathlib import Path

import pytest

import ctx_engine
from tests.helpers import read_jsonl, request, text
from tests.vllm.engine.test_scheduler import build_greedy_params


def test_shuffled_questions_compute_each_file_once(make_llm):
    llm, pairs = (
        make_llm(num_gpu_blocks_override=28, max_model_len=1024),
        [(name, n) for name in "abcdef" for n in range(20)],
    )
    random.Random(0).shuffle(pairs)
    bodies = [request("", f"Question {n}?") | {"documents": [text(name, 70)]} for name, n in pairs]
    replies = ctx_engine.chat(llm, iter(bodies), build_greedy_params(1))
    for body, reply in zip(bodies, replies, strict=True):
        prompt = llm.get_tokenizer().decode(reply.output.prompt_token_ids)
        assert body["documents"][0] + "\n\n" + body["messages"][-1]["content"] in prompt
    assert sum(reply.cached_tokens < 640 for reply in replies) == 6


INVALID_REQUESTS = [  # (request, sampling options, the error after its index)
    (request("") | {"documents": [""]}, {}, r"\.documents\[0\]\.text: is empty"),
    (request("a", ctx={"keep": 2}), {}, r"\.ctx\.keep"),
    (request(range(18)), {}, r"\.documents: .* too many"),
    ({"messages": [{"role": "user", "content": text(0, 300)}]}, {}, ": .*2048"),
    ({"messages": [{"content": "No role"}]}, {}, ": "),
    ({}, {}, ": "),
    ("text", {}, ": must be a dictionary"),
    (request("a"), {"logprobs": 10_000}, ": .*logprobs"),
]


def test_an_invalid_request_is_named_before_any_runs(make_llm):
    llm = make_llm()
    for invalid, options, message in INVALID_REQUESTS:
        bodies = [request(name, cache_salt=repr(invalid)[:99] + message) for name in "ab"] + [invalid]
        params = [build_greedy_params(), build_greedy_params(), build_greedy_params(**options)]
        with pytest.raises(ctx_engine.InputError, match=rf"^requests\[2\]{message}") as raised:
            ctx_engine.chat(llm, bodies, params)
        *replies, error = ctx_engine.chat(llm, bodies, params, return_exceptions=True)
        assert str(pickle.loads(pickle.dumps(error))) == str(raised.value)
        assert [reply.cached_tokens for reply in replies] == [0, 0]


def test_one_invalid_request_in_a_thousand(make_llm):
    bodies = [request("", f"{n}?") | {"documents": ["Short." * (n != 617)]} for n in range(1000)]
    replies = ctx_engine.chat(make_llm(), bodies, build_greedy_params(1), return_exceptions=True)
    assert replies.pop(617).field == "requests[617].documents[0].text"
    assert len(replies) == 999 and all(isinstance(reply, ctx_engine.Reply) for reply in replies)


def test_a_reply_has_the_fields_of_the_server(make_llm, client):
    body = request("ab", ctx={"layout": "provenance"})
    (reply,) = ctx_engine.chat(make_llm(), [body], build_greedy_params(8))
    ours, served = json.loads(json.dumps(reply.to_dict())), client.chat(body)
    (choice,), (served_choice,) = ours["choices"], served["choices"]
    assert ours.keys() <= served.keys() and ours["usage"].keys() <= served["usage"].keys()
    assert choice.keys() <= served_choice.keys() and choice["message"].keys() <= served_choice["message"].keys()
    assert ours["ctx"] == served["ctx"] and ours["usage"]["completion_tokens"] == 8
    assert ctx_engine.verify(body, ours).problems == choice["message"]["citation_problems"] == ["uncited"]


def test_the_nightly_job(make_llm, tmp_path):
    llm, directory = make_llm(), tmp_path / "contracts"
    directory.mkdir()
    for name, content in {"a": text(0), "b": text(1), "empty": ""}.items():
        (directory / f"{name}.txt").write_text(content)
    (tmp_path / "questions.txt").write_text("Who?\r\n\r\nWhen?\r\n", encoding="utf-8-sig")
    run_job = runpy.run_path(Path(__file__).parents[3] / "examples/nightly_job.py")["run_job"]
    assert run_job(llm, directory, tmp_path / "questions.txt", tmp_path / "out.jsonl") == 2
    rows = read_jsonl(tmp_path / "out.jsonl")
    assert [(row["file"][0], row["question"]) for row in rows] == [(f, q) for q in ("Who?", "When?") for f in "abe"]
    assert "citations" in rows[0]["reply"]["choices"][0]["message"] and "is empty" in rows[2]["error"]

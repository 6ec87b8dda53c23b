"""Attention through real engines, against transformers' eager attention."""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

import ctx_engine
from ctx_engine.cli.common import MODEL
from ctx_engine.probing.calibration import Calibration
from tests.helpers import get_cached_tokens, request, run_command, text
from tests.vllm.engine.test_scheduler import build_greedy_params, chat_once, get_scheduler
from tests.vllm.engine.test_splicing import ANYWHERE, LOGPROBS, assert_spliced, store_documents

HEADS = {"probe_heads": True}
LONG = "Which of these many documents says where the old copper bridge stands, and who was it that built it there? " * 3


@pytest.fixture(scope="module")
def assert_true(model, tokenizer):
    def check(prompt, ctx, question="Where is the copper bridge?", **overrides):
        reference = AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager")
        with torch.no_grad():
            layers = reference(torch.tensor([prompt]), output_attentions=True, **overrides).attentions
        rows = next((n for n in range(1, 32) if question.strip() in tokenizer.decode(prompt[-n:])), 32)
        p = torch.cat(layers)[:, :, -rows:]
        parts = p.mean(2).split([region["tokens"] for region in ctx["attention"]], -1)
        mass = torch.stack([part.sum(-1) for part in parts], -1)
        np.testing.assert_allclose(ctx["heads"]["mass"], mass, atol=1e-4)
        np.testing.assert_allclose(ctx["heads"]["entropy"], torch.special.entr(p).sum(-1).mean(-1), atol=1e-4)
        np.testing.assert_allclose([region["mass"] for region in ctx["attention"]], mass.mean((0, 1)), atol=1e-4)

    return check


def test_cold_cached_and_reordered(sync_or_async_client, assert_true, assert_exact):
    cold, again, moved = (
        sync_or_async_client.chat(request(names, LONG, ctx=HEADS)) for names in ("abcd", "abcd", "dcba")
    )
    assert get_cached_tokens(cold) == 0 and get_cached_tokens(again) >= 512 and moved["ctx"]["order"] == [3, 2, 1, 0]
    for reply in (cold, again, moved):
        assert_true(reply["prompt_token_ids"], reply["ctx"], LONG)
        assert_exact(reply)


def test_regions_hold_what_they_name(client, tokenizer, assert_true):
    body = request("abc", ctx=HEADS | {"order": "u-curve", "placement": "first", "excerpts": 64})
    body["messages"][1:1] = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]
    reply = client.chat(body)
    regions, prompt = reply["ctx"]["attention"], iter(reply["prompt_token_ids"])
    texts = [tokenizer.decode(list(itertools.islice(prompt, region["tokens"]))) for region in regions]
    assert [r["region"] for r in regions] == ["sink", "system", *["document"] * 3, "history", "tail"]
    assert [r["document_index"] for r in regions] == [None, None, 0, 2, 1, None, None]
    assert texts[0] == "<|im_start|>" and "Answer briefly" in texts[1] and body["documents"][2]["text"] in texts[3]
    assert "Good day" in texts[5] and texts[6].startswith("<excerpt") and texts[6].endswith("assistant\n")
    assert sum(r["mass"] for r in regions) == pytest.approx(1, abs=1e-5)
    assert_true(reply["prompt_token_ids"], reply["ctx"])


def test_an_uncalibrated_model_says_so_and_others_are_not_probed(client):
    first = client.stream(request("ab", ctx={"probe": True}, n=2, temperature=1))[0]["ctx"]
    assert first["calibrated"] is False and {r["relevance"] for r in first["attention"]} == {None}
    assert "heads" not in first and "uncalibrated" in client.server.log.read_text()
    assert client.chat(request("ab"))["ctx"].keys() == {"order"}


def test_more_probes_at_once_than_one_step_takes(sync_or_async_client, assert_true):
    bodies = [request("ab"[n % 2], ctx=HEADS, max_tokens=1 + n % 3) for n in range(40)]
    with ThreadPoolExecutor(40) as pool:
        replies = list(pool.map(sync_or_async_client.chat, bodies))
    for n, reply in enumerate(replies):
        np.testing.assert_allclose(reply["ctx"]["heads"]["mass"], replies[n % 2]["ctx"]["heads"]["mass"], atol=1e-5)
    assert_true(replies[-1]["prompt_token_ids"], replies[-1]["ctx"])


@pytest.mark.parametrize(
    ("fields", "message"),
    [({"echo": True}, "return the prompt"), ({"documents": [*map(str, range(257))]}, "limit of 256")],
)
def test_refusals(client, fields, message):
    error = client.post(request("a", ctx={"probe": True}) | fields).json()["error"]
    assert error["param"] == "ctx.probe" and message in error["message"]


def test_the_operator_must_allow_it(make_llm):
    with pytest.raises(ctx_engine.InputError, match="CTX_ENGINE_ALLOW=probe"):
        chat_once(make_llm(), request("a", ctx={"probe": True}))


@pytest.mark.parametrize("caching", [True, False])
def test_rows_split_over_chunks_and_preempted(make_llm, monkeypatch, assert_true, caching):
    from ctx_engine.vllm.api.offline import prepare_request

    monkeypatch.setenv("CTX_ENGINE_ALLOW", "probe")
    llm = make_llm(max_num_batched_tokens=13, max_num_seqs=2, enable_prefix_caching=caching)
    prompt, params, submission = prepare_request(llm, request("a", LONG, ctx=HEADS), build_greedy_params())
    engine, scheduler = llm.llm_engine, get_scheduler(llm)
    engine.add_request("0", prompt, params)
    while not (scheduler.running and scheduler.running[0].num_computed_tokens > len(prompt["prompt_token_ids"]) - 25):
        engine.step()
    scheduler.reset_prefix_cache(reset_running_requests=True)
    while not (outputs := engine.step()):
        pass
    assert_true(outputs[0].prompt_token_ids, submission.build_reply_ctx(outputs[0]), LONG)
    assert not scheduler._unreported


def test_a_sliding_window(make_llm, monkeypatch, assert_true):
    monkeypatch.setenv("CTX_ENGINE_ALLOW", "probe")
    windowed = {
        "architectures": ["MistralForCausalLM"],
        "sliding_window": 200,
        "layer_types": ["sliding_attention"] * 2,
    }
    reply = chat_once(make_llm(hf_overrides=windowed, max_num_batched_tokens=256), request("abcd", ctx=HEADS))
    prompt = reply.output.prompt_token_ids
    distance = torch.arange(len(prompt))[:, None] - torch.arange(len(prompt))
    mask = torch.where((distance >= 0) & (distance < 200), 0, -torch.inf)
    assert_true(prompt, reply.ctx, attention_mask=mask[None, None])


def test_unsupported_engines_are_refused_by_name(make_llm, monkeypatch):
    monkeypatch.setenv("CTX_ENGINE_ALLOW", "probe")
    with pytest.raises(ValueError, match="`probe` does not work with another scheduler"):
        make_llm(scheduler_cls="vllm.v1.core.sched.scheduler.Scheduler")


@pytest.mark.extended
def test_the_gpu_runner_with_tensor_parallelism(model, assert_true):
    """Splicing is here too, since this server is slow to start."""
    from ctx_engine.tools.server import list_gpus, start_local_server
    from tests.vllm.conftest import FLAGS, Client

    env = {"CTX_ENGINE_ALLOW": "probe,anywhere"} | ({} if list_gpus() else {"CUDA_VISIBLE_DEVICES": ""})
    flags = [*FLAGS, "--tensor-parallel-size", "1" if len(list_gpus()) == 1 else "2"]
    with start_local_server(model, flags, env=env) as server:
        client = Client(server.wait_until_ready())
        replies = [client.chat(request(names, ctx=HEADS, max_tokens=1)) for names in ("ab", "ab", "ba")]
        store_documents(client.chat, "cd", max_tokens=1)
        spliced = client.chat(request("edfc", ctx=ANYWHERE | {"probe": True}, max_tokens=2, **LOGPROBS))
    assert_spliced(model, spliced, "dc")
    assert get_cached_tokens(replies[1]) >= 256 and replies[2]["ctx"]["order"] == [1, 0]
    for reply in replies:
        assert_true(reply["prompt_token_ids"], reply["ctx"])


def test_calibrate_and_the_probe_command(client, tmp_path, model):
    file = tmp_path / "heads.json"
    assert run_command("calibrate", "--base-url", client.server.url, "-o", file, "--prompts", 8).returncode == 0
    assert Calibration.load_for_model(file, model, (2, 2)).model == "tiny"
    (tmp_path / "request.json").write_text(json.dumps(request("abc") | {"max_tokens": 500}))
    result = run_command(
        "probe", tmp_path / "request.json", "--base-url", client.server.url, "--plot", tmp_path / "p.svg"
    )
    assert all(word in result.stdout for word in ("sink", "[2] c", "uncalibrated", "by position")), result.stderr
    assert "<svg" in (tmp_path / "p.svg").read_text()


def test_the_demo_model_is_calibrated_and_finds_the_document(make_llm, monkeypatch):
    monkeypatch.setenv("CTX_ENGINE_ALLOW", "probe")
    facts = ["The ferry leaves from the north pier at seven.", "The old tower is ninety metres tall.", "Tea is free."]
    body = request("", "How tall is the old tower?", ctx={"probe": True}) | {"documents": facts}
    ctx = chat_once(make_llm(MODEL, kv_cache_memory_bytes=1 << 28), body).ctx
    relevance = {region["document_index"]: region["relevance"] for region in ctx["attention"][2:-2]}
    assert ctx["calibrated"] and max(relevance, key=relevance.get) == 1 and sum(relevance.values()) == pytest.approx(1)


@pytest.mark.parametrize("layout", ["compact", "provenance"])
@pytest.mark.parametrize("unit", ["page", "section", 40])
def test_a_long_document_is_split_into_regions(client, tokenizer, model, layout, unit):
    pages = [f"Seite {n} <doc é> {text(n, 4)}\f" for n in range(3)]
    long = {"text": "".join(pages), "title": "Lease", "sections": [{"start": len(pages[0]), "label": "Rent"}]}
    ctx = {"layout": layout, "probe_regions": unit}
    client.chat(request("", ctx=ctx) | {"documents": [long, text("a")]})
    reply = client.chat(request("", LONG, ctx=ctx) | {"documents": [text("a"), long]})
    row = next(row for row in reply["ctx"]["attention"] if row["document_index"] == 1)
    regions, prompt = row["regions"], reply["prompt_token_ids"]
    assert [r["label"] for r in regions] == {"page": ["1", "2", "3"], "section": [None, "Rent"], 40: [None] * 4}[unit]
    assert [r["start"] for r in regions] + [len(long["text"])] == [0] + [r["end"] for r in regions]
    assert sum(r["tokens"] for r in regions) == row["tokens"] and reply["ctx"]["order"] == [1, 0]
    assert sum(r["mass"] for r in regions) == pytest.approx(row["mass"])
    reference = AutoModelForCausalLM.from_pretrained(model, attn_implementation="eager")
    layers = reference(torch.tensor([prompt]), output_attentions=True).attentions
    weights, start = (
        torch.cat(layers)[:, :, -32:].mean((0, 1, 2)),
        sum(r["tokens"] for r in reply["ctx"]["attention"][:2]),
    )
    for region in regions:
        tokens = slice(start, start := start + region["tokens"])
        assert region["mass"] == pytest.approx(weights[tokens].sum().item(), abs=1e-4)
        first, *_, last = long["text"][region["start"] : region["end"]].split()
        shown = tokenizer.decode(prompt[tokens]).removesuffix("</doc>\n").split()
        assert shown[-1] == last and (first in shown[:3] or not region["start"])


def test_too_many_regions_are_refused(client):
    for unit, body in ((8, request("a")), ("page", request("") | {"documents": ["x\f" * 300]})):
        assert client.post(body | {"ctx": {"probe_regions": unit}}).json()["error"]["param"] == "ctx.probe_regions"

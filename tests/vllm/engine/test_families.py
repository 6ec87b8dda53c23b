"""Windowed, mixed, latent and hybrid models in the real engine, against transformers."""

import functools
import json

import pytest
import torch

import ctx_engine
from benchmarks.models import FAMILIES, write_model
from ctx_engine.tools.server import list_gpus, start_local_server
from ctx_engine.tools.simulate.policies import BASELINE, Policy, Simulator
from ctx_engine.tools.simulate.pool import CacheLayout
from ctx_engine.tools.workload import load_workload
from tests.helpers import generate_retrievals, request, text, write_workload
from tests.vllm.conftest import FLAGS, Client
from tests.vllm.engine.test_scheduler import build_greedy_params, chat_once, get_scheduler
from tests.vllm.engine.test_splicing import (
    ANYWHERE,
    LOGPROBS,
    assert_spliced,
    chat_offline,
    load_model,
    read_reply,
    store_documents,
)


@pytest.fixture
def family_model(tmp_path, family):
    return str(write_model(tmp_path / family, "tiny", weights=True, **FAMILIES[family]))


def assert_equals_transformers(model, output):
    prompt, answer, logprobs = read_reply(output)
    logits = load_model(model)[0].network(torch.tensor([prompt + answer[:-1]]), logits_to_keep=len(answer)).logits[0]
    for step, row in zip(logprobs, logits.log_softmax(-1), strict=True):
        assert list(step.values()) == pytest.approx(row[list(step)].tolist(), abs=2e-3)


@pytest.mark.parametrize("family", ["gemma3", "mistral", "lfm2"])
def test_an_order_resumes_at_a_checkpoint_that_was_planned(make_llm, family_model):
    llm = make_llm(family_model, num_gpu_blocks_override=200, block_size=64)
    for names in ("axy", "bac"):  # the second has a neighbor that would branch after `a`, and one checkpoint is vLLM's
        chat_once(llm, request(names))
    chat_once(llm, request("pbq", ctx={"order": "as-sent"}))
    chat_once(llm, request("rcbs", ctx={"order": "as-sent"}))
    chat_once(llm, request("bcde", ctx={"order": "as-sent"}))
    # No request has missed after `b` or after `bc`, so stock vLLM would have no state there.
    for names, expected_order, num_cached in (("zcb", [2, 1, 0], 256), ("wb", [1, 0], 128)):
        reply = chat_offline(llm, request(names))
        assert (reply.order, reply.cached_tokens) == (expected_order, num_cached)
        assert_equals_transformers(family_model, reply.output)


@pytest.mark.parametrize("family", ["gemma3", "lfm2"])
def test_simulate_agrees_with_the_engine(make_llm, family_model, family, tmp_path):
    llm = make_llm(family_model, num_gpu_blocks_override=81, max_model_len=1024, block_size=64)
    workload = load_workload(write_workload(tmp_path / "w", generate_retrievals(80, topics=4, per_topic=4)))
    simulator, shares = Simulator(workload, family_model, layout=CacheLayout(0, 1, 128 * (family == "gemma3"))), []
    for policy in (BASELINE, Policy()):
        llm.reset_prefix_cache()
        replies = [chat_once(llm, body) for body in workload.generate_requests(None, policy == BASELINE)]
        shares.append(sum(r.cached_tokens for r in replies) / sum(len(r.output.prompt_token_ids) for r in replies))
        assert shares[-1] == pytest.approx(simulator.run_policy(policy, 80 * 64).cached_share, abs=0.03)
    pool = get_scheduler(llm).kv_cache_manager.block_pool
    assert shares[1] > shares[0] + 0.15 and get_scheduler(llm)._planner.active_evictor
    assert len({block.block_id for block in pool.free_block_queue.get_all_free_blocks()}) == 80


@pytest.mark.parametrize("family", ["gemma3", "gpt_oss", "mistral", "deepseek"])
def test_splicing_and_ordering(make_llm, monkeypatch, family_model):
    from ctx_engine.vllm.worker.self_test import KernelSelfTest
    from tests.vllm.worker.test_layers import get_worker

    monkeypatch.setenv("CTX_ENGINE_ALLOW", "anywhere")
    llm = make_llm(family_model, max_num_batched_tokens=100, max_num_seqs=4, block_size=64)
    store_documents(functools.partial(chat_offline, llm), "bc")
    chat_once(llm, request("pqr"))
    bodies = [request("rsqp"), request("acdb", text("q", 2), ctx=ANYWHERE)]
    exact, spliced = ctx_engine.chat(llm, bodies, build_greedy_params(6, logprobs=5))
    assert (exact.order, exact.cached_tokens) == ([3, 2, 0, 1], 384)
    assert_equals_transformers(family_model, exact.output)
    assert_spliced(family_model, spliced, "cb")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # from here on the Triton kernels run
    adapter = (worker := get_worker(llm)).ctx_adapter
    results = KernelSelfTest(worker.model_runner, adapter.groups).compare_kernels(
        adapter.splicer, adapter.recomputer, None
    )
    assert len(results) >= 3 and all(result.passed for result in results), results


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (FAMILIES["lfm2"], "recurrent"),
        (
            {"model_type": "gpt2", "activation_function": "relu", "bos_token_id": 0},
            "this model: the KV of .* depends on position",
        ),
    ],
    ids=["hybrid", "absolute positions"],
)
def test_a_model_that_cannot_be_spliced_is_refused_by_name(make_llm, monkeypatch, tmp_path, overrides, cause):
    monkeypatch.setenv("CTX_ENGINE_ALLOW", "anywhere")
    with pytest.raises(ValueError, match=f"`anywhere` does not work with {cause}"):
        make_llm(str(write_model(tmp_path, "tiny", weights=True, **overrides)))


@pytest.mark.extended
def test_ngram_speculation_in_the_gpu_runner(model):
    env = {"CTX_ENGINE_ALLOW": "anywhere"} | ({} if list_gpus() else {"CUDA_VISIBLE_DEVICES": ""})
    speculation = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_min": 1, "prompt_lookup_max": 2}
    with start_local_server(model, [*FLAGS, "--speculative-config", json.dumps(speculation)], env=env) as server:
        client = Client(server.wait_until_ready())
        store_documents(client.chat, "b", max_tokens=1)
        # The bias makes it repeat tokens of the prompt, so that there are drafts.
        words = load_model(model)[1].encode(" river stone")
        bias = {"logit_bias": dict.fromkeys(map(str, words), 100)}
        reply = client.chat(request("cb", ctx=ANYWHERE, max_tokens=8, **bias, **LOGPROBS))
        client.chat(request("de", max_tokens=1))
        ordered = client.chat(request("ed", max_tokens=4, **bias, **LOGPROBS))
        assert client.read_metric("vllm:spec_decode_num_draft_tokens_total") > 0
    assert_spliced(model, reply, "b")
    assert ordered["ctx"]["order"] == [1, 0]
    assert_equals_transformers(model, ordered)


def test_a_draft_model_is_refused_by_name(make_llm, monkeypatch, model):
    monkeypatch.setenv("CTX_ENGINE_ALLOW", "anywhere")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(ValueError, match=r"speculation by a draft model \(draft_model\)"):
        make_llm(speculative_config={"method": "draft_model", "model": model, "num_speculative_tokens": 2})

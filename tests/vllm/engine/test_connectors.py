"""KV connectors beside the real scheduler. Blocks really move to the second tier and back."""

import functools
import random

import pytest

from ctx_engine.tools.simulate.policies import Policy, Simulator
from ctx_engine.tools.simulate.pool import CacheLayout
from ctx_engine.tools.workload import load_workload
from tests.helpers import build_chat, generate_retrievals, request, write_workload
from tests.vllm.engine.test_binding import add_request, drain_engine
from tests.vllm.engine.test_scheduler import ONE_PROMPT, build_greedy_params, chat_once, get_scheduler
from tests.vllm.engine.test_splicing import (
    ANYWHERE,
    assert_logprobs,
    assert_spliced,
    chat_offline,
    load_model,
    read_reply,
    store_documents,
)

BLOCK_BYTES = 64 * 2 * 2 * 64 * 4  # of the tiny model


def configure_connector(name, role="kv_both", **options):
    return {"kv_transfer_config": {"kv_connector": name, "kv_role": role, "kv_connector_extra_config": options}}


def configure_offloading(num_blocks=400, **options):
    return configure_connector("OffloadingConnector", cpu_bytes_to_use=num_blocks * BLOCK_BYTES, **options)


def clear_gpu_cache(llm):
    """The tier keeps its blocks."""
    drain_engine(llm)
    for _ in range(3):  # stores complete in later steps
        llm.generate({"prompt_token_ids": [1]}, build_greedy_params(), use_tqdm=False)
    assert get_scheduler(llm).kv_cache_manager.reset_prefix_cache()


def assert_exact_logprobs(model, output):
    assert_logprobs(model, load_model(model)[0].allocate_kv(2048), *read_reply(output), start=0)


@pytest.mark.parametrize("options", [{}, {"blocks_per_chunk": 2}], ids=["asked", "estimated"])
def test_an_order_follows_a_path_that_only_the_tier_holds(make_llm, model, options):
    llm = make_llm(**configure_offloading(**options))
    chat_once(llm, request("abcd"))
    clear_gpu_cache(llm)
    reply = chat_offline(llm, request("dcxba"))
    assert reply.order[:4] == [4, 3, 1, 0] and reply.cached_tokens == 512
    assert_exact_logprobs(model, reply.output)
    add_request(llm, "aborted", request("ab"))  # before the connector has heard of it
    llm.llm_engine.abort_request(["aborted"])
    clear_gpu_cache(llm)
    assert not get_scheduler(llm).connector.connector_scheduler._req_status.keys() - get_scheduler(llm).finished_req_ids


def test_the_example_connector_computes_no_more_than_none_and_never_splices(make_llm, monkeypatch, tmp_path, model):
    monkeypatch.setenv("CTX_ENGINE_ALLOW", "anywhere")
    llm = make_llm(**configure_connector("ExampleConnector", shared_storage_path=str(tmp_path)), **ONE_PROMPT)
    first, second = (chat_once(llm, request(names)) for names in ("abc", "cba"))
    assert second.output.prompt_token_ids == first.output.prompt_token_ids and second.cached_tokens == 384
    chat_once(llm, request("xyz"))
    loaded = chat_offline(llm, request("bca"))
    assert loaded.order == [2, 0, 1] and loaded.cached_tokens == 384
    assert_exact_logprobs(model, loaded.output)
    store_documents(functools.partial(chat_offline, llm), "de")
    reply = chat_offline(llm, request("fde", ctx=ANYWHERE))
    assert reply.ctx["spliced_tokens"] == 0
    assert_exact_logprobs(model, reply.output)


def test_an_unknown_connector_gets_stock_prompts_and_a_warning(make_llm, monkeypatch, caplog):
    monkeypatch.setenv("CTX_ENGINE_ALLOW", "anywhere")
    from ctx_engine.request.errors import logger

    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    llm = make_llm(**configure_connector("DecodeBenchConnector"))
    assert not type(get_scheduler(llm)).__module__.startswith("ctx_engine")
    assert [chat_once(llm, request(names)).order for names in ("abcd", "dcba")] == [[0, 1, 2, 3]] * 2
    assert "DecodeBenchConnector is unknown" in caplog.text and "every request is exact" in caplog.text


@pytest.mark.parametrize(
    ("fields", "unknown", "allows_splicing"),
    [
        (configure_offloading(), None, True),
        (configure_offloading(store_trigger="on_handoff"), None, False),  # which ignores a limit of 0
        (configure_offloading(spec_name="TieringOffloadingSpec"), None, False),
        (configure_connector("LMCacheMPConnector"), None, False),
        (configure_connector("LMCacheConnectorV1", "kv_producer"), "LMCacheConnectorV1 as kv_producer", False),
        (configure_connector("NixlPushConnector"), "NixlPushConnector", False),
        (configure_connector("MultiConnector", connectors=[{"kv_connector": "OffloadingConnector"}]), None, False),
        (configure_connector("MultiConnector", connectors=[{"kv_connector": "Mine"}]), "Mine", False),
    ],
)
def test_what_each_connector_allows(fields, unknown, allows_splicing):
    from types import SimpleNamespace

    from vllm.config import KVTransferConfig

    from ctx_engine.vllm import connectors

    config = SimpleNamespace(kv_transfer_config=KVTransferConfig(**fields["kv_transfer_config"]))
    assert (connectors.find_unknown_connector(config), connectors.allows_splicing(config)) == (unknown, allows_splicing)


@pytest.mark.parametrize("chunk_tokens", [100, 2048])
def test_stored_documents_come_back_and_approximate_blocks_never_leave(make_llm, monkeypatch, model, chunk_tokens):
    monkeypatch.setenv("CTX_ENGINE_ALLOW", "anywhere")
    llm = make_llm(
        max_num_batched_tokens=chunk_tokens, max_num_seqs=4, **configure_offloading(offload_prompt_only=False)
    )
    send = functools.partial(chat_offline, llm)
    store_documents(send, "bc")
    assert_spliced(model, send(request("acb", ctx=ANYWHERE)), "cb")
    clear_gpu_cache(llm)
    exact = send(request("acb", ctx={"order": "as-sent"}))
    assert exact.cached_tokens == 128  # the first document
    assert_exact_logprobs(model, exact.output)
    clear_gpu_cache(llm)
    assert_spliced(model, loaded := send(request("abdc", ctx=ANYWHERE)), "bc")
    kept = loaded.ctx["spliced_tokens"] - loaded.ctx["recomputed_tokens"]
    assert 128 + kept - 20 < loaded.cached_tokens < 128 + kept  # neither the documents nor the first one are computed


def test_under_load_every_offloaded_block_is_exact(make_llm, monkeypatch, model):
    """Afterwards each prompt is sent exactly, and loads whatever the tier has under its hashes."""
    monkeypatch.setenv("CTX_ENGINE_ALLOW", "anywhere")
    limits = {"max_num_batched_tokens": 200, "num_gpu_blocks_override": 36, "max_model_len": 1536}
    llm, rng, done = make_llm(async_scheduling=True, **limits, **configure_offloading()), random.Random(0), {}
    engine, scheduler = llm.llm_engine, get_scheduler(llm)
    for number, names in enumerate(generate_retrievals(30, topics=2, per_topic=4)):
        body = request(names) if number % 3 else build_chat(*["abc", names][: rng.randint(1, 2)])
        add_request(llm, str(number), body | {"ctx": rng.choice([None, ANYWHERE, ANYWHERE])}, rng.choice([1, 5, 70]))
        for _ in range(rng.randrange(10)):
            done |= {output.request_id: output for output in engine.step() if output.finished}
        if rng.random() < 0.15:
            engine.abort_request([str(number)])
    done |= drain_engine(llm)
    assert sum(bool(output.prompt_token_ids.report.num_spliced_tokens) for output in done.values()) > 8
    for output in done.values():
        clear_gpu_cache(llm)
        prompt = {"prompt_token_ids": list(output.prompt_token_ids)}
        assert_exact_logprobs(model, llm.generate(prompt, build_greedy_params(logprobs=5), use_tqdm=False)[0])
    assert not (scheduler._records or scheduler._storer._pending or scheduler._binder.has_logged_error)


@pytest.mark.parametrize("reuse", ["prefix", "anywhere"])
def test_simulate_agrees_with_the_engine_on_a_second_tier(make_llm, monkeypatch, model, tmp_path, reuse):
    monkeypatch.setenv("CTX_ENGINE_ALLOW", "anywhere")
    llm = make_llm(num_gpu_blocks_override=25, max_model_len=1024, **configure_offloading(72))
    workload, computed = load_workload(write_workload(tmp_path, generate_retrievals(50, topics=4, per_topic=4))), 0
    for body in workload.generate_requests(None, False):
        reply = chat_once(llm, body | {"ctx": {"reuse": reuse}})
        computed += reply.ctx.get("computed_tokens") or len(reply.output.prompt_token_ids) - reply.cached_tokens
    with_tier, without = (
        Simulator(workload, model, layout=CacheLayout(size)).run_policy(Policy(reuse=reuse), 24 * 64).computed_tokens
        for size in (72 * 64, 0)
    )
    assert reuse == "anywhere" or get_scheduler(llm)._planner.active_tier_evictor
    assert computed == pytest.approx(with_tier, rel=0.03) and computed < 0.85 * without

"""Routers, other clients and routes, metrics and faults."""

import json
import re
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest

from benchmarks.soak import read_metric, run_soak
from ctx_engine import Affinity, affinity_key
from ctx_engine.tools.server import find_free_port, list_gpus, start_local_server
from tests.helpers import get_cached_tokens, request, text
from tests.integrations.test_adapters import render_open_webui_prompt
from tests.vllm.conftest import FLAGS, KEY, Client

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def router(servers):
    port, workers = find_free_port(), [servers[name].url for name in ("async", "sync")]
    flags = [
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--prometheus-host",
        "127.0.0.1",
        "--prometheus-port",
        find_free_port(),
    ]
    flags += ["--policy", "consistent_hash", "--worker-startup-check-interval", 1, "--worker-urls", *workers]
    with subprocess.Popen([Path(sys.executable).with_name("vllm-router"), *map(str, flags)]) as process:
        try:
            while process.poll() is None:
                with suppress(httpx.TransportError):
                    if httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success:
                        break
                time.sleep(0.2)
            yield SimpleNamespace(url=f"http://127.0.0.1:{port}")
        finally:
            process.kill()


def test_overlapping_requests_meet_behind_vllm_router(router, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    for choose in (affinity_key, Affinity.discover(router.url, 2, "tiny").key):
        client, replicas = Client(router), set()
        for topic in range(16):
            names, replies = [f"{topic}-{n}" for n in range(3)], []
            for body in (request(names), request(names[::-1], "And the harbour?")):
                client.http.headers["X-Session-ID"] = choose(body)
                replies.append(client.chat(body | {"ctx": {"identify": True}, "max_tokens": 1}))
            assert replies[0]["ctx"]["replica"] == replies[1]["ctx"]["replica"] and get_cached_tokens(replies[1]) >= 384
            replicas.add(replies[0]["ctx"]["replica"])
        assert len(replicas) == 2


@pytest.mark.extended
@pytest.mark.skipif(len(list_gpus()) == 1, reason="needs two GPUs, or none")
def test_overlapping_requests_meet_under_data_parallelism_with_two_api_servers(model):
    with start_local_server(
        model, [*FLAGS, "--data-parallel-size", "2", "--api-server-count", "2", "--distributed-executor-backend", "uni"]
    ) as server:
        first, replicas = Client(server.wait_until_ready()), set()
        for topic in range(8):
            client, names = Client(server), [f"{topic}-{n}" for n in range(3)]  # a new connection, to either server
            replicas.add(client.chat(request(names, ctx={"identify": True}))["ctx"]["replica"])
            assert get_cached_tokens(client.chat(request(names[::-1]))) >= 384
        engines = re.findall(r'vllm:prompt_tokens_total\{engine="\d".* [1-9]', first.http.get("/metrics").text)
        assert len(engines) == 2 and len(replicas) == 1 and first.read_metric("ctx_engine_requests_total") == 16


def test_open_webui_gains_and_its_citations_stay_right(client, stock, tokenizer):
    def build_body(order):
        sources = [(number, name[0], text(name)) for number, name in order]
        return {"messages": [{"role": "user", "content": render_open_webui_prompt(sources)}]}

    client.chat(build_body([(1, "a1"), (1, "a2"), (2, "b1")]))
    renumbered = build_body([(1, "b1"), (2, "a1"), (2, "a2")])
    reply = client.chat(renumbered)
    assert get_cached_tokens(reply) >= 384 and "b.pdf is [1], a.pdf is [2]." in tokenizer.decode(
        reply["prompt_token_ids"]
    )
    doubtful = {"messages": [{"role": "user", "content": render_open_webui_prompt([(1, "a", "x</source>y")])}]}
    assert client.chat(doubtful)["prompt_token_ids"] == stock.chat(doubtful)["prompt_token_ids"]


def test_the_example_and_a_haystack_pipeline(client, monkeypatch):
    from haystack import Document, Pipeline
    from haystack.components.generators.chat import OpenAIChatGenerator
    from haystack.dataclasses import ChatMessage

    from ctx_engine.integrations.haystack import CtxEngineDocuments

    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    url, pipeline = f"{client.server.url}/v1", Pipeline()
    assert "cached tokens: " in subprocess.check_output(
        [sys.executable, ROOT / "examples/openai_client.py", url], text=True
    )
    pipeline.add_component("ctx", CtxEngineDocuments())
    pipeline.add_component(
        "llm", OpenAIChatGenerator(model="tiny", api_base_url=url, generation_kwargs={"max_tokens": 1})
    )
    pipeline.connect("ctx.generation_kwargs", "llm.generation_kwargs")
    for names in ("abc", "cba"):
        inputs = {
            "documents": [Document(content=text(name)) for name in names],
            "messages": [ChatMessage.from_user("?")],
        }
        usage = pipeline.run(inputs)["llm"]["replies"][0].meta["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] >= 384


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/completions", {"prompt": "Hi"}),
        ("/cohere/v2/chat", {"messages": [{"role": "user", "content": "Hi"}]}),
        ("/v1/chat/completions/batch", {"messages": [[{"role": "user", "content": "Hi"}]]}),
    ],
)
def test_other_routes_refuse_documents(client, path, fields):
    refused = client.post(fields | {"documents": ["Text."]}, path)
    assert refused.status_code == 400 and "/v1/chat/completions" in refused.text
    assert client.post(fields, path).status_code == 200


def test_the_batch_route_refuses_documents_on_messages(client):
    body = {"messages": [[{"role": "user", "content": "Hi", "documents": ["Text."]}]]}
    assert client.post(body, "/v1/chat/completions/batch").status_code == 400


def test_tokenize_honours_documents(client):
    body = request("abc", ctx={"order": "stable"})
    body["documents"][0]["score"] = 0.5
    assert client.post(body, "/tokenize").json()["tokens"] == client.chat(body)["prompt_token_ids"]
    assert client.post(body | {"documents": [""]}, "/tokenize").status_code == 400


def test_metrics_count_and_the_dashboard_reads_only_real_ones(client):
    names = [
        *(f'document_tokens_total{{state="{state}"}}' for state in ("cached", "computed")),
        *("excerpt_tokens_total", "compression_saved_tokens_total", "planning_seconds_count", "scoring_seconds_count"),
        *('fallbacks_total{reason="prompt_text"}', 'quotes_total{result="failed"}'),
    ]

    def measure_increments(body):
        before = [read_metric(client.http, f"ctx_engine_{name}") for name in names]
        client.chat(body)
        return [read_metric(client.http, f"ctx_engine_{name}") - old for name, old in zip(names, before, strict=True)]

    hit, computed, *rest = measure_increments(request("abc"))
    assert (hit, rest) == (0, [0, 0, 1, 0, 0, 0]) and 360 < computed < 400
    hit, missed, excerpts, *_ = measure_increments(request("cba", ctx={"excerpts": 64}))
    assert hit + missed == computed and missed < 64 and excerpts > 20
    assert measure_increments(request("a", ctx={"keep": 0.5, "compress": "entropy"}))[3:6] == [
        pytest.approx(60, abs=8),
        1,
        1,
    ]
    false = {"structured_outputs": {"choice": ["<quote>No</quote>"]}, "max_tokens": 30, "ignore_eos": False}
    assert measure_increments(request("a", prompt_logprobs=0))[6] == measure_increments(request("a") | false)[7] == 1
    exposed = client.http.get("/metrics").text
    queries = [
        target["expr"]
        for panel in json.loads((ROOT / "deploy/grafana.json").read_text())["panels"]
        for target in panel["targets"]
    ]
    assert (
        all(name in exposed for name in re.findall(r"rate\(([\w:]+)", " ".join(queries))) and client.salt not in exposed
    )


def test_a_short_soak(servers):
    results = run_soak(servers["async"], servers["stock"], 250)
    assert results["requests"].keys() == {
        "answered",
        "equal to stock",
        "recomputed",
        "refused",
        "disconnected",
        "reset",
    }

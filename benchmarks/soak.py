"""Mixed and hostile traffic on real vLLM, with a cache small enough to preempt. It fails on any fault."""

import random
import tempfile
import time
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import httpx
import psutil
import typer

from benchmarks.common import RESULTS, save
from benchmarks.models import write_model
from ctx_engine.tools.probe.synthetic import generate_cases
from ctx_engine.tools.server import Server, start_local_server

CHAT = "/v1/chat/completions"
FEATURES: list[dict[str, Any]] = [
    *({} for _ in range(12)),
    *({"order": order} for order in ("stable", "as-sent", "u-curve", "asymmetric")),
    {"layout": "provenance", "index": True, "conflicts": "recency", "budget": 400},
    {"layout": "quote-first", "constrain": True},
    {"layout": "provenance", "retries": 1},
    {"keep": 0.6, "compress": "entropy"},
    {"keep": 0.4, "compress": "question"},
    {"probe": True},
    {"probe": True, "keep": 0.6, "compress": "entropy"},
    *({"reuse": "anywhere", "recompute_ratio": ratio} for ratio in (0, 0.15, 0.15, 0.5, 1)),
    {"reuse": "anywhere", "excerpts": 40},
    {"reuse": "anywhere", "probe": True},
]
BAD: list[dict[str, Any]] = [
    {"documents": [{"text": ""}]},
    {"documents": "text"},
    {"documents": [{"id": 1, "text": "a"}, {"id": 1, "text": "b"}]},
    {"documents": ["word " * 3000]},
    {"ctx": {"keep": 0}},
    {"vllm_xargs": {"ctx_plan": "{}"}},
]
DOCUMENTS = [document for request, _ in generate_cases(12) for document in request["documents"]]


def read_metric(client: httpx.Client, name: str) -> float:
    lines = client.get("/metrics").text.splitlines()
    return sum(float(line.rpartition(" ")[2]) for line in lines if line.startswith((f"{name}{{", f"{name} ")))


def send_request(number: int, client: httpx.Client, stock: httpx.Client) -> str:
    """Sends a request, checks its reply, and says what kind it was."""
    rng = random.Random(number)
    ctx, topic, chance = rng.choice(FEATURES), rng.randrange(len(DOCUMENTS) - 6), rng.random()
    tokens = rng.choice([1, 1, 1, 2, 2, 4, 8, 40])
    body: dict[str, Any] = {
        "messages": [{"role": "user", "content": f"Who designed number {number}?"}],
        "documents": rng.sample(DOCUMENTS[topic : topic + 6], rng.randint(0, 4)),
        "ctx": ctx,
        "cache_salt": f"tenant {int(1 / (rng.random() + 0.001))}",
    } | {"temperature": 0, "max_tokens": tokens, "return_token_ids": True, "ignore_eos": "constrain" not in ctx}
    if number % 200 == 100:
        client.post("/reset_prefix_cache?reset_running_requests=true").raise_for_status()
        return "reset"
    if chance < 0.05:
        assert client.post(CHAT, json=body | {"documents": ["Text."]} | rng.choice(BAD)).status_code == 400, number
        return "refused"
    if chance < 0.12 and "retries" not in ctx:
        with client.stream(
            "POST", CHAT, json=body | {"stream": True, "max_tokens": 300, "n": 2, "temperature": 1}
        ) as live:
            if rng.random() < 0.5:
                next(live.iter_lines())
        return "disconnected"
    reply = client.post(CHAT, json=body).raise_for_status().json()
    if body["documents"]:
        assert sorted(reply["ctx"]["order"] + reply["ctx"].get("dropped", [])) == [*range(len(body["documents"]))], (
            number
        )
        assert "probe" not in ctx or abs(sum(r["mass"] for r in reply["ctx"]["attention"]) - 1) < 1e-4, number
    if reply.get("ctx", {}).get("recomputed_tokens"):
        assert reply["ctx"]["recomputed_tokens"] < reply["ctx"]["spliced_tokens"], number
        return "recomputed"
    if chance < 0.9 or "constrain" in ctx or ("reuse" in ctx and ctx.get("recompute_ratio") != 1):
        return "answered"
    cold = {"prompt": reply["prompt_token_ids"], "cache_salt": uuid.uuid4().hex, "max_tokens": tokens, "temperature": 0}
    truth = stock.post("/v1/completions", json=cold | {"ignore_eos": True, "return_token_ids": True}).json()
    assert truth["choices"][0]["token_ids"] == reply["choices"][0]["token_ids"], number
    return "equal to stock"


def run_soak(server: Server, stock: Server, count: int) -> dict[str, Any]:
    """`server` must allow every feature, and have vLLM's development routes."""
    client, baseline = (httpx.Client(base_url=one.url, timeout=600, trust_env=False) for one in (server, stock))
    process, kinds, memory = psutil.Process(server.process.pid), Counter[str](), []
    with client, baseline, ThreadPoolExecutor(12) as pool:
        for first in range(0, count, count // 5):
            kinds.update(
                pool.map(lambda number: send_request(number, client, baseline), range(first, first + count // 5))
            )
            memory.append(sum(p.memory_info().rss for p in (process, *process.children(recursive=True))) >> 20)
        deadline = time.monotonic() + 60
        while read_metric(client, "vllm:num_requests_running") + read_metric(client, "vllm:kv_cache_usage_perc"):
            assert time.monotonic() < deadline, "requests or blocks were left behind"
            time.sleep(0.2)
        assert "Traceback" not in server.log.read_text() and client.get("/health").is_success
        return {
            "requests": dict(kinds),
            "preemptions": read_metric(client, "vllm:num_preemptions_total"),
            "mb_by_fifth": memory,
        }


def main(count: int = 10_000, out: Path = RESULTS) -> None:
    flags = ["--dtype", "float32", "--enforce-eager", "--max-model-len", "1536", "--num-gpu-blocks-override", "32"]
    flags += ["--gpu-memory-utilization", "0.2", "--max-num-batched-tokens", "512", "--disable-uvicorn-access-log"]
    with tempfile.TemporaryDirectory() as directory:
        model = str(write_model(Path(directory), "tiny", weights=True))
        env = {
            "CTX_ENGINE_ALLOW": "probe,entropy,question,anywhere",
            "CTX_ENGINE_SCORER": model,
            "VLLM_SERVER_DEV_MODE": "1",
        }
        with (
            start_local_server(model, flags, env=env) as server,
            start_local_server(model, flags, plugin=False) as stock,
        ):
            results = run_soak(server.wait_until_ready(), stock.wait_until_ready(), count)
    print(results)
    save(out / "soak.json", results)


if __name__ == "__main__":
    typer.run(main)

"""Latency of each feature through Python, the CLI and HTTP, for 10 and for 100 documents."""

import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import typer

import ctx_engine
from benchmarks.common import RESULTS, save
from benchmarks.models import write_model
from ctx_engine.tools.probe.synthetic import generate_cases
from ctx_engine.tools.server import start_local_server

FEATURES: dict[str, dict[str, Any]] = {
    "default": {},
    "provenance": {"layout": "provenance", "index": True},
    "constrain": {"layout": "quote-first", "constrain": True},
    "probe": {"probe": True},
    "salience": {"keep": 0.7, "compress": "salience"},
    "question": {"keep": 0.33, "compress": "question"},
    "anywhere": {"reuse": "anywhere"},
}
SIZES = (10, 100)
SEEDS = itertools.count()


def build_request(size: int, ctx: dict[str, Any]) -> dict[str, Any]:
    """Each call uses a new seed, so that no document is cached."""
    bodies = [body for body, _ in generate_cases(size, next(SEEDS))]
    return bodies[0] | {"documents": [d for body in bodies for d in body["documents"]][:size], "ctx": ctx}


def measure_latency(
    call: Callable[[dict[str, Any]], object], size: int, ctx: dict[str, Any], repeats: int = 3
) -> float:
    """Returns the median latency in milliseconds."""
    times = []
    for _ in range(repeats):
        body, start = build_request(size, ctx), time.perf_counter()
        call(body)
        times.append(time.perf_counter() - start)
    return round(1000 * statistics.median(times), 1)


def measure_interference(
    post_request: Callable[[dict[str, Any]], object], large_request: dict[str, Any]
) -> dict[str, float]:
    """Measures the latency of typical requests while the server processes `large_request`."""
    with ThreadPoolExecutor(1) as pool:
        start, times, future = time.perf_counter(), [], pool.submit(post_request, large_request)
        while not future.done():
            times.append(measure_latency(post_request, SIZES[0], {}, repeats=1))
        future.result()
    return {"huge": round(1000 * (time.perf_counter() - start)), "median": statistics.median(times), "max": max(times)}


def build_answer(body: dict[str, Any]) -> str:
    return "".join(f'<quote doc="{n}">{document["text"][:-1]}</quote>' for n, document in enumerate(body["documents"]))


def run_command(directory: Path, name: str, body: dict[str, Any]) -> None:
    (directory / "request.json").write_text(json.dumps(body))
    (directory / "answer.txt").write_text(build_answer(body))
    files = ["request.json", "answer.txt"][: 1 + (name == "verify")]
    subprocess.run([sys.executable, "-m", "ctx_engine", name, *files], cwd=directory, check=True, capture_output=True)


def main(out: Path = RESULTS) -> None:
    """A tiny model generates, so that ctx-engine's overhead dominates. The scorers are real."""
    with tempfile.TemporaryDirectory() as directory:
        model = str(write_model(Path(directory), "tiny", weights=True))
        env = {"CTX_ENGINE_ALLOW": "probe,salience,question,anywhere"}
        pack = ctx_engine.pack
        with start_local_server(model, ["--max-model-len", "16384"], env=env) as server:
            client = httpx.Client(base_url=server.wait_until_ready().url, timeout=600, trust_env=False)

            def post_request(body: dict[str, Any]) -> None:
                client.post(
                    "/v1/chat/completions", json=body | {"max_tokens": 1, "cache_salt": str(time.time())}
                ).raise_for_status()

            calls: dict[str, tuple[Callable[[dict[str, Any]], object], dict[str, Any]]] = {
                "HTTP, packed beforehand": (lambda body: post_request(pack(body).request), {}),
                **{f"HTTP, {name}": (post_request, ctx) for name, ctx in FEATURES.items()},
                **{
                    f"Python, {name}": (pack, FEATURES[name])
                    for name in ("default", "provenance", "salience", "question")
                },
                "Python, verify": (lambda body: ctx_engine.verify(body, build_answer(body)), {}),
                **{f"CLI, {name}": (partial(run_command, Path(directory), name), {}) for name in ("pack", "verify")},
            }
            results = {
                name: [measure_latency(call, size, ctx) for size in SIZES] for name, (call, ctx) in calls.items()
            }
            long = build_request(1000, {"budget": 4000})
            long["documents"] = [document | {"text": f"{document['text']} " * 20} for document in long["documents"]]
            large_requests = {
                "1,000 long documents, with a budget": long,
                "300, compressed": build_request(300, FEATURES["question"]),
            }
            interference = {name: measure_interference(post_request, body) for name, body in large_requests.items()}
    print(*results.items(), interference, sep="\n")
    save(out / "interfaces.json", {"documents": SIZES, "ms": results, "ms beside a huge request": interference})


if __name__ == "__main__":
    typer.run(main)

"""The API process's request rate and its first bursts, beside stock vLLM's, with a model that takes no time."""

import asyncio
import json
import random
import statistics
import tempfile
import time
from contextlib import ExitStack
from itertools import batched
from pathlib import Path
from typing import Any

import aiohttp
import psutil
import typer

from benchmarks.common import RESULTS, save
from benchmarks.models import NULL_MODEL_FLAGS, write_model
from ctx_engine.tools.server import Server, start_local_server
from ctx_engine.tools.workload import load_workload

CONCURRENCY, NUM_BURSTS, NUM_ROUNDS, NUM_KNOWN_QUERIES = 32, 5, 3, 40
FLAGS = [
    *NULL_MODEL_FLAGS,
    *("--max-model-len", "8192", "--max-num-seqs", "64", "--max-num-batched-tokens", "65536"),
    "--disable-uvicorn-access-log",
]


async def send_bodies(url: str, bodies: list[bytes]) -> None:
    """With aiohttp and encoded bodies, so that the client takes little of the machine."""
    remaining = iter(bodies)
    async with aiohttp.ClientSession(
        url, headers={"Content-Type": "application/json"}, raise_for_status=True
    ) as session:

        async def send_remaining() -> None:
            for body in remaining:
                async with session.post("/v1/chat/completions", data=body) as response:
                    assert (await response.json())["usage"]["completion_tokens"] == 1

        await asyncio.gather(*(send_remaining() for _ in range(CONCURRENCY)))


def measure_requests(server: Server, requests: list[dict[str, Any]], salt: str) -> dict[str, float]:
    bodies = [json.dumps(request | {"max_tokens": 1, "cache_salt": salt}).encode() for request in requests]
    process = psutil.Process(server.process.pid)
    cpu_seconds, memory, start = sum(process.cpu_times()[:2]), process.memory_info().rss, time.perf_counter()
    asyncio.run(send_bodies(server.url, bodies))
    return {
        "requests_per_second": round(len(bodies) / (time.perf_counter() - start), 1),
        "api_cpu_ms_per_request": round(1000 * (sum(process.cpu_times()[:2]) - cpu_seconds) / len(bodies), 2),
        "api_memory_growth_mb": (process.memory_info().rss - memory) >> 20,
    }


def main(workloads: Path, name: str = "nq", count: int = 1500, out: Path = RESULTS) -> None:
    """WORKLOADS holds the directory NAME, whose requests have ten documents. The scheduler is the real one."""
    workload, rng = load_workload(workloads / name), random.Random(0)
    builders = {"stock": workload.build_baseline_request, "ctx-engine": workload.build_request}
    known = [
        query.model_copy(update={"documents": rng.sample(query.documents, len(query.documents))})
        for query in rng.choices(workload.queries[:NUM_KNOWN_QUERIES], k=count)
    ]
    results: dict[str, Any] = {arm: {"bursts of new documents": [], "rounds": []} for arm in builders}
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        model = str(write_model(Path(directory), "tiny"))
        servers = {
            arm: stack.enter_context(start_local_server(model, FLAGS, plugin=arm != "stock")) for arm in builders
        }
        for arm, server in [(arm, server.wait_until_ready()) for arm, server in servers.items()]:
            for index, queries in enumerate(batched(workload.queries[-NUM_BURSTS * CONCURRENCY :], CONCURRENCY)):
                burst = [*map(builders[arm], queries)]
                results[arm]["bursts of new documents"].append(measure_requests(server, burst, f"burst {index}"))
            measure_requests(server, [*map(builders[arm], workload.queries[:NUM_KNOWN_QUERIES])], "known")
        for _ in range(NUM_ROUNDS):  # the arms alternate, so that a drift in the machine's speed hits both
            for arm, server in servers.items():
                results[arm]["rounds"].append(measure_requests(server, [*map(builders[arm], known)], "known"))
    for arm, result in results.items():
        rounds = result.pop("rounds")
        result["known documents"] = {key: statistics.median(row[key] for row in rounds) for key in rounds[0]}
        print(arm, *result["bursts of new documents"], result["known documents"], sep="\n  ")
    save(out / "api-process.json", results)


if __name__ == "__main__":
    typer.run(main)

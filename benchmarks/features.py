"""Probes, compression and splicing beside ContextPilot's orders, on one live server with dummy weights."""

import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer

from benchmarks.common import RESULTS, compute_cache_tokens, load_peer_workload, save
from benchmarks.models import write_model
from benchmarks.serving import TURN, reset_cache, summarize_run
from ctx_engine.api.client import TrafficConfig, send_requests
from ctx_engine.tools.server import list_gpus, start_local_server
from ctx_engine.tools.workload import Workload, load_workload

SERIAL_SHARE = 0.1
OPTIONS: dict[str, dict[str, Any]] = {
    "default": {},
    "probe": {"probe": True},
    "salience 0.7": {"keep": 0.7, "compress": "salience"},
    "question 0.33": {"keep": 0.33, "compress": "question"},
    "anywhere": {"reuse": "anywhere"},
    "anywhere, ratio 0": {"reuse": "anywhere", "recompute_ratio": 0},
}


def main(
    workloads: Path,
    name: str = "squad",
    count: int = 600,
    shape: str = "8b" if list_gpus() else "tiny",
    out: Path = RESULTS,
) -> None:
    """The first COUNT requests of the workload NAME, with a medium cache. Scoring is timed too.

    From an empty cache, nine tenths run 32 at a time. The rest then run one at a time.
    """
    whole = load_workload(workloads / name)
    data = Workload(name, whole.corpus, whole.queries[:count])
    peer, ours = load_peer_workload(workloads / name, data, "online-medium"), [*map(data.build_request, data.queries)]
    # Without `documents`, the server is stock.
    arms = {
        title: [*map(w.build_baseline_request, w.queries)] for title, w in (("stock", data), ("ContextPilot", peer))
    }
    arms |= {title: [request | {"ctx": ctx} for request in ours] for title, ctx in OPTIONS.items()}
    flags = ["--load-format", "dummy", "--max-model-len", "12288", "--enable-prompt-tokens-details"]
    flags += ["--num-gpu-blocks-override", str(compute_cache_tokens(whole, "medium") // 64 + 1), "--block-size", "64"]
    flags += ["--max-cudagraph-capture-size", "512"]
    env = {"CTX_ENGINE_ALLOW": "probe,salience,question,anywhere", "VLLM_SERVER_DEV_MODE": "1"}
    results: dict[str, Any] = {"shape": shape, "weights": "dummy", "workload": name}
    with (
        tempfile.TemporaryDirectory() as directory,
        start_local_server(str(write_model(Path(directory), shape)), flags, env=env) as server,
    ):
        url, split = server.wait_until_ready().url, round((1 - SERIAL_SHARE) * len(ours))
        for title, requests in arms.items():
            send_requests(url, requests[:TURN], TrafficConfig(output_len=1))  # warms the code up, under its own salt
            reset_cache(url)
            traffic = TrafficConfig(max_concurrency=32, output_len=1)
            results[title] = {
                "32 at a time": summarize_run(*send_requests(url, requests[:split], traffic)),
                "1 at a time": summarize_run(
                    *send_requests(url, requests[split:], replace(traffic, max_concurrency=1))
                ),
            }
            print(title, results[title])
            save(out / f"features-{shape}-{name}.json", results)


if __name__ == "__main__":
    typer.run(main)

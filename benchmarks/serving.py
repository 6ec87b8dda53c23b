"""Live servers with dummy weights: ctx-engine beside stock vLLM and ContextPilot's orders, in one run."""

import os
import tempfile
import time
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import httpx
import typer

from benchmarks.common import RESULTS, compute_cache_tokens, load_peer_workload, save
from benchmarks.models import write_model
from ctx_engine.api.client import RequestResult, TrafficConfig, send_requests
from ctx_engine.request.files import read_json
from ctx_engine.tools.bench import summarize_results
from ctx_engine.tools.server import list_gpus, start_local_server
from ctx_engine.tools.workload import Workload, load_workload

Requests = list[dict[str, Any]]
Arm = tuple[str, Requests]  # a server's URL, and what to send it

SERVERS = {
    "stock": [],
    "ctx-engine": [],
    "cache-aware": ["--cache-aware-admission-window", "32", "--cache-aware-admission-threshold", "0"],
}
TURN = 10  # requests that one arm sends before the next has its turn
KEYS = ("completed", "total_input_tokens", "computed_tokens", "cached_share", "request_throughput")


def summarize_run(samples: list[RequestResult], duration: float) -> dict[str, Any]:
    result = summarize_results(samples, duration)
    if result["failed"]:
        raise RuntimeError(result["errors"])
    return {key: round(result[key], 3) for key in (*KEYS, "mean_ttft_ms", "median_ttft_ms", "p99_ttft_ms")}


def reset_cache(url: str) -> None:
    httpx.post(f"{url}/reset_prefix_cache?reset_running_requests=true", trust_env=False).raise_for_status()


def run_arm(arm: Arm, load: TrafficConfig) -> dict[str, Any]:
    reset_cache(arm[0])
    return summarize_run(*send_requests(*arm, load))


def run_interleaved(arms: Mapping[str, Arm]) -> dict[str, list[RequestResult]]:
    """One request at a time. The arms take turns, so that a drift in the machine's speed hits all alike."""
    load, samples = TrafficConfig(max_concurrency=1, output_len=1), {name: list[RequestResult]() for name in arms}
    for url, _ in arms.values():
        reset_cache(url)
    for start in range(0, max(len(requests) for _, requests in arms.values()), TURN):
        for name, (url, requests) in arms.items():
            samples[name] += send_requests(url, requests[start : start + TURN], load)[0]
    return samples


def summarize_serial_run(samples: list[RequestResult]) -> dict[str, Any]:
    return summarize_run(samples, sum(sample.latency for sample in samples))


def build_arms(workload: Workload, urls: Mapping[str, str]) -> dict[str, Arm]:
    return {
        name: (
            url,
            [
                *map(
                    workload.build_request if name == "ctx-engine" else workload.build_baseline_request,
                    workload.queries,
                )
            ],
        )
        for name, url in urls.items()
    }


def compare(workload: Workload, peer: Workload, urls: Mapping[str, str], open_loop: bool) -> dict[str, Any]:
    arms = build_arms(workload, urls) | {
        "ContextPilot": (urls["stock"], [*map(peer.build_baseline_request, peer.queries)])
    }
    paired = run_interleaved({name: arms[name] for name in ("stock", "ctx-engine")})
    paired |= run_interleaved({"ContextPilot": arms["ContextPilot"]})
    result = {
        "one at a time": {name: summarize_serial_run(samples) for name, samples in paired.items()},
        "32 at a time": {
            name: run_arm(arm, TrafficConfig(max_concurrency=32, output_len=1)) for name, arm in arms.items()
        },
    }
    if open_loop:
        load = TrafficConfig(0.9 * result["32 at a time"]["stock"]["request_throughput"], output_len=1)
        result["Poisson at 90% of stock's rate"] = {name: run_arm(arm, load) for name, arm in arms.items()}
    return result


def run_controls(workload: Workload, multihop: Workload, urls: Mapping[str, str]) -> dict[str, Any]:
    """Where ctx-engine must cost nothing."""
    urls = {name: urls[name] for name in ("stock", "ctx-engine")}
    plain = [{"messages": [{"role": "user", "content": query.question}]} for query in multihop.queries]
    result = {
        title: {name: summarize_serial_run(samples) for name, samples in run_interleaved(arms).items()}
        for title, arms in (
            ("multihop", build_arms(multihop, urls)),
            ("no documents", {name: (url, plain) for name, url in urls.items()}),
        )
    }
    # Every third request is the next turn of a long chat without documents. Chat n waits 3 * 2^(n+1) requests
    # between turns, so that some come back well within the cache's memory and some after it.
    passages = iter(multihop.corpus.values())
    chats: dict[int, Requests] = {}
    mixed = {name: (url, Requests()) for name, url in urls.items()}
    for turn in range(1, min(len(workload.queries) // 2, 64)):
        chat = chats.setdefault(turn & -turn, [])
        chat += [{"role": role, "content": next(passages).text[:400]} for role in ("assistant", "user")]
        for name, (_, documents) in build_arms(workload, urls).items():
            mixed[name][1].extend([{"messages": chat[1:]}, *documents[2 * turn : 2 * turn + 2]])
    samples = run_interleaved(mixed)
    return result | {"chats in a mixed load": {name: summarize_serial_run(samples[name][::3]) for name in urls}}


def main(
    workloads: Path,
    workload: Annotated[list[str], typer.Option(help="NAME, or NAME:COUNT for its first requests.")],
    cache: str = "tight",
    shape: str = "8b" if list_gpus() else "tiny",
    full: Annotated[bool, typer.Option(help="Add the controls, cache-aware admission and Poisson arrivals.")] = True,
    flag: Annotated[list[str] | None, typer.Option(help="Passed to every server.")] = None,
    out: Path = RESULTS,
) -> None:
    """WORKLOADS holds the named directories and multihop. The controls run on the first workload's servers."""
    names = list(SERVERS)[: 3 if full else 2]
    # One core is for the front end and this client.
    env = {"VLLM_SERVER_DEV_MODE": "1", "OMP_NUM_THREADS": str(max((os.cpu_count() or 1) - 1, 1))}
    path = out / f"serving-{shape}.json"
    results: dict[str, Any] = read_json(path)["results"] if path.exists() else {}
    results |= {"shape": shape, "weights": "dummy", "cache": cache, "flags": flag}
    for entry in workload:
        name, _, count = entry.partition(":")
        whole = load_workload(workloads / name)
        data = Workload(name, whole.corpus, whole.queries[: int(count) if count else None])
        flags = [
            *("--load-format", "dummy", "--max-model-len", "12288", "--enable-prompt-tokens-details"),
            *("--num-gpu-blocks-override", str(compute_cache_tokens(whole, cache) // 64 + 1), "--block-size", "64"),
            *("--max-num-batched-tokens", "4096", "--max-num-seqs", "64", "--no-enable-log-requests"),
            *("--gpu-memory-utilization", f"{0.93 / len(names):.2f}", "--kv-cache-memory-bytes", str(4 << 30)),
            *(flag or ()),
        ]
        started = time.monotonic()
        with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
            model = str(write_model(Path(directory), shape))
            servers = {
                kind: stack.enter_context(
                    start_local_server(model, flags + SERVERS[kind], plugin=kind == "ctx-engine", env=env)
                )
                for kind in names
            }
            urls = {kind: server.wait_until_ready().url for kind, server in servers.items()}
            for arm in build_arms(data, urls).values():  # warm the code; the salt keeps this out of every cache
                send_requests(arm[0], arm[1][:TURN], TrafficConfig(output_len=1))
            results[name] = compare(data, load_peer_workload(workloads / name, data, f"online-{cache}"), urls, full)
            if full and entry == workload[0]:
                results["controls"] = run_controls(data, load_workload(workloads / "multihop"), urls)
        print(f"{name}: {time.monotonic() - started:.0f} s")
        save(path, results)
    for title, phases in results.items():
        for phase, arms in phases.items() if isinstance(phases, dict) else ():
            for arm_name, row in arms.items():
                print(f"{title:9}{phase:32}{arm_name:13}", *row.values())


if __name__ == "__main__":
    typer.run(main)

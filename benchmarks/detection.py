"""Document detection on pasted workloads: tokens computed, simulated and live, and what the detection itself costs."""

import json
import random
import statistics
import tempfile
import time
from array import array
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from benchmarks.common import RESULTS, compute_cache_tokens, save
from benchmarks.models import TOKENIZER, write_model
from benchmarks.ordering import NAMES
from benchmarks.pasted import STYLES, generate_requests, load_with_texts
from benchmarks.serving import run_arm, summarize_serial_run
from ctx_engine import Settings
from ctx_engine.api.client import RequestResult, TrafficConfig, send_requests
from ctx_engine.prompt.tokenization import TokenEncoder
from ctx_engine.request.files import read_json
from ctx_engine.reuse.passages import PassageIndex
from ctx_engine.tools.request_log import RequestLog
from ctx_engine.tools.server import start_local_server
from ctx_engine.tools.simulate.log import LoggedPrompt, LogTokenizer, simulate_log
from ctx_engine.tools.simulate.policies import load_chat_tokenizer
from ctx_engine.tools.workload import Workload

BLOCK_SIZE, INDEX_PROMPT_TOKENS = 64, 10_000


def tokenize_requests(source: LogTokenizer, requests: Iterable[dict[str, Any]]) -> tuple[list[LoggedPrompt], int]:
    """Also returns the bytes of their log."""
    with tempfile.NamedTemporaryFile("w") as file:
        file.writelines(json.dumps(request) + "\n" for request in requests)
        file.flush()
        return list(source.generate_prompts(RequestLog(Path(file.name)), None)), file.tell()


def simulate_style(source: LogTokenizer, workload: Workload, style: str | None, cache_tokens: int) -> dict[str, int]:
    prompts, _ = tokenize_requests(source, generate_requests(workload, style))
    computed = simulate_log(prompts, source.encoder, Settings(), cache_tokens, BLOCK_SIZE, [1]).computed_tokens[
        cache_tokens
    ]
    return {"stock": computed["stock"], "detection": computed["detection"]}


def simulate_workloads(source: LogTokenizer, workloads: Path) -> dict[str, Any]:
    results: dict[str, Any] = {style or "documents": {} for style in (None, *STYLES)}
    for name in NAMES:
        workload = load_with_texts(workloads / name)
        for style in (None, *STYLES):
            results[style or "documents"][name] = simulate_style(
                source, workload, style, compute_cache_tokens(workload, "medium")
            )
    for rows in results.values():
        over_stock = (rows[name]["detection"] / rows[name]["stock"] for name in NAMES)
        over_documents = (rows[name]["detection"] / results["documents"][name]["detection"] for name in NAMES)
        rows["over_stock"], rows["over_documents"] = (
            round(statistics.geometric_mean(x), 3) for x in (over_stock, over_documents)
        )
    return results


def time_index(encoder: TokenEncoder) -> dict[str, float]:
    """Median milliseconds for a prompt of 10,000 tokens, and of ten times as many."""
    rng, results = random.Random(0), {}

    def create_text(length: int) -> list[int]:
        return rng.choices(range(1000, 40_000), k=length)

    for factor in (1, 10):
        size = factor * INDEX_PROMPT_TOKENS
        short, long = ([create_text(length) for _ in range(3 * size // length)] for length in (130, 500))
        kinds: dict[str, Callable[..., list[int]]] = {
            "new text": partial(create_text, size),
            "passages of 130": lambda corpus=short: [t for p in rng.sample(corpus, len(corpus) // 3) for t in p],
            "passages of 500": lambda corpus=long: [t for p in rng.sample(corpus, len(corpus) // 3) for t in p],
            "a few tokens repeated": lambda size=size: (create_text(rng.randint(1, 9)) * size)[:size],
        }
        for name, create_prompt in kinds.items():
            index, times = PassageIndex(encoder, 0), []
            for prompt in [array("i", create_prompt()) for _ in range(20)] * 2:
                start = time.thread_time()
                index.find_passages(prompt, bytes(32), lambda _: True)
                times.append(time.thread_time() - start)
            results[f"{name}, {size}"] = round(1000 * statistics.median(times), 3)
    return results


def time_simulation(source: LogTokenizer, workloads: Path) -> dict[str, float]:
    requests, start = [*generate_requests(load_with_texts(workloads / "nq"), "numbered")], time.process_time()
    prompts, num_bytes = tokenize_requests(source, requests)
    middle = time.process_time()
    simulate_log(prompts, source.encoder, Settings(), None, BLOCK_SIZE)
    seconds = {"tokenizing": middle - start, "simulating": time.process_time() - middle}
    return {"mb": round(num_bytes / 1e6, 1)} | {
        f"{name}_cpu_s_per_100_mb": round(1e8 * s / num_bytes) for name, s in seconds.items()
    }


def run_live(source: LogTokenizer, workloads: Path, name: str, count: int) -> dict[str, Any]:
    """Dummy weights. Stock's tokens are simulated, since they are the whole prompts."""
    workload, results = load_with_texts(workloads / name, count), dict[str, Any]()
    cache_tokens = compute_cache_tokens(load_with_texts(workloads / name), "medium") // BLOCK_SIZE * BLOCK_SIZE
    flags = [
        "--load-format",
        "dummy",
        "--max-model-len",
        "12288",
        "--enable-prompt-tokens-details",
        "--block-size",
        "64",
    ]
    flags += ["--num-gpu-blocks-override", str(cache_tokens // BLOCK_SIZE + 1), "--disable-uvicorn-access-log"]
    env = {"CTX_ENGINE_ALLOW": "anywhere", "CTX_ENGINE_DETECT_DOCUMENTS": "1", "VLLM_SERVER_DEV_MODE": "1"}
    with (
        tempfile.TemporaryDirectory() as directory,
        start_local_server(str(write_model(Path(directory), "tiny")), flags, env=env) as server,
    ):
        url, traffic = server.wait_until_ready().url, TrafficConfig(max_concurrency=1, output_len=1)
        for style in (None, *STYLES):
            requests = [request | {"ctx": {"reuse": "anywhere"}} for request in generate_requests(workload, style)]
            live = run_arm((url, requests), replace(traffic, cache_salt=style))["computed_tokens"]
            results[style or "documents"] = {"live": live} | simulate_style(source, workload, style, cache_tokens)
        # Each request has its own salt, so nothing repeats. The arms alternate, so that drift affects both alike.
        samples = {"prefix": list[RequestResult](), "anywhere": []}
        for index, request in enumerate(list(generate_requests(workload, "numbered"))[:100]):
            for reuse in sorted(samples, reverse=bool(index % 2)):
                samples[reuse] += send_requests(
                    url, [request | {"ctx": {"reuse": reuse}}], replace(traffic, cache_salt=f"{reuse}{index}")
                )[0]
    return results | {"nothing repeated": {reuse: summarize_serial_run(rows) for reuse, rows in samples.items()}}


def main(
    workloads: Path,
    only: Annotated[list[str] | None, typer.Option(help="Of simulated, speed and live. Default: all.")] = None,
    live_workload: str = "squad",
    live_count: int = 400,
    out: Path = RESULTS,
) -> None:
    """WORKLOADS holds the directories ragpulse, mtrag, squad and nq."""
    source, path = LogTokenizer(load_chat_tokenizer(TOKENIZER), Settings()), out / "detection.json"
    parts: dict[str, Callable[[], object]] = {
        "simulated": partial(simulate_workloads, source, workloads),
        "speed": lambda: {"index_ms": time_index(source.encoder), "log": time_simulation(source, workloads)},
        "live": partial(run_live, source, workloads, live_workload, live_count),
    }
    for name in only or parts:
        print(name, json.dumps(result := parts[name]()), flush=True)
        save(path, (read_json(path)["results"] if path.exists() else {}) | {name: result})


if __name__ == "__main__":
    typer.run(main)

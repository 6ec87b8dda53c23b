"""The planners' own time and memory, on synthetic traffic. Each scenario runs in a new process."""

import gc
import itertools
import json
import random
import resource
import tempfile
import time
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import typer

from benchmarks.common import RESULTS, save, time_method
from ctx_engine.api.batch import CHAT, plan_batch
from ctx_engine.prompt.segments import DocumentGroup, SegmentedPrompt, TokenSegment
from ctx_engine.prompt.tokenization import TokenIds
from ctx_engine.reuse.strategy import ReuseRequest
from ctx_engine.tools.simulate.replay import SimulatedEngine

BLOCKS = 7000  # about what an 8B model has on an 80 GB GPU


def generate_retrievals(k: int, topics: int, hot: bool = False) -> Iterator[list[int]]:
    """Skewed topics of 2k documents each. A request takes most of its k from one, and the rest from anywhere."""
    rng = random.Random(0)
    while True:
        first = 2 * k * int(topics * rng.random() ** 3)
        found = rng.sample(range(first, first + 2 * k), k * 7 // 10)
        found += [rng.randrange(2 * k * topics) for _ in range(k - len(found) - hot)] + [-1] * hot
        rng.shuffle(found)
        yield list(dict.fromkeys(found))


def get_peak_megabytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def generate_requests(
    engine: SimulatedEngine, num_documents: int, num_topics: int, num_salts: int = 1
) -> Iterator[tuple[ReuseRequest, TokenIds]]:
    for index, ids in enumerate(generate_retrievals(num_documents, num_topics)):
        lengths, salt = [100 + key % 150 for key in ids], index % num_salts  # the simulated pool hashes tokens only
        parts = zip([salt, *ids, ~index], [64, *lengths, 20], strict=True)
        token_ids = sum((array("i", [token_id]) * length for token_id, length in parts), array("i"))
        prompt = SegmentedPrompt([TokenSegment(64), DocumentGroup(ids, lengths), TokenSegment(20)])
        yield engine.create_request(prompt, token_ids, salt.to_bytes(8))


def measure_online(num_documents: int, count: int, num_salts: int = 1, queue: int = 1) -> dict[str, Any]:
    """Microseconds to select, order and commit a request, and apart from that to evict for it and release it."""
    engine, nanoseconds = SimulatedEngine(BLOCKS), Counter[str]()
    planner, requests = engine.planner, generate_requests(engine, num_documents, 500, num_salts)
    for owner, name in ((planner.window, "reorder_requests"), (planner, "plan_orders"), (planner, "commit_plan")):
        time_method(owner, name, nanoseconds, "planning")
    time_method(engine.pool, "allocate_blocks", nanoseconds, "eviction")
    time_method(planner, "release_request", nanoseconds, "eviction")
    waiting, times, memory = list(itertools.islice(requests, queue - 1)), np.ones((2, count)), []
    for index in range(count):
        waiting.append(next(requests))
        nanoseconds.clear()
        order = planner.window.reorder_requests([request.planner_request for request, _ in waiting], 8)
        engine.run_request(*waiting.pop(order[0] if order else 0))
        times[:, index] = nanoseconds["planning"] / 1000, nanoseconds["eviction"] / 1000
        if (index + 1) % (count // 5) == 0:
            memory.append(get_peak_megabytes())
    return {
        "median_us": round(np.median(times[0])),
        "p99_us": round(np.percentile(times[0], 99)),
        "eviction_median_us": round(np.median(times[1])),
        "median_us_by_fifth": [round(np.median(part)) for part in np.array_split(times[0], 5)],
        "peak_mb_by_fifth": memory,
    }


def measure_gc_pauses(count: int) -> dict[str, Any]:
    """With a cache of 3.2 million tokens. The heap is frozen once the scheduler exists, as in vLLM's engine."""
    engine, timestamps = SimulatedEngine(200_000, block_size=16), list[float]()
    gc.collect()
    gc.freeze()
    gc.callbacks.append(lambda *_: timestamps.append(time.perf_counter()))
    for request in itertools.islice(generate_requests(engine, 10, 50_000), count):
        engine.run_request(*request)
    gc.collect()
    pauses = 1000 * np.diff(timestamps)[::2]
    return {"trie_nodes": len(engine.planner.trie), "max_ms": round(pauses.max(), 2), "full_ms": round(pauses[-1], 2)}


def measure_batch(count: int, hot: bool) -> dict[str, Any]:
    """`ctx-engine batch` from file to file: ten documents of 500 characters a request."""
    with tempfile.TemporaryDirectory() as directory:
        source = Path(directory, "in.jsonl")
        with source.open("w") as file:
            for number, names in zip(range(count), generate_retrievals(10, count // 50, hot), strict=False):
                documents = [
                    {"id": name, "text": f"Text {name:<14}." * 25, "score": 1 / (number + 1)} for name in names
                ]
                body = {"model": "m", "messages": [{"role": "user", "content": f"{number}?"}], "documents": documents}
                print(json.dumps({"custom_id": str(number), "method": "POST", "url": CHAT, "body": body}), file=file)
        start = time.perf_counter()
        plan_batch(source, Path(directory, "out.jsonl"))
        seconds = time.perf_counter() - start
        return {"seconds": round(seconds, 1), "peak_mb": get_peak_megabytes(), "file_mb": source.stat().st_size >> 20}


SCENARIOS: dict[str, tuple[Callable[..., dict[str, Any]], tuple[Any, ...]]] = {
    "10 documents": (measure_online, (10, 20_000)),
    "10 documents, 32 waiting": (measure_online, (10, 20_000, 1, 32)),
    "100 documents": (measure_online, (100, 3000)),
    "garbage collection": (measure_gc_pauses, (60_000,)),
    "batch of 100,000": (measure_batch, (100_000, False)),
    "batch of 100,000, one document in all": (measure_batch, (100_000, True)),
    "1,000,000 requests over 100,000 salts": (measure_online, (10, 1_000_000, 100_000)),
    "batch of 1,000,000, one document in all": (measure_batch, (1_000_000, True)),
}


def main(quick: bool = False, out: Path = RESULTS) -> None:
    """QUICK leaves out the scenarios of a million requests."""
    results = {}
    for name, (scenario, arguments) in SCENARIOS.items():
        if not (quick and "1,000,000" in name):
            with ProcessPoolExecutor(1) as process:
                results[name] = process.submit(scenario, *arguments).result()
            print(name, results[name])
    save(out / "planner.json", results)


if __name__ == "__main__":
    typer.run(main)

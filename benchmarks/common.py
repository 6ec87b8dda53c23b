"""What every benchmark shares: the record of its conditions, and cache sizes."""

import datetime
import json
import os
import platform
import time
from collections import Counter
from importlib import metadata
from pathlib import Path
from typing import Any

from ctx_engine.request.files import read_json
from ctx_engine.tools.server import list_gpus
from ctx_engine.tools.simulate.policies import Simulator
from ctx_engine.tools.workload import Query, Workload

RESULTS = Path(__file__).parent / "results"
CACHES = {"tight": 20, "medium": 200}  # in mean prompts


def compute_cache_tokens(workload: Workload, size: str) -> int:
    lengths = Simulator(workload).prompt_lengths
    return int(CACHES[size] * sum(lengths) / len(lengths))


def load_peer_workload(directory: Path, workload: Workload, mode: str) -> Workload:
    """The workload's requests in the orders that ContextPilot chose."""
    rows = read_json(directory / f"peer-{mode}.json.gz")["requests"]
    return workload.apply_orders((mode, Query.model_validate(row)) for row in rows)


def save(path: Path, results: Any) -> None:
    installed = {d.name.lower(): d.version for d in metadata.distributions()}
    cpu = next((line for line in Path("/proc/cpuinfo").read_text().splitlines() if "model name" in line), "")
    record = {
        "date": datetime.date.today().isoformat(),
        "hardware": {"cpu": cpu.partition(": ")[2], "cores": os.cpu_count(), "gpus": list_gpus()},
        "versions": {"python": platform.python_version()}
        | {name: installed.get(name) for name in ("ctx-engine", "vllm", "torch", "transformers", "triton", "numpy")},
        "results": results,
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(record, indent=1) + "\n")


def time_method(owner: object, name: str, nanoseconds: Counter[str], part: str) -> None:
    """Adds the time of each call to `nanoseconds[part]`."""
    method = getattr(owner, name)

    def call_timed(*args: object, **kwargs: object) -> object:
        start = time.perf_counter_ns()
        result = method(*args, **kwargs)
        nanoseconds[part] += time.perf_counter_ns() - start
        return result

    setattr(owner, name, call_timed)

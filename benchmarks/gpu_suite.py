"""Runs every GPU test and benchmark within a deadline, and writes raw results with hardware and versions."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import typer

from benchmarks.common import RESULTS, save
from ctx_engine.request.files import read_json
from ctx_engine.tools.server import list_gpus


def build_steps(workloads: Path, out: Path, requests: int) -> dict[str, list[str]]:
    """Most valuable first, since the deadline cuts the last."""
    common = [str(workloads), "--out", str(out)]
    traffic = ["--workload", "multihop", "--workload", "mtrag", "--count", "100", "--chat-count", "100"]
    traffic += ["--cache-tokens", "390000"]
    return {
        "check": ["pytest", "-q", "-n0", "tests/tools/test_check.py", "-m", "extended", "-k", "every_feature"],
        "kernel-tests": ["pytest", "-q", "-n8", "tests/kernels"],
        "warm": ["benchmarks.warm", *common, "--loaded", str(requests // 6), "--serial", str(requests // 25)],
        "features": ["benchmarks.features", *common, "--count", str(requests)],
        "kernels": ["benchmarks.kernels", *common[1:]],
        "engine-tests": ["pytest", "-q", "-n0", "-m", "gpu", "tests/vllm/test_gpu.py", "tests/compression"],
        "serving": ["benchmarks.serving", *common, "--workload", f"squad:{requests // 3}", "--no-full"],
        "traffic": ["benchmarks.traffic", *common, *traffic],
        "scoring": ["benchmarks.compression", *common],
        "overhead": ["benchmarks.overhead", *common],
    }


def main(
    workloads: Path,
    out: Path = RESULTS / "gpu",
    requests: int = 600,
    deadline: int = 465,
    only: list[str] | None = None,
    rehearse: bool = False,
) -> None:
    """WORKLOADS holds the directories squad, nq, mtrag and multihop. ONLY names steps. REHEARSE needs no GPU."""
    if not list_gpus() and not rehearse:
        raise typer.BadParameter("no GPU found; --rehearse runs the same steps on the CPU")
    os.environ["TRITON_INTERPRET"] = str(int(not list_gpus()))
    out.mkdir(parents=True, exist_ok=True)
    end, path = time.monotonic() + deadline, out / "suite.json"
    results = read_json(path)["results"] if only and path.exists() else {}
    for name, step in build_steps(workloads, out, requests).items():
        if only and name not in only:
            continue
        start = time.monotonic()
        with (out / f"{name}.log").open("w") as log:
            process = subprocess.Popen([sys.executable, "-m", *step], stdout=log, stderr=log, start_new_session=True)
            try:
                outcome = "failed" if process.wait(max(end - start, 0)) else "passed"
            except subprocess.TimeoutExpired:
                outcome = "out of time"
            finally:
                if process.poll() is None:
                    os.killpg(process.pid, signal.SIGKILL)  # with its servers, which hold the GPU
        results[name] = {"outcome": outcome, "seconds": round(time.monotonic() - start)}
        print(name, results[name])
        save(path, results)
    raise typer.Exit(any(result["outcome"] != "passed" for result in results.values()))


if __name__ == "__main__":
    typer.run(main)

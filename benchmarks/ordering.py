"""Simulated prefill against ContextPilot, from the orders that it chose for each workload."""

import math
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any, get_args

import typer

from benchmarks.common import CACHES, RESULTS, compute_cache_tokens, load_peer_workload, save
from ctx_engine import Settings
from ctx_engine.tools.simulate.policies import BASELINE, POLICIES, Policy, Simulator
from ctx_engine.tools.workload import Chat, load_workload

NAMES = ("ragpulse", "mtrag", "squad", "nq")
PRICES, RATIOS = (0, 0.25, 1000), (0, 0.3, 0.5)  # besides the defaults
ANYWHERE = Policy(reuse="anywhere")


def compare_reuse(directory: Path) -> dict[str, Any]:
    """`anywhere` over our exact mode on the control, and over stock vLLM in whole chats."""
    simulator, results = Simulator(workload := load_workload(directory / "multihop")), {}
    for size in CACHES:
        tokens = compute_cache_tokens(workload, size)
        ours, exact = (simulator.run_policy(policy, tokens).computed_tokens for policy in (ANYWHERE, Policy()))
        results[f"multihop, {size}, over the default"] = round(ours / exact, 3)
    tokens = compute_cache_tokens(workload := load_workload(directory / "mtrag"), "medium")
    for chat in get_args(Chat):
        simulator = Simulator(workload, chat=chat)
        ours, stock = (simulator.run_policy(policy, tokens).computed_tokens for policy in (ANYWHERE, BASELINE))
        results[f"mtrag, {chat}, over stock"] = round(ours / stock, 3)
    return results


def main(workloads: Path, out: Path = RESULTS) -> None:
    """WORKLOADS holds the directories ragpulse, mtrag, squad and nq, each with the peer's orders, and multihop."""
    results: dict[str, Any] = {size: defaultdict(dict) for size in CACHES}
    for name in NAMES:
        simulator = Simulator(workload := load_workload(workloads / name))
        for size in CACHES:
            tokens = compute_cache_tokens(workload, size)
            online, offline = (
                Simulator(load_peer_workload(workloads / name, workload, mode))
                .run_policy(BASELINE, tokens)
                .computed_tokens
                for mode in (f"online-{size}", "offline")
            )
            arms = {title: (policy, Settings()) for title, policy in POLICIES.items()}
            if size == "medium":
                arms |= {f"Price {price}": (Policy(), Settings(displacement_price=price)) for price in PRICES}
                arms |= {f"Ratio {ratio}": (ANYWHERE, Settings(recompute_ratio=ratio)) for ratio in RATIOS}
            for title, (policy, simulator.settings) in arms.items():
                result = simulator.run_policy(policy, tokens)
                results[size][title][name] = {
                    "computed": result.computed_tokens,
                    "peer": offline if policy.batch else online,
                    "best_moved": round(
                        statistics.fmean(q.documents[:1] != (*ids[:1],) for q, ids in result.served), 3
                    ),
                }
    for size, rows in results.items():
        for title, row in rows.items():
            ratios = [row[name]["computed"] / row[name]["peer"] for name in NAMES]
            row["geometric_mean"] = round(math.exp(statistics.fmean(map(math.log, ratios))), 4)
            print(f"{size:7}{title:32}{row['geometric_mean']:.3f} ", *(f"{ratio:.3f}" for ratio in ratios))
    results["anywhere"] = compare_reuse(workloads)
    print(results["anywhere"])
    save(out / "ordering.json", results)


if __name__ == "__main__":
    typer.run(main)

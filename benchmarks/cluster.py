"""Simulated replicas, each with the real planner and a medium cache: affinity beside round-robin."""

import random
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import typer

from benchmarks.common import RESULTS, compute_cache_tokens, save
from benchmarks.ordering import NAMES
from ctx_engine.api.affinity import ReplicaSelector
from ctx_engine.tools.simulate.counting import SYSTEM_TOKENS
from ctx_engine.tools.simulate.policies import Policy, Simulator
from ctx_engine.tools.simulate.prompts import Prompt
from ctx_engine.tools.simulate.replay import SimulatedEngine, replay_prompts
from ctx_engine.tools.workload import Passage, Workload, load_workload


def add_hot_document(workload: Workload) -> Workload:
    """One more document, at a random rank in four requests of five."""
    rng, queries = random.Random(0), []
    for query in workload.queries:
        names = list(query.documents)
        if rng.random() < 0.8:
            names.insert(rng.randint(0, len(names)), "hot")
        queries.append(query.model_copy(update={"documents": names}))
    return Workload(workload.name, workload.corpus | {"hot": Passage(id="hot", tokens=200)}, queries)


def simulate_replicas(
    prompts: Sequence[Prompt], replica_indices: Sequence[int], replicas: int, cache: int
) -> tuple[int, float]:
    """Cached document tokens, and the busiest replica's requests over the mean."""
    shares = defaultdict(list)
    for prompt, index in zip(prompts, replica_indices, strict=True):
        shares[index].append(prompt)
    cached = sum(
        max(hit - SYSTEM_TOKENS, 0)
        for share in shares.values()
        for hit in replay_prompts(share, SimulatedEngine(cache // 64)).hits
    )
    return cached, max(map(len, shares.values())) * replicas / len(replica_indices)


def compare_routers(workload: Workload, replicas: int, cache: int) -> dict[str, Any]:
    prompts = list(Simulator(workload).generate_prompts(Policy()))
    lengths = [prompt.lengths for prompt in prompts]
    one, several = ReplicaSelector(replicas), [ReplicaSelector(replicas) for _ in range(4)]
    arms = {
        "affinity_key": [min(keys, default=0) % replicas for keys in lengths],
        "Affinity": [one.select_replica(keys) for keys in lengths],
        "Affinity in four processes": [several[n % 4].select_replica(keys) for n, keys in enumerate(lengths)],
    }
    baseline, _ = simulate_replicas(prompts, [n % replicas for n in range(len(lengths))], replicas, cache)
    results = {
        name: simulate_replicas(prompts, replica_indices, replicas, cache) for name, replica_indices in arms.items()
    }
    return {
        name: {"gain": round(cached / baseline, 2), "load": round(load, 2)} for name, (cached, load) in results.items()
    }


def main(workloads: Path, out: Path = RESULTS) -> None:
    """WORKLOADS holds the directories ragpulse, mtrag, squad and nq."""
    results: dict[str, Any] = defaultdict(dict)
    for name in NAMES:
        workload = load_workload(workloads / name)
        cache = compute_cache_tokens(workload, "medium")
        for title, data, replicas in (
            ("8", workload, 8),
            ("8, hot", add_hot_document(workload), 8),
            ("64", workload, 64),
        ):
            results[title][name] = compare_routers(data, replicas, cache)
            print(name, title, results[title][name])
    save(out / "cluster.json", results)


if __name__ == "__main__":
    typer.run(main)

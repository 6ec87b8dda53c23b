"""Paired answer accuracy: each of ctx-engine's prompts against retrieval order on stock vLLM."""

import random
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

import ctx_engine
from benchmarks.common import RESULTS, compute_cache_tokens, save
from benchmarks.compressors import compress_texts, load_tokenizer
from benchmarks.reader import ReaderResult, Request, generate_answers
from benchmarks.store import CACHE_PATH
from ctx_engine.request.files import read_json
from ctx_engine.request.settings import Settings
from ctx_engine.tools.intervals import estimate_mean
from ctx_engine.tools.measure.tasks import contains_answer
from ctx_engine.tools.simulate.policies import Policy, Simulator
from ctx_engine.tools.workload import Query, Workload, load_workload

RETRIEVED = 5

Case = tuple[str, Workload, Query]


def load_answerable(directory: Path) -> Workload:
    whole = load_workload(directory)
    queries = [query.model_copy(update={"documents": query.documents[:RETRIEVED]}) for query in whole.queries]
    return Workload(whole.name, whole.corpus, queries)


def drop_distractors(query: Query, count: int) -> Query:
    """Without its worst-ranked distractors."""
    kept = sorted(query.documents, key=lambda name: name not in query.gold)[:count]
    return query.model_copy(update={"documents": [name for name in query.documents if name in kept]})


def generate_cases(single_hop: list[Workload], multi_hop: Workload) -> Iterator[Case]:
    """Three random, one deep-ranked and one multi-hop question in every five. Any prefix is a fair sample."""
    rng = random.Random(0)
    # The first quarter of a workload only warms the cache.
    single = [(w, query) for w in single_hop for query in w.queries[len(w.queries) // 4 :]]
    multi = [(multi_hop, query) for query in multi_hop.queries]
    rng.shuffle(single)
    rng.shuffle(multi)
    plain, rest = iter(single[: len(single) // 2]), single[len(single) // 2 :]
    deep = ((w, q) for w, q in rest if set(q.gold) & set(q.documents) and not set(q.gold) & set(q.documents[:2]))
    for five in zip(plain, plain, plain, deep, multi, strict=False):
        for group, (workload, query) in zip(("random",) * 3 + ("deep", "multi-hop"), five, strict=True):
            yield group, workload, query


def build_planned_requests(sample: list[Case], settings: Settings) -> list[Request]:
    """The default prompts, in the orders that the planner chooses when it serves each whole workload."""
    orders = {
        (workload.name, query.id): documents
        for workload in {workload.name: workload for _, workload, _ in sample}.values()
        for query, documents in Simulator(workload, settings=settings)
        .run_policy(Policy(), compute_cache_tokens(workload, "medium"))
        .served
    }
    queries = [(w, query.model_copy(update={"documents": orders[w.name, query.id]})) for _, w, query in sample]
    return [ctx_engine.pack(w.build_request(query) | {"ctx": {"order": "as-sent"}}).request for w, query in queries]


def build_requests(arm: str, sample: list[Case], store: Path) -> list[Request]:
    method, _, share = arm.partition("=")
    if method in ("default", "price"):
        return build_planned_requests(sample, Settings(displacement_price=float(share)) if share else Settings())
    bodies = [workload.build_request(query) for _, workload, query in sample]
    if method == "question":
        return [ctx_engine.pack(body | {"ctx": {"compress": method, "keep": float(share)}}).request for body in bodies]
    # Only the passages' text differs from the baseline.
    texts = list(dict.fromkeys(document["text"] for body in bodies for document in body["documents"]))
    short, requests = dict(zip(texts, compress_texts(method, texts, float(share), store), strict=True)), []
    for _, workload, query in sample:
        passages = [workload.corpus[name] for name in query.documents]
        corpus = {p.id: p.model_copy(update={"text": short[p.text] or " "}) for p in passages}
        requests.append(Workload(workload.name, corpus, []).build_baseline_request(query))
    return requests


def count_computed_tokens(request: Request) -> int:
    """With nothing cached."""
    return len(load_tokenizer().encode(request["messages"][-1]["content"]))


def summarize_difference(differences: np.ndarray, digits: int) -> list[float]:
    """The mean, and its 95% bootstrap interval."""
    return [round(value, digits) for value in estimate_mean(differences)]


def summarize_groups(rows: Iterable[tuple[str, Query, ReaderResult, ReaderResult]]) -> dict[str, Any]:
    """By group: the baseline's percentage right, and our differences in points and in the answer's nats."""
    groups = defaultdict[str, list[list[float]]](list)
    for group, query, *replies in rows:
        values = [100 * contains_answer(reply.text, query.answers) for reply in replies]
        for key in ("all", group):
            groups[key].append([*values, *(reply.log_probability for reply in replies)])
    results: dict[str, Any] = {}
    for group, table in groups.items():
        baseline, ours, baseline_nats, our_nats = np.array(table, float).T
        results[group] = {"prompts": len(table), "baseline": round(float(baseline.mean()), 1)}
        results[group]["points"] = summarize_difference(ours - baseline, 1)
        results[group]["nats"] = summarize_difference(our_nats - baseline_nats, 2)
    return results


def main(
    workloads: Path,
    arm: Annotated[
        list[str] | None,
        typer.Option(help="default, price=SHARE, question=KEEP, or METHOD=KEEP for a method of compressors.py."),
    ] = None,
    against: Annotated[str | None, typer.Option(help="An arm to take stock's place.")] = None,
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    count: int = 200,
    documents: Annotated[int, typer.Option(help="Fewer drops distractors, for a quicker run.")] = RETRIEVED,
    store: Path = CACHE_PATH,
    out: Path = RESULTS,
) -> None:
    """WORKLOADS holds the directories squad, nq and multihop. Answers are kept in CACHE_PATH, so a run can resume."""
    squad, nq, multihop = (load_answerable(workloads / name) for name in ("squad", "nq", "multihop"))
    sample = [
        (g, w, drop_distractors(query, documents))
        for g, w, query in islice(generate_cases([squad, nq], multihop), count)
    ]
    stock = (
        build_requests(against, sample, store)
        if against
        else [w.build_baseline_request(query) for _, w, query in sample]
    )
    arms = {name: build_requests(name, sample, store) for name in arm or ["default"]}
    # A question's arms run side by side, so that they share what the engine has cached.
    requests, step = [request for row in zip(stock, *arms.values(), strict=True) for request in row], 1 + len(arms)
    replies = generate_answers(model, requests, [query.answers[0] for *_, query in sample for _ in range(step)], store)
    path = out / f"accuracy-{model.rpartition('/')[2]}-top{documents}.json"
    for n, (name, ours) in enumerate(arms.items(), 1):
        rows = zip(sample, replies[::step], replies[n::step], strict=True)
        result = {
            "tokens": round(sum(map(count_computed_tokens, ours)) / sum(map(count_computed_tokens, stock)), 3),
            "changed_prompts": sum(a["messages"] != b["messages"] for a, b in zip(ours, stock, strict=True)),
        } | summarize_groups((group, query, first, second) for (group, _, query), first, second in rows)
        print(title := f"{name} against {against}" if against else name, result)
        save(path, (read_json(path)["results"] if path.exists() else {}) | {title: result})


if __name__ == "__main__":
    typer.run(main)

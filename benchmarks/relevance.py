"""How often a probe ranks the gold passage first of five, in each position, compared with word overlap."""

import os
import random
from pathlib import Path

import numpy as np
import typer

import ctx_engine
from benchmarks.common import RESULTS, save
from ctx_engine.prompt.excerpts import index_sentences, score_documents
from ctx_engine.tools.workload import load_workload

POSITION_COUNT = 5
THRESHOLDS = 0.02, 0.05, 0.1  # of relevance, below which a citation of a document could be flagged


def main(
    workloads: Path, model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", count: int = 100, out: Path = RESULTS
) -> None:
    """WORKLOADS holds nq and squad; each gives COUNT questions. The other four passages are the top-ranked ones."""
    os.environ["CTX_ENGINE_ALLOW"] = "probe"
    ctx_engine.enable()
    from vllm import LLM, SamplingParams

    llm, hits = LLM(model, max_model_len=4096, max_num_batched_tokens=1024, kv_cache_memory_bytes=1 << 29), []
    relevances: dict[str, list[float]] = {"gold": [], "other": []}
    for name in ("nq", "squad"):
        workload, requests = load_workload(workloads / name), []
        # The first quarter of each workload was used to tune the method.
        eligible = [q for q in workload.queries[len(workload.queries) // 4 :] if len(q.documents) >= POSITION_COUNT]
        queries = random.Random(2).sample(eligible, count)
        for index, query in enumerate(queries):
            names = [other for other in query.documents if other not in query.gold][: POSITION_COUNT - 1]
            names.insert(index % POSITION_COUNT, query.gold[0])
            request = workload.build_request(query.model_copy(update={"documents": names}))
            requests.append(request | {"ctx": {"order": "as-sent", "probe": True}})
        replies = ctx_engine.chat(llm, requests, SamplingParams(max_tokens=1))
        for index, (query, request, reply) in enumerate(zip(queries, requests, replies, strict=True)):
            regions, gold = reply.ctx["attention"][2:-2], index % POSITION_COUNT
            scores = {
                "relevance": [region["relevance"] for region in regions],
                "mass over all heads": [region["mass"] for region in regions],
                "word overlap": score_documents(
                    query.question, [index_sentences(d["text"], d["title"]) for d in request["documents"]]
                ),
            }
            for position, value in enumerate(scores["relevance"]):
                relevances["gold" if position == gold else "other"].append(value)
            hits += [(method, name, gold, np.argmax(values) == gold) for method, values in scores.items()]
    results = {
        method: {
            str(group): round(
                100 * float(np.mean([hit for m, *groups, hit in hits if m == method and group in groups])), 1
            )
            for group in ("nq", "squad", *range(POSITION_COUNT))
        }
        for method in scores
    }
    for kind, values in relevances.items():
        results[f"{kind} below"] = {str(t): round(100 * float(np.mean(np.less(values, t))), 1) for t in THRESHOLDS}
    print(results)
    save(out / "relevance.json", {"model": model, "prompts": 2 * count, "percent": results})


if __name__ == "__main__":
    typer.run(main)

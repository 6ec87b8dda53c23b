"""`compress: question` at a third: answer survival by cross-encoder and language, accuracy, and its Python time."""

import time
from pathlib import Path
from typing import Any
from unittest import mock

import typer

import ctx_engine
from benchmarks.accuracy import RETRIEVED, drop_distractors, load_answerable, summarize_groups
from benchmarks.common import RESULTS, save
from benchmarks.compression import READER
from benchmarks.reader import generate_answers
from benchmarks.store import CACHE_PATH
from benchmarks.texts import LABELS
from ctx_engine.api.pipeline import get_text_pipeline
from ctx_engine.request.files import read_jsonl, read_text
from ctx_engine.request.settings import Settings
from ctx_engine.tools.measure.tasks import contains_answer
from ctx_engine.tools.workload import Query, Workload, load_workload

CTX = {"compress": "question", "keep": 0.33}
ENGLISH_MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"
FIRST_MULTI_HOP = 100  # the link bonus was tuned on the questions before it


def pack_query(workload: Workload, query: Query, settings: Settings) -> dict[str, Any]:
    return ctx_engine.pack(workload.build_request(query) | {"ctx": CTX}, settings).request


def measure_survival(workload: Workload, queries: list[Query], settings: Settings) -> dict[str, int]:
    """Counts the prompts that hold their answer, before and after."""
    texts = (" ".join(workload.corpus[name].text for name in query.documents) for query in queries)
    queries = [query for query, text in zip(queries, texts, strict=True) if contains_answer(text, query.answers)]
    prompts = [pack_query(workload, query, settings)["messages"][-1]["content"] for query in queries]
    documents = [prompt.rpartition("Question: ")[0] for prompt in prompts]
    return {"before": len(queries), "after": sum(map(contains_answer, documents, [query.answers for query in queries]))}


def measure_languages(corpora: Path, settings: Settings) -> dict[str, int]:
    """Counts, of 12 model-labelled questions in each language, those whose answer survives in the UDHR's articles."""
    counts: dict[str, int] = {}
    for _, row in read_jsonl(LABELS / "languages.jsonl"):
        text = read_text(corpora / "udhr2" / f"{row['language']}.txt")
        (kept,) = ctx_engine.compress([text[len(text) // 5 :]], 0.33, question=row["question"], settings=settings)
        counts[row["language"]] = counts.get(row["language"], 0) + (row["answer"] in kept.text)
    return counts


def measure_python_time(workload: Workload) -> float:
    """Milliseconds of CPU time to build one request's prompt, with the forward pass replaced by random logits."""
    import torch

    pipeline = get_text_pipeline(Settings())
    requests = [
        workload.build_request(query) | {"ctx": CTX, "cache_salt": "timing"} for query in workload.queries[:600]
    ]
    scorer = pipeline.compressor.cross_encoder
    with mock.patch.object(scorer, "_compute_output", lambda inputs: torch.rand(len(inputs["input_ids"]), 1, 1)):
        start = time.process_time()
        for request in requests:
            pipeline.build_spec(request)
        return round(1000 * (time.process_time() - start) / len(requests), 2)


def main(workloads: Path, corpora: Path, reader: bool = False, store: Path = CACHE_PATH, out: Path = RESULTS) -> None:
    """WORKLOADS holds nq, squad and multihop. CORPORA is that directory of nltk_data."""
    multihop, results = load_workload(workloads / "multihop"), dict[str, Any]()
    answerable = (query for query in multihop.queries[FIRST_MULTI_HOP:] if set(query.gold) <= set(query.documents))
    multi_hop_queries = [drop_distractors(query, RETRIEVED) for query in answerable]
    if reader:
        stock = [multihop.build_baseline_request(query) for query in multi_hop_queries]
        ours = [pack_query(multihop, query, Settings()) for query in multi_hop_queries]
        replies = generate_answers(READER, stock + ours, [query.answers[0] for query in multi_hop_queries] * 2, store)
        rows = zip(["multi-hop"] * len(stock), multi_hop_queries, replies, replies[len(stock) :], strict=False)
        print(results := summarize_groups(rows)["multi-hop"])
        return save(out / "question-accuracy.json", results)
    results["python_milliseconds"] = measure_python_time(load_workload(workloads / "squad"))
    for name in (Settings().cross_encoder, ENGLISH_MODEL):
        settings = Settings(cross_encoder=name)
        results[name] = {"multihop": measure_survival(multihop, multi_hop_queries, settings)}
        for workload in (load_answerable(workloads / kind) for kind in ("nq", "squad")):
            results[name][workload.name] = measure_survival(workload, workload.queries[-1::-20][:40], settings)
        results[name]["languages"] = measure_languages(corpora, settings)
    print(results)
    save(out / "question.json", results)


if __name__ == "__main__":
    typer.run(main)

"""Answer survival, reader accuracy and speed of compression, on text that its weights were not fitted to."""

import os
import random
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import typer

from benchmarks.accuracy import summarize_difference
from benchmarks.common import RESULTS, save
from benchmarks.compressors import COMPRESSOR, PEER, compress_texts, count_tokens, run_peer
from benchmarks.reader import generate_answers
from benchmarks.store import CACHE_PATH
from benchmarks.texts import HELD_OUT_KINDS, LabelledPassage, load_labelled_passages
from ctx_engine.request.documents import Document
from ctx_engine.request.options import Keep, Method
from ctx_engine.tools.measure.tasks import contains_answer
from ctx_engine.tools.server import list_gpus
from ctx_engine.tools.workload import build_chat_messages, load_workload

SURVIVAL_ARMS: list[tuple[str, Keep]] = [
    *((method, keep) for keep in (0.7, 0.5) for method in ("salience", "entropy", "no-model", PEER)),
    *(("salience", keep) for keep in (0.8, 0.9)),
    ("salience", "auto"),
]
READER_ARMS: list[tuple[str, Keep]] = [
    ("salience", 0.7),
    (PEER, 0.7),
    ("salience", 0.5),
    (PEER, 0.5),
    ("salience", "auto"),
]
READER, READER_PASSAGES, READER_QUESTIONS = "HuggingFaceTB/SmolLM2-360M-Instruct", 36, 3  # by kind, and by passage


def measure_survival(passages: Sequence[LabelledPassage], store: Path) -> dict[str, Any]:
    """The percentage of questions whose answer is still in the passage, and the share of the reader's tokens kept."""
    texts, results = [passage.text for passage in passages], dict[str, Any]()
    for method, keep in SURVIVAL_ARMS:
        outputs = compress_texts(method, texts, keep, store)
        survived = [contains_answer(x, q.answers) for x, p in zip(outputs, passages, strict=True) for q in p.questions]
        results[f"{method} {keep}"] = {
            "questions": len(survived),
            "survives": round(100 * float(np.mean(survived)), 1),
            "kept": round(count_tokens(outputs) / count_tokens(texts), 3),
        }
    return results


def measure_accuracy(passages: Sequence[LabelledPassage], store: Path) -> dict[str, np.ndarray]:
    """By arm, 100 for each question that the reader answers correctly from its passage, and else 0."""
    texts, results = [passage.text for passage in passages], {}
    arms = {f"{method} {keep}": compress_texts(method, texts, keep, store) for method, keep in READER_ARMS}
    for name, outputs in ({"whole": texts} | arms).items():
        pairs = list(zip(outputs, passages, strict=True))[:READER_PASSAGES]
        cases = [(text, question) for text, passage in pairs for question in passage.questions[:READER_QUESTIONS]]
        requests = [{"messages": build_chat_messages(question.text, f"{text}\n\n")} for text, question in cases]
        replies = generate_answers(READER, requests, [""] * len(cases), store)
        results[name] = np.array(
            [100 * contains_answer(r.text, q.answers) for r, (_, q) in zip(replies, cases, strict=True)]
        )
    return results


def summarize_accuracy(arms: dict[str, np.ndarray]) -> dict[str, Any]:
    differences = {name: summarize_difference(row - arms["whole"], 1) for name, row in arms.items() if name != "whole"}
    differences["salience against the peer"] = summarize_difference(arms["salience 0.7"] - arms[f"{PEER} 0.7"], 1)
    return {"questions": len(arms["whole"]), "whole": round(float(arms["whole"].mean()), 1)} | differences


def measure_throughput(texts: list[str]) -> dict[str, int]:
    """The reader's tokens per second, on uncached passages and without loading the models."""
    results = {}
    methods: tuple[Method, ...] = "salience", "entropy"
    for method in methods:
        documents = [Document(text=text) for text in texts]
        COMPRESSOR.compress_documents(documents if list_gpus() else documents[:1], 0.7, method, "", scope=0)
        start = time.perf_counter()
        COMPRESSOR.compress_documents(documents, 0.7, method, "", scope=1)
        results[str(method)] = round(count_tokens(texts) / (time.perf_counter() - start))
    if "PEER_PYTHON" in os.environ:
        results[PEER] = round(count_tokens(texts) / run_peer(texts, [0.7])["seconds"])
    return results


def main(
    workloads: Path, corpora: Path | None = None, reader: bool = False, store: Path = CACHE_PATH, out: Path = RESULTS
) -> None:
    """WORKLOADS holds nq, squad and mtrag. Without CORPORA, that directory of nltk_data, only speed is measured."""
    if corpora is None:
        texts = [passage.text for passage in load_workload(workloads / "nq").corpus.values()]
        print(results := dict[str, Any](measure_throughput(texts[: 2600 if list_gpus() else 40])))
        return save(out / "compression-speed.json", results)
    by_kind = {kind: load_labelled_passages(kind, workloads, corpora) for kind in HELD_OUT_KINDS}
    by_kind["squad"] = random.Random(0).sample(by_kind["squad"], 100)
    if reader:
        arms = {kind: measure_accuracy(passages, store) for kind, passages in by_kind.items()}
        arms["all"] = {name: np.concatenate([row[name] for row in arms.values()]) for name in arms["squad"]}
        results = {kind: summarize_accuracy(row) for kind, row in arms.items()}
    else:
        results = {kind: measure_survival(passages, store) for kind, passages in by_kind.items()}
    print(*results.items(), sep="\n")
    save(out / ("compression-accuracy.json" if reader else "compression.json"), results)


if __name__ == "__main__":
    typer.run(main)

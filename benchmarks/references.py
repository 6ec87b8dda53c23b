"""Paired answer accuracy in chats: references to an earlier turn's documents, against pasting them again."""

from itertools import islice
from pathlib import Path

import typer

import ctx_engine
from benchmarks.accuracy import drop_distractors, generate_cases, load_answerable, summarize_groups
from benchmarks.common import RESULTS, save
from benchmarks.compressors import load_tokenizer
from benchmarks.reader import Request, generate_answers
from benchmarks.store import CACHE_PATH
from ctx_engine.tools.workload import Query, Workload

NUM_DOCUMENTS, NUM_REPEATED = 4, 2


def build_chats(workload: Workload, query: Query) -> list[Request]:
    """Returns a second turn, pasted and with references. The first turn has the gold passages, and another question."""
    last = drop_distractors(query, NUM_DOCUMENTS).model_copy(update={"session": "chat"})
    repeated = drop_distractors(last, NUM_REPEATED).documents
    titles = ", ".join(dict.fromkeys(workload.corpus[name].title for name in repeated))
    first = Query(id="", session="chat", documents=repeated, question="What are these about?", answers=(titles,))
    chat = Workload(workload.name, workload.corpus, [first, last])
    return [ctx_engine.pack([*chat.generate_requests("history", is_pasted)][-1]).request for is_pasted in (True, False)]


def main(
    workloads: Path,
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    count: int = 100,
    store: Path = CACHE_PATH,
    out: Path = RESULTS,
) -> None:
    """WORKLOADS holds the directories squad, nq and multihop. The questions are those of `benchmarks.accuracy`."""
    squad, nq, multihop = (load_answerable(workloads / name) for name in ("squad", "nq", "multihop"))
    sample = list(islice(generate_cases([squad, nq], multihop), count))
    requests = [request for _, workload, query in sample for request in build_chats(workload, query)]
    replies = generate_answers(model, requests, [query.answers[0] for *_, query in sample for _ in range(2)], store)
    lengths = [len(load_tokenizer().encode(request["messages"][-1]["content"])) for request in requests]
    rows = zip(sample, replies[::2], replies[1::2], strict=True)
    result = {"last_turn_tokens": round(sum(lengths[1::2]) / sum(lengths[::2]), 3)} | summarize_groups(
        (group, query, pasted, ours) for (group, _, query), pasted, ours in rows
    )
    print(result)
    save(out / f"references-{model.rpartition('/')[2]}.json", result)


if __name__ == "__main__":
    typer.run(main)

"""How far detected passages move answers from exact prefill, beside the same prompt with explicit `documents`."""

import json
from array import array
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer

from benchmarks.accuracy import generate_cases, load_answerable, summarize_difference
from benchmarks.common import RESULTS, save
from benchmarks.pasted import generate_requests
from benchmarks.reader import MAX_SCORED_TOKENS
from benchmarks.reference import ReferenceModel, list_recomputed_rows
from benchmarks.store import CACHE_PATH, compute_cached
from ctx_engine import Settings
from ctx_engine.prompt.tokenization import TokenEncoder
from ctx_engine.reuse.anywhere import MAX_QUESTION_ROWS
from ctx_engine.reuse.detection import DocumentDetector
from ctx_engine.tools.simulate.policies import load_chat_tokenizer
from ctx_engine.tools.simulate.pool import BlockPool
from ctx_engine.tools.workload import QUESTION_PREFIX, Query, Workload

RATIO = Settings().recompute_ratio
TOOLS = [
    {
        "name": f"{verb}_{noun}",
        "description": f"Use this to {verb} one {noun} of the signed-in user. It fails if no such {noun} exists.",
        "parameters": {"type": "object", "properties": {f"{noun}_id": {"type": "string"}}, "required": [f"{noun}_id"]},
    }
    for verb in ("read", "update", "cancel")
    for noun in ("order", "invoice", "meeting", "ticket")
]

type Spans = list[tuple[range, range]]  # a stored passage, and its part that is spliced


def measure_movement(
    reference: ReferenceModel, prefix: list[int], prompt: list[int], answer: list[int], arms: dict[str, Spans]
) -> dict[str, list[float]]:
    """Returns each arm's KL on the right answer's tokens, the change in their nats, and the share that is spliced."""
    token_ids, results = torch.tensor([prompt + answer[:-1]]), {}
    kv, end = reference.allocate_kv(token_ids.size(1)), token_ids.size(1)
    exact = reference.compute_logprobs(kv, token_ids, range(end), len(answer))[0]
    for name, spans in arms.items():
        spliced, own_kv = [part for _, part in spans], kv.clone()
        reference.splice_documents(own_kv, token_ids, [passage for passage, _ in spans], prefix)
        own_kv[..., : spliced[0].start, :] = kv[..., : spliced[0].start, :]
        question = range(max(spliced[-1].stop, len(prompt) - MAX_QUESTION_ROWS), len(prompt))
        ranked = reference.rank_positions(own_kv, token_ids, spliced, question)
        rows = list_recomputed_rows(ranked, round(RATIO * len(ranked)), end)
        change = reference.compute_logprobs(own_kv, token_ids[:, rows], rows, len(answer))[0] - exact
        divergence, nats = -(exact.exp() * change).sum(1).mean(), change[range(len(answer)), answer].sum()
        results[name] = [divergence.item(), nats.item(), len(ranked) / len(prompt)]
    return results


def detect_spans(encoder: TokenEncoder, earlier: list[int], prompt: list[int]) -> Spans:
    detector = DocumentDetector(encoder, BlockPool(1024, 64).view)
    _, found = (detector.detect_documents(array("i", token_ids), b"", RATIO) for token_ids in (earlier, prompt))
    assert found
    return [(range(span.start, span.end), range(span.splice_start, span.end)) for span in found.spans]


def compare_arms(reference: ReferenceModel, tokenizer: Any, workload: Workload, query: Query) -> dict[str, list[float]]:
    """The detector has seen the documents once, in reverse order and behind another system prompt."""
    earlier = query.model_copy(update={"documents": query.documents[::-1], "question": "?"})
    chats = [row["messages"] for row in generate_requests(Workload("", workload.corpus, [earlier, query]), "bare")]
    context, _, question = chats[1][1]["content"].rpartition(QUESTION_PREFIX)
    chats.append([chats[1][0], {"role": "user", "content": f"{QUESTION_PREFIX}{question}\n\n{context.strip()}"}])
    seen, prompt, question_first = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    encoder = TokenEncoder(tokenizer)

    documents: Spans = []
    for passage in (workload.corpus[name] for name in query.documents[1:]):
        token_ids = encoder.encode_texts(["\n".join(filter(None, (passage.title, passage.text))) + "\n\n"])[0]
        position = array("i", prompt).tobytes().index(token_ids.tobytes()) // token_ids.itemsize
        documents.append((span := range(position, position + len(token_ids)), span))
    (instructions, _), *passages = detect_spans(encoder, seen, prompt)
    detected = [span for span in passages if span[1]]
    arms = {"documents": documents, "detected": detected, "instructions too": [(instructions, instructions), *detected]}
    answer, prefix = (
        tokenizer.encode(query.answers[0], add_special_tokens=False)[:MAX_SCORED_TOKENS],
        encoder.neutral_prefix,
    )
    first_arms = {"question first": [span for span in detect_spans(encoder, seen, question_first) if span[1]]}
    return measure_movement(reference, prefix, prompt, answer, arms) | measure_movement(
        reference, prefix, question_first, answer, first_arms
    )


def measure_tool_schemas(
    reference: ReferenceModel, tokenizer: Any, workload: Workload, query: Query
) -> dict[str, list[float]]:
    """About 1,000 tokens of schemas follow the changing part of the system prompt. The documents are new."""
    queries = [query.model_copy(update={"documents": [], "question": "?"}), query]
    chats = [row["messages"] for row in generate_requests(Workload("", workload.corpus, queries), "bare")]
    for system, _ in chats:
        system["content"] += f"\n\nTools:\n{json.dumps(TOOLS)}"
    seen, prompt = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    encoder, answer = TokenEncoder(tokenizer), tokenizer.encode(query.answers[0], add_special_tokens=False)
    arms = {"tool schemas": detect_spans(encoder, seen, prompt)}
    return measure_movement(reference, encoder.neutral_prefix, prompt, answer[:MAX_SCORED_TOKENS], arms)


def main(
    workloads: Path,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    count: int = 25,
    store: Path = CACHE_PATH,
    out: Path = RESULTS,
) -> None:
    """WORKLOADS holds the directories squad, nq and multihop. Results are kept in STORE, so a run can resume."""
    squad, nq, multihop = (load_answerable(workloads / name) for name in ("squad", "nq", "multihop"))
    sample, reference, tokenizer = (
        [*islice(generate_cases([squad, nq], multihop), count)],
        ReferenceModel(model),
        load_chat_tokenizer(model),
    )
    rows = compute_cached(
        store,
        [["detection", model, RATIO, workload.name, query.id] for _, workload, query in sample],
        lambda indices: [compare_arms(reference, tokenizer, *sample[index][1:]) for index in indices],
        1,
    )
    schema_rows = compute_cached(
        store,
        [["tool schemas", model, RATIO, workload.name, query.id] for _, workload, query in sample[: count // 2]],
        lambda indices: [measure_tool_schemas(reference, tokenizer, *sample[index][1:]) for index in indices],
        1,
    )
    results: dict[str, Any] = {"model": model, "prompts": len(rows)}
    for name in rows[0]:
        (divergence, nats, share), baseline = (np.array([row[key] for row in rows]).T for key in (name, "documents"))
        results[name] = {
            "kl": summarize_difference(divergence, 4),
            "kl_less_documents": summarize_difference(divergence - baseline[0], 4),
        }
        results[name] |= {"nats": summarize_difference(nats, 2), "spliced_share": round(share.mean(), 3)}
    divergence, nats, share = np.array([row["tool schemas"] for row in schema_rows]).T
    results["tool schemas"] = {"prompts": len(schema_rows), "spliced_share": round(share.mean(), 3)}
    results["tool schemas"] |= {"kl": summarize_difference(divergence, 4), "nats": summarize_difference(nats, 2)}
    print(results)
    save(out / "detected-answers.json", results)


if __name__ == "__main__":
    typer.run(main)

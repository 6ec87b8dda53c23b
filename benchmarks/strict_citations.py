"""Precision and recall of the strict check, on a real model's answers into which errors are planted."""

import random
from collections import Counter
from pathlib import Path

import regex
import typer

import ctx_engine
from benchmarks.common import RESULTS, save
from benchmarks.store import CACHE_PATH, compute_cached
from ctx_engine.prompt.sentences import find_sentence_spans
from ctx_engine.tools.workload import build_chat_messages, load_workload

NUMBER, NAME = regex.compile(r"\b\d+\b"), regex.compile(r"(?<=[\p{Ll},] )\p{Lu}\p{Ll}{3,}")


def generate_answers(model: str, prompts: list[str]) -> list[str]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    def generate_batch(indices: list[int]) -> list[str]:
        tokenizer = AutoTokenizer.from_pretrained(model, padding_side="left")
        chats = [[{"role": "user", "content": prompts[index]}] for index in indices]
        inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
        network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        outputs = network.generate(**inputs, max_new_tokens=40, do_sample=False)
        return tokenizer.batch_decode(outputs[:, inputs["input_ids"].size(1) :], skip_special_tokens=True)

    return compute_cached(CACHE_PATH, [[model, "sentence", prompt] for prompt in prompts], generate_batch, 12)


def main(
    workloads: Path, model: str = "HuggingFaceTB/SmolLM2-1.7B-Instruct", count: int = 48, out: Path = RESULTS
) -> None:
    """WORKLOADS holds nq. The model answers from the gold passage, which its first sentence then cites."""
    workload, rng, counts = load_workload(workloads / "nq"), random.Random(0), Counter[str]()
    queries = rng.sample([query for query in workload.queries if len(workload.corpus[query.gold[0]].text) < 650], count)
    passages = [workload.corpus[query.gold[0]] for query in queries]
    prompts = [
        f"{p.title}\n{p.text}\n\nAnswer in one full sentence: {q.question}?"
        for p, q in zip(passages, queries, strict=True)
    ]
    sentences = [text[slice(*next(find_sentence_spans(text)))].rstrip(".") for text in generate_answers(model, prompts)]
    names, flagged = [name for sentence in sentences for name in NAME.findall(sentence)], []
    for index, (query, passage, sentence) in enumerate(zip(queries, passages, sentences, strict=True)):
        documents = [{"id": "a", "title": passage.title, "text": passage.text}]
        request = {"messages": build_chat_messages(query.question), "documents": documents, "ctx": {"strict": True}}
        answers = {
            "unchanged": f"{sentence} [a].",
            "number": NUMBER.sub(lambda match: str(int(match[0]) + rng.choice([1, 2, 3, 10])), sentence, 1) + " [a].",
            "name": NAME.sub(lambda match: rng.choice([name for name in names if name != match[0]]), sentence, 1)
            + " [a].",
            "uncited": f"{sentence} [a]. {sentences[index - 1]}.",
        }
        baseline = ctx_engine.verify(request, answers["unchanged"]).findings
        flagged += [[sentence, finding.text] for finding in baseline]
        for kind, answer in answers.items():
            if kind == "unchanged" or answer != answers["unchanged"]:
                new_texts = {f.text for f in ctx_engine.verify(request, answer).findings} - {f.text for f in baseline}
                counts.update({kind: 1, f"{kind} flagged": bool(baseline if kind == "unchanged" else new_texts)})
    found, planted = (
        sum(counts[kind + suffix] for kind in ("number", "name", "uncited")) for suffix in (" flagged", "")
    )
    results = {
        "model": model,
        "recall": round(found / planted, 3),
        "precision": round(found / (found + counts["unchanged flagged"]), 3),
    }
    print(results := results | {"counts": dict(counts), "flagged_unchanged": flagged})
    save(out / "strict_citations.json", results)


if __name__ == "__main__":
    typer.run(main)

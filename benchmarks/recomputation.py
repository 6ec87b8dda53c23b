"""How far `reuse: anywhere` moves answers from exact prefill at each `recompute_ratio`, beside what shuffling does.

Every document but the first is spliced, which is the least exact case.
"""

import json
import random
from array import array
from itertools import accumulate, islice, pairwise
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import typer
from transformers import AutoTokenizer

from benchmarks.accuracy import generate_cases, load_answerable, summarize_difference, summarize_groups
from benchmarks.common import RESULTS, save
from benchmarks.reader import MAX_SCORED_TOKENS, MAX_TOKENS, ReaderResult
from benchmarks.reference import ReferenceModel, list_recomputed_rows
from benchmarks.store import CACHE_PATH, compute_cached
from ctx_engine.prompt.tokenization import TokenEncoder
from ctx_engine.request.files import read_json
from ctx_engine.reuse.anywhere import MAX_QUESTION_ROWS
from ctx_engine.tools.simulate.policies import Policy, Simulator
from ctx_engine.tools.simulate.prompts import Prompt
from ctx_engine.tools.workload import Workload

RATIOS = [0, 0.05, 0.15, 0.3, 0.5]
CHART_PATH = Path(__file__).parent.parent / "docs/recomputation.svg"


def shuffle_documents(prompt: Prompt) -> array[int]:
    (order,), rng = prompt.segments.submitted_orders, random.Random(prompt.query.id)
    while order == sorted(order):
        rng.shuffle(order)
    start, changed = prompt.segments.apply_orders(prompt.token_ids, [order])
    return prompt.token_ids[:start] + changed


def compare_arms(reference: ReferenceModel, tokenizer: Any, prompt: Prompt, ratios: list[float]) -> list[list[Any]]:
    """For exact prefill, shuffled documents and each ratio: the reply, the answer's nats, both KLs and the tokens."""
    ((start, group),), length = prompt.segments.locate_groups(), len(prompt.token_ids)
    spans = [range(*bounds) for bounds in pairwise(accumulate(group.lengths, initial=start))][1:]
    question = range(max(spans[-1].stop, length - MAX_QUESTION_ROWS), length)
    token_ids, kv = torch.tensor([prompt.token_ids]), reference.allocate_kv(length + MAX_TOKENS, 2 + len(ratios))
    exact, shuffled, *spliced = kv.split(1, 2)
    first = [reference.compute_logprobs(exact, token_ids, range(length))]
    first.append(reference.compute_logprobs(shuffled, torch.tensor([shuffle_documents(prompt)]), range(length)))
    spliced[0].copy_(exact)
    reference.splice_documents(spliced[0], token_ids, spans, TokenEncoder(tokenizer).neutral_prefix)
    ranked, num_tokens = reference.rank_positions(spliced[0], token_ids, spans, question), [length, length]
    kv[:, :, 3:] = spliced[0]
    for ratio, arm in zip(ratios, spliced, strict=True):
        rows = list_recomputed_rows(ranked, round(ratio * len(ranked)), length)
        first.append(reference.compute_logprobs(arm, token_ids[:, rows], rows))
        num_tokens.append(spans[0].start + len(rows) + len(question) * bool(ratio))

    def force_tokens(forced: list[int]) -> torch.Tensor:
        """Returns [arm, token, vocabulary]."""
        rows, inputs = range(length, length + len(forced) - 1), torch.tensor([forced[:-1]] * len(first))
        return torch.cat(
            [torch.cat(first), *([reference.compute_logprobs(kv, inputs, rows, len(rows))] if rows else [])], 1
        )

    generated, end = torch.cat(first).argmax(-1), tokenizer.eos_token_id
    while generated.size(1) < MAX_TOKENS and not (generated == end).any(1).all():
        logprobs = reference.compute_logprobs(kv, generated[:, -1:], [length + generated.size(1) - 1])
        generated = torch.cat([generated, logprobs.argmax(-1)], 1)
    replies = [row[: [*row, end].index(end) + 1] for row in generated.tolist()]
    logprobs = force_tokens(replies[0])
    divergence = (logprobs[0].exp() * (logprobs[0] - logprobs)).sum(-1)
    answer = tokenizer.encode(prompt.query.answers[0], add_special_tokens=False)[:MAX_SCORED_TOKENS]
    nats = force_tokens(answer)[:, range(len(answer)), answer].sum(1)
    texts = tokenizer.batch_decode(replies, skip_special_tokens=True)
    columns = texts, nats.tolist(), divergence.mean(1).tolist(), divergence[:, 0].tolist(), num_tokens
    return [list(row) for row in zip(*columns, strict=True)]


def draw_chart(directory: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure((12, 3.6), layout="constrained")
    titles = "KL a token, from exact prefill", "Right answer's log-probability, nats", "Accuracy, points"
    axes = figure.subplots(1, 3)
    for index, path in enumerate(sorted(directory.glob("recomputation-*.json"), reverse=True)):
        arms, color = read_json(path)["results"], f"C{index}"
        shuffled, label = arms.pop("shuffled")["all"], path.stem.removeprefix("recomputation-")
        tokens = [*(arm["tokens"] for arm in arms.values()), 1]
        for ax, key in zip(axes, ("kl", "nats", "points"), strict=True):
            mean, low, high = np.array([*(arm["all"][key] for arm in arms.values()), [0, 0, 0]]).T
            ax.plot(tokens, mean, "o-", color=color, label=f"{label}, {shuffled['prompts']} prompts")
            ax.fill_between(tokens, low, high, color=color, alpha=0.12, linewidth=0)
            ax.axhline(shuffled[key][0], color=color, linestyle=":", label="The same, documents shuffled")
            for point in zip([*arms, "1"], tokens, mean, strict=True) if not index else ():
                ax.annotate(point[0], point[1:], (4, 5), textcoords="offset points", fontsize=8)
    for ax, title in zip(axes, titles, strict=True):
        ax.set_title(title)
    figure.supxlabel("Share of the prompt that is computed. Labels are recompute_ratio, and bands 95% intervals")
    axes[0].legend(fontsize=8)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(CHART_PATH, metadata={"Date": None})


def main(
    workloads: Path,
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    count: int = 80,
    ratio: Annotated[list[float] | None, typer.Option(help=f"Default: {RATIOS}.")] = None,
    store: Path = CACHE_PATH,
    out: Path = RESULTS,
) -> None:
    """WORKLOADS holds the directories squad, nq and multihop. Answers are kept in STORE, so a run can resume."""
    squad, nq, multihop = (load_answerable(workloads / name) for name in ("squad", "nq", "multihop"))
    sample, ratios = list(islice(generate_cases([squad, nq], multihop), count)), [*map(float, ratio or RATIOS)]
    corpus = {f"{w.name}/{name}": w.corpus[name] for _, w, query in sample for name in query.documents}
    queries = [q.model_copy(update={"documents": [f"{w.name}/{n}" for n in q.documents]}) for _, w, q in sample]
    corpus = {name: passage.model_copy(update={"id": name}) for name, passage in corpus.items()}
    prompts = list(Simulator(Workload("sample", corpus, queries), model).generate_prompts(Policy("as-sent")))
    reference, tokenizer = ReferenceModel(model), AutoTokenizer.from_pretrained(model)
    rows = compute_cached(
        store,
        [[model, prompt.token_ids.tolist(), ratios, prompt.query.answers[0]] for prompt in prompts],
        lambda indices: [compare_arms(reference, tokenizer, prompts[index], ratios) for index in indices],
        1,
    )
    results: dict[str, Any] = {}
    for index, name in enumerate(["shuffled", *(f"{ratio:g}" for ratio in ratios)], 1):
        pairs = [(ReaderResult(*row[0][:2]), ReaderResult(*row[index][:2])) for row in rows]
        results[name] = summarize_groups((group, q, *pair) for (group, _, q), pair in zip(sample, pairs, strict=True))
        divergence, first_divergence, tokens = np.array([row[index][2:] for row in rows]).T
        results[name]["tokens"] = round(tokens.sum() / sum(row[0][4] for row in rows), 3)
        results[name]["all"]["kl"] = summarize_difference(divergence, 4)
        results[name]["all"]["first_token_kl"] = summarize_difference(first_divergence, 4)
        print(name, json.dumps(results[name]))
    save(out / f"recomputation-{model.rpartition('/')[2]}.json", results)
    draw_chart(out)


if __name__ == "__main__":
    typer.run(main)

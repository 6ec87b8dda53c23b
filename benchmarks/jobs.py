"""Many questions on a few long files, shuffled, with a cache that holds two files: tokens computed over the minimum."""

import random
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer

import ctx_engine
from benchmarks.common import RESULTS, save
from benchmarks.models import TOKENIZER, write_model
from ctx_engine.prompt.tokenization import load_tokenizer
from ctx_engine.request.files import read_jsonl
from ctx_engine.tools.simulate.policies import Policy, Simulator
from ctx_engine.tools.workload import Passage, Query, Workload, load_workload

NUM_FILES, NUM_QUESTIONS, BLOCK_SIZE = 10, 100, 16


def build_workload(source: Workload, file_tokens: int) -> Workload:
    tokenizer, passages = load_tokenizer(TOKENIZER), [passage.text for passage in source.corpus.values()]
    ids = tokenizer.encode("\n\n".join(passages))
    texts = [tokenizer.decode(ids[n * file_tokens : (n + 1) * file_tokens]).strip() for n in range(NUM_FILES)]
    queries = [
        Query(id=str(n), documents=(str(n % NUM_FILES),), question=query.question)
        for n, query in enumerate(source.queries[: NUM_FILES * NUM_QUESTIONS])
    ]
    random.Random(0).shuffle(queries)
    return Workload("jobs", {str(n): Passage(id=str(n), text=text) for n, text in enumerate(texts)}, queries)


def count_minimum(workload: Workload) -> int:
    """Each file once with the text before it, and each request's own tokens: its question and the template's end."""
    tokenizer, prefixes, num_own = load_tokenizer(TOKENIZER), dict[str, int](), 0
    for query in workload.queries:
        messages = workload.build_baseline_request(query)["messages"]
        prompt = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        prefix, separator, own = prompt.rpartition("Question: ")
        num_own += (own_len := len(tokenizer.encode(separator + own)))
        prefixes[prefix] = prefixes.get(prefix) or len(tokenizer.encode(prompt)) - own_len
    return sum(prefixes.values()) + num_own


def plan_requests(workload: Workload, directory: Path) -> list[dict[str, Any]]:
    """Returns the rows that `ctx-engine batch` writes."""
    ctx_engine.plan_batch(map(workload.build_request, workload.queries), directory / "planned.jsonl")
    return [row for _, row in read_jsonl(directory / "planned.jsonl")]


def simulate_job(workload: Workload, file_tokens: int, directory: Path) -> dict[str, int]:
    planned = [workload.queries[int(row["custom_id"])] for row in plan_requests(workload, directory)]
    arms = {"as sent": workload, "planned": Workload("jobs", workload.corpus, planned)}
    return {
        name: Simulator(data, TOKENIZER, BLOCK_SIZE).run_policy(Policy(), 2 * file_tokens + 512).computed_tokens
        for name, data in arms.items()
    }


def run_job(workload: Workload, file_tokens: int, directory: Path) -> dict[str, int]:
    ctx_engine.enable()
    from vllm import LLM, RequestOutput, SamplingParams

    from ctx_engine.vllm.api.offline import prepare_request

    model, size = str(write_model(directory, "tiny", weights=True)), 2 * file_tokens + 512
    cache = {"block_size": BLOCK_SIZE, "num_gpu_blocks_override": size // BLOCK_SIZE, "gpu_memory_utilization": 0.1}
    llm, params = LLM(model, max_model_len=file_tokens + 512, enforce_eager=True, **cache), SamplingParams(max_tokens=4)

    def run_in_order(requests: list[dict[str, Any]]) -> list[Any]:
        """As `run-batch` does, it submits all at once."""
        prompts, all_params, _ = zip(*(prepare_request(llm, request, params) for request in requests), strict=True)
        return llm._render_and_run_requests(iter(prompts), all_params, RequestOutput, use_tqdm=False)

    requests, results = [*map(workload.build_request, workload.queries)], {}
    runs: dict[str, Callable[[], list[Any]]] = {
        "chat": lambda: [reply.output for reply in ctx_engine.chat(llm, requests, params, use_tqdm=False)],
        "batch": lambda: run_in_order([row["body"] for row in plan_requests(workload, directory)]),
    }
    for name, run in runs.items():
        llm.reset_prefix_cache()
        counts = [len(output.prompt_token_ids) - output.num_cached_tokens for output in run()]
        results[name] = sum(counts)
        print(name, "computed a file", sum(count > 100 for count in counts), "times")
    return results


def main(workloads: Path, out: Path = RESULTS) -> None:
    """WORKLOADS holds nq, whose passages are joined into the files. The live run has a tiny model."""
    source, results = load_workload(workloads / "nq"), {}
    for name, measure, file_tokens in (("live", run_job, 3000), ("simulated", simulate_job, 30_000)):
        minimum = count_minimum(workload := build_workload(source, file_tokens))
        with tempfile.TemporaryDirectory() as directory:
            computed = measure(workload, file_tokens, Path(directory))
        results[name] = {"minimum": minimum} | {arm: round(count / minimum, 3) for arm, count in computed.items()}
    print(results)
    save(out / "jobs.json", results)


if __name__ == "__main__":
    typer.run(main)

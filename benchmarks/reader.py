"""Greedy answers from a real model on vLLM, and the log-probability that it gives the correct answer."""

import functools
from pathlib import Path
from typing import Any, NamedTuple

import ctx_engine
from benchmarks.store import compute_cached

MAX_TOKENS = 24
MAX_SCORED_TOKENS = 4  # of the correct answer; its later tokens are nearly certain
BATCH_SIZE = 6  # prompts whose KV stays cached until their answers are scored

Request = dict[str, Any]


class ReaderResult(NamedTuple):
    text: str
    log_probability: float  # of the correct answer's first tokens


@functools.cache
def _start_engine(model: str) -> Any:
    ctx_engine.enable()
    from vllm import LLM

    cache = {"kv_cache_memory_bytes": 3 << 30, "block_size": 16, "num_gpu_blocks_override": 448}
    return LLM(model, max_model_len=4096, max_num_batched_tokens=1024, **cache)


def _score_answers(llm: Any, prompts: list[list[int]], answers: list[str]) -> list[float]:
    """Forces each answer token in a request of its own, since `prompt_logprobs` would bypass the prefix cache."""
    from vllm import SamplingParams

    encoded = [llm.get_tokenizer().encode(answer, add_special_tokens=False)[:MAX_SCORED_TOKENS] for answer in answers]
    steps = [(row, ids[:position], token) for row, ids in enumerate(encoded) for position, token in enumerate(ids)]
    if not steps:
        return [0.0] * len(prompts)
    outputs = llm.generate(
        [{"prompt_token_ids": prompts[row] + prefix} for row, prefix, _ in steps],
        [SamplingParams(temperature=0, max_tokens=1, logprobs=0, allowed_token_ids=[token]) for *_, token in steps],
        use_tqdm=False,
    )
    totals = [0.0] * len(prompts)
    for (row, _, token), output in zip(steps, outputs, strict=True):
        totals[row] += output.outputs[0].logprobs[0][token].logprob
    return totals


def generate_answers(model: str, requests: list[Request], answers: list[str], store: Path) -> list[ReaderResult]:
    """The requests have no `documents`, so the engine treats them as stock vLLM does."""

    def compute_batch(indices: list[int]) -> list[ReaderResult]:
        llm = _start_engine(model)
        from vllm import SamplingParams

        params = SamplingParams(temperature=0, max_tokens=MAX_TOKENS)
        replies = ctx_engine.chat(llm, [requests[index] for index in indices], params, use_tqdm=False)
        scores = _score_answers(
            llm, [reply.output.prompt_token_ids for reply in replies], [answers[i] for i in indices]
        )
        return [ReaderResult(reply.text, score) for reply, score in zip(replies, scores, strict=True)]

    inputs = [[model, MAX_TOKENS, row["messages"], answer] for row, answer in zip(requests, answers, strict=True)]
    return [
        ReaderResult(*row) for row in compute_cached(store, inputs, compute_batch, BATCH_SIZE if any(answers) else 128)
    ]

"""Replaces the tokens of a waiting request, and tests at startup that vLLM's `Request` still allows it."""

from array import array

from vllm import SamplingParams
from vllm.v1.request import Request

from ctx_engine.prompt.tokenization import TokenIds
from ctx_engine.protocol import SelfTestResult


def replace_prompt_suffix(request: Request, start: int, token_ids: TokenIds, num_valid_hashes: int) -> None:
    request.prompt_token_ids[start:] = request._all_token_ids[start:] = token_ids  # other objects hold views of both
    request.num_prompt_tokens = start + len(token_ids)
    del request.block_hashes[num_valid_hashes:]  # a stale hash would poison the cache for every later request
    request.update_block_hashes()


def compare_rebound_request() -> SelfTestResult:
    """Counts the attributes in which a request with replaced tokens differs from one that arrived with them."""

    def hash_blocks(request: Request) -> list[bytes]:
        ends = range(2 * len(request.block_hashes) + 2, request.num_tokens + 1, 2)
        return [bytes(list(request.all_token_ids)[:end]) for end in ends]

    def describe_value(value: object) -> object:
        return list(value) if hasattr(value, "__iter__") else value

    rebound, expected = (
        Request("", token_ids, SamplingParams(max_tokens=1), None, arrival_time=1.0, block_hasher=hash_blocks)
        for token_ids in ([1, 2, 3, 4, 5], [1, 2, 9, 8, 7, 6])
    )
    replace_prompt_suffix(rebound, 2, array("i", [9, 8, 7, 6]), 1)
    names = [
        name for name, value in vars(expected).items() if describe_value(value) != describe_value(vars(rebound)[name])
    ]
    return SelfTestResult("late binding", len(names), 0, f"stale: {', '.join(names)}" if names else "a request's state")

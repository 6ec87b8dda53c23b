"""Finds the tokens that a chat template appends to the last message.

Some templates print them differently once that turn is history, such as those that open an answer with `<think>`.
"""

from collections.abc import Hashable, Sequence
from itertools import takewhile

from cachetools import LRUCache

from ctx_engine.api.pipeline import RenderSteps


class TrailerCache:
    def __init__(self) -> None:
        self._trailers = LRUCache[Hashable, Sequence[int]](64)

    def get_trailer(self, template_key: Hashable) -> RenderSteps[Sequence[int]]:
        if (trailer := self._trailers.get(template_key)) is None:
            first = (yield [{"role": "user", "content": "0"}]).get("prompt_token_ids") or []
            second = (yield [{"role": "user", "content": "x"}]).get("prompt_token_ids") or []
            trailer = self._trailers[template_key] = first[len(first) - count_common_suffix(first, second) :]
        return trailer


def count_common_suffix(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(takewhile(bool, map(int.__eq__, reversed(first), reversed(second))))

"""Plans requests that are all known in advance. The loop itself is csrc/merge.cpp."""

from array import array
from collections.abc import Iterator, Mapping

from ctx_engine.request.errors import InputError


class BatchPlanner:
    def __init__(self) -> None:
        self._index_by_key: dict[int, int] = {}
        self._lengths, self._documents, self._offsets = array("i"), array("i"), array("i", [0])

    def add_request(self, lengths: Mapping[int, int]) -> None:
        """`lengths` maps each document's key to its tokens, best first. Equal keys can share a prefix."""
        index_by_key = self._index_by_key
        for key, length in lengths.items():
            index = index_by_key.setdefault(key, len(index_by_key))
            self._documents.append(index)
            if index == len(self._lengths):
                self._lengths.append(length)
        self._offsets.append(len(self._documents))

    def plan_requests(self, prefix_len: int = 0, block_size: int = 1) -> Iterator[tuple[int, list[int]]]:
        """Yields, in execution order, each request's index and its ranks in prompt order."""
        try:
            from ctx_engine.planning._merge import plan
        except ImportError:
            raise InputError(
                "batch planner", "not built; install a C++ compiler, then install the clone again"
            ) from None
        offsets = self._offsets
        sequence, ranks = plan(offsets, self._documents, self._lengths, prefix_len, block_size)
        for index in sequence.tolist():
            yield index, ranks[offsets[index] : offsets[index + 1]].tolist()

"""Makes a request for `anywhere` of a prompt without `documents`, from the passages that its scope has sent before."""

from bisect import bisect_left
from dataclasses import dataclass

from ctx_engine.planning.trie import KVCacheView
from ctx_engine.prompt.segments import DocumentGroup, SegmentedPrompt, TokenSegment
from ctx_engine.prompt.tokenization import TokenEncoder, TokenIds
from ctx_engine.protocol import SpliceSpec
from ctx_engine.reuse.passages import Passage, PassageIndex
from ctx_engine.reuse.store import MAX_INTERVAL, KVSpan

INDEX_SIZE = 8  # in caches
# A message tends to open with instructions or its best document, and a prompt to end with its question.
EDGE_TOKENS = 96  # a passage that starts this close to a message's start, or to the prompt's end, is computed in place
MAX_LEAD_TOKENS = 512  # of a message, after which even such a passage is spliced
MIN_TAIL_TOKENS = 24
MAX_TRAILER_TOKENS = 16


@dataclass(frozen=True, slots=True)
class Detection:
    prompt: SegmentedPrompt
    spec: SpliceSpec
    spans: list[KVSpan]
    num_tokens: int  # that were sent before
    message_starts: list[int]


class DocumentDetector:
    def __init__(self, encoder: TokenEncoder, cache: KVCacheView) -> None:
        self._encoder, self._cache, self._cache_tokens = encoder, cache, cache.block_size * cache.num_blocks
        self._index = PassageIndex(encoder, INDEX_SIZE * self._cache_tokens)

    def detect_documents(self, token_ids: TokenIds, scope: bytes, recompute_ratio: float) -> Detection | None:
        """Returns None if nothing in the prompt was sent before."""
        source = scope, len(self._encoder.neutral_prefix), self._cache.block_size

        def is_stored(passage_ids: bytes) -> bool:
            return KVSpan(passage_ids, 0, 0, 0, *source).is_cached(self._cache)

        if not (passages := self._index.find_passages(token_ids, scope, is_stored)):
            return None
        length, message_starts = len(token_ids), [0, *(self._index.find_controls(token_ids) + 1).tolist()]
        spans = []
        for passage in passages:
            end = min(passage.end, length - MIN_TAIL_TOKENS)
            first = min(_find_splice_start(passage, message_starts, length), end)
            is_recent = passage.age < MAX_INTERVAL * self._cache_tokens
            spans.append(KVSpan(passage.token_ids, passage.start, first, end, *source, is_recent))
        # One placeholder group lets the planner follow the rest as a conversation's tokens, whatever was detected.
        segments = [TokenSegment(1), DocumentGroup([token_ids[1]], [1], is_fixed=True), TokenSegment(length - 2)]
        spec = SpliceSpec(recompute_ratio, self._encoder.neutral_prefix, self._count_trailer(token_ids))
        prompt = SegmentedPrompt(segments, is_conversation=True, has_history_prefix=True)  # type: ignore[arg-type]
        return Detection(prompt, spec, spans, sum(passage.end - passage.start for passage in passages), message_starts)

    def _count_trailer(self, token_ids: TokenIds) -> int:
        """Counts the template's tokens after the last message's end."""
        last_ids = token_ids[-MAX_TRAILER_TOKENS:][::-1]
        return last_ids.index(self._encoder.eos_id) if self._encoder.eos_id in last_ids else 0


def _find_splice_start(passage: Passage, message_starts: list[int], length: int) -> int:
    if passage.start >= length - EDGE_TOKENS:
        return passage.end
    message_start = message_starts[bisect_left(message_starts, passage.start + 1) - 1]
    return message_start + MAX_LEAD_TOKENS if passage.start < message_start + EDGE_TOKENS else passage.start

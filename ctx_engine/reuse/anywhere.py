"""`reuse: anywhere`: takes the prefix hit, copies stored documents after it, and recomputes a share of their tokens."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise, takewhile
from typing import override

from ctx_engine.planning.planner import Planner
from ctx_engine.planning.trie import BlockHash
from ctx_engine.prompt.segments import SegmentedPrompt
from ctx_engine.prompt.tokenization import TokenIds
from ctx_engine.protocol import RowPlan, SpliceSpec
from ctx_engine.reuse.lineage import Lineage, LineageTable, tag_block_hashes
from ctx_engine.reuse.prefix import PrefixReuse
from ctx_engine.reuse.store import DocumentStore, KVSpan
from ctx_engine.reuse.strategy import CacheLookup, ReuseRequest, SplicePlan

MAX_QUESTION_ROWS = 64  # the prompt's last tokens, whose attention selects the tokens to recompute
MIN_GAIN = 0.1  # the share of its time that a request would save once warm, below which it has nothing stored
MIN_SPAN_TOKENS = 32  # a shorter document, such as a reference, is not worth a block and a prefill request


class AnywhereReuse(PrefixReuse):
    """Its prompts have fixed orders. The planner still decides placement, admission and eviction."""

    required_feature = "anywhere"
    is_exact = False

    def __init__(self, planner: Planner) -> None:
        super().__init__(planner)
        self._store, self._lineages = DocumentStore(planner), LineageTable(self._cache.block_size)

    @override
    def create_request(
        self, prompt: SegmentedPrompt, token_ids: TokenIds, scope: bytes, spec: SpliceSpec | None = None
    ) -> ReuseRequest:
        if spec is None or spec.recompute_ratio == 1:
            return super().create_request(prompt, token_ids, scope)
        view, source = memoryview(token_ids), (scope, len(spec.neutral_prefix), self._cache.block_size)
        # Approximate paths have a trie of their own for each ratio, while stored documents serve all ratios.
        path_scope = hashlib.sha256(scope + b"%a" % spec.recompute_ratio).digest()
        request = super().create_request(prompt, token_ids, path_scope)
        request.spec, request.token_ids = spec, token_ids
        # Models favor the first document, which stored KV would make look like any other.
        request.spans = [
            KVSpan(view[start:end].tobytes(), start, end if start == prompt.prefix_len else start, end, *source)
            for group_start, group in prompt.locate_groups()
            for start, end in pairwise(accumulate(group.lengths, initial=group_start))
            if end - start >= MIN_SPAN_TOKENS
        ]
        return request

    @override
    def reserve_spans(self, request: ReuseRequest, lookup: CacheLookup) -> list[KVSpan]:
        hit_hashes = self.find_offloaded_prefix(request, lookup) or self._find_hit(request, lookup)[0]
        spans = self._select_spans(request, lookup, hit_len := len(hit_hashes) * self._cache.block_size, may_store=True)
        missing = {span.key: span for span in spans if not span.is_cached(self._cache)}
        if not (missing and _plan_rows(request, lookup, hit_len, spans, MIN_GAIN)):
            return []
        for span in spans:
            self._store.retain_span(span)
        return list(missing.values())

    @override
    def find_offloaded_prefix(self, request: ReuseRequest, lookup: CacheLookup) -> Sequence[BlockHash]:
        if not (request.spec and (tiers := self._cache.both_tiers)):
            return ()
        hashes = list(takewhile(tiers.is_cached, lookup.block_hashes[: lookup.max_hit_len // tiers.block_size]))
        return hashes if len(hashes) > len(self._find_hit(request, lookup)[0]) else ()

    @override
    def propose_splice(self, request: ReuseRequest, lookup: CacheLookup) -> SplicePlan | None:
        (hit_hashes, lineage), block_size = self._find_hit(request, lookup), self._cache.block_size
        request.hit_len = hit_len = len(hit_hashes) * block_size
        spans = self._select_spans(request, lookup, hit_len, may_store=False)
        if rows := _plan_rows(request, lookup, hit_len, spans, min_gain=0):
            tag = self._lineages.compute_tag(*_identify_prompt(request, lookup.block_hashes))
            lineage += ((rows.head.stop - rows.head.stop % block_size, tag),)
        return SplicePlan(hit_hashes, lineage, spans if rows else (), rows) if lineage else None

    @override
    def commit_admission(self, request: ReuseRequest, block_hashes: Sequence[BlockHash]) -> None:
        if not request.spec:
            return super().commit_admission(request, block_hashes)
        assert request.planner_request and request.plan
        plan, splice, block_size = request.plan, request.splice, self._cache.block_size
        first = next((span for span in request.spans[:1] if span.start == request.prompt.prefix_len), None)
        for span in splice.spans if splice else ():
            self._store.retain_span(span)
        # A chat sends its history in every turn, which is no sign that other chats will.
        self._store.record_accesses([span for span in request.spans if span.end > request.hit_len or span is first])
        if splice:
            self._lineages.add_lineage(*_identify_prompt(request, block_hashes), splice.lineage)
            num_cached = splice.rows.first_row if splice.rows else len(splice.hit_hashes) * block_size
            plan = replace(plan, num_cached_tokens=num_cached)
        # A path's later documents are hit in their stored form.
        demands = [self._store.record_first_access(first, request.planner_request.root_key)] if first else []
        self._planner.commit_plan(request.planner_request, plan, self._tag_hashes(request, block_hashes), demands)
        # After a preemption it splices no more than its reply reports.
        request.plan, request.spans = None, splice.spans if splice else ()

    @override
    def release_request(self, request: ReuseRequest, token_ids: TokenIds, block_hashes: Sequence[BlockHash]) -> None:
        super().release_request(request, token_ids, self._tag_hashes(request, block_hashes))

    def _tag_hashes(self, request: ReuseRequest, block_hashes: Sequence[BlockHash]) -> Sequence[BlockHash]:
        return tag_block_hashes(block_hashes, request.splice.lineage if request.splice else (), self._cache.block_size)

    def _find_hit(self, request: ReuseRequest, lookup: CacheLookup) -> tuple[list[BlockHash], Lineage]:
        """Returns the longer of the exact hit and the hit on earlier turns' approximate blocks."""
        if not request.spec:
            return [], ()
        block_size, is_cached = self._cache.block_size, self._cache.is_cached
        hashes = lookup.block_hashes[: lookup.max_hit_len // block_size]
        exact_hit = list(takewhile(is_cached, hashes))
        lineage = self._lineages.find_lineage(*_identify_prompt(request, lookup.block_hashes))
        hit = list(takewhile(is_cached, tag_block_hashes(hashes, lineage, block_size))) if lineage else []
        if len(hit) <= len(exact_hit):
            return exact_hit, ()
        return hit, tuple(entry for entry in lineage if entry[0] < len(hit) * block_size)

    def _select_spans(self, request: ReuseRequest, lookup: CacheLookup, hit_len: int, may_store: bool) -> list[KVSpan]:
        """Selects the documents after the hit that are stored or worth storing, and fit beside the request."""
        spans, num_free = list[KVSpan](), self._cache.num_blocks - lookup.num_tokens // self._cache.block_size - 1
        for span in request.spans:
            if (num_uncached := span.end - max(span.splice_start, hit_len)) < MIN_SPAN_TOKENS:
                continue
            should_store = may_store and 2 * num_uncached > span.length and self._store.is_recurring(span)
            should_store &= span.source_position + span.length + self._cache.block_size < lookup.max_model_len
            if not (should_store or span.is_cached(self._cache.largest if may_store else self._cache)):
                continue
            if len(span.block_hashes) <= num_free:
                num_free -= len(span.block_hashes)
                spans.append(span)
            else:
                request.is_cache_full = True
        return spans


def _plan_rows(
    request: ReuseRequest, lookup: CacheLookup, hit_len: int, spans: list[KVSpan], min_gain: float
) -> RowPlan | None:
    """Returns None unless splicing `spans` saves more than the share `min_gain` of an exact prefill's time."""
    if not (spans and request.spec):
        return None
    end = request.prompt.length
    tail_len = min(
        request.prompt.segments[-1].length, end - max(s.end for s in request.spans if s.splice_start < s.end)
    )
    question = range(end - min(max(tail_len, 1), MAX_QUESTION_ROWS), end)
    ranges = [range(max(span.splice_start, hit_len), min(span.end, question.start)) for span in spans]
    num_recomputed = round(request.spec.recompute_ratio * sum(map(len, ranges)))
    rows = RowPlan(range(hit_len, ranges[0].start), ranges, question, lookup.num_tokens, num_recomputed)
    passes = filter(None, (rows.second_pass_row - rows.first_row, rows.end - rows.second_pass_row))
    if rows.end - rows.first_row < 2:  # vLLM would pad it like a speculative decode
        return None
    cost = sum(max(num_rows, lookup.min_pass_tokens) for num_rows in passes)
    return rows if cost < (1 - min_gain) * (lookup.num_tokens - hit_len) else None


def _identify_prompt(
    request: ReuseRequest, block_hashes: Sequence[BlockHash]
) -> tuple[bytes, TokenIds, Sequence[BlockHash], int]:
    """Returns the arguments by which `LineageTable` knows a prompt."""
    assert request.spec and request.token_ids
    return request.scope, request.token_ids, block_hashes, request.prompt.length - request.spec.trailer_len

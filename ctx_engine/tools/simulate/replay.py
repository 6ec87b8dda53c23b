"""Replays a workload through a reuse strategy, with the calls that the scheduler makes."""

from array import array
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import islice

from ctx_engine.planning.planner import Planner
from ctx_engine.planning.trie import BlockHash
from ctx_engine.prompt.segments import Orders, SegmentedPrompt
from ctx_engine.prompt.tokenization import TokenIds
from ctx_engine.protocol import AlternativePrompt, SpliceSpec
from ctx_engine.request.errors import InputError
from ctx_engine.request.settings import Settings
from ctx_engine.reuse.detection import Detection
from ctx_engine.reuse.lineage import tag_block_hashes
from ctx_engine.reuse.registry import STRATEGIES
from ctx_engine.reuse.store import count_prefill_tokens
from ctx_engine.reuse.strategy import CacheLookup, ReuseRequest, ReuseStrategy
from ctx_engine.tools.simulate.pool import PLAIN_LAYOUT, BlockPool, CacheLayout
from ctx_engine.tools.simulate.prompts import Prompt
from ctx_engine.tools.workload import Query

BLOCK_SIZE = 64


@dataclass
class ReplayResult:
    prompt_tokens: int = 0
    hits: list[int] = field(default_factory=list)  # each request's tokens, less all that was computed for it
    served: list[tuple[Query, list[str]]] = field(default_factory=list)  # in execution order, with its document ids

    @property
    def cached_tokens(self) -> int:
        return sum(self.hits)

    @property
    def computed_tokens(self) -> int:
        return self.prompt_tokens - self.cached_tokens

    @property
    def cached_share(self) -> float:
        return self.cached_tokens / self.prompt_tokens


@dataclass(frozen=True, slots=True)
class RunningRequest:
    request: ReuseRequest
    orders: Orders
    token_ids: TokenIds  # in those orders
    num_cached_tokens: int
    exact_hashes: Sequence[BlockHash]
    block_hashes: Sequence[BlockHash]  # under which its blocks are cached
    num_blocks: int


class SimulatedEngine:
    """A request holds the blocks of its prompt and its output from its admission on, so none is preempted."""

    def __init__(
        self,
        num_blocks: int,
        block_size: int = BLOCK_SIZE,
        settings: Settings | None = None,
        layout: CacheLayout = PLAIN_LAYOUT,
    ) -> None:
        self.settings, self.pool = settings or Settings(), BlockPool(num_blocks, block_size, layout)
        self.planner = Planner(self.pool.view, self.settings.eviction == "reuse", self.settings.displacement_price)
        self._strategy = STRATEGIES[self.settings.reuse](self.planner)
        self._fallback_strategy = ReuseStrategy(self.planner)
        self._num_stored_tokens = 0  # computed for the request that is being admitted

    def create_request(
        self,
        prompt: SegmentedPrompt,
        token_ids: TokenIds,
        scope: bytes = b"",
        alternative: AlternativePrompt | None = None,
        splice: SpliceSpec | None = None,
    ) -> tuple[ReuseRequest, TokenIds]:
        """Returns the request with its tokens, which are the alternative's if that is selected."""
        strategy = self._select_strategy(prompt)
        request = strategy.create_request(prompt, token_ids, scope, splice)
        if alternative:
            other = strategy.create_request(
                alternative.prompt, other_ids := array("i", alternative.token_ids), scope, splice
            )
            if strategy.select_alternative(request, other):
                return other, other_ids
        return request, token_ids

    def create_detected_request(self, detection: Detection, token_ids: TokenIds, scope: bytes) -> ReuseRequest:
        request = self._strategy.create_request(detection.prompt, token_ids, scope, detection.spec)
        request.spans = detection.spans
        return request

    def admit_request(
        self,
        request: ReuseRequest,
        token_ids: TokenIds,
        preset_orders: Orders | None = None,
        output_len: int = 1,
        salt: bytes = b"",
    ) -> RunningRequest | None:
        """Returns None if running requests hold too many blocks."""
        strategy, pool, block_size = self._select_strategy(request.prompt), self.pool, self.pool.view.block_size
        if (num_blocks := -(-(len(token_ids) + output_len - 1) // block_size)) > pool.view.num_blocks:
            raise InputError("--cache-tokens", f"a request requires {num_blocks * block_size} tokens")
        orders = strategy.propose_orders(request, preset_orders)
        start, changed = request.prompt.apply_orders(token_ids, orders)
        token_ids = token_ids[:start] + changed
        # The last token is always computed, since the answer starts from it.
        lookup = CacheLookup(exact_hashes := pool.hash_blocks(token_ids, salt), len(token_ids), len(token_ids) - 1)
        missing, prefix = strategy.reserve_spans(request, lookup), strategy.find_offloaded_prefix(request, lookup)
        if missing or prefix:
            stored = [*prefix, *(missing[0].get_shared_hashes(block_size) if missing else ())]
            stored += [block for span in missing for block in span.block_hashes]
            if not pool.can_allocate(stored, len(stored) + num_blocks - len(prefix)):
                return None
            self._num_stored_tokens += count_prefill_tokens(missing, pool.view) + bool(prefix)
            pool.allocate_blocks(stored, len(stored), self.planner.active_evictor)
            pool.free_blocks(stored, len(stored))
            pool.offload_blocks(stored, self.planner.active_tier_evictor)
        splice = request.splice = strategy.propose_splice(request, lookup)
        block_hashes = tag_block_hashes(exact_hashes, splice.lineage, block_size) if splice else exact_hashes
        num_hits = pool.count_hits(block_hashes[: lookup.max_hit_len // block_size], may_load=not splice)
        if pool.view.has_state:
            checkpoints = request.plan.checkpoints if request.plan else ()
            num_hits, states, num_others = pool.plan_states(block_hashes, num_hits, len(token_ids), checkpoints)
            block_hashes, num_blocks = block_hashes + states, num_blocks + len(states) + num_others
            if num_blocks > pool.view.num_blocks:
                raise InputError("--cache-tokens", f"a request requires {num_blocks * block_size} tokens")
        sources = [block for span in splice.spans for block in span.block_hashes] if splice else []
        if not pool.can_allocate(sources + block_hashes, len(sources) + num_blocks):
            return None
        pool.allocate_blocks(sources + block_hashes, len(sources) + num_blocks, self.planner.active_evictor)
        pool.free_blocks(sources, len(sources))
        strategy.commit_admission(request, exact_hashes)
        num_exact = splice.lineage[0][0] // block_size if splice else None
        pool.offload_blocks(exact_hashes[:num_exact], self.planner.active_tier_evictor)
        num_cached = (
            splice.rows.first_row if splice and splice.rows else num_hits * block_size
        ) - self._num_stored_tokens
        self._num_stored_tokens = 0
        return RunningRequest(request, orders, token_ids, num_cached, exact_hashes, block_hashes, num_blocks)

    def finish_request(self, running: RunningRequest) -> None:
        strategy = self._select_strategy(running.request.prompt)
        strategy.release_request(running.request, running.token_ids, running.exact_hashes)
        self.pool.free_blocks(running.block_hashes, running.num_blocks)

    def run_request(self, request: ReuseRequest, token_ids: TokenIds, salt: bytes = b"") -> RunningRequest:
        """Admits and finishes a request while no other runs."""
        running = self.admit_request(request, token_ids, salt=salt)
        assert running
        self.finish_request(running)
        return running

    def _select_strategy(self, prompt: SegmentedPrompt) -> ReuseStrategy:
        return self._strategy if len(prompt.segments) > 1 else self._fallback_strategy


def replay_prompts(
    prompts: Iterable[Prompt], engine: SimulatedEngine, queue: int = 1, max_num_seqs: int = 1, output_len: int = 1
) -> ReplayResult:
    """`queue` requests wait at all times, and at most `max_num_seqs` run, each for `output_len` steps."""
    result, waiting, selected = ReplayResult(), list[tuple[Prompt, ReuseRequest, TokenIds]](), None
    running, step = deque[tuple[int, RunningRequest]](), 0  # with the step before which each ends
    arrivals = ((p, *engine.create_request(p.segments, p.token_ids, b"", p.alternative, p.splice)) for p in prompts)
    while waiting := [*waiting, *islice(arrivals, queue - len(waiting))]:
        if waiting[0] is not selected:  # a request that is blocked stays in front
            window = [request.planner_request for _, request, _ in waiting[: engine.settings.window]]
            order = engine.planner.window.reorder_requests(window, engine.settings.max_overtakes)
            waiting[: len(order)] = [waiting[index] for index in order]
        prompt, request, token_ids = selected = waiting[0]
        if admitted := engine.admit_request(request, token_ids, prompt.preset_orders, output_len):
            del waiting[0]
            running.append((step + output_len, admitted))
            result.prompt_tokens += len(admitted.token_ids)
            result.hits.append(admitted.num_cached_tokens)
            document_ids = [prompt.document_ids[rank] for rank in admitted.orders[-1]] if prompt.document_ids else []
            result.served.append((prompt.query, document_ids or list(prompt.query.documents)))
        if not admitted or len(running) == max_num_seqs:
            step = running[0][0]
            while running and running[0][0] == step:
                engine.finish_request(running.popleft()[1])
    return result

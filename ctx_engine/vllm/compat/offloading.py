"""The private state of vLLM's `OffloadingConnector`, which every release has changed."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING

from ctx_engine.vllm.compat.patching import Original, Untyped, patch_method
from ctx_engine.vllm.compat.versions import VERSION

if TYPE_CHECKING:
    from vllm.v1.request import Request

HAS_TIER_ACCESS = VERSION >= (0, 36)


class OffloadTier:
    def __init__(self, connector: Untyped) -> None:
        from vllm.v1.kv_offload.base import LookupResult, ReqContext, get_offload_block_hash, make_offload_key

        self._scheduler, self._context = connector.connector_scheduler, ReqContext("ctx-engine")
        self._make_key, self._get_hash, self._miss = make_offload_key, get_offload_block_hash, LookupResult.MISS
        self.num_blocks: int = self._scheduler.manager._num_chunks

    def has_block(self, block_hash: bytes, group_id: int) -> bool:
        return self._scheduler.manager.lookup(self._make_key(block_hash, group_id), self._context) is not self._miss

    def limit_stores(self, request: "Request", num_tokens: int) -> None:
        """Only the first `num_tokens` are stored from now on, and no more than the client allows."""
        limit = (request.kv_transfer_params or {}).get("max_offload_tokens")
        limit = min(limit, num_tokens) if type(limit) is int and limit >= 0 else num_tokens
        self._scheduler._req_status[request.request_id].max_offload_tokens = limit

    def replace_victims(self, select: Callable[[bytes, Callable[[bytes], bool]], bytes]) -> None:
        """`select` gets the hash on which LRU's turn falls and a test for evictable ones, and returns one to evict.

        It requires one cache group. Any other policy of the operator's stays as it is.
        """
        policy = self._scheduler.manager._policy

        def evict_chunks(original: Original, count: int, protected: set[bytes]) -> object:
            def is_evictable(block_hash: bytes) -> bool:
                return (key := self._make_key(block_hash, 0)) in policy._evictable and key not in protected

            def iterate_keys() -> Iterator[bytes]:
                return (key for _, key in policy._iter_evictable() if key not in protected)

            if len([*islice(iterate_keys(), count)]) < count:
                return original(count, protected)
            victims = []
            for _ in range(count):
                policy._update_recency([oldest := next(iterate_keys())])
                key = self._make_key(select(self._get_hash(oldest), is_evictable), 0)
                victims.append((key, policy.get(key)))
                policy.remove(key)
            return victims

        if type(policy).__name__ == "LRUCachePolicy":
            patch_method(policy, "evict", evict_chunks)

    @contextmanager
    def skip_loads(self, request: "Request") -> Iterator[None]:
        limit, request.prefix_cache_hit_limit = request.prefix_cache_hit_limit, 0
        try:
            yield
        finally:
            request.prefix_cache_hit_limit = limit

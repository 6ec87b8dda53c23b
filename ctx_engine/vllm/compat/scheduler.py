"""Gives the scheduler and the requests of earlier releases the interface of the newest."""

from unittest import mock

from vllm.v1.core.sched import scheduler
from vllm.v1.core.sched.request_queue import RequestQueue
from vllm.v1.request import Request

from ctx_engine.vllm.compat.patching import Original, Untyped, patch_method
from ctx_engine.vllm.compat.versions import VERSION


class CompatibleScheduler(scheduler.Scheduler):
    _blocked_request: Request | None = None  # for which `_next_waiting_queue` has ended this step's admissions

    if VERSION < (0, 36):

        def _clip_prefill_chunk_end(self, request: Request, num_computed_tokens: int, num_new_tokens: int) -> int:
            return super()._reserve_prefill_lookahead(request, num_computed_tokens, num_new_tokens)

        def _reserve_prefill_lookahead(self, request: Request, *args: int) -> int:
            return 0 if request is self._blocked_request else self._clip_prefill_chunk_end(request, *args)

    if VERSION < (0, 35):

        def _refresh_queued_workload(self, request: Request) -> None:
            """These releases keep no sum of the waiting tokens."""

    if VERSION < (0, 34):
        cache_aware_window, _is_selecting = 0, False

        def __init__(self, *args: Untyped, **kwargs: Untyped) -> None:
            super().__init__(*args, **kwargs)
            patch_method(self.waiting, "peek_request", self._peek_request)

        def _next_waiting_queue(self, take_async_kv: bool) -> RequestQueue | None:
            return self.waiting

        def _peek_request(self, original: Original) -> Request:
            """`schedule` calls it once before each admission."""
            if not self._is_selecting:
                self._is_selecting = True
                try:
                    self._blocked_request = None if self._next_waiting_queue(False) else original()
                finally:
                    self._is_selecting = False
            return original()

    if VERSION < (0, 33):
        num_hash_lookahead_tokens = 0

        def _get_local_prefix_cache_hit(self, request: Request, max_cache_hit_length: int | None = None) -> Untyped:
            if max_cache_hit_length is None:
                return super()._get_local_prefix_cache_hit(request)
            find_hit = (coordinator := self.kv_cache_manager.coordinator).find_longest_cache_hit
            with mock.patch.object(
                coordinator, "find_longest_cache_hit", lambda hashes, n: find_hit(hashes, min(n, max_cache_hit_length))
            ):
                return super()._get_local_prefix_cache_hit(request)


def get_hit_limit(request: Request) -> int | None:
    """Returns the request's own bound on its cache hit, as `prompt_logprobs` sets."""
    if VERSION < (0, 34):
        return 0 if request.skip_reading_prefix_cache else None
    return request.prefix_cache_hit_limit

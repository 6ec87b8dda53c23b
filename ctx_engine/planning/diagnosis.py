"""Logs once why the cache does not help, when documents recur and still miss."""

from cachetools import FIFOCache

from ctx_engine.planning.request import PlannerRequest
from ctx_engine.request.errors import logger

SAMPLE_SIZE = 16  # requests with recurring documents per diagnosis


class MissDiagnosis:
    def __init__(self, block_size: int) -> None:
        self._block_size = block_size
        self._root_keys = FIFOCache[int, None](65_536)
        self._best_keys = FIFOCache[int, None](4096)  # the access history sees no recurrence across prefixes
        self._logged_messages: set[str] = set()
        self._num_requests = self._num_new_prefixes = self._num_short_misses = 0

    def record_request(self, request: PlannerRequest, is_recurring: bool, is_hit: bool) -> None:
        if request.has_history_prefix:
            return
        best_key = next(iter(request.first_group.lengths))
        is_recurring = is_recurring or best_key in self._best_keys
        self._best_keys[best_key] = None
        if is_new_prefix := request.root_key not in self._root_keys:
            self._root_keys[request.root_key] = None
        if not is_recurring:
            return
        lengths = request.first_group.lengths.values()
        self._num_requests += 1
        self._num_new_prefixes += is_new_prefix
        self._num_short_misses += not (is_new_prefix or is_hit) and sum(lengths) < self._block_size * len(lengths)
        if self._num_requests < SAMPLE_SIZE:
            return
        if self._num_new_prefixes >= 0.75 * SAMPLE_SIZE:
            self._warn_once(
                "Documents recur but miss the cache, because the system prompt or the tools before them change "
                "from request to request. Keep them fixed, or set CTX_ENGINE_SYSTEM_SPLIT (or ctx.system_split) "
                "to the words that open the changing part, which then goes after the documents."
            )
        if self._num_short_misses >= 0.5 * SAMPLE_SIZE:
            self._warn_once(
                f"Documents recur but miss the cache, because they are shorter than a block of {self._block_size} "
                "tokens and only whole blocks are reused. Lower --block-size, or send longer chunks."
            )
        self._num_requests = self._num_new_prefixes = self._num_short_misses = 0

    def _warn_once(self, message: str) -> None:
        if message not in self._logged_messages:
            self._logged_messages.add(message)
            logger.warning("ctx-engine: %s", message)

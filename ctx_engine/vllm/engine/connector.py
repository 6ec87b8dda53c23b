"""Stands between the scheduler and a KV connector: it sees each prompt in its final order, and only exact blocks."""

from collections.abc import Mapping, Sequence
from unittest import mock

from vllm.config import VllmConfig
from vllm.v1.request import Request

from ctx_engine.planning.offloading import OffloadEstimate
from ctx_engine.planning.trie import BlockHash
from ctx_engine.vllm.compat.offloading import OffloadTier
from ctx_engine.vllm.compat.patching import Original, Untyped, patch_method
from ctx_engine.vllm.connectors import has_storage_connector, has_tier_access
from ctx_engine.vllm.engine.record import RequestRecord

INITIAL_TIER_FACTOR = 10  # the size of a tier that cannot be asked, in GPU caches, until its answers correct it


class ConnectorAdapter:
    def __init__(
        self,
        connector: Untyped,
        config: VllmConfig,
        block_size: int,
        num_blocks: int,
        records: Mapping[str, RequestRecord],
    ) -> None:
        self._records, self._block_size, self._announce = records, block_size, connector.on_new_request
        self.tier = OffloadTier(connector) if has_tier_access(config) else None
        is_estimated = has_storage_connector(config) and not self.tier
        self.estimate = OffloadEstimate(block_size, INITIAL_TIER_FACTOR * num_blocks) if is_estimated else None
        patch_method(connector, "on_new_request", self._on_new_request)
        if self.tier:
            patch_method(connector, "get_num_new_matched_tokens", self._count_matched_tokens)

    def announce_request(self, record: RequestRecord) -> None:
        """Must precede every other call to the connector. The order is final from here on."""
        if record.is_announced:
            return
        record.is_announced, request = True, record.request
        if not record.reuse_request.spec:
            return self._announce(request)
        params = (request.kv_transfer_params or {}) | {"max_offload_tokens": 0}  # until blocks are known to be exact
        with mock.patch.object(request, "kv_transfer_params", params):
            self._announce(request)

    def record_allocation(self, block_hashes: Sequence[BlockHash], allocation: Mapping[str, Untyped]) -> None:
        """`allocation` has the arguments of `allocate_slots`, with which a request was admitted."""
        if self.estimate:
            names = "num_new_computed_tokens", "num_external_computed_tokens"
            self.estimate.record_admission(block_hashes, *(allocation[name] // self._block_size for name in names))

    def _on_new_request(self, original: Original, request: Request) -> None:
        if request.request_id not in self._records:
            original(request)

    def _count_matched_tokens(self, original: Original, request: Request, num_tokens: int, *args: Untyped) -> object:
        """A spliced request loads nothing, and writes to every block after its true hit."""
        if self.tier and (record := self._records.get(request.request_id)) and (plan := record.reuse_request.splice):
            with self.tier.skip_loads(request):
                return original(request, len(plan.hit_hashes) * self._block_size, *args)
        return original(request, num_tokens, *args)

"""Makes vLLM's data parallelism, which balances by load alone, consider documents too."""

import functools

from vllm.v1.engine import EngineCoreRequest
from vllm.v1.engine.core_client import DPLBAsyncMPClient

from ctx_engine.api.affinity import ReplicaSelector
from ctx_engine.planning.request import get_scoped_lengths
from ctx_engine.vllm.compat.patching import Original, patch_method
from ctx_engine.vllm.requests import compute_scope, get_prompt_metadata

LOAD_MARGIN = 4  # requests beyond 1.25 times the idlest engine's, from which an engine is busy


@functools.cache
def patch_load_balancer() -> None:
    patch_method(DPLBAsyncMPClient, "get_core_engine_for_request", _select_engine)


def _select_engine(original: Original, client: DPLBAsyncMPClient, request: EngineCoreRequest) -> object:
    if request.data_parallel_rank is None and (metadata := get_prompt_metadata(request)):
        engines = client.core_engines
        if getattr(client, "ctx_num_engines", None) != len(engines):  # also after elastic scaling
            client.ctx_num_engines, client.ctx_selector = len(engines), ReplicaSelector(len(engines))
        loads = [
            max(client.client_count * client.engine_inflight[engine], waiting + running)
            for engine, (waiting, running, _) in zip(engines, client.lb_engines, strict=False)
        ]
        busy = [rank for rank, load in enumerate(loads) if load > 1.25 * min(loads) + LOAD_MARGIN]
        lengths = get_scoped_lengths(metadata.prompt.locate_groups()[0][1], compute_scope(request))
        request.data_parallel_rank = client.ctx_selector.select_replica(lengths, busy)
    return original(client, request)

"""What differs between releases in every API process, the offline `LLM` included."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from ctx_engine.vllm.compat.patching import Original, Untyped, patch_method
from ctx_engine.vllm.compat.versions import VERSION

if TYPE_CHECKING:
    from vllm.config import ParallelConfig
    from vllm.v1.engine import EngineCoreOutput
    from vllm.v1.engine.output_processor import RequestState


def observe_first_outputs(observe: "Callable[[RequestState, EngineCoreOutput], None]") -> None:
    """Calls `observe` once per request, before vLLM converts its first output."""
    from vllm.v1.engine.output_processor import OutputProcessor, RequestState

    def observe_prefill(original: Original, state: RequestState, output: "EngineCoreOutput") -> None:
        original(state, output)
        observe(state, output)

    def update_stats(original: Original, owner: object, state: RequestState, output: Untyped, *args: object) -> None:
        original(owner, state, output, *args)
        if state.is_prefilling:
            observe(state, output)

    if VERSION < (0, 35):
        patch_method(OutputProcessor, "_update_stats_from_output", update_stats)
    else:
        patch_method(RequestState, "observe_prefill", observe_prefill)


def get_first_gpu_index(parallel: "ParallelConfig", dp_rank: int) -> int:
    """Returns the index of the first GPU of the local engine `dp_rank`."""
    if VERSION >= (0, 33):
        return parallel.get_local_gpu_index(0, dp_rank)
    is_local = parallel.distributed_executor_backend not in ("ray", "external_launcher")
    is_local &= parallel.data_parallel_backend != "ray" and parallel.nnodes_within_dp == 1
    return dp_rank * parallel.world_size * is_local

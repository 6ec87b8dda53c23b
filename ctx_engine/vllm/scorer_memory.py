"""Assigns the scorers of each API process to a GPU, and takes their memory out of that GPU's KV cache."""

import json
import os
import sys
from collections import Counter
from typing import TYPE_CHECKING

from ctx_engine.request.errors import logger
from ctx_engine.request.settings import Settings
from ctx_engine.reuse.registry import get_allowed_features, scores_excerpts
from ctx_engine.vllm.compat.frontend import get_first_gpu_index
from ctx_engine.vllm.compat.patching import Original, Untyped, patch_method

if TYPE_CHECKING:
    from vllm.config import ParallelConfig, VllmConfig

RESERVATION_VARIABLE = "CTX_ENGINE_RESERVED_BYTES"  # a JSON object by device, which workers inherit


def get_scorer_names(settings: Settings) -> dict[str, str]:
    """Returns the model name of each scorer that an allowed feature or a default uses."""
    allowed = get_allowed_features(settings)
    models = {"salience": settings.salience_model, "entropy": settings.scorer}
    names: dict[str, str] = {method: name for method, name in models.items() if method in allowed}
    return names | {"question": settings.cross_encoder} if scores_excerpts(settings) or "question" in allowed else names


def select_scorer_device(settings: Settings, parallel: "ParallelConfig", api_rank: int) -> str:
    """Unless the operator names a device, API processes take the first GPU of each local engine in turn."""
    from vllm.platforms import current_platform as platform

    if device := settings.scorer_device or (None if platform.is_cuda_alike() else "cpu"):
        return "cuda:0" if device == "cuda" else device
    dp_rank = parallel.data_parallel_rank_local or max(api_rank, 0) % max(parallel.data_parallel_size_local, 1)
    index = get_first_gpu_index(parallel, dp_rank)
    if gpu_ids := parallel.assigned_physical_gpu_ids:  # from --device-ids
        visible_ids = [*map(platform.visible_device_id_to_physical_device_id, range(platform.device_count()))]
        index = visible_ids.index(gpu_ids[index % len(gpu_ids)])
    return f"cuda:{index}"


def plan_reservation(settings: Settings, config: "VllmConfig") -> None:
    reservation, parallel = Counter[str](), config.parallel_config
    if names := get_scorer_names(settings):
        from ctx_engine.compression import models

        num_bytes = models.CUDA_CONTEXT_BYTES + sum(map(models.estimate_gpu_bytes, names.values()))  # checks the names
        if config.cache_config.kv_cache_memory_bytes is None:  # an explicit size is the operator's to choose
            for api_rank in range(parallel._api_process_count):
                reservation[select_scorer_device(settings, parallel, api_rank)] += num_bytes
    os.environ[RESERVATION_VARIABLE] = json.dumps(reservation)


def patch_memory_reservation() -> None:
    """Lowering `gpu_memory_utilization` would free almost nothing, so we extend vLLM's own hook for API processes."""
    from vllm.multimodal import gpu_ipc_memory

    patch_method(gpu_ipc_memory, "reserve_mm_ipc_gpu_memory", _reserve_memory)
    for name in ("vllm.v1.worker.gpu_worker", "vllm.v1.worker.extensible_kv_cache"):  # if they imported it already
        if module := sys.modules.get(name):
            vars(module)["reserve_mm_ipc_gpu_memory"] = gpu_ipc_memory.reserve_mm_ipc_gpu_memory


def _reserve_memory(original: Original, *args: Untyped, **kwargs: Untyped) -> int:
    import torch

    available, reservation = original(*args, **kwargs), json.loads(os.environ.get(RESERVATION_VARIABLE, "{}"))
    if num_bytes := reservation and reservation.get(f"cuda:{torch.cuda.current_device()}"):
        if num_bytes >= available:
            raise ValueError(
                f"ctx-engine's scorers require {num_bytes:,} bytes of GPU memory, and {available:,} are left for the "
                "KV cache; set CTX_ENGINE_SCORER_DEVICE to another GPU or to cpu"
            )
        logger.info("ctx-engine reserves %.1f GiB of the KV cache's memory for its scorers", num_bytes / 2**30)
    return available - (num_bytes or 0)

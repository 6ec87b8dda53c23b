"""What differs between releases in the worker."""

from collections.abc import Callable
from typing import TYPE_CHECKING
from unittest import mock

from ctx_engine.vllm.compat.patching import Original, Untyped, patch_method
from ctx_engine.vllm.compat.versions import VERSION

if TYPE_CHECKING:
    from torch import Tensor
    from vllm.config import VllmConfig
    from vllm.v1.worker.gpu_worker import Worker
    from vllm.v1.worker.utils import AttentionGroup

HAS_CACHE_MANAGER_CONFIG = VERSION >= (0, 35)  # before it, attention backends read the window from the cache's spec


def patch_extension_hook() -> None:
    """Calls `init_worker_extension` after `init_device`, as later releases do themselves."""
    if VERSION >= (0, 33):
        return
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    def init_device(original: Original, wrapper: WorkerWrapperBase) -> None:
        original(wrapper)
        if hook := getattr(wrapper.worker, "init_worker_extension", None):
            hook()

    patch_method(WorkerWrapperBase, "init_device", init_device)


def uses_supported_runner(config: "VllmConfig") -> bool:
    return VERSION >= (0, 34) or config.use_v2_model_runner


def patch_cache_extension(worker: "Worker", wrapper: Callable[..., object]) -> bool:
    """Returns whether the KV cache is extended after the warm-up, by a call to `wrapper`."""
    if VERSION >= (0, 34):
        patch_method(worker, "extend_kv_cache", wrapper)
    return VERSION >= (0, 34) and worker.cache_config.enable_extensible_kv_cache


def get_kernel_block_table(group: "AttentionGroup", block_table: "Tensor") -> "Tensor":
    return group.map_to_kernel_block_table(block_table) if VERSION >= (0, 32) else block_table


def get_block_stride(group: "AttentionGroup") -> int | None:
    """Returns the slots from one of the scheduler's blocks to the next, if other layers' pages lie between them."""
    stride = group.kernel_block_stride if VERSION >= (0, 32) else None
    return stride and stride * group.kernel_block_size


def keep_all_blocks(layer: Untyped) -> None:
    """Gives a windowed layer the cache of a full-attention one. vLLM does so only beside such a layer."""
    if not (HAS_CACHE_MANAGER_CONFIG and getattr(layer, "sliding_window", None)):
        return

    def get_cache_config(original: Original, *args: Untyped) -> object:
        with mock.patch.object(layer, "sliding_window", None):
            return original(*args)

    patch_method(layer, "get_kv_cache_config", get_cache_config)

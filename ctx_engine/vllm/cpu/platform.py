"""The platform class: vLLM's CPU platform, less everything that needs its native CPU build."""

from __future__ import annotations

import functools
import os
from typing import TYPE_CHECKING
from unittest import mock

import torch
from vllm.platforms.cpu import CpuPlatform

from ctx_engine.kernels.runtime import is_interpreted
from ctx_engine.request.errors import logger
from ctx_engine.vllm.compat.offloading import HAS_TIER_ACCESS
from ctx_engine.vllm.compat.patching import Untyped
from ctx_engine.vllm.compat.versions import require_cpu_runner

if TYPE_CHECKING:
    from vllm.config import VllmConfig

DEFAULT_CACHE_TOKENS = 32_768


@functools.cache
def _register_offload_runtime() -> None:
    if HAS_TIER_ACCESS:
        from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory

        DeviceRuntimeFactory.register(CpuPlatform._enum, "ctx_engine.vllm.cpu.offloading", "HostRuntime")


class PortableCpuPlatform(CpuPlatform):
    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        # What `--dtype auto` picks from. Most CPUs emulate bf16, at a tenth of fp32's speed.
        return [torch.float32]

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return not is_interpreted()

    @classmethod
    def import_kernels(cls) -> None:
        from ctx_engine.vllm.cpu import ops

        ops.register_ops()
        if is_interpreted():
            torch.cuda.get_device_capability = lambda *_: (9, 0)  # vLLM's cache update reads it to choose a tile size

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: object, attn_selector_config: Untyped, num_heads: object = None
    ) -> str:
        if attn_selector_config.use_sparse:
            raise ValueError("ctx-engine's CPU platform does not run sparse attention")
        if attn_selector_config.use_mla:
            return "ctx_engine.vllm.cpu.latent_attention.LatentBackend"
        _register_offload_runtime()  # in a worker's process
        logger.info("Using %s attention backend", "TRITON_ATTN" if is_interpreted() else "PyTorch")
        if is_interpreted():
            return "vllm.v1.attention.backends.triton_attn.TritonAttentionBackend"
        return "ctx_engine.vllm.cpu.attention.SdpaBackend"

    @classmethod
    def device_id_to_physical_device_id(cls, device_id: int) -> int:
        return 0  # vLLM would give each data-parallel engine its own NUMA node

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        # Plain torch.distributed; the CPU's own communicator is native code.
        return "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"

    @classmethod
    def pre_register_and_update(cls, parser: object = None) -> None:
        # Pinning threads needs the native build's helpers.
        os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")

    @classmethod
    def apply_config_platform_defaults(cls, vllm_config: VllmConfig) -> None:
        from vllm.config import CompilationMode

        vllm_config.compilation_config.mode = CompilationMode.NONE
        vllm_config.compilation_config.custom_ops = ["none"]  # each layer's PyTorch form, not its native op
        vllm_config.kernel_config.enable_jit_warmup = False
        if vllm_config.model_config is not None and not is_interpreted():
            vllm_config.model_config.enforce_eager = True

    @classmethod
    def check_and_update_config(cls, vllm_config: VllmConfig) -> None:
        from vllm.config import CompilationMode

        if not is_interpreted():
            require_cpu_runner()
        _register_offload_runtime()
        parallel, scheduler = vllm_config.parallel_config, vllm_config.scheduler_config
        if parallel.pipeline_parallel_size > 1 or (vllm_config.speculative_config and not is_interpreted()):
            raise ValueError(
                "ctx-engine's CPU platform runs no pipeline parallelism, and speculates only in Triton's interpreter"
            )
        # The base class demands triton-cpu, which this runner never calls. It also picks another executor
        # and scheduler than a single GPU gets, and we want the code that production runs.
        as_on_gpu = parallel.distributed_executor_backend, scheduler.async_scheduling
        # For MLA it would turn prefix caching off.
        with mock.patch("vllm.triton_utils.HAS_TRITON", True), mock.patch("vllm.config.ModelConfig.use_mla", False):
            super().check_and_update_config(vllm_config)
        parallel.distributed_executor_backend, scheduler.async_scheduling = as_on_gpu

        model, cache = vllm_config.model_config, vllm_config.cache_config
        if is_interpreted() and model is not None and not model.enforce_eager:
            # Piecewise, as on a GPU. The base class would compile one whole graph.
            compilation = vllm_config.compilation_config
            compilation.mode, compilation.backend, compilation.compile_sizes = CompilationMode.VLLM_COMPILE, "eager", []
            os.environ.update(VLLM_DISABLE_COMPILE_CACHE="1", VLLM_USE_AOT_COMPILE="0")  # that backend saves nothing
        if model is not None and cache.kv_cache_memory_bytes is None:
            # vLLM's default is nearly all of the machine's memory.
            values = 2 * model.get_num_layers(parallel) * model.get_total_num_kv_heads() * model.get_head_size()
            tokens = max(DEFAULT_CACHE_TOKENS, model.max_model_len + 1024)
            cache.kv_cache_memory_bytes = tokens * values * model.dtype.itemsize

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: VllmConfig) -> None:
        # A GPU's block size, so that cache hits here are the hits there.
        super(CpuPlatform, cls).update_block_size_for_backend(vllm_config)

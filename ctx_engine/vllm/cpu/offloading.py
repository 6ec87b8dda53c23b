"""Lets vLLM's `OffloadingConnector` copy blocks on a CPU, where both tiers are host memory."""

import ctypes

import numpy as np
from vllm.v1.kv_offload.cpu.engines.base import CopyBatch, CopyEngine, CopyStream
from vllm.v1.kv_offload.cpu.platforms.base import DeviceRuntime, RuntimeCapabilities


class SynchronousStream(CopyStream):
    def submit(self, batch: CopyBatch, num_ops: int) -> None:
        for operation in np.stack([batch.dst_ptrs, batch.src_ptrs, batch.sizes], 1)[:num_ops].tolist():
            ctypes.memmove(*operation)

    def done(self) -> bool:
        return True

    def synchronize(self, *_: object) -> None:
        """`submit` has returned, so nothing is pending."""

    wait_for_compute = make_compute_wait = wait_for = abort = elapsed_seconds = synchronize


class HostCopyEngine(CopyEngine):
    def __init__(self, device_to_cpu: bool) -> None:
        self.device_to_cpu = device_to_cpu

    def new_stream(self) -> CopyStream:
        return SynchronousStream()

    def new_batch(self, num_ops: int) -> CopyBatch:
        return CopyBatch(*np.empty((3, num_ops), np.uint64))


class HostRuntime(DeviceRuntime):
    capabilities = RuntimeCapabilities(cpu_offload=True)

    def create_copy_engine(self, *, device_to_cpu: bool, **_: object) -> CopyEngine:
        return HostCopyEngine(device_to_cpu)

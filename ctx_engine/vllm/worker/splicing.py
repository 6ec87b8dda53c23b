"""The worker's side of splicing: copies what the scheduler requests, before the step's forward pass."""

import numpy as np
import torch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from ctx_engine.kernels.launch import LayerCaches, copy_to_device
from ctx_engine.kernels.runtime import uses_triton
from ctx_engine.kernels.splice import splice_kv, splice_kv_reference
from ctx_engine.protocol import enforce_self_tests
from ctx_engine.vllm.config import raise_if_unsupported
from ctx_engine.vllm.worker.layers import LayerGroup, get_attention_layers
from ctx_engine.vllm.worker.rotation import Rotation, find_rotations, list_rotary_tables


class SpliceWorker:
    """Created just after the model is loaded, so that its tables count in vLLM's memory profile."""

    def __init__(self, runner: GPUModelRunner) -> None:
        self.layers, self._runner = get_attention_layers(runner, "anywhere"), runner
        self._tables, self._rotations = list_rotary_tables(runner), list[Rotation]()
        self._launches: list[tuple[LayerGroup, LayerCaches, Rotation]] = []

    def bind_caches(self, groups: list[LayerGroup]) -> None:
        group_ids = {group.attention_group.kv_cache_group_id for group in groups}
        raise_if_unsupported("anywhere", {"layers in several KV cache groups": group_ids != {0}})
        if not self._rotations:
            self._rotations, result = find_rotations(self._runner, self.layers, self._tables)
            self._tables = []
            enforce_self_tests([result])
        self._launches = []
        for group in groups:
            rotations = [self._rotations[index] for index in group.layer_indices]
            for rotation in dict.fromkeys(rotations):
                tensors = [x for x, other in zip(group.caches.tensors, rotations, strict=True) if other is rotation]
                self._launches.append((group, LayerCaches(tensors), rotation))

    @torch.inference_mode()
    def copy_kv(self, moves: np.ndarray, uses_reference: bool = False) -> None:
        """`moves` is as `StepMetadata.splice_moves`."""
        device = self._runner.device
        splice = splice_kv if uses_triton(device) and not uses_reference else splice_kv_reference
        for group, caches, rotation in self._launches:
            mapped = copy_to_device(np.vstack([group.map_slots(moves[:2]), moves[2:]]), device)
            splice(caches, mapped, rotation.cos_sin_cache, rotation.is_neox_style, rotation.offset)

"""The worker's side of probes: copies the requested queries during a forward pass, and measures them after it."""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.layers.attention import Attention
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from ctx_engine.kernels.attention_mass import (
    ProbeRequest,
    compute_attention_mass,
    compute_attention_mass_reference,
    get_workspace_size,
)
from ctx_engine.kernels.launch import copy_to_device
from ctx_engine.kernels.runtime import uses_triton
from ctx_engine.probing.regions import MAX_PROBES, MAX_REGIONS, MAX_ROWS
from ctx_engine.protocol import ProbeRows
from ctx_engine.vllm.compat.patching import Original, Untyped, patch_method
from ctx_engine.vllm.worker.layers import LayerGroup, get_attention_layers, get_attention_scales, get_mask_parameters


class QueryCapture:
    """Created just after the model is loaded, so that its buffers count in vLLM's memory profile."""

    def __init__(self, runner: GPUModelRunner) -> None:
        self.layers = get_attention_layers(runner, "probe")
        self._probes: list[ProbeRequest] = []
        self._row_indices: Tensor | None = None  # in this step's batch, if it has probes
        self._num_captured_layers = 0
        self._groups: list[tuple[LayerGroup, Tensor]] = []  # each with its layers' scales
        self._buffer_indices = list(range(len(self.layers)))  # of each layer in `queries`, where groups are contiguous

        num_heads, head_size = self.layers[0].num_heads, max(layer.head_size for layer in self.layers)
        shape = len(self.layers), MAX_PROBES * MAX_ROWS, num_heads, head_size
        self.queries = torch.zeros(shape, dtype=runner.model_config.dtype, device=runner.device)
        self._kernel = None
        if uses_triton(runner.device):
            size = get_workspace_size(MAX_PROBES, MAX_REGIONS, num_heads, MAX_ROWS)
            self._kernel = partial(compute_attention_mass, workspace=torch.empty(size, device=runner.device))
        for index, layer in enumerate(self.layers):
            patch_method(layer.impl, "forward", partial(self._capture_queries, index))

    def bind_caches(self, groups: list[LayerGroup]) -> None:
        scales = self.queries.new_tensor([get_attention_scales(layer)[0] for layer in self.layers], dtype=torch.float32)
        self._groups = [(group, scales[group.layer_indices]) for group in groups]
        self._buffer_indices = np.argsort([index for group in groups for index in group.layer_indices]).tolist()

    def start_step(self, rows_by_request: dict[str, ProbeRows], batch: InputBatch) -> None:
        self._probes, self._num_captured_layers, row_indices = [], 0, list[int]()
        for request_id, rows in rows_by_request.items():
            req_index = batch.req_ids.index(request_id)
            first = int(batch.query_start_loc_np[req_index]) + rows.offset
            self._probes.append(ProbeRequest(req_index, len(row_indices), rows.count, rows.region_bounds))
            row_indices += range(first, first + rows.count)
        self._row_indices = copy_to_device(row_indices, self.queries.device)

    def finish_step(self) -> Tensor | None:
        """As `compute_mass`, or None unless the forward pass ran every attention layer once."""
        is_complete = self._row_indices is not None and self._num_captured_layers == len(self.layers)
        self._row_indices = None
        return self.compute_mass(self._probes) if is_complete else None

    def compute_mass(self, probes: list[ProbeRequest], uses_reference: bool = False) -> Tensor:
        """Returns [probe, layer, head, 1 + region]."""
        compute, parts = compute_attention_mass_reference if uses_reference or not self._kernel else self._kernel, []
        for group, scales in self._groups:
            layer = self.layers[group.layer_indices[0]]
            queries = self.queries[self._buffer_indices[group.layer_indices[0]] :, ..., : layer.head_size]
            parts.append(
                compute(queries, group.keys, group.get_block_table(), probes, scales, *get_mask_parameters(layer))
            )
        if len(parts) == 1:
            return parts[0]
        return torch.cat(parts, 1)[:, copy_to_device(self._buffer_indices, self.queries.device)]

    def _capture_queries(
        self, index: int, original: Original, layer: Attention, query: Tensor, *args: Untyped, **kwargs: Untyped
    ) -> object:
        if (rows := self._row_indices) is not None:
            self.queries[self._buffer_indices[index], : len(rows), :, : query.size(2)] = query[rows]
            self._num_captured_layers += 1
        return original(layer, query, *args, **kwargs)

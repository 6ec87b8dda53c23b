"""The worker's side of recomputation: gives scheduled rows their true positions, and computes their attention.

Requests with such rows stand last in the batch, and vLLM's attention backend sees only the others. vLLM still writes
their KV, to the slots that it derives from the positions. Nothing here reads a device tensor on the host.
"""

import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from ctx_engine.kernels import scattered_attention, token_scores
from ctx_engine.kernels.launch import copy_to_device
from ctx_engine.kernels.runtime import uses_triton
from ctx_engine.kernels.scattered_attention import MIN_LARGE_PAIRS, RowSpan, ScatteredBatch
from ctx_engine.protocol import RowChunk, RowPlan
from ctx_engine.vllm.compat.patching import Original, Untyped, patch_method
from ctx_engine.vllm.config import raise_if_unsupported
from ctx_engine.vllm.worker.layers import (
    AttentionLayer,
    LayerGroup,
    get_attention_scales,
    get_forward_hook,
    get_kv_cache,
    get_mask_parameters,
    get_sinks,
    is_latent,
)


class RowSelection:
    """The positions of one request's rows. Those of its second pass follow from the scores of its first."""

    def __init__(self, plan: RowPlan, device: torch.device) -> None:
        is_spliced = np.zeros(plan.end, bool)
        for positions in plan.spliced:
            is_spliced[positions.start : positions.stop] = True
        is_computed = ~is_spliced
        is_computed[: plan.head.stop] = False
        head, question = (np.arange(positions.start, positions.stop) for positions in (plan.head, plan.question))
        parts = np.flatnonzero(is_spliced), head, question[: len(question) * bool(plan.num_recomputed)]
        positions = copy_to_device(np.concatenate([*parts, np.flatnonzero(is_computed)]), device)
        self._spliced, self.positions = positions[: len(parts[0])], positions[len(parts[0]) :]
        self.plan, self.is_hole = plan, is_computed[: plan.question.start]
        self._scores: Tensor | None = None

    def add_scores(self, scores: Tensor, is_complete: bool) -> None:
        """`scores` is [layer, key], from some of the question's rows. Each layer has the same weight in the end."""
        scores = scores.index_select(1, self._spliced)
        self._scores = scores if self._scores is None else self._scores + scores
        if is_complete:
            totals = torch.nn.functional.normalize(self._scores, 1, 1, eps=1e-30).sum(0)
            selected = self._spliced[totals.argsort(descending=True, stable=True)[: self.plan.num_recomputed]]
            count = self.plan.second_pass_row - self.plan.first_row
            second_pass = torch.cat([selected, self.positions[count:]]).sort().values
            self.positions, self._scores = torch.cat([self.positions[:count], second_pass]), None


@dataclass
class _Step:
    num_plain_reqs: int
    spans: list[RowSpan]
    batches: list[ScatteredBatch]  # for each layer group
    scores: Tensor  # [scored layer, scored key]
    scored: list[tuple[RowSelection, bool]]  # for each scored span, with whether it ends the scoring pass
    num_layers_run: int = 0


class Recomputer:
    def __init__(self, runner: GPUModelRunner, layers: list[AttentionLayer]) -> None:
        conditions = {
            "soft-capped attention": any(get_mask_parameters(layer)[1] for layer in layers),
            "keys and values of different sizes": any(
                not is_latent(layer) and layer.head_size != layer.head_size_v for layer in layers
            ),
        }
        raise_if_unsupported("anywhere", conditions)
        self._runner, self.layers, self._groups = runner, layers, list[LayerGroup]()
        # Earlier layers attend by position more than by content, and a windowed one sees only the last documents.
        indices = range(len(layers) // 4, len(layers))
        scored = [index for index in indices if not get_mask_parameters(layers[index])[0]] or indices
        self._score_rows = {index: row for row, index in enumerate(scored)}
        self._constants: dict[int, tuple[int, Tensor, float, float, Tensor | None]] = {}  # group, cache, scales, sinks
        self._selections: dict[str, RowSelection] = {}
        self._step: _Step | None = None
        patch_method(runner.model_state, "prepare_attn", self._prepare_backend)
        for index, layer in enumerate(layers):
            patch_method(*get_forward_hook(layer), partial(self._forward_layer, index))

    def bind_caches(self, groups: list[LayerGroup]) -> None:
        self._groups = groups
        self._constants = {
            index: (
                group_index,
                get_kv_cache(self.layers[index]),
                *get_attention_scales(self.layers[index]),
                get_sinks(self.layers[index]),
            )
            for group_index, group in enumerate(groups)
            for index in group.layer_indices
        }

    def free_requests(self, request_ids: Iterable[str]) -> None:
        for request_id in request_ids if self._selections else ():
            self._selections.pop(request_id, None)

    @contextmanager
    def sort_last(self, chunks: dict[str, RowChunk]) -> Iterator[None]:
        module = sys.modules[self._runner.gather_batch_req_state.__module__]
        sort_ids = module.sort_batch_req_ids
        with mock.patch.object(
            module, "sort_batch_req_ids", lambda *args: sorted(sort_ids(*args), key=chunks.__contains__)
        ):
            yield

    def place_rows(self, chunks: dict[str, RowChunk], batch: InputBatch) -> None:
        """Overwrites positions and token ids. `seq_lens` stay as scheduled, since the sampler reads them."""
        num_plain, starts, device = batch.num_reqs - len(chunks), batch.query_start_loc_np.tolist(), self._runner.device
        spans, positions, scored = [], [], []
        for req_index, request_id in enumerate(batch.req_ids[num_plain:], num_plain):
            chunk, (start, end) = chunks[request_id], starts[req_index : req_index + 2]
            if (offset := chunk.first_row - (plan := chunk.plan).first_row) == 0:  # also after a preemption
                self._selections[request_id] = RowSelection(plan, device)
            selection, end_row, split = self._selections[request_id], chunk.first_row + end - start, end
            positions.append(selection.positions[offset : offset + end - start])
            if end_row <= plan.second_pass_row:
                split = min(start + max(len(plan.head) - offset, 0), end)
            if start < split:
                seq_len = plan.head.stop if end_row <= plan.second_pass_row else plan.end
                spans.append(RowSpan(req_index, slice(start, split), seq_len))
            if split < end:
                spans.append(RowSpan(req_index, slice(split, end), plan.question.stop, selection.is_hole))
                scored.append((selection, end_row == plan.second_pass_row))
            if end_row == plan.end:
                del self._selections[request_id]
        rows, token_ids = slice(starts[num_plain], batch.num_tokens), self._runner.req_states.all_token_ids
        torch.cat(positions, out=batch.positions[rows])
        slots = copy_to_device(batch.idx_mapping_np[num_plain:].repeat(batch.num_scheduled_tokens[num_plain:]), device)
        batch.input_ids[rows] = getattr(token_ids, "gpu", token_ids)[slots, batch.positions[rows]]
        shape = len(self._score_rows), sum(len(selection.is_hole) for selection, _ in scored)
        self._step = _Step(num_plain, spans, [], torch.empty(shape, dtype=torch.float32, device=device), scored)

    @torch.inference_mode()
    def finish_step(self) -> None:
        step, self._step = self._step, None
        if step is None or step.num_layers_run != len(self.layers):
            raise RuntimeError(
                "ctx-engine: the forward pass skipped an attention layer's hook, so KV was not recomputed"
            )
        if step.scored:  # each rank has some of the heads, and all must select the same tokens
            scores = tensor_model_parallel_all_reduce(step.scores).split([len(s.is_hole) for s, _ in step.scored], 1)
            for (selection, is_complete), part in zip(step.scored, scores, strict=True):
                selection.add_scores(part, is_complete)

    @torch.inference_mode()
    def compile_kernels(self) -> None:
        """Launches each tile size once, on the null block."""
        device, dtype = self._runner.device, self._runner.model_config.dtype
        for group in self._groups:
            layer = self.layers[index := group.layer_indices[0]]
            for count in (1,) if device.type == "cpu" else (1, -(-MIN_LARGE_PAIRS // layer.num_heads)):
                spans = [RowSpan(0, slice(0, count), 2, np.zeros(1, bool))]
                batch = self.build_batch(group, spans, torch.ones(count, dtype=torch.int64, device=device))
                query = torch.zeros(count, layer.num_heads, layer.head_size, dtype=dtype, device=device)
                output = query.new_empty(count, layer.num_heads, batch.head_size)
                self.compute_attention(index, query, batch, output, torch.empty(1, dtype=torch.float32, device=device))

    def build_batch(self, group: LayerGroup, spans: list[RowSpan], positions: Tensor) -> ScatteredBatch:
        layer, dtype = self.layers[group.layer_indices[0]], self._runner.model_config.dtype
        variant = get_mask_parameters(layer)[0], layer.kv_lora_rank if is_latent(layer) else 0
        return ScatteredBatch(
            spans, positions, group.get_block_table(), group.caches.tensors[0], layer.num_heads, dtype, *variant
        )

    def compute_attention(
        self,
        index: int,
        query: Tensor,
        batch: ScatteredBatch,
        output: Tensor,
        scores: Tensor | None,
        uses_reference: bool = False,
    ) -> None:
        """Runs the kernels for the layer at `index`."""
        (_, cache, scale, value_scale, sinks), query = self._constants[index], query.to(output.dtype)  # it can be fp8
        attend, score = scattered_attention.compute_scattered_attention, token_scores.compute_token_scores
        if uses_reference or not uses_triton(query.device):
            attend = scattered_attention.compute_scattered_attention_reference
            score = token_scores.compute_token_scores_reference
        attend(query, cache, batch, output, scale, value_scale, sinks)
        if scores is not None:
            score(query, cache, batch, scores, scale, sinks)

    def _prepare_backend(self, original: Original, batch: InputBatch, *args: Untyped, **kwargs: Untyped) -> object:
        """Runs after the block tables are gathered."""
        if step := self._step:
            step.batches = [self.build_batch(group, step.spans, batch.positions) for group in self._groups]
            if count := step.num_plain_reqs:
                names = "num_scheduled_tokens", "is_prefilling_np", "idx_mapping_np"
                fields = {name: getattr(batch, name)[:count] for name in names}
                batch = replace(batch, num_reqs=count, num_tokens=int(batch.query_start_loc_np[count]), **fields)
                # The one tuple has the block tables. Its index differs between runners.
                args = tuple(tuple(table[:count] for table in arg) if type(arg) is tuple else arg for arg in args)
        return original(batch, *args, **kwargs)

    def _forward_layer(self, index: int, original: Original, *args: Untyped, **kwargs: Untyped) -> object:
        if (step := self._step) is None:
            return original(*args, **kwargs)
        if step.num_plain_reqs:
            original(*args, **kwargs)
        layer, batch, output = self.layers[index], step.batches[self._constants[index][0]], kwargs["output"]
        scores = step.scores[self._score_rows[index]] if step.scored and index in self._score_rows else None
        if is_latent(layer):  # queries go to the latent space, and outputs come back from it
            rows, query = slice(step.spans[0].rows.start, step.spans[-1].rows.stop), args[0]
            absorbed = query.new_empty(rows.stop, layer.num_heads, layer.head_size)
            latent, (content, rotary) = (
                query.new_empty(*absorbed.shape[:2], batch.head_size),
                query[rows].tensor_split([layer.qk_nope_head_dim], -1),
            )
            torch.cat(
                [torch.bmm(content.transpose(0, 1), layer.W_UK_T).transpose(0, 1), rotary], -1, out=absorbed[rows]
            )
            self.compute_attention(index, absorbed, batch, latent, scores)
            layer._v_up_proj(latent[rows], out=output[rows])
        else:
            self.compute_attention(index, args[1], batch, output, scores)
        step.num_layers_run += 1
        return output

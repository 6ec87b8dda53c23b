"""Compares each kernel with its PyTorch reference on the live KV cache, before any request uses that cache."""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from ctx_engine.kernels.attention_mass import ProbeRequest
from ctx_engine.kernels.runtime import measure_milliseconds
from ctx_engine.kernels.scattered_attention import RowSpan
from ctx_engine.probing.regions import MAX_ROWS
from ctx_engine.protocol import SelfTestResult
from ctx_engine.vllm.worker.layers import LayerGroup
from ctx_engine.vllm.worker.query_capture import QueryCapture
from ctx_engine.vllm.worker.recomputation import Recomputer
from ctx_engine.vllm.worker.splicing import SpliceWorker

GPU_TOKENS, INTERPRETER_TOKENS = 2048, 160
MASS_TOLERANCE = 2e-3  # both sides multiply the same values, and accumulate in fp32
ATTENTION_TOLERANCE = 4  # in rounding steps of the model's dtype, or of fp16's if that is finer
SPLICE_TOLERANCE = 4  # in rounding steps of the cache's dtype; fused arithmetic rounds differently


class KernelSelfTest:
    """Overwrites the first blocks of the cache, and leaves them zeroed."""

    def __init__(self, runner: GPUModelRunner, groups: list[LayerGroup]) -> None:
        self._groups, self._device, config = groups, runner.device, runner.kv_cache_config
        self._dtype = runner.model_config.dtype
        self._generator, block_size = torch.Generator(runner.device).manual_seed(0), min(g.block_size for g in groups)
        max_tokens = min(INTERPRETER_TOKENS if runner.device.type == "cpu" else GPU_TOKENS, runner.max_model_len)
        num_ranges = 3 * len(config.kv_cache_groups)  # KV cache groups overlay one another, so each gets its own blocks
        num_blocks = min(-(-max_tokens // block_size), config.num_blocks // num_ranges)
        self._num_tokens = min(max_tokens, num_blocks * block_size)
        # [KV cache group, range, block]. The ranges are the source, the kernel's destination and the reference's.
        self._block_ids = (
            np.random.default_rng(0).permutation(num_ranges * num_blocks).reshape(num_ranges // 3, 3, num_blocks)
        )

    @torch.inference_mode()
    def compare_kernels(
        self, splicer: SpliceWorker | None, recomputer: Recomputer | None, capture: QueryCapture | None
    ) -> list[SelfTestResult]:
        if not self._num_tokens:
            return []
        self._fill_blocks(std=1)
        for group in self._groups:
            block_ids = self._block_ids[
                group.attention_group.kv_cache_group_id, 0, : -(-self._num_tokens // group.block_size)
            ]
            group.scheduler_block_table[0, : len(block_ids)] = torch.from_numpy(block_ids)
        results = [self._compare_attention_mass(capture)] if capture else []
        results += [self._compare_splice(splicer)] if splicer else []
        for group in self._groups:
            results += self._compare_recomputation(recomputer, group) if recomputer else []
        for group in self._groups:
            group.scheduler_block_table[0].zero_()
        self._fill_blocks(std=0)
        return results

    def _compare_attention_mass(self, capture: QueryCapture) -> SelfTestResult:
        capture.queries[:, :MAX_ROWS].normal_(generator=self._generator)
        bounds = [0, 1, *(self._num_tokens * index // 7 for index in range(1, 8))]
        probes, masses = [ProbeRequest(0, 0, min(MAX_ROWS - 3, self._num_tokens), bounds)], list[Tensor]()
        milliseconds = measure_milliseconds(lambda: masses.append(capture.compute_mass(probes)), self._device)
        error = (masses[0] - capture.compute_mass(probes, uses_reference=True)).abs().max().item()
        return SelfTestResult("attention mass kernel", error, MASS_TOLERANCE, f"{self._num_tokens} keys", milliseconds)

    def _compare_splice(self, splicer: SpliceWorker) -> SelfTestResult:
        src, dst, reference_dst = self._get_slots(self._groups[0])
        deltas, errors = np.arange(len(src)) // 50 * 37 % self._num_tokens - 5, []
        milliseconds = measure_milliseconds(lambda: splicer.copy_kv(np.stack([src, dst, deltas])), self._device)
        splicer.copy_kv(np.stack([src, reference_dst, deltas]), uses_reference=True)
        for group in self._groups:
            actual_index, expected_index = self._build_index(group, dst), self._build_index(group, reference_dst)
            for cache in group.caches.tensors:
                actual, expected = cache[actual_index].float(), cache[expected_index].float()
                errors.append(
                    ((actual - expected).abs() / expected.abs().clamp(min=1)).max() / torch.finfo(cache.dtype).eps
                )
        error = torch.stack(errors).max().item()
        return SelfTestResult("splice kernel", error, SPLICE_TOLERANCE, f"{len(src)} tokens", milliseconds)

    def _compare_recomputation(self, recomputer: Recomputer, group: LayerGroup) -> list[SelfTestResult]:
        """Every seventh row of one layer, and then a question that has holes before it."""
        index, num_keys, device = group.layer_indices[0], self._num_tokens - 5, self._device
        positions = torch.cat([torch.arange(0, num_keys, 7), torch.arange(num_keys, self._num_tokens)]).to(device)
        split, is_hole = len(positions) - 5, np.arange(num_keys) % 100 > 70
        spans = [RowSpan(0, slice(0, split), num_keys), RowSpan(0, slice(split, split + 5), self._num_tokens, is_hole)]
        batch, layer = recomputer.build_batch(group, spans, positions), recomputer.layers[index]
        shape = len(positions), layer.num_heads, layer.head_size
        query = torch.randn(shape, generator=self._generator, device=device).to(self._dtype)
        outputs, scores = (
            query.new_empty(2, *shape[:2], batch.head_size),
            torch.empty(2, num_keys, dtype=torch.float32, device=device),
        )
        launch = partial(recomputer.compute_attention, index, query, batch)
        milliseconds = measure_milliseconds(partial(launch, outputs[0], scores[0]), device)
        launch(outputs[1], scores[1], uses_reference=True)
        step = max(torch.finfo(self._dtype).eps, torch.finfo(torch.float16).eps) * outputs[1].abs().max().item()
        error = (outputs[0].float() - outputs[1].float()).abs().max().item() / step
        score_error, detail = ((scores[0] - scores[1]).abs().max() / scores[1].max()).item(), f"{num_keys} keys"
        return [
            SelfTestResult("scattered attention kernel", error, ATTENTION_TOLERANCE, detail, milliseconds),
            SelfTestResult("token scores kernel", score_error, MASS_TOLERANCE, f"{detail}; timed with the other"),
        ]

    def _fill_blocks(self, std: float) -> None:
        for group in self._groups:
            index = self._build_index(group, self._get_slots(group).ravel())
            for cache in group.caches.tensors:
                values = torch.empty(len(index[0]), cache.size(1), cache.size(3), device=self._device)
                cache[index] = values.normal_(0, std, generator=self._generator).to(cache.dtype)

    def _get_slots(self, group: LayerGroup) -> np.ndarray:
        """Returns [range, slot], as the scheduler numbers slots."""
        block_ids = self._block_ids[group.attention_group.kv_cache_group_id]
        return (block_ids[..., None] * group.block_size + np.arange(group.block_size)).reshape(3, -1)

    def _build_index(self, group: LayerGroup, slots: np.ndarray) -> tuple[Tensor, slice, Tensor]:
        mapped, size = torch.from_numpy(group.map_slots(slots)).to(self._device), group.caches.tensors[0].size(2)
        return mapped // size, slice(None), mapped % size

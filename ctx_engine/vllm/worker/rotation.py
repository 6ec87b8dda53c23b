"""Finds how position enters each layer's KV, by running the loaded model. No list of model types could tell.

One token is computed at several positions, between other tokens and with every attention output zeroed. A model can
be spliced if that token's KV then differs only by a rotation, with the angles of one of the model's rotary tables.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from unittest import mock

import torch
from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBatch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner

from ctx_engine.kernels.splice import rotate_keys
from ctx_engine.protocol import SelfTestResult
from ctx_engine.vllm.compat.patching import Original, Untyped
from ctx_engine.vllm.config import raise_if_unsupported
from ctx_engine.vllm.worker.layers import AttentionLayer, get_forward_hook, is_latent

TOLERANCE = 0.03  # relative to the KV's norm; bf16 rounds by 0.004, and a wrong rotation errs by about 1


@dataclass(frozen=True, eq=False)
class Rotation:
    cos_sin_cache: Tensor  # [position delta, cos|sin] in fp32, without YaRN's magnitude, which stored keys have
    is_neox_style: bool
    offset: int  # of the rotary dimensions in a key


def list_rotary_tables(runner: GPUModelRunner) -> list[Tensor]:
    """vLLM runs some models in its own code, and some in transformers'. The first table rotates nothing."""
    length, tables = runner.model_config.max_model_len, list[Tensor]()
    for module in runner.get_model().modules():
        if hasattr(module, "_compute_cos_sin_cache"):
            table = module._compute_cos_sin_cache().float().cpu()
            tables += [table[:length] / table[0, 0]] * (len(table) >= length)
        for name, frequencies in module.named_buffers(recurse=False):
            if name.endswith("inv_freq") and "original" not in name and frequencies.dim() == 1:
                angles = torch.outer(torch.arange(length, dtype=torch.float32), frequencies.float().cpu())
                tables.append(torch.cat([angles.cos(), angles.sin()], 1))
    return [table.to(runner.device) for table in (torch.tensor([1.0, 0.0]).repeat(length, 1), *tables)]


def find_rotations(
    runner: GPUModelRunner, layers: list[AttentionLayer], tables: list[Tensor]
) -> tuple[list[Rotation], SelfTestResult]:
    """Returns each layer's rotation. Fails the startup if a layer has none that fits."""
    last = runner.model_config.max_model_len - 1
    positions = torch.tensor([2, 3, 4, 5, last // 3, last // 3 + 1, last], device=runner.device)
    deltas, rotations, errors = positions[2::2] - positions[0], list[Rotation](), list[float]()
    candidates = {size: [*_generate_rotations(tables, size)] for size in {layer.head_size for layer in layers}}
    for layer, rows in zip(layers, _capture_kv(runner, layers, positions), strict=True):
        source, expected = rows[:1].expand_as(rows[2::2]), rows[2::2]
        differences = {
            rotation: rotate_keys(source, deltas, rotation.cos_sin_cache, rotation.is_neox_style, rotation.offset)
            - expected
            for rotation in candidates[layer.head_size]
        }
        rotations.append(best := min(differences, key=lambda rotation: float(differences[rotation].norm())))
        errors.append(error := float(differences[best].norm() / expected.norm()))
        name = f"this model: the KV of {layer.layer_name} depends on position other than by a known rotation"
        raise_if_unsupported("anywhere", {name: not error <= TOLERANCE})
    num_rotated = sum(rotation.cos_sin_cache is not tables[0] for rotation in rotations)
    raise_if_unsupported("anywhere", {"a model without rotary positions": not num_rotated})
    return rotations, SelfTestResult(
        "rotary positions", max(errors), TOLERANCE, f"in {num_rotated} of {len(layers)} layers"
    )


def _generate_rotations(tables: list[Tensor], head_size: int) -> Iterator[Rotation]:
    for table in (table for table in tables if table.size(1) <= head_size):
        for offset in sorted({0, head_size - table.size(1)}):
            yield from (Rotation(table, is_neox_style, offset) for is_neox_style in (True, False))


@torch.inference_mode()
def _capture_kv(runner: GPUModelRunner, layers: list[AttentionLayer], positions: Tensor) -> list[Tensor]:
    """Returns each layer's [position, kv_head, K|V] in fp32. Every second position has the same token."""
    count, captured = len(positions), dict[int, Tensor]()
    token_ids = torch.tensor([100, 201, 100, 302, 100, 403, 100], device=runner.device) % runner.vocab_size

    def prepare_inputs(original: Original, batch: InputBatch, *args: Untyped) -> dict[str, object]:
        batch.positions[:count], batch.input_ids[:count] = positions, token_ids
        if not runner.model_config.is_multimodal_model and not runner.model_config.enable_prompt_embeds:
            return original(batch, *args)
        return original(batch, *args) | {"inputs_embeds": runner.get_model().embed_input_ids(batch.input_ids)}

    def capture_layer(index: int, *args: Untyped, output: Tensor, **_: object) -> Tensor:
        first, second = args[1:3] if is_latent(layers[index]) else args[2:4]
        parts = [part[:count].reshape(count, layers[index].num_kv_heads, -1) for part in (first, second)]
        captured[index] = torch.cat(parts, -1).float()
        return output.zero_()

    with ExitStack() as stack:
        state = runner.model_state
        stack.enter_context(mock.patch.object(state, "prepare_inputs", partial(prepare_inputs, state.prepare_inputs)))
        for index, layer in enumerate(layers):
            stack.enter_context(mock.patch.object(*get_forward_hook(layer), partial(capture_layer, index)))
        runner._dummy_run(count, skip_attn=True, is_profile=True)
    raise_if_unsupported("anywhere", {"a model that skips attention layers": len(captured) < len(layers)})
    return [captured[index] for index in range(len(layers))]

"""The native ops that vLLM's CPU runner calls and its CUDA wheel lacks, in PyTorch.

Signatures are vLLM's. A batch `row` maps through `slots` to the request's slot in the runner's state tables,
and through `starts` to its range of the step's tokens.
"""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from ctx_engine.vllm.cpu.model_ops import causal_conv1d_update_cpu_vec, cpu_fused_moe, prepack_moe_weight

_OPS: list[Callable[..., object]] = [causal_conv1d_update_cpu_vec, cpu_fused_moe, prepack_moe_weight]


def register_ops() -> None:
    # The runner is eager, so plain attributes serve as well as registered operators.
    for function in _OPS:
        setattr(torch.ops._C, function.__name__, function)


def _register_op(function: Callable[..., object]) -> Callable[..., object]:
    _OPS.append(function)
    return function


def _iterate_rows(slots: Tensor, starts: Tensor) -> Iterator[tuple[int, int, int]]:
    """Each row's (slot, first token, end token)."""
    bounds = starts.tolist()
    return zip(slots.tolist(), bounds, bounds[1:], strict=False)


@_register_op
def init_cpu_memory_env(nodes: list[int]) -> None:
    """NUMA placement is left to the operating system."""


@_register_op
def get_scheduler_metadata(*args: object) -> None:
    """Only the native attention kernel reads this."""


@_register_op
def gather_block_table_cpu(table: Tensor, out: Tensor, slots: Tensor, num_blocks: Tensor, padded: int) -> None:
    for row, slot in enumerate(slots.tolist()):
        used = int(num_blocks[slot])
        out[row, :used] = table[slot, :used]


@_register_op
def compute_slot_mapping_cpu(
    table: Tensor,
    out: Tensor,
    slots: Tensor,
    starts: Tensor,
    positions: Tensor,
    size: int,
    on: bool,
    pad: int,
) -> None:
    out.fill_(pad)
    if on:
        for slot, start, end in _iterate_rows(slots, starts):
            here = positions[start:end]
            out[start:end] = table[slot, here // size].long() * size + here % size


@_register_op
def prepare_prefill_inputs_cpu(
    out: Tensor,
    upcoming: Tensor,
    slots: Tensor,
    starts: Tensor,
    tokens: Tensor,
    lengths: Tensor,
    computed: Tensor,
) -> None:
    for slot, start, end in _iterate_rows(slots, starts):
        pending = tokens[slot, int(computed[slot]) : int(lengths[slot])]
        if len(pending):
            out[start:end] = pending[: end - start]
            upcoming[0, slot] = pending[end - start] if len(pending) > end - start else 0


@_register_op
def get_prompt_logprobs_token_ids_cpu(
    num_tokens: int, starts: Tensor, slots: Tensor, computed: Tensor, tokens: Tensor
) -> Tensor:
    targets = torch.zeros(num_tokens, dtype=torch.int64)
    for slot, start, end in _iterate_rows(slots, starts):
        following = tokens[slot, int(computed[slot]) + 1 :][: end - start]
        targets[start : start + len(following)] = following
    return targets


@_register_op
def prepare_pos_seq_lens_cpu(
    slots: Tensor, starts: Tensor, computed: Tensor, positions: Tensor, seq_lens: Tensor
) -> None:
    seq_lens.zero_()
    for row, (slot, start, end) in enumerate(_iterate_rows(slots, starts)):
        done = int(computed[slot])
        seq_lens[row] = done + end - start
        positions[start:end] = torch.arange(done, done + end - start)


@_register_op
def combine_sampled_and_draft_tokens_cpu(
    inputs: Tensor,
    slots: Tensor,
    sampled: Tensor,
    starts: Tensor,
    seq_lens: Tensor,
    lengths: Tensor,
    *drafts: object,
) -> Tensor:
    """Feeds each decoding request its last token. There are no drafts: the platform refuses speculation."""
    slots = slots.long()
    last = starts[1 : len(slots) + 1].long() - 1
    decoding = seq_lens[: len(slots)] > lengths[slots]
    inputs[last[decoding]] = sampled.flatten()[slots[decoding]].to(inputs.dtype)
    return last


@_register_op
def post_update_cpu(
    slots: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    counts: Tensor | None,
    sampled: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    starts: Tensor | None,
    tokens: Tensor,
    lengths: Tensor,
) -> None:
    for row, slot in enumerate(slots.tolist()):
        if slot < 0:
            continue
        if starts is not None:
            computed[slot] += starts[row + 1] - starts[row]
        computed[slot] -= num_rejected[row]
        if num_sampled[row]:
            token = int(sampled[row, 0])
            tokens[slot, lengths[slot]] = last_sampled[slot] = token
            lengths[slot] += 1
            if counts is not None:
                counts[slot, token] += 1


@_register_op
def gumbel_sample_cpu(
    logits: Tensor,
    slots: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    scale: bool,
    *_: bool,
) -> Tensor:
    chosen = logits.argmax(dim=-1)
    for row, slot in enumerate(slots.tolist()):
        if slot >= 0 and (temperature := float(temperatures[slot])):
            # Noise depends on seed and position alone, so a seeded request repeats in any batch.
            rng = np.random.default_rng([int(seeds[slot]) % 2**64, int(positions[row])])
            noise = torch.from_numpy(rng.gumbel(size=logits.size(1)))
            chosen[row] = (logits[row] / (temperature if scale else 1.0) + noise).argmax()
    return chosen


@_register_op
def cpu_topk_topp_exact(logits: Tensor, k: Tensor | None, p: Tensor | None) -> None:
    from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch

    logits.copy_(apply_top_k_top_p_pytorch(logits, k, p))


@_register_op
def apply_logit_bias_cpu(
    logits: Tensor,
    slots: Tensor,
    positions: Tensor,
    num_allowed: Tensor,
    allowed: Tensor,
    num_biased: Tensor,
    biased: Tensor,
    bias: Tensor,
    min_lengths: Tensor,
    num_stops: Tensor,
    may_restore: Tensor,
    stops: Tensor,
    check_masked: bool,
) -> None:
    for scores, slot, position in zip(logits, slots.tolist(), positions.tolist(), strict=False):
        if len(ids := allowed[slot, : num_allowed[slot]].long()):
            kept = scores[ids]
            scores.fill_(-torch.inf)[ids] = kept
        scores[biased[slot, : num_biased[slot]].long()] += bias[slot, : num_biased[slot]]
        if position + 1 < min_lengths[slot]:
            ids = stops[slot, : num_stops[slot]].long()
            kept = scores[ids]
            scores[ids] = -torch.inf
            if check_masked and may_restore[slot] and scores.isneginf().all():  # a grammar allows only a stop
                scores[ids] = kept

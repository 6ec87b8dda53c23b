"""The native ops of short-convolution and mixture-of-experts layers, in PyTorch. Signatures are vLLM's."""

import torch
from torch import Tensor
from torch.nn.functional import linear, silu


def causal_conv1d_update_cpu_vec(
    x: Tensor,  # [request, channel]
    states: Tensor,  # [block, channel, width - 1]
    weight: Tensor,
    bias: Tensor | None,
    activation: str | None,
    state_indices: Tensor,
    *_: object,
) -> Tensor:
    inputs = torch.cat([states[state_indices], x[..., None]], -1)
    states[state_indices] = inputs[..., 1:]
    output = (inputs * weight).sum(-1) + (0 if bias is None else bias)
    return silu(output) if activation else output


def prepack_moe_weight(weight: Tensor, output: Tensor, isa: str) -> None:
    output.copy_(weight)


def cpu_fused_moe(
    output: Tensor,
    x: Tensor,
    up_weights: Tensor,
    down_weights: Tensor,
    up_biases: Tensor | None,
    down_biases: Tensor | None,
    routing_weights: Tensor,
    expert_ids: Tensor,
    is_weighted: bool,
    activation: str,
    isa: str,
) -> None:
    if activation != "swigluoai" or is_weighted or up_biases is None or down_biases is None:
        raise ValueError(f"ctx-engine's CPU platform runs only gpt-oss's experts; got activation={activation}")
    total = torch.zeros_like(x)
    for expert in range(len(up_weights)):
        rows, ranks = torch.where(expert_ids == expert)
        hidden = linear(x[rows], up_weights[expert], up_biases[expert])
        gate, up = hidden[:, ::2].clamp(max=7), hidden[:, 1::2].clamp(-7, 7)
        hidden = linear((up + 1) * gate * torch.sigmoid(1.702 * gate), down_weights[expert], down_biases[expert])
        total[rows] += hidden * routing_weights[rows, ranks, None]
    output.copy_(total)

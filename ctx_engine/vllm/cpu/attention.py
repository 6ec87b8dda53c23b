"""Causal attention over the paged cache, in PyTorch."""

from itertools import pairwise

import torch
from torch import Tensor
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend, CPUAttentionBackendImpl, MultipleOf

from ctx_engine.kernels.scattered_attention import compute_attention
from ctx_engine.vllm.compat.patching import Untyped

# Queries go in chunks, so that the keys after a chunk, which the mask would hide, are never multiplied.
QUERY_CHUNK = 256


class SdpaAttention(CPUAttentionBackendImpl):
    """A layer's cache is [block, kv_head, slot, K|V], as on a GPU."""

    def __init__(self, *args: Untyped, **kwargs: Untyped) -> None:
        super().__init__(*args, **kwargs)
        unsupported = {
            "encoder attention": self.attn_type != "decoder",
            "soft-capping": self.logits_soft_cap,
            "ALiBi": self.alibi_slopes is not None,
            "a quantised KV cache": self.kv_cache_dtype.startswith("fp8"),
        }
        if names := [name for name, used in unsupported.items() if used]:
            raise ValueError(f"ctx-engine's CPU platform does not run {' or '.join(names)}")

    def do_kv_cache_update(
        self, layer: object, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        tokens = torch.where(slot_mapping >= 0)[0]  # the rest is padding
        slots, block_size = slot_mapping[tokens], kv_cache.size(2)
        kv_cache[slots // block_size, :, slots % block_size] = torch.cat((key, value), dim=-1)[tokens]

    def forward(
        self,
        layer: object,
        query: Tensor,  # [token, head, dim], like output
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Untyped,
        output: Tensor,
        *_scales: object,
        **_: object,
    ) -> Tensor:
        if attn_metadata is None:  # a profiling run
            return output
        spans = pairwise(attn_metadata.query_start_loc.tolist())
        for (start, end), length, table in zip(
            spans, attn_metadata.seq_lens.tolist(), attn_metadata.block_table, strict=False
        ):
            pages = kv_cache.index_select(0, table[: -(-length // kv_cache.size(2))])
            keys, values = pages.transpose(0, 1).flatten(1, 2).chunk(2, dim=-1)  # [kv_head, token, dim]
            for first in range(start, end, QUERY_CHUNK):
                last = min(first + QUERY_CHUNK, end)
                visible = length - (end - last)
                distance = torch.arange(visible - (last - first), visible)[:, None] - torch.arange(visible)
                mask = distance >= 0
                if self.sliding_window > 0:
                    mask &= distance < self.sliding_window
                output[first:last] = compute_attention(
                    query[first:last], keys[:, :visible], values[:, :visible], mask, self.scale, self.sinks
                )
        return output


class SdpaBackend(CPUAttentionBackend):
    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @staticmethod
    def get_impl_cls() -> type[SdpaAttention]:
        return SdpaAttention

"""Multi-head latent attention over the paged cache, in PyTorch. A layer's cache is [block, slot, latent|rotary]."""

from itertools import pairwise, repeat

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from vllm.v1.attention.backends.cpu_attn import MultipleOf
from vllm.v1.attention.backends.mla.cpu_mla import CPUMLABackend, CPUMLAImpl

from ctx_engine.vllm.compat.patching import Untyped


def _gather_rows(cache: Tensor, block_table: Tensor, length: int) -> Tensor:
    return cache[block_table[: -(-length // cache.size(-2))]].flatten(0, -2)[:length]


class LatentAttention(CPUMLAImpl):
    def forward_mqa(self, query: Untyped, cache: Tensor, metadata: Untyped, layer: object) -> tuple[Tensor, None]:
        """Decodes. The query is already in the latent space."""
        query, decode, outputs = torch.cat(query, -1) if isinstance(query, tuple) else query, metadata.decode, []
        for heads, table, length in zip(query, decode.block_table, decode.seq_lens.tolist(), strict=False):
            rows = _gather_rows(cache, table, length)
            outputs.append((heads @ rows.T * self.scale).softmax(-1) @ rows[:, : self.kv_lora_rank])
        return torch.stack(outputs), None

    def forward_mha(
        self,
        query: Tensor,
        latent: Tensor,
        rotary: Tensor,
        cache: Tensor,
        metadata: Untyped,
        *_: object,
        output: Tensor,
        **__: object,
    ) -> None:
        """Prefills, with keys and values expanded from the cache."""
        prefill = metadata.prefill
        context_lens = prefill.chunked_context.context_lens_list if prefill.chunked_context else repeat(0)
        spans = pairwise(prefill.query_start_loc.tolist())
        for (start, end), table, context_len in zip(spans, prefill.block_table, context_lens, strict=False):
            length = context_len + end - start
            latent, rotary = _gather_rows(cache, table, length).split([self.kv_lora_rank, self.qk_rope_head_dim], -1)
            expanded = self.kv_b_proj(latent)[0].view(length, self.num_heads, -1)
            keys, values = expanded.split([self.qk_nope_head_dim, self.v_head_dim], -1)
            keys = torch.cat([keys, rotary[:, None].expand(-1, self.num_heads, -1)], -1)
            mask = torch.arange(length) <= torch.arange(context_len, length)[:, None]
            heads, keys, values = (x.transpose(0, 1) for x in (query[start:end], keys, values))
            output[start:end] = (
                scaled_dot_product_attention(heads, keys, values, mask, scale=self.scale).transpose(0, 1).flatten(1)
            )


class LatentBackend(CPUMLABackend):
    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def supports_block_size(cls, block_size: int | None) -> bool:
        return block_size is None or block_size % 16 == 0

    @staticmethod
    def get_impl_cls() -> type[LatentAttention]:
        return LatentAttention

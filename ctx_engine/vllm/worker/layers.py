"""A loaded model's attention layers and their KV caches, for the features that read them."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.platforms import current_platform
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.utils import AttentionGroup

from ctx_engine.kernels.launch import LayerCaches
from ctx_engine.request.options import Feature
from ctx_engine.vllm.compat.worker import get_block_stride, get_kernel_block_table
from ctx_engine.vllm.config import raise_if_unsupported

type AttentionLayer = Attention | MLAAttention

CACHE_DTYPES = ("auto", "float16", "bfloat16", "fp8", "fp8_e4m3", "fp8_e5m2")
BACKENDS = {"FLASH_ATTN", "FLASHINFER", "TRITON_ATTN", "FLEX_ATTENTION", "CPU_ATTN"}  # [block, head, slot, K|V]


@dataclass(frozen=True)
class LayerGroup:
    """Layers that one kernel launch can cover. Their caches are in kernel blocks, which may be smaller than the
    scheduler's."""

    layer_indices: list[int]
    caches: LayerCaches  # each [kernel block, kv_head, slot, K|V]
    keys: LayerCaches
    attention_group: AttentionGroup
    scheduler_block_table: Tensor  # of the current batch

    @property
    def block_size(self) -> int:
        return self.attention_group.kv_cache_spec.block_size

    def get_block_table(self) -> Tensor:
        return get_kernel_block_table(self.attention_group, self.scheduler_block_table)

    def map_slots(self, slots: np.ndarray) -> np.ndarray:
        """Maps the scheduler's slots to the cache's. Other layers' pages can lie between a layer's blocks."""
        if not (stride := get_block_stride(self.attention_group)):
            return slots
        return slots // self.block_size * stride + slots % self.block_size


def get_attention_layers(runner: GPUModelRunner, feature: Feature) -> list[AttentionLayer]:
    """In the model's order, without a draft model's. Fails the startup unless `feature` can read them all."""
    modules = runner.get_model().modules()
    layers = [m for m in modules if isinstance(m, AttentionLayerBase) and not isinstance(m, MambaBase)]
    raise_if_unsupported(feature, {"a model without attention": not layers})
    for layer in layers:
        is_known = type(layer) is Attention or (is_latent(layer) and feature == "anywhere")
        conditions = {
            f"{type(layer).__name__} layers": not is_known,
            f"the KV cache type {getattr(layer, 'kv_cache_dtype', '')}": is_known
            and layer.kv_cache_dtype not in CACHE_DTYPES,
        }
        raise_if_unsupported(feature, conditions)
        if is_latent(layer):
            raise_if_unsupported(feature, _get_latent_conditions(layer))
            continue
        backend = layer.attn_backend  # a composite one routes each batch to one of two, over the same cache
        variants = {
            getattr(backend, name, backend).get_name() for name in ("general_backend_cls", "causal_backend_cls")
        }
        conditions = {
            f"{layer.attn_type} attention": layer.attn_type != "decoder",
            "ALiBi": getattr(layer.impl.get_impl_variants()[0], "alibi_slopes", None) is not None,
            "learned attention sinks": layer.has_sink and (feature == "probe" or get_sinks(layer) is None),
            "layers that share a KV cache": layer.kv_sharing_target_layer_name is not None,
            "layers with different numbers of heads": layer.num_heads != layers[0].num_heads,
            "heads wider than 256": layer.head_size > 256,
            "a cache scale for each head": layer._k_scale.numel() > 1,
            f"the attention backend {backend.get_name()}": not variants <= BACKENDS,
        }
        raise_if_unsupported(feature, conditions)
    return layers


def _get_latent_conditions(layer: MLAAttention) -> dict[str, object]:
    return {
        "sparse attention": layer.use_sparse,
        "latent attention with packed or quantized projections": not hasattr(layer, "W_UK_T"),
        "latent attention with other than 64 rotary dimensions": layer.qk_rope_head_dim != 64,
        "latent attention in a sliding window": getattr(layer, "sliding_window", None),
    }


def is_latent(layer: AttentionLayer) -> bool:
    return type(layer) is MLAAttention


def get_forward_hook(layer: AttentionLayer) -> tuple[object, str]:
    """Returns the method that computes its attention after its KV is written, outside any compiled graph."""
    return (layer, "forward_impl") if is_latent(layer) else (layer.impl, "forward")


def group_layers(runner: GPUModelRunner, layers: list[AttentionLayer]) -> list[LayerGroup]:
    owners = {name: group for groups in runner.attn_groups for group in groups for name in group.layer_names}
    caches, indices_by_key = [get_kv_cache(layer) for layer in layers], defaultdict(list)
    for index, (layer, cache) in enumerate(zip(layers, caches, strict=True)):
        layout = cache.dtype, cache.shape[1:], cache.stride(), layer.head_size
        indices_by_key[id(owners[layer.layer_name]), layout, get_mask_parameters(layer)].append(index)
    groups = []
    for indices in indices_by_key.values():
        layer, tensors = layers[indices[0]], [caches[index] for index in indices]
        keys, owner = LayerCaches([cache[..., : layer.head_size] for cache in tensors]), owners[layer.layer_name]
        block_table = runner.block_tables.input_block_tables[owner.kv_cache_group_id]
        groups.append(LayerGroup(indices, LayerCaches(tensors), keys, owner, block_table))
    return groups


def get_kv_cache(layer: AttentionLayer) -> Tensor:
    """Returns the cache in its true dtype. vLLM stores fp8 as bytes."""
    fp8_dtype = torch.float8_e5m2 if layer.kv_cache_dtype == "fp8_e5m2" else current_platform.fp8_dtype()
    cache = layer.kv_cache[:, None] if layer.kv_cache.dim() == 3 else layer.kv_cache  # a latent one has no heads
    return cache.view(fp8_dtype) if cache.dtype == torch.uint8 else cache


def get_sinks(layer: AttentionLayer) -> Tensor | None:
    return None if is_latent(layer) else getattr(layer.impl.get_impl_variants()[0], "sinks", None)


def get_mask_parameters(layer: AttentionLayer) -> tuple[int, float]:
    """Returns the sliding window and the soft cap, or 0 for none."""
    if is_latent(layer):
        return 0, 0
    return layer.sliding_window or 0, float(getattr(layer.impl.get_impl_variants()[0], "logits_soft_cap", None) or 0)


def get_attention_scales(layer: AttentionLayer) -> tuple[float, float]:
    """Returns the factors of the scores and of the output, with the scales of fp8 queries, keys and values."""
    scale, is_fp8 = layer.impl.scale, get_kv_cache(layer).element_size() == 1
    if is_latent(layer):
        return (scale * float(layer._k_scale), float(layer._k_scale)) if is_fp8 else (scale, 1.0)
    if layer.query_quant is not None and layer.impl.supports_quant_query_input:
        scale *= float(layer._q_scale)
    return (scale * float(layer._k_scale), float(layer._v_scale)) if is_fp8 else (scale, 1.0)

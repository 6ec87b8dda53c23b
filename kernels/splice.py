"""Copies KV from `src_slot_mapping` to `dst_slot_mapping` and applies RoPE for `position_deltas` to the keys.

    (a, b) -> (a cos - b sin,  b cos + a sin)    for each rotary pair of a key, with the angles of its delta

Rotations compose, so the result is the key that the model would have stored at the new position. A negative delta
negates the sine. One launch covers all layers and tokens. No slot may be both read and written.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctx_engine.kernels.fp8 import convert_dtype
from ctx_engine.kernels.launch import LayerCaches


def rotate_keys(
    rows: Tensor,  # [token, kv_head, K|V]
    position_deltas: Tensor,
    cos_sin_cache: Tensor,  # [position, cos|sin] in fp32, rotary_dim wide
    is_neox_style: bool,  # a pair's elements are rotary_dim / 2 apart, and not adjacent as in GPT-J
    offset: int,  # of the rotary dimensions, which are the last in a latent cache
) -> Tensor:
    """Returns a copy in fp32."""
    rows, end = rows.to(torch.float32, copy=True), cos_sin_cache.size(1)
    cos, sin = cos_sin_cache[position_deltas.abs(), None].chunk(2, dim=-1)
    sin, rotary = sin * position_deltas.sign()[:, None, None], rows[..., offset:]
    first, second = (slice(end // 2), slice(end // 2, end)) if is_neox_style else (slice(0, end, 2), slice(1, end, 2))
    a, b = rotary[..., first], rotary[..., second]
    rotary[..., first], rotary[..., second] = a * cos - b * sin, b * cos + a * sin
    return rows


def splice_kv_reference(
    caches: LayerCaches,  # each [block, kv_head, slot, K|V]
    moves: Tensor,  # [3, token] in int64: src_slot_mapping, dst_slot_mapping, position_deltas
    cos_sin_cache: Tensor,
    is_neox_style: bool = True,
    offset: int = 0,
) -> None:
    (src, dst, position_deltas), block_size = moves, caches.base.size(2)
    for cache in caches.tensors:
        rows, limit = cache[src // block_size, :, src % block_size], torch.finfo(cache.dtype).max
        rows = rotate_keys(rows, position_deltas, cos_sin_cache, is_neox_style, offset)
        cache[dst // block_size, :, dst % block_size] = rows.clamp_(-limit, limit).to(cache.dtype)


@triton.jit(do_not_specialize=["moves", "num_tokens"])
def splice_kv_kernel(
    cache: tl.tensor,
    layer_offsets: tl.tensor,
    moves: tl.tensor,
    cos_sin_cache: tl.tensor,
    num_tokens: tl.tensor,
    STRIDES: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    KV_SIZE: tl.constexpr,  # of a key and a value together
    NUM_PAIRS: tl.constexpr,
    IS_NEOX_STYLE: tl.constexpr,
    OFFSET: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    token = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)[:, None]
    mask = token < num_tokens
    src, dst = tl.load(moves + token, mask, 0), tl.load(moves + num_tokens + token, mask, 0)
    cache += tl.load(layer_offsets + tl.program_id(1)) // ALIGNMENT * ALIGNMENT
    src = cache + src // BLOCK_SIZE * STRIDES[0] + src % BLOCK_SIZE * STRIDES[2]
    dst = cache + dst // BLOCK_SIZE * STRIDES[0] + dst % BLOCK_SIZE * STRIDES[2]

    pair = tl.arange(0, triton.next_power_of_2(NUM_PAIRS))[None, :]
    unrotated = tl.arange(0, triton.next_power_of_2(KV_SIZE - 2 * NUM_PAIRS))[None, :]
    unrotated += tl.where(unrotated < OFFSET, 0, 2 * NUM_PAIRS) if OFFSET else 2 * NUM_PAIRS
    pair_mask, unrotated_mask = mask & (pair < NUM_PAIRS), mask & (unrotated < KV_SIZE)
    delta = tl.load(moves + 2 * num_tokens + token, mask, 0)
    cos_sin_cache += tl.abs(delta) * 2 * NUM_PAIRS + pair
    cos, sin = tl.load(cos_sin_cache, pair_mask), tl.load(cos_sin_cache + NUM_PAIRS, pair_mask)
    sin = tl.where(delta < 0, -sin, sin)
    first = (OFFSET + (pair if IS_NEOX_STYLE else 2 * pair)) * STRIDES[3]
    second = first + (NUM_PAIRS if IS_NEOX_STYLE else 1) * STRIDES[3]
    for _ in range(NUM_HEADS):
        a = convert_dtype(tl.load(src + first, pair_mask), tl.float32)
        b = convert_dtype(tl.load(src + second, pair_mask), tl.float32)
        copied = tl.load(src + unrotated * STRIDES[3], unrotated_mask)
        tl.store(dst + first, convert_dtype(a * cos - b * sin, copied.dtype), pair_mask)
        tl.store(dst + second, convert_dtype(b * cos + a * sin, copied.dtype), pair_mask)
        tl.store(dst + unrotated * STRIDES[3], copied, unrotated_mask)
        src += STRIDES[1]
        dst += STRIDES[1]


def splice_kv(
    caches: LayerCaches, moves: Tensor, cos_sin_cache: Tensor, is_neox_style: bool = True, offset: int = 0
) -> None:
    """As `splice_kv_reference`."""
    cache, num_tokens, block_m = caches.base, moves.size(1), 16
    with torch.cuda.device_of(cache):  # Triton launches on the thread's current device
        splice_kv_kernel[triton.cdiv(num_tokens, block_m), len(caches.tensors)](
            *(cache, caches.offsets, moves.contiguous(), cos_sin_cache.contiguous(), num_tokens, cache.stride()),
            *(caches.alignment, *cache.shape[1:], cos_sin_cache.size(1) // 2, is_neox_style, offset, block_m),
        )

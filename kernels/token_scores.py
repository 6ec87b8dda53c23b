"""The attention that each key receives from the rows of a `ScatteredBatch`'s scored spans, in one layer.

    score[j] = sum over rows i and heads of  exp(scale * q[i] . k[j] - lse[i])

One program owns each tile of keys, so no sum is atomic and results are deterministic. A hole's score is 0.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctx_engine.kernels.fp8 import convert_dtype
from ctx_engine.kernels.launch import view_as_supported_dtype
from ctx_engine.kernels.paging import get_slot_offsets
from ctx_engine.kernels.scattered_attention import ScatteredBatch, compute_weights, gather_kv, get_kernel_constants
from ctx_engine.kernels.softmax import LOG2_E


def compute_token_scores_reference(
    query: Tensor,  # [row, head, head_size]
    cache: Tensor,  # [block, kv_head, slot, K|V]
    batch: ScatteredBatch,
    scores: Tensor,  # [scored key] in fp32, which it overwrites
    scale: float,
    sinks: Tensor | None = None,
) -> None:
    for span, start, end in zip(batch.scored_spans, batch.key_offsets, batch.key_offsets[1:], strict=False):
        keys, _, is_visible = gather_kv(cache, batch, span)
        scores[start:end] = compute_weights(query[span.rows], keys, is_visible, scale, sinks).sum((0, 1))[: end - start]


@triton.jit(do_not_specialize=["scores", "positions", "block_table", "block_table_stride"])
def token_scores_kernel(
    query: tl.tensor,
    cache: tl.tensor,
    scores: tl.tensor,
    lse: tl.tensor,
    positions: tl.tensor,
    block_table: tl.tensor,
    key_tiles: tl.tensor,  # [tile, 6]: req_index, first pair, end pair, first key, and the span's offset and keys
    is_hole: tl.tensor,
    scale: tl.tensor,
    query_stride: tl.tensor,
    block_table_stride: tl.tensor,
    STRIDES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    NUM_QUERIES_PER_KV: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROTARY_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    key_tiles += tl.program_id(0) * 6
    block_table += tl.load(key_tiles).to(tl.int64) * block_table_stride
    first_pair, end_pair, first_key = tl.load(key_tiles + 1), tl.load(key_tiles + 2), tl.load(key_tiles + 3)
    n, d = first_key + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_D)[None, :]
    offsets, key_mask = tl.load(key_tiles + 4) + n, n < tl.load(key_tiles + 5)
    keys = cache + get_slot_offsets(block_table, first_key // BLOCK_N, key_mask, STRIDES, BLOCK_SIZE, BLOCK_N)

    total = tl.zeros([BLOCK_N], tl.float32)
    for kv_head in range(NUM_KV_HEADS):
        k = convert_dtype(
            tl.load(keys + d * STRIDES[3], key_mask[:, None] & (d < HEAD_SIZE), 0.0), query.dtype.element_ty
        )
        if ROTARY_SIZE:
            r = HEAD_SIZE + tl.arange(0, ROTARY_SIZE)[None, :]
            k_rotary = convert_dtype(tl.load(keys + r * STRIDES[3], key_mask[:, None], 0.0), k.dtype)
        keys += STRIDES[1]
        for first in range(first_pair, end_pair, BLOCK_M):
            pair = first + tl.arange(0, BLOCK_M)
            row = (pair // NUM_QUERIES_PER_KV).to(tl.int64)
            head, pair_mask = kv_head * NUM_QUERIES_PER_KV + pair % NUM_QUERIES_PER_KV, pair < end_pair
            queries = query + (row * query_stride + head * (HEAD_SIZE + ROTARY_SIZE))[:, None]
            q = tl.load(queries + d, pair_mask[:, None] & (d < HEAD_SIZE), 0.0)
            row_lse = tl.load(lse + row * (NUM_KV_HEADS * NUM_QUERIES_PER_KV) + head, pair_mask, float("inf"))
            logits = tl.dot(k, q.T, input_precision="ieee")
            if ROTARY_SIZE:
                logits = tl.dot(
                    k_rotary, tl.load(queries + r, pair_mask[:, None], 0.0).T, logits, input_precision="ieee"
                )
            weights = tl.exp2(logits * (scale * LOG2_E) - row_lse[None, :])
            if WINDOW:
                weights = tl.where(n[:, None] > tl.load(positions + row, pair_mask, 0)[None, :] - WINDOW, weights, 0.0)
            total += tl.sum(weights, 1)
    tl.store(scores + offsets, tl.where(tl.load(is_hole + offsets, key_mask, 0) == 0, total, 0.0), key_mask)


def compute_token_scores(
    query: Tensor, cache: Tensor, batch: ScatteredBatch, scores: Tensor, scale: float, sinks: Tensor | None = None
) -> None:
    """As `compute_token_scores_reference`. It reads the `batch.lse` of this layer, which has the sinks."""
    with torch.cuda.device_of(query):  # Triton launches on the thread's current device
        token_scores_kernel[len(batch.key_tiles),](
            *(
                query,
                view_as_supported_dtype(cache),
                scores,
                batch.lse,
                batch.positions,
                batch.block_table,
                batch.key_tiles,
            ),
            *(batch.is_hole, float(scale), query.stride(0), batch.block_table.stride(0)),
            *get_kernel_constants(query, cache, batch),
            num_stages=2,
        )

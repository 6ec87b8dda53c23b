"""Causal attention of query rows at arbitrary ascending positions, over a paged KV cache that holds their own KV too.

    out[i] = sum over keys j <= position[i] that are not holes, of  softmax_j(scale * q[i] . k[j]) * v[j]

Positions are read on the device, so the host needs only each request's number of rows. One launch covers a batch.
A window hides keys j <= position[i] - window, and a head's sink is one more logit of its softmax, without a value.
In a latent cache (MLA) a slot is one key, whose leading dimensions are also its value.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from ctx_engine.kernels.fp8 import convert_dtype
from ctx_engine.kernels.launch import copy_to_device, get_device_limits, view_as_supported_dtype
from ctx_engine.kernels.paging import get_slot_offsets
from ctx_engine.kernels.softmax import LOG2_E, MASK_VALUE

REFERENCE_CHUNK = 128  # rows; the keys after a chunk's last position are never multiplied
MIN_LARGE_PAIRS = 128 * 256  # two large tiles for each multiprocessor; with fewer, small ones fill the GPU better


@dataclass(frozen=True, slots=True)
class RowSpan:
    """Consecutive rows of a batch that belong to one request."""

    req_index: int  # its row of the block table
    rows: slice
    seq_len: int  # above its last position
    is_hole: np.ndarray | None = None  # by key, up to at most its first position. Set if the keys are to be scored


class TileConfig(NamedTuple):
    block_m: int  # (row, head) pairs of one KV head
    block_n: int  # keys
    num_warps: int
    num_stages: int


def select_tile_config(num_pairs: int, row_bytes: int, device: torch.device) -> TileConfig:
    if row_bytes > 256:
        return TileConfig(32, 32 if row_bytes <= 512 else 16, 4, 2)
    num_stages = 3 if get_device_limits(device).shared_memory_bytes >= 160 << 10 else 2
    return TileConfig(128, 64, 8, num_stages) if num_pairs >= MIN_LARGE_PAIRS else TileConfig(64, 64, 4, num_stages)


class ScatteredBatch:
    """The tables of one step, which all layers share. Scored keys are numbered span after span, from `key_offsets`."""

    def __init__(
        self,
        spans: Sequence[RowSpan],
        positions: Tensor,  # [row of the batch]
        block_table: Tensor,  # [request, block]
        cache: Tensor,  # of any layer
        num_heads: int,
        dtype: torch.dtype,  # of the queries
        window: int = 0,
        latent_size: int = 0,
    ) -> None:
        num_kv_heads, head_size, device = cache.size(1), latent_size or cache.size(3) // 2, positions.device
        self.window, self.head_size, self.rotary_size = window, head_size, latent_size and cache.size(3) - latent_size
        self.spans, self.positions, self.block_table = spans, positions, block_table
        self.scored_spans = [span for span in spans if span.is_hole is not None]
        masks = [span.is_hole for span in spans if span.is_hole is not None]
        self.key_offsets = np.cumsum([0, *map(len, masks)]).tolist()
        self.is_hole = copy_to_device(np.concatenate([*masks, [False]]), device, torch.int8)
        self.lse = torch.empty(len(positions), num_heads, dtype=torch.float32, device=device)  # in base 2
        self.block_d, group_size = max(triton.next_power_of_2(head_size), 32), num_heads // num_kv_heads
        num_pairs = num_heads * sum(span.rows.stop - span.rows.start for span in spans)
        is_emulated = view_as_supported_dtype(cache).dtype == torch.uint8  # its conversion holds a tile in fp32
        self.config = select_tile_config(num_pairs, self.block_d * (4 if is_emulated else dtype.itemsize), device)
        tiles = sorted(self._generate_tiles(group_size), reverse=True)  # the longest start first
        self.tiles = copy_to_device([tile[1:] for tile in tiles], device, torch.int32)
        self.key_tiles = copy_to_device([*self._generate_key_tiles(group_size)], device, torch.int32)

    def _generate_tiles(self, group_size: int) -> Iterator[tuple[int, ...]]:
        """Yields an estimate of a tile's keys, and then its row of `tiles`."""
        key_offsets = iter(self.key_offsets)
        for span in self.spans:
            start, end, holes = span.rows.start * group_size, span.rows.stop * group_size, (span.seq_len, 0, 0)
            if (is_hole := span.is_hole) is not None:
                holes = int(is_hole.argmax()) if is_hole.any() else span.seq_len, next(key_offsets), len(is_hole)
            for first in range(start, end, self.config.block_m):
                share = 1 if is_hole is not None else min((first + self.config.block_m - start) / (end - start), 1)
                yield int(span.seq_len * share), span.req_index, first, end, *holes

    def _generate_key_tiles(self, group_size: int) -> Iterator[tuple[int, ...]]:
        for span, offset, end in zip(self.scored_spans, self.key_offsets, self.key_offsets[1:], strict=False):
            pairs = span.rows.start * group_size, span.rows.stop * group_size
            for first in range(0, end - offset, self.config.block_n):
                yield span.req_index, *pairs, first, offset, end - offset


def gather_kv(cache: Tensor, batch: ScatteredBatch, span: RowSpan) -> tuple[Tensor, Tensor, Tensor]:
    """Returns K and V as [kv_head, key, head_size] in fp32, zero in holes, and [row, key], true where visible."""
    positions = batch.positions[span.rows]
    seq_len = int(positions[-1]) + 1
    pages = cache.index_select(0, batch.block_table[span.req_index, : -(-seq_len // cache.size(2))])
    kv = pages.transpose(0, 1).flatten(1, 2)[:, :seq_len].float()
    is_visible = torch.arange(seq_len, device=cache.device) <= positions[:, None]
    if batch.window:
        is_visible &= torch.arange(seq_len, device=cache.device) > positions[:, None] - batch.window
    if span.is_hole is not None:
        holes = torch.from_numpy(np.flatnonzero(span.is_hole)).to(cache.device)
        kv[:, holes], is_visible[:, holes] = 0, False
    keys, values = (kv, kv[..., : batch.head_size]) if batch.rotary_size else kv.chunk(2, -1)
    return keys, values, is_visible


def compute_weights(query: Tensor, keys: Tensor, is_visible: Tensor, scale: float, sinks: Tensor | None) -> Tensor:
    """Returns [head, row, key] in fp32. The arguments are as `gather_kv` returns them."""
    heads = query.transpose(0, 1).float().reshape(len(keys), -1, query.size(2))
    logits = (heads * scale @ keys.mT).view(-1, *is_visible.shape).masked_fill_(~is_visible, -torch.inf)
    if sinks is None:
        return logits.softmax(-1)
    return (logits - torch.logaddexp(logits.logsumexp(-1), sinks[:, None].float())[..., None]).exp()


def compute_attention(
    query: Tensor, keys: Tensor, values: Tensor, is_visible: Tensor, scale: float, sinks: Tensor | None
) -> Tensor:
    """Returns [row, head, value size]. The arguments have the shapes that `gather_kv` returns."""
    if sinks is None:
        inputs = query.transpose(0, 1)[None], keys[None], values[None], is_visible
        return scaled_dot_product_attention(*inputs, scale=scale, enable_gqa=True)[0].transpose(0, 1)
    weights = compute_weights(query, keys.float(), is_visible, scale, sinks)
    heads = weights.view(len(keys), -1, keys.size(1)) @ values.float()
    return heads.view(len(weights), len(query), -1).transpose(0, 1)


def compute_scattered_attention_reference(
    query: Tensor,  # [row, head, head_size], with each row contiguous
    cache: Tensor,  # [block, kv_head, slot, K|V]
    batch: ScatteredBatch,
    output: Tensor,  # [row, head, value size]; only the spans' rows are written
    scale: float,  # with the scales of fp8 queries and keys multiplied in
    value_scale: float = 1,
    sinks: Tensor | None = None,  # [head]
) -> None:
    for span in batch.spans:
        (keys, values, is_visible), positions = gather_kv(cache, batch, span), batch.positions[span.rows]
        chunks = (x.split(REFERENCE_CHUNK) for x in (query[span.rows], output[span.rows], is_visible, positions))
        for rows, result, mask, chunk_positions in zip(*chunks, strict=True):
            end = int(chunk_positions[-1]) + 1
            result[:] = value_scale * compute_attention(
                rows.float(), keys[:, :end], values[:, :end], mask[:, :end], scale, sinks
            )


@triton.jit(do_not_specialize=["positions", "block_table", "block_table_stride"])
def scattered_attention_kernel(
    query: tl.tensor,
    cache: tl.tensor,
    output: tl.tensor,
    lse: tl.tensor,
    positions: tl.tensor,
    block_table: tl.tensor,
    tiles: tl.tensor,  # [tile, 6]: req_index, first pair, end pair, first hole, and the offset and length in `is_hole`
    is_hole: tl.tensor,
    sinks: tl.tensor | None,
    scale: tl.tensor,
    value_scale: tl.tensor,
    query_stride: tl.tensor,
    output_stride: tl.tensor,
    block_table_stride: tl.tensor,
    STRIDES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    NUM_QUERIES_PER_KV: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    ROTARY_SIZE: tl.constexpr,  # of a latent cache's keys, after HEAD_SIZE; a power of 2
    WINDOW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    tiles += tl.program_id(0) // NUM_KV_HEADS * 6
    block_table += tl.load(tiles).to(tl.int64) * block_table_stride
    pair, end_pair, d = tl.load(tiles + 1) + tl.arange(0, BLOCK_M), tl.load(tiles + 2), tl.arange(0, BLOCK_D)[None, :]
    row = (tl.minimum(pair, end_pair - 1) // NUM_QUERIES_PER_KV).to(tl.int64)  # padding repeats the last row
    head, position = kv_head * NUM_QUERIES_PER_KV + pair % NUM_QUERIES_PER_KV, tl.load(positions + row).to(tl.int32)
    query += (row * query_stride + head * (HEAD_SIZE + ROTARY_SIZE))[:, None]
    q = tl.load(query + d, d < HEAD_SIZE, 0.0)
    if ROTARY_SIZE:
        r = HEAD_SIZE + tl.arange(0, ROTARY_SIZE)[None, :]
        q_rotary = tl.load(query + r)
    cache += kv_head.to(tl.int64) * STRIDES[1]
    is_hole += tl.load(tiles + 4)
    num_dense, end = tl.minimum(tl.min(position) + 1, tl.load(tiles + 3)) // BLOCK_N, tl.max(position) + 1
    holes_end, scale = tl.load(tiles + 5), scale * LOG2_E

    m_i, l_i = tl.full([BLOCK_M], -1e20, tl.float32), tl.zeros([BLOCK_M], tl.float32)
    if sinks is not None:
        m_i, l_i = tl.load(sinks + head).to(tl.float32) * LOG2_E, l_i + 1
    acc = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
    if WINDOW:  # the tiles before this one are skipped, and the others are all masked
        num_dense = tl.maximum(tl.min(position) - WINDOW + 1, 0) // BLOCK_N
    for is_masked in tl.static_range(1 if WINDOW else 0, 2):  # first the keys that every row sees
        for tile in range(num_dense if is_masked else 0, tl.cdiv(end, BLOCK_N) if is_masked else num_dense):
            n, mask = tile * BLOCK_N + tl.arange(0, BLOCK_N), d < HEAD_SIZE
            if is_masked:  # a slot without KV can hold NaN
                mask &= (n < end)[:, None]
            keys = cache + get_slot_offsets(block_table, tile, n < end, STRIDES, BLOCK_SIZE, BLOCK_N)
            k = convert_dtype(tl.load(keys + d * STRIDES[3], mask, 0.0), q.dtype)
            scores = tl.dot(q, k.T, input_precision="ieee")
            if ROTARY_SIZE:
                k_rotary = convert_dtype(tl.load(keys + r * STRIDES[3], (n < end)[:, None], 0.0), q.dtype)
                scores = tl.dot(q_rotary, k_rotary.T, scores, input_precision="ieee")
            if is_masked:
                is_key = tl.load(is_hole + n, n < holes_end, 0) == 0
                is_visible = is_key[None, :] & (n[None, :] <= position[:, None])
                if WINDOW:
                    is_visible &= n[None, :] > position[:, None] - WINDOW
                scores = tl.where(is_visible, scores, MASK_VALUE)
                mask &= is_key[:, None]
                if ROTARY_SIZE:
                    k = tl.where(mask, k, 0.0)
            m_new = tl.maximum(m_i, tl.max(scores, 1) * scale)
            p, alpha = tl.exp2(scores * scale - m_new[:, None]), tl.exp2(m_i - m_new)
            v = k if ROTARY_SIZE else convert_dtype(tl.load(keys + (HEAD_SIZE + d) * STRIDES[3], mask, 0.0), q.dtype)
            acc = tl.dot(p.to(q.dtype), v, acc * alpha[:, None], input_precision="ieee")
            m_i, l_i = m_new, l_i * alpha + tl.sum(p, 1)

    tl.store(lse + row * (NUM_KV_HEADS * NUM_QUERIES_PER_KV) + head, m_i + tl.log2(l_i), pair < end_pair)
    output += (row * output_stride + head * HEAD_SIZE)[:, None] + d
    tl.store(output, (acc * (value_scale / l_i)[:, None]).to(q.dtype), (pair < end_pair)[:, None] & (d < HEAD_SIZE))


def get_kernel_constants(query: Tensor, cache: Tensor, batch: ScatteredBatch) -> tuple[object, ...]:
    (_, num_kv_heads, block_size, _), num_heads = cache.shape, query.size(1)
    tile = batch.config.block_m, batch.config.block_n, batch.block_d
    return (
        cache.stride(),
        block_size,
        num_kv_heads,
        num_heads // num_kv_heads,
        batch.head_size,
        batch.rotary_size,
        batch.window,
        *tile,
    )


def compute_scattered_attention(
    query: Tensor,
    cache: Tensor,
    batch: ScatteredBatch,
    output: Tensor,
    scale: float,
    value_scale: float = 1,
    sinks: Tensor | None = None,
) -> None:
    """As `compute_scattered_attention_reference`. It also writes `batch.lse`."""
    with torch.cuda.device_of(query):  # Triton launches on the thread's current device
        scattered_attention_kernel[len(batch.tiles) * cache.size(1),](
            *(query, view_as_supported_dtype(cache), output, batch.lse, batch.positions, batch.block_table),
            *(batch.tiles, batch.is_hole, sinks, float(scale), float(value_scale), query.stride(0), output.stride(0)),
            *(batch.block_table.stride(0), *get_kernel_constants(query, cache, batch)),
            num_warps=batch.config.num_warps,
            num_stages=batch.config.num_stages,
        )

"""Attention mass per region, and attention entropy, from a few query rows and a paged K cache.

    p[i, j]      = softmax over visible keys j of  softcap(scale * q[i] . k[j])
    mass[region] = mean over rows i of  sum of p[i, j] for j in the region
    entropy      = mean over rows i of  -sum of p[i, j] * ln p[i, j]

The keys are divided into splits that never cross a region boundary. The first kernel reduces each split to a
log-sum-exp and a mean score for each row. The second combines them in a fixed order, so results are deterministic.
"""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from ctx_engine.kernels.fp8 import convert_dtype
from ctx_engine.kernels.launch import LayerCaches, copy_to_device
from ctx_engine.kernels.paging import get_slot_offsets
from ctx_engine.kernels.softmax import MASK_VALUE, apply_softcap, finalize_softmax, init_softmax, update_online_softmax

MAX_SPLITS = 32  # of one request, beyond one for each region
MIN_SPLIT_SIZE = 512  # keys
MIN_ROWS = 32  # fewer are padded, so that one compiled kernel serves every num_rows up to this


@dataclass(frozen=True, slots=True)
class ProbeRequest:
    req_index: int  # its row of the block table
    query_start: int  # its first row of the queries
    num_rows: int  # the queries are those of its last num_rows tokens
    region_bounds: Sequence[int]  # ascending, from 0 to its sequence length


def compute_attention_mass_reference(
    queries: Tensor,  # [layer, row, head, head_size]
    keys: LayerCaches,  # each [block, kv_head, slot, head_size]
    block_table: Tensor,  # [request, block]
    probes: Sequence[ProbeRequest],
    scales: Tensor,  # [layer], positive, in fp32; with the scales of an fp8 cache multiplied in
    window: int = 0,
    softcap: float = 0,
) -> Tensor:
    """[probe, layer, head, 1 + region]: the entropy in nats, then each region's mass."""
    _, num_kv_heads, block_size, head_size = keys.base.shape
    out = scales.new_zeros(len(probes), len(keys.tensors), queries.size(2), max(len(p.region_bounds) for p in probes))
    for result, probe in zip(out, probes, strict=True):
        seq_len, num_rows, bounds = probe.region_bounds[-1], probe.num_rows, list(probe.region_bounds)
        blocks = block_table[probe.req_index, : -(-seq_len // block_size)]
        positions = torch.arange(seq_len, device=out.device)
        distance = positions[seq_len - num_rows :, None] - positions
        is_masked = (distance < 0) | (distance >= (window or seq_len))
        for layer, cache in enumerate(keys.tensors):
            k = cache[blocks].transpose(0, 1).flatten(1, 2)[:, :seq_len].float()  # [kv_head, key, head_size]
            q = queries[layer, probe.query_start :][:num_rows].transpose(0, 1).float()
            scores = (q.reshape(num_kv_heads, -1, head_size) @ k.mT).view(-1, num_rows, seq_len) * scales[layer]
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            p = scores.masked_fill(is_masked, -torch.inf).softmax(-1)
            result[layer, :, 0] = torch.special.entr(p).sum(-1).mean(-1)
            cumulative_mass = torch.nn.functional.pad(p.mean(1).double().cumsum(-1), (1, 0))
            result[layer, :, 1 : len(bounds)] = cumulative_mass[:, bounds].diff()
    return out


@triton.jit(do_not_specialize=["scales", "block_table", "first_layer", "block_table_stride"])
def attention_mass_split_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    layer_offsets: tl.tensor,
    scales: tl.tensor,
    block_table: tl.tensor,
    splits: tl.tensor,  # [split, 6]: key start, key end, req_index, query_start, num_rows, the first row's position
    partials: tl.tensor,  # [layer, split, lse|mean, head, ROWS]
    first_layer: tl.tensor,
    query_layer_stride: tl.tensor,
    block_table_stride: tl.tensor,
    QUERY_STRIDES: tl.constexpr,
    KEY_STRIDES: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    NUM_QUERIES_PER_KV: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    # A tile's rows are (head, query row) pairs of one KV head. Its other tiles, if any, find K in the L2 cache.
    num_tiles: tl.constexpr = (NUM_QUERIES_PER_KV * ROWS + BLOCK_M - 1) // BLOCK_M
    kv_head, layer = tl.program_id(0) // num_tiles, first_layer + tl.program_id(2).to(tl.int64)
    m, d = tl.program_id(0) % num_tiles * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)[None, :]
    head, row = kv_head * NUM_QUERIES_PER_KV + m // ROWS, m % ROWS

    splits += 6 * tl.program_id(1)
    start, end, position = tl.load(splits), tl.load(splits + 1), tl.load(splits + 5)
    start, end, position = start.to(tl.int32), end.to(tl.int32), position.to(tl.int32)
    block_table += tl.load(splits + 2) * block_table_stride
    queries += layer * query_layer_stride + tl.load(splits + 3) * QUERY_STRIDES[0]
    row_mask = (row < tl.load(splits + 4)) & (m < NUM_QUERIES_PER_KV * ROWS)
    offsets = (row * QUERY_STRIDES[0] + head * QUERY_STRIDES[1])[:, None] + d * QUERY_STRIDES[2]
    q = tl.load(queries + offsets, row_mask[:, None] & (d < HEAD_SIZE), 0.0)
    keys += tl.load(layer_offsets + layer) // ALIGNMENT * ALIGNMENT + kv_head.to(tl.int64) * KEY_STRIDES[1]
    scale = tl.load(scales + layer)

    state = init_softmax(BLOCK_M)
    for tile in range(start // BLOCK_N, tl.cdiv(end, BLOCK_N)):
        first = tile * BLOCK_N
        n = first + tl.arange(0, BLOCK_N)
        key_mask = (n >= start) & (n < end)
        slots = get_slot_offsets(block_table, tile, key_mask, KEY_STRIDES, BLOCK_SIZE, BLOCK_N)
        k = tl.load(keys + slots + d * KEY_STRIDES[3], key_mask[:, None] & (d < HEAD_SIZE), 0.0)
        scores = apply_softcap(tl.dot(q, convert_dtype(k, q.dtype).T, input_precision="ieee"), scale, SOFTCAP)
        # Masking adds a third to a tile's instructions, and most tiles are fully visible.
        if (WINDOW > 0) | (first < start) | (first + BLOCK_N > tl.minimum(end, position)):
            is_visible = (n >= start)[None, :] & (n[None, :] <= tl.minimum(position + row, end - 1)[:, None])
            if WINDOW > 0:
                is_visible &= n[None, :] > (position + row - WINDOW)[:, None]
            scores = tl.where(is_visible, scores, MASK_VALUE)
        state = update_online_softmax(state, scores, scores, scale)

    lse, mean = finalize_softmax(state)
    partials += (((layer - first_layer) * tl.num_programs(1) + tl.program_id(1)) * 2 * NUM_HEADS + head) * ROWS + row
    tl.store(partials, lse, row_mask)
    tl.store(partials + NUM_HEADS * ROWS, mean * scale, row_mask)


@triton.jit(do_not_specialize=["first_layer", "num_layers", "num_splits", "num_regions"])
def attention_mass_reduce_kernel(
    partials: tl.tensor,
    tables: tl.tensor,  # `splits`, then [probe, 2 + region]: num_rows, each region's first split, the last one's end
    out: tl.tensor,
    first_layer: tl.tensor,
    num_layers: tl.tensor,
    num_splits: tl.tensor,
    num_regions: tl.tensor,
    NUM_HEADS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    head, probe, layer = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    split_starts = tables + 6 * num_splits + probe * (num_regions + 2) + 1
    num_rows, n, row = tl.load(split_starts - 1), tl.arange(0, BLOCK_N), tl.arange(0, ROWS)
    row_mask = (row < num_rows)[:, None]
    stride: tl.constexpr = 2 * NUM_HEADS * ROWS
    partials += layer * num_splits * stride + head * ROWS + row[:, None]
    out += ((probe * num_layers + first_layer + layer) * NUM_HEADS + head) * (num_regions + 1)

    state, end_split = init_softmax(ROWS), tl.load(split_starts + num_regions)
    for first in range(tl.load(split_starts), end_split, BLOCK_N):
        split = (first + n.to(tl.int64))[None, :]
        pointers, mask = partials + split * stride, row_mask & (split < end_split)
        means = tl.load(pointers + NUM_HEADS * ROWS, mask, 0.0)
        state = update_online_softmax(state, tl.load(pointers, mask, MASK_VALUE), means, 1.0)
    lse, mean = finalize_softmax(state)
    lse = tl.where(row < num_rows, lse, 0.0)
    tl.store(out, tl.sum(lse - mean) / num_rows)

    for first in range(0, num_regions, BLOCK_N):
        region, region_mask = first + n, first + n < num_regions
        start, end = tl.load(split_starts + region, region_mask, 0), tl.load(split_starts + region + 1, region_mask, 0)
        mass = tl.zeros([ROWS, BLOCK_N], tl.float32)
        for step in range(tl.max(end - start)):
            split = (start + step)[None, :]
            mask = row_mask & (split < end[None, :])
            mass += tl.exp(tl.load(partials + split * stride, mask, MASK_VALUE) - lse[:, None])
        tl.store(out + 1 + region, tl.sum(mass, 0) / num_rows, region_mask)


def get_workspace_size(num_probes: int, num_regions: int, num_heads: int, num_rows: int) -> int:
    """The fp32 elements that `compute_attention_mass` needs for one layer. With more, a launch covers several."""
    return num_probes * (num_regions + MAX_SPLITS) * 2 * num_heads * max(triton.next_power_of_2(num_rows), MIN_ROWS)


def compute_attention_mass(
    queries: Tensor,
    keys: LayerCaches,
    block_table: Tensor,
    probes: Sequence[ProbeRequest],
    scales: Tensor,
    window: int = 0,
    softcap: float = 0,
    workspace: Tensor | None = None,
) -> Tensor:
    """As `compute_attention_mass_reference`."""
    (_, num_kv_heads, block_size, head_size), num_heads = keys.base.shape, queries.size(2)
    num_layers, num_regions = len(keys.tensors), max(len(probe.region_bounds) for probe in probes) - 1
    rows = max(triton.next_power_of_2(max(probe.num_rows for probe in probes)), MIN_ROWS)
    splits, split_starts = _build_tables(probes, num_regions, window)
    tables, num_splits = copy_to_device(splits + split_starts, queries.device), len(splits) // 6
    layer_size, block_table = num_splits * 2 * num_heads * rows, block_table.contiguous()
    partials = scales.new_empty(num_layers * layer_size) if workspace is None else workspace
    if not (layers_per_launch := partials.numel() // layer_size):
        raise ValueError(f"workspace must have at least {layer_size} elements; got {partials.numel()}")
    out = scales.new_empty(len(probes), num_layers, num_heads, 1 + num_regions)

    num_queries_per_kv, block_d = num_heads // num_kv_heads, max(triton.next_power_of_2(head_size), 32)
    row_bytes = block_d * queries.element_size()
    block_m = min(triton.next_power_of_2(num_queries_per_kv * rows), 128, (32 << 10) // row_bytes)
    block_n, num_stages = (64, 5) if row_bytes <= 256 else (32, 2)  # at most 80 KiB of shared memory
    with torch.cuda.device_of(queries):  # Triton launches on the thread's current device
        for first_layer in range(0, num_layers, layers_per_launch):
            count = min(layers_per_launch, num_layers - first_layer)
            attention_mass_split_kernel[num_kv_heads * -(-num_queries_per_kv * rows // block_m), num_splits, count](
                *(queries, keys.base, keys.offsets, scales, block_table, tables, partials, first_layer),
                *(queries.stride(0), block_table.stride(0), queries.stride()[1:], keys.base.stride(), keys.alignment),
                *(block_size, num_heads, num_queries_per_kv, head_size, window, softcap, rows),
                *(block_m, block_n, block_d),
                num_warps=8 if block_m == 128 else 4,
                num_stages=num_stages,
            )
            attention_mass_reduce_kernel[num_heads, len(probes), count](
                partials, tables, out, first_layer, num_layers, num_splits, num_regions, num_heads, rows, 32
            )
    return out


def _build_tables(probes: Sequence[ProbeRequest], num_regions: int, window: int) -> tuple[list[int], list[int]]:
    """The two kernels' tables, flattened. A probe's splits depend on that probe alone, not on its batch."""
    splits: list[int] = []
    split_starts: list[int] = []
    for probe in probes:
        seq_len, first_split = probe.region_bounds[-1], len(splits) // 6
        position = seq_len - probe.num_rows
        first_key = max(position - window + 1, 0) if window else 0
        split_size = -((first_key - seq_len) // (MAX_SPLITS * MIN_SPLIT_SIZE)) * MIN_SPLIT_SIZE
        edges = sorted({*range(first_key, seq_len, split_size), *(b for b in probe.region_bounds if b > first_key)})
        for start, end in pairwise(edges):
            splits += start, end, probe.req_index, probe.query_start, probe.num_rows, position
        starts = [first_split + bisect_left(edges, bound) for bound in probe.region_bounds]
        split_starts += probe.num_rows, *starts, *starts[-1:] * (num_regions + 1 - len(starts))
    return splits, split_starts

from itertools import accumulate

import numpy as np
import pytest
import torch

from ctx_engine.kernels import scattered_attention
from ctx_engine.kernels.scattered_attention import (
    RowSpan,
    ScatteredBatch,
    compute_scattered_attention,
    compute_scattered_attention_reference,
)
from ctx_engine.kernels.token_scores import compute_token_scores, compute_token_scores_reference

KERNELS = compute_scattered_attention, compute_token_scores
REFERENCES = compute_scattered_attention_reference, compute_token_scores_reference
# Each request's positions, and its holes if it is scored.
REQUESTS = [
    ([0], None),
    ([3, 64, 65, 127, 128, 200, *range(230, 270)], None),
    (range(150, 171), [*range(70, 135), 149]),
    (range(66, 68), []),
]
FIRST_ROW, SCALE, VALUE_SCALE = 3, 0.11, 0.5


def generate_inputs(
    device, num_heads, num_kv_heads, head_size, block_size, dtype, cache_dtype, axis_order, window=0, is_latent=False
):
    """Blocks are shuffled, and every slot that no row may read holds NaN."""
    row_size = head_size + 64 if is_latent else 2 * head_size
    counts = [-(-(positions[-1] + 1) // block_size) for positions, _ in REQUESTS]
    shape = sum(counts) + 1, num_kv_heads, block_size
    cache = torch.full([*(shape[axis] for axis in axis_order), row_size], torch.nan)
    cache = cache.permute(*(axis_order.index(axis) for axis in range(3)), 3)
    table = torch.nn.utils.rnn.pad_sequence((torch.randperm(sum(counts)) + 1).split(counts), batch_first=True)
    starts, spans, all_kv = list(accumulate((len(p) for p, _ in REQUESTS), initial=FIRST_ROW)), [], []
    for index, (positions, holes) in enumerate(REQUESTS):
        keys = torch.arange(positions[-1] + 1)
        kv = torch.randn(len(keys), num_kv_heads, row_size).to(cache_dtype).float()
        kv[holes or []] = torch.nan
        cache[table[index, keys // block_size], :, keys % block_size] = kv
        is_hole = None if holes is None else np.isin(np.arange(positions[0]), holes)
        spans.append(RowSpan(index, slice(*starts[index : index + 2]), len(keys), is_hole))
        all_kv.append(kv)
    positions = torch.tensor([*[0] * FIRST_ROW, *(p for positions, _ in REQUESTS for p in positions)], device=device)
    query = (2 * torch.randn(starts[-1], num_heads + 2, row_size if is_latent else head_size)).to(device, dtype)[
        :, :num_heads
    ]
    cache = cache.to(device, cache_dtype)
    return (
        query,
        cache,
        ScatteredBatch(
            spans, positions, table.to(device, torch.int32), cache, num_heads, dtype, window, head_size * is_latent
        ),
        all_kv,
    )


def compute_expected(query, batch, all_kv, dtype, sinks):
    """The definition, one row at a time."""
    output, scores = torch.zeros(*query.shape[:2], batch.head_size, dtype=torch.float64), []
    for span, kv in zip(batch.spans, all_kv, strict=True):
        totals = torch.zeros(len(kv), dtype=torch.float64)
        for row in range(span.rows.start, span.rows.stop):
            visible = [key for key in range(batch.positions[row] + 1) if not kv[key, 0, 0].isnan()]
            visible = [key for key in visible if not batch.window or batch.positions[row] - key < batch.window]
            rows = kv[visible].to(dtype).repeat_interleave(query.size(1) // kv.size(1), 1)
            keys, values = (rows, rows[..., :-64]) if batch.rotary_size else rows.chunk(2, -1)
            logits = torch.einsum("hd,khd->hk", query[row].cpu().to(dtype), keys) * SCALE
            sink_logits = torch.full([len(logits)], -torch.inf) if sinks is None else sinks.cpu()
            weights = torch.cat([logits, sink_logits.to(dtype)[:, None]], 1).softmax(-1)[:, :-1]
            output[row] = torch.einsum("hk,khd->hd", weights, values) * VALUE_SCALE
            totals[visible] += weights.double().sum(0)
        scores += [] if span.is_hole is None else [totals[: len(span.is_hole)]]
    return output, torch.cat(scores)


@pytest.mark.usefixtures("device_limits")
@pytest.mark.parametrize("functions", [KERNELS, REFERENCES], ids=["kernel", "reference"])
@pytest.mark.parametrize(
    "case",
    [
        (4, 2, 64, 64, torch.float32, torch.float32, (0, 1, 2)),
        (7, 1, 80, 16, torch.float16, torch.float16, (0, 2, 1)),
        (8, 2, 128, 128, torch.bfloat16, torch.bfloat16, (1, 0, 2)),
        (2, 2, 32, 24, torch.bfloat16, torch.float8_e4m3fn, (2, 1, 0)),
        (3, 1, 64, 32, torch.float16, torch.float8_e5m2, (0, 2, 1)),
        (4, 2, 64, 64, torch.float32, torch.float32, (0, 1, 2), 50),
        (6, 1, 64, 16, torch.bfloat16, torch.bfloat16, (0, 1, 2), 129),  # with sinks
        (3, 1, 128, 64, torch.float32, torch.float32, (0, 1, 2), 0, True),
        (2, 1, 512, 32, torch.bfloat16, torch.float8_e4m3fn, (0, 1, 2), 0, True),
    ],
    ids=str,
)
def test_results_are_as_accurate_as_pytorch_in_the_same_precision(device, monkeypatch, functions, case):
    if case[0] == 7:
        monkeypatch.setattr(scattered_attention, "MIN_LARGE_PAIRS", 0)
    query, cache, batch, all_kv = generate_inputs(device, *case)
    output = query.new_zeros(*query.shape[:2], batch.head_size)
    scores = torch.full([batch.key_offsets[-1]], torch.nan, device=device)
    sinks = torch.arange(0, 12, 2, device=device, dtype=query.dtype) if case[0] == 6 else None
    functions[0](query, cache, batch, output, SCALE, VALUE_SCALE, sinks)
    functions[1](query, cache, batch, scores, SCALE, sinks)
    expected, baseline = (
        compute_expected(query, batch, all_kv, dtype, sinks) for dtype in (torch.float64, query.dtype)
    )
    for actual, truth, rounded in zip((output, scores), expected, baseline, strict=True):
        # Twice, since the interpreter truncates to bf16 where a GPU rounds.
        assert (actual.cpu() - truth).abs().max() <= 2 * (rounded - truth).abs().max() + 2e-5
    assert not output[:FIRST_ROW].any()

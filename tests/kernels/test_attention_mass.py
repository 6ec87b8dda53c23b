from itertools import accumulate, pairwise, product

import pytest
import torch

from ctx_engine.kernels.attention_mass import (
    ProbeRequest,
    compute_attention_mass,
    compute_attention_mass_reference,
    get_workspace_size,
)
from ctx_engine.kernels.launch import LayerCaches

RAGGED_REQUESTS = [(5, [0, 1, 1, 2, 70, 70, 133]), (1, [0, 1]), (19, [0, 3, 40, 600, 610])]  # num_rows, region_bounds


def generate_inputs(
    device,
    requests,
    num_heads=4,
    num_kv_heads=2,
    head_size=64,
    block_size=16,
    dtype=torch.float32,
    cache_dtype=None,
    axis_order=(0, 1, 2),
):
    """Two layers with shuffled blocks, K beside V, and [block, kv_head, slot] in `axis_order` in memory."""
    block_counts = [-(-bounds[-1] // block_size) for _, bounds in requests]
    shape = (sum(block_counts) + 1, num_kv_heads, block_size)
    keys = [
        torch.randn(*(shape[axis] for axis in axis_order), 2 * head_size, device=device)
        .to(cache_dtype or dtype)
        .permute(*(axis_order.index(axis) for axis in range(3)), 3)[..., :head_size]
        for _ in range(2)
    ]
    block_ids = (torch.randperm(sum(block_counts), dtype=torch.int32) + 1).split(block_counts)
    block_table = torch.nn.utils.rnn.pad_sequence(block_ids[::-1], batch_first=True).to(device)
    starts = list(accumulate((num_rows for num_rows, _ in requests), initial=0))
    probes = [ProbeRequest(len(requests) - 1 - n, starts[n], *request) for n, request in enumerate(requests)]
    queries = (2 * torch.randn(2, starts[-1], num_heads, head_size + 8, device=device)).to(dtype)[..., :head_size]
    return queries, LayerCaches(keys), block_table, probes, torch.tensor([1.0, 0.7], device=device) / head_size**0.5


def compute_expected(queries, keys, block_table, probes, scales, window=0, softcap=0, dtype=torch.float64):
    """The definition, one row at a time."""
    num_columns = max(len(probe.region_bounds) for probe in probes)
    out = torch.zeros(len(probes), len(keys.tensors), queries.size(2), num_columns, dtype=torch.float64)
    for (n, probe), (layer, cache) in product(enumerate(probes), enumerate(keys.tensors)):
        k = torch.cat([cache[block].to(dtype) for block in block_table[probe.req_index].tolist()], 1)
        k, bounds = k.repeat_interleave(queries.size(2) // len(k), 0), probe.region_bounds
        for row in range(probe.num_rows):
            end = bounds[-1] - probe.num_rows + row + 1
            start = max(end - window, 0) if window else 0
            scores = (k[:, start:end] @ queries[layer, probe.query_start + row, :, :, None].to(dtype))[..., 0]
            scores = scores * scales[layer].item()
            p = (softcap * (scores / softcap).tanh() if softcap else scores).softmax(-1).double().cpu()
            masses = [p[:, max(a - start, 0) : max(b - start, 0)].sum(1) for a, b in pairwise(bounds)]
            out[n, layer, :, : len(bounds)] += torch.stack([torch.special.entr(p).sum(1), *masses], 1) / probe.num_rows
    return out


def assert_matches_definition(arguments, **options):
    expected = compute_expected(*arguments, **options)
    for function in (compute_attention_mass, compute_attention_mass_reference):
        torch.testing.assert_close(function(*arguments, **options).double().cpu(), expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ({}, {}),
        ({"num_heads": 9, "num_kv_heads": 3, "block_size": 64, "axis_order": (0, 2, 1)}, {"window": 50}),
        ({"num_heads": 2, "head_size": 80, "block_size": 24, "axis_order": (1, 0, 2)}, {"softcap": 3.0}),
        (
            {"num_heads": 7, "num_kv_heads": 1, "head_size": 256, "block_size": 1, "axis_order": (2, 1, 0)},
            {"window": 1},
        ),
        ({"dtype": torch.float16, "cache_dtype": torch.float8_e5m2}, {}),
    ],
)
def test_kernel_and_reference_match_the_definition(device, layout, options):
    assert_matches_definition(generate_inputs(device, RAGGED_REQUESTS, **layout), **options)


@pytest.mark.usefixtures("device_limits")
def test_e4m3_keys_match_the_definition(device):
    layout = {"head_size": 128, "dtype": torch.float16, "cache_dtype": torch.float8_e4m3fn}
    assert_matches_definition(generate_inputs(device, RAGGED_REQUESTS, **layout), window=300, softcap=30.0)


def test_rows_for_which_many_splits_are_masked(device):
    arguments = generate_inputs(device, [(40, [0, *range(60, 101)])], num_heads=1, num_kv_heads=1)
    assert_matches_definition(arguments, window=2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_low_precision_is_no_worse_than_pytorch(device, dtype):
    arguments = generate_inputs(device, RAGGED_REQUESTS, dtype=dtype)
    expected = compute_expected(*arguments)
    error = (compute_attention_mass(*arguments).cpu() - expected).abs().max()
    assert error <= (compute_expected(*arguments, dtype=dtype) - expected).abs().max()


def test_bits_are_independent_of_run_batch_and_workspace(device):
    queries, keys, block_table, probes, scales = generate_inputs(device, [(19, [0, 1, 40, 700]), (20, [0, 9, 30, 90])])
    expected = compute_attention_mass(queries, keys, block_table, probes, scales)
    assert torch.equal(compute_attention_mass(queries, keys, block_table, probes[1:], scales), expected[1:])
    workspace = torch.full((7 * 2 * 4 * 32,), torch.nan, device=device)  # the seven splits of one layer
    assert torch.equal(
        compute_attention_mass(queries, keys, block_table, probes, scales, workspace=workspace), expected
    )
    with pytest.raises(ValueError, match="at least 1792 elements; got 1791"):
        compute_attention_mass(queries, keys, block_table, probes, scales, workspace=workspace[1:])


def test_128k_tokens_and_many_regions_fit_the_workspace(device):
    bounds = [0, *range(1, 81, 2), 100_000, 131_072]
    queries, keys, block_table, probes, scales = generate_inputs(device, [(3, bounds)], 1, 1, block_size=256)
    arguments = queries[:1], LayerCaches(keys.tensors[:1]), block_table, probes, scales
    workspace = torch.empty(get_workspace_size(1, len(bounds) - 1, 1, 3), device=device)
    actual = compute_attention_mass(*arguments, workspace=workspace)
    torch.testing.assert_close(actual.double().cpu(), compute_expected(*arguments), atol=2e-5, rtol=1e-5)

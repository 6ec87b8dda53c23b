import pytest
import torch

from ctx_engine.kernels.launch import LayerCaches
from ctx_engine.kernels.splice import splice_kv, splice_kv_reference


def apply_rope(keys, positions, frequencies, is_neox_style):
    """By complex multiplication. `keys` is [token, head, K|V]."""
    num_pairs = len(frequencies)
    pairs = keys[..., : 2 * num_pairs].double()
    pairs = pairs.unflatten(-1, (2, num_pairs)).mT if is_neox_style else pairs.unflatten(-1, (num_pairs, 2))
    rotations = (1j * positions[:, None, None] * frequencies).exp()
    rotated = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * rotations)
    return torch.cat([(rotated.mT if is_neox_style else rotated).flatten(-2), keys[..., 2 * num_pairs :]], -1)


@pytest.mark.usefixtures("device_limits")
@pytest.mark.parametrize("function", [splice_kv, splice_kv_reference])
@pytest.mark.parametrize(
    ("head_size", "num_pairs", "is_neox_style", "dtype", "tolerance"),
    [
        (64, 32, True, torch.float32, 1e-5),
        (80, 10, False, torch.float32, 1e-5),
        (128, 64, True, torch.bfloat16, 0.05),
        (96, 24, True, torch.float16, 0.005),
        (64, 32, False, torch.float8_e4m3fn, 0.45),
    ],
)
def test_copied_kv_equals_kv_computed_at_the_new_position(
    device, function, head_size, num_pairs, is_neox_style, dtype, tolerance
):
    num_tokens, block_size, frequencies = 45, 24, 1e4 ** -torch.linspace(0, 1, num_pairs, dtype=torch.float64)
    src, dst = torch.randperm(5 * block_size)[: 2 * num_tokens].view(2, num_tokens)
    positions, deltas = torch.randint(100, (num_tokens,)), torch.randint(-4999, 5000, (num_tokens,))
    deltas[:3] = 0
    unrotated = torch.randn(2, num_tokens, 3, 2 * head_size)
    caches = [torch.randn(5, block_size, 3, 2 * head_size).to(dtype).transpose(1, 2) for _ in unrotated]
    for cache, kv in zip(caches, unrotated, strict=True):
        cache[src // block_size, :, src % block_size] = apply_rope(kv, positions, frequencies, is_neox_style).to(dtype)
    angles = torch.arange(5000)[:, None] * frequencies
    cos_sin_cache = torch.cat([angles.cos(), angles.sin()], 1).float().to(device)
    results = LayerCaches([cache.to(device, copy=True) for cache in caches])
    function(results, torch.stack([src, dst, deltas]).to(device), cos_sin_cache, is_neox_style)
    for cache, result, kv in zip(caches, results.tensors, unrotated, strict=True):
        before, after = (x.cpu().double().transpose(1, 2).flatten(0, 1) for x in (cache, result))
        assert (after[dst] - apply_rope(kv, positions + deltas, frequencies, is_neox_style)).abs().max() < tolerance
        assert torch.equal(after[dst, :, 2 * num_pairs :], before[src, :, 2 * num_pairs :])
        assert torch.equal(after[dst[:3]], before[src[:3]])
        after[dst] = before[dst]
        assert torch.equal(after, before)


@pytest.mark.parametrize("function", [splice_kv, splice_kv_reference])
def test_a_latent_cache_rotates_only_its_last_dimensions(device, function):
    frequencies, deltas = 1e4 ** -torch.linspace(0, 1, 32, dtype=torch.float64), torch.arange(-8, 8) * 11
    cache, angles = torch.randn(2, 1, 16, 576), torch.arange(100)[:, None] * frequencies
    moves, caches = torch.stack([torch.arange(16), torch.arange(16, 32), deltas]), LayerCaches([cache.to(device)])
    function(caches, moves.to(device), torch.cat([angles.cos(), angles.sin()], 1).float().to(device), False, 512)
    source, copy = caches.tensors[0].cpu().transpose(1, 2)
    assert torch.equal(copy[..., :512], source[..., :512])
    assert (copy[..., 512:] - apply_rope(source[..., 512:], deltas, frequencies, False)).abs().max() < 1e-5

import pytest
import torch
import triton
import triton.language as tl

from ctx_engine.kernels.fp8 import convert_dtype

ALL_BITS = torch.arange(256, dtype=torch.uint8)
FINITE_VALUES = ALL_BITS[ALL_BITS % 128 != 127].view(torch.float8_e4m3fn)


@triton.jit
def convert_kernel(source, out, size, BLOCK_N: tl.constexpr):
    n = tl.arange(0, BLOCK_N)
    tl.store(out + n, convert_dtype(tl.load(source + n, n < size), out.dtype.element_ty), n < size)


def convert_tensor(source, dtype, device):
    out = torch.empty(len(source), dtype=dtype, device=device)
    convert_kernel[(1,)](source.to(device), out, len(source), triton.next_power_of_2(len(source)))
    return out.cpu()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_every_finite_value_decodes_exactly(device, dtype):
    assert torch.equal(convert_tensor(FINITE_VALUES.view(torch.uint8), dtype, device), FINITE_VALUES.to(dtype))


def test_encoding_rounds_to_nearest_even_and_saturates(device):
    exact = FINITE_VALUES.float().sort().values
    ties = (exact[1:] + exact[:-1]) / 2
    extremes = torch.tensor([1e-40, -1e-20, 449, 464, -480, 1e30])
    values = torch.cat([exact, ties, ties * (1 + 1e-6), ties * (1 - 1e-6), extremes, torch.randn(1000)])
    expected = values.clamp(-448, 448).to(torch.float8_e4m3fn).view(torch.uint8)
    assert torch.equal(convert_tensor(values, torch.uint8, device), expected)

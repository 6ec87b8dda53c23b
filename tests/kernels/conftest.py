import pytest
import torch
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder

from ctx_engine.kernels import launch, surprisal


@pytest.fixture
def device():
    """Without a GPU, kernels run in Triton's interpreter."""
    torch.manual_seed(0)
    return "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(params=[launch.DeviceLimits(80, 163 << 10), launch.DeviceLimits(90, 227 << 10)], ids=["A100", "H100"])
def device_limits(request, monkeypatch, device):
    """Makes launchers choose an A100's code (software fp8, pointers), then an H100's (native fp8, descriptors)."""
    limits = request.param
    if device == "cuda":
        limits = launch.DeviceLimits(*map(min, limits, launch.get_device_limits(torch.device(device))))
    for module in (launch, surprisal):
        monkeypatch.setattr(module, "get_device_limits", lambda _: limits)


@pytest.fixture(autouse=True)
def patch_interpreter_arithmetic(monkeypatch):
    """The interpreter would multiply bf16's bits as integers, and loses the carry when it rounds to fp8."""
    create_dot, create_fp_to_fp = InterpreterBuilder.create_dot, InterpreterBuilder.create_fp_to_fp

    def create_fp32_dot(builder, *arguments):
        if arguments[0].dtype == tl.float16:  # on some CPUs, BLAS rounds a row in fp32 according to its index
            a, b, accumulator = (x.data.astype("float64") for x in arguments[:3])
            return type(arguments[2])((a @ b + accumulator).astype(arguments[2].data.dtype), arguments[2].dtype.scalar)
        a, b = (builder.cast_impl(x, tl.float32) if x.dtype == tl.bfloat16 else x for x in arguments[:2])
        return create_dot(builder, a, b, *arguments[2:])

    def convert_with_torch(builder, source, dtype, rounding_mode):
        if dtype.scalar != tl.float8e4nv:
            return create_fp_to_fp(builder, source, dtype, rounding_mode)
        return type(source)(torch.tensor(source.data).to(torch.float8_e4m3fn).view(torch.uint8).numpy(), dtype.scalar)

    monkeypatch.setattr(InterpreterBuilder, "create_dot", create_fp32_dot)
    monkeypatch.setattr(InterpreterBuilder, "create_fp_to_fp", convert_with_torch)

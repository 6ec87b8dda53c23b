"""Conversions from and to fp8 e4m3 in software, for GPUs before sm_89."""

import triton
import triton.language as tl


@triton.jit
def convert_dtype(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`x.to(DTYPE)` for finite `x`, where uint8 holds the bits of e4m3. Rounds to nearest even and saturates."""
    if x.dtype == tl.uint8:
        # As fp16, these bits have an exponent bias that is 8 too high, also for subnormals.
        bits = x.to(tl.uint16)
        x = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).to(tl.float16, bitcast=True).to(tl.float32) * 256
    elif tl.uint8 == DTYPE:
        # Adding 2^20 times the leading power of two rounds to 3 mantissa bits, and leaves them in the lowest bits.
        magnitude = tl.minimum(tl.abs(x), 448.0)
        exponent = tl.maximum(magnitude.to(tl.int32, bitcast=True) >> 23, 121)  # biased; subnormals start at 2^-6
        rounded = magnitude + ((exponent + 20) << 23).to(tl.float32, bitcast=True)
        sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
        x = sign | ((exponent - 121) << 3) + (rounded.to(tl.int32, bitcast=True) & 0x1F)
    return x.to(DTYPE)

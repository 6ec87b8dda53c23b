"""What launchers share: device limits, small tables on the device, and one base pointer for many layers."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor


class DeviceLimits(NamedTuple):
    capability: int  # 90 for sm_90
    shared_memory_bytes: int  # for one program


# An A100's, which selects the software fp8 conversion: Triton's interpreter rounds to fp8 incorrectly.
INTERPRETER_LIMITS = DeviceLimits(80, 163 << 10)


def get_device_limits(device: torch.device) -> DeviceLimits:
    if device.type != "cuda":
        return INTERPRETER_LIMITS
    properties = torch.cuda.get_device_properties(device)
    return DeviceLimits(10 * properties.major + properties.minor, properties.shared_memory_per_block_optin)


def view_as_supported_dtype(cache: Tensor) -> Tensor:
    """Triton lacks e4m3 before sm_89, where `convert_dtype` emulates it on bytes."""
    is_emulated = cache.dtype == torch.float8_e4m3fn and get_device_limits(cache.device).capability < 89
    return cache.view(torch.uint8) if is_emulated else cache


def copy_to_device(values: ArrayLike, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Copies `values` from pinned memory. A pageable copy would wait for the running forward pass."""
    host = torch.as_tensor(values, dtype=dtype, device="cpu")
    return host.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else host


class LayerCaches:
    """Per-layer tensors that one launch addresses as `base` plus `offsets[layer]` elements."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        layouts = {f"dtype={x.dtype} device={x.device} strides={x.stride()} shape[1:]={x.shape[1:]}" for x in tensors}
        if len(layouts) != 1:
            raise ValueError(f"tensors must have one layout in all layers; got {sorted(layouts)}")
        self.tensors, self.base = tuple(tensors), view_as_supported_dtype(tensors[0])
        offsets = [(x.data_ptr() - self.base.data_ptr()) // x.element_size() for x in tensors]
        self.offsets = copy_to_device(offsets, self.base.device)
        self.alignment = math.gcd(16, *offsets)  # lets the compiler vectorize loads

"""Where the kernels run, and how long a launch takes."""

import os
import time
from collections.abc import Callable

import torch


def is_interpreted() -> bool:
    """Whether the GPU code path runs on the CPU, in Triton's interpreter. vLLM requires both variables for that."""
    return (os.environ.get("TRITON_INTERPRET"), os.environ.get("CUDA_VISIBLE_DEVICES")) == ("1", "")


def uses_triton(device: torch.device) -> bool:
    """Otherwise each kernel's PyTorch reference runs."""
    return device.type != "cpu" or is_interpreted()


def measure_milliseconds(launch: Callable[[], object], device: torch.device) -> float:
    """Returns the fastest of several launches on a GPU, host time included, or of one in the interpreter."""
    times = []
    for _ in range(1 if device.type == "cpu" else 5):
        start = time.perf_counter()
        launch()
        torch.get_device_module(device).synchronize(device)
        times.append(1000 * (time.perf_counter() - start))
    return round(min(times), 3)

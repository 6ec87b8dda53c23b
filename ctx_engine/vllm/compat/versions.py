"""Which release of vLLM this is. Only this package may branch on it."""

import vllm

from ctx_engine.request.errors import logger

OLDEST, NEWEST = (0, 31), (0, 36)
VERSION = tuple(int(part) for part in vllm.__version__.split(".")[:2] if part.isdecimal())


def check_version() -> None:
    supported = "vLLM {}.{} to {}.{}".format(*OLDEST, *NEWEST)
    if VERSION < OLDEST:
        raise RuntimeError(f"ctx-engine supports {supported}; got {vllm.__version__}")
    if VERSION > NEWEST:
        logger.warning(
            "ctx-engine is tested with %s, not %s. It starts only if its hooks exist and its self-tests pass. "
            "Run `ctx-engine check` before serving",
            supported,
            vllm.__version__,
        )


def require_cpu_runner() -> None:
    """Earlier releases have only the GPU's model runner, whose kernels are Triton's."""
    if VERSION < (0, 34):
        raise ValueError(
            f"Without a GPU, vLLM {vllm.__version__} runs only in Triton's interpreter. "
            "Set TRITON_INTERPRET=1 and CUDA_VISIBLE_DEVICES='', or install vLLM 0.34 or later"
        )

"""vLLM's entry points into ctx-engine. Both are inert until an environment variable enables them."""

import os

ENABLE_VARIABLE = "CTX_ENGINE"
CPU_VARIABLE = "CTX_ENGINE_CPU"


def is_enabled(variable: str = ENABLE_VARIABLE) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "yes", "on")


def enable_in_environment() -> None:
    """Sets the environment of this process and its children."""
    os.environ[ENABLE_VARIABLE] = "1"
    if (allowed := os.environ.get("VLLM_PLUGINS")) is not None and "ctx_engine" not in allowed.split(","):
        os.environ["VLLM_PLUGINS"] = f"{allowed},ctx_engine".lstrip(",")


def enable() -> None:
    """Enables ctx-engine for each `LLM` created from now on. Without a GPU, call it before importing vLLM."""
    enable_in_environment()
    register_plugin()


def register_plugin() -> None:
    """The general plugin, which vLLM calls once in each of its processes."""
    if is_enabled():
        from ctx_engine.vllm.plugin import install_plugin

        install_plugin()
    elif os.environ.get("VLLM_USE_RUST_FRONTEND", "").strip().lower() == "auto":
        from ctx_engine.vllm.compat.patching import allow_rust_frontend

        allow_rust_frontend()


def select_platform() -> str | None:
    """The platform plugin: ours only where vLLM finds neither an accelerator nor a native CPU build."""
    if not (is_enabled() or is_enabled(CPU_VARIABLE)):
        return None
    from vllm.platforms import builtin_platform_plugins

    for detect in builtin_platform_plugins.values():
        try:
            if detect():
                return None
        except Exception:  # noqa: BLE001 - vLLM too reads any failed detection as "not this platform"
            continue
    return "ctx_engine.vllm.cpu.platform.PortableCpuPlatform"

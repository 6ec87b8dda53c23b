"""Which engine configurations each feature supports, and where the order is bound."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from ctx_engine.request.options import Feature, Order
from ctx_engine.vllm.compat.worker import uses_supported_runner
from ctx_engine.vllm.connectors import find_unknown_connector, list_connectors

if TYPE_CHECKING:
    from vllm.config import VllmConfig

# By `async_scheduling`.
SCHEDULERS = {
    False: "ctx_engine.vllm.engine.scheduler.Scheduler",
    True: "ctx_engine.vllm.engine.scheduler.AsyncScheduler",
}
WORKER_EXTENSION = "ctx_engine.vllm.worker.adapter.WorkerExtension"

DRAFT_FREE_METHODS = ("ngram", "ngram_gpu", "suffix")  # of speculation; a draft model has KV that we do not splice


def raise_if_unsupported(feature: Feature, conditions: Mapping[str, object]) -> None:
    """Fails the startup, naming each condition that is true."""
    if names := [name for name, is_present in conditions.items() if is_present]:
        raise ValueError(
            f"ctx-engine's `{feature}` does not work with {' or '.join(names)}. Remove it from CTX_ENGINE_ALLOW"
        )


def validate_probe_config(config: "VllmConfig") -> None:
    conditions = {"MLA": config.model_config.use_mla, "a KV connector": list_connectors(config)}
    raise_if_unsupported("probe", _get_worker_conditions(config) | conditions)


def validate_splice_config(config: "VllmConfig") -> None:
    """What only the loaded model shows is checked in the worker."""
    model, method = config.model_config, config.speculative_config and config.speculative_config.method
    rope_type = (getattr(model.hf_text_config, "rope_parameters", None) or {}).get("rope_type")
    conditions = {
        "recurrent (hybrid or state-space) layers": model.is_hybrid or model.is_attention_free,
        f"length-dependent rotary scaling ({rope_type})": rope_type in ("dynamic", "longrope"),
        "multi-dimensional rotary positions": model.uses_mrope,
        f"speculation by a draft model ({method})": method and method not in DRAFT_FREE_METHODS,
        "LoRA on latent attention": model.use_mla and config.lora_config,
        "`fuse_rope_kvcache`": config.compilation_config.pass_config.fuse_rope_kvcache,
        "`fuse_attn_quant`": config.compilation_config.pass_config.fuse_attn_quant,
        "prefix caching off": not config.cache_config.enable_prefix_caching,
    }
    raise_if_unsupported("anywhere", _get_worker_conditions(config) | conditions)


def _get_worker_conditions(config: "VllmConfig") -> dict[str, object]:
    """The conditions under which our scheduler and our worker extension would not see whole requests."""
    parallel = config.parallel_config
    return {
        "another scheduler": config.scheduler_config.scheduler_cls not in (None, *SCHEDULERS.values()),
        "another worker extension": (parallel.worker_extension_cls or None) not in (None, WORKER_EXTENSION),
        "vLLM's V1 model runner": not uses_supported_runner(config),
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
        "micro-batching": parallel.use_ubatching,
    }


def find_early_binding_reason(config: "VllmConfig") -> str | None:
    """Returns why this engine cannot bind orders at admission."""
    if name := find_unknown_connector(config):
        return f"the KV connector {name} is unknown to it"
    if not (config.cache_config.enable_prefix_caching or list_connectors(config)):
        return "prefix caching is off"
    if config.scheduler_config.scheduler_cls not in (None, *SCHEDULERS.values()):
        return "the engine has its own scheduler"
    return None


def uses_our_scheduler(config: "VllmConfig") -> bool:
    return config.scheduler_config.scheduler_cls in SCHEDULERS.values()


def get_fallback_order(config: "VllmConfig") -> Order:
    """Returns what `cache` means if the order is fixed before admission. Without a cache, moving gains nothing."""
    has_cache = config.cache_config.enable_prefix_caching or list_connectors(config)
    return "stable" if has_cache and not find_unknown_connector(config) else "as-sent"

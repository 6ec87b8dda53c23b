"""Enables ctx-engine for every engine that this process configures."""

import functools
import os
import uuid
from typing import TYPE_CHECKING

import vllm

from ctx_engine.request.errors import logger
from ctx_engine.reuse.registry import get_allowed_features, load_server_settings
from ctx_engine.vllm import config as engine_config
from ctx_engine.vllm import connectors, scorer_memory
from ctx_engine.vllm.compat.names import check_private_names
from ctx_engine.vllm.compat.patching import Original, Untyped, patch_method
from ctx_engine.vllm.compat.versions import check_version
from ctx_engine.vllm.compat.worker import patch_extension_hook

if TYPE_CHECKING:
    from vllm.config import VllmConfig
    from vllm.engine.arg_utils import EngineArgs

RAY_PREFIXES_VARIABLE = "VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY"
WORKER_FEATURES = {"probe": engine_config.validate_probe_config, "anywhere": engine_config.validate_splice_config}


@functools.cache
def install_plugin() -> None:
    check_version()
    check_private_names("plugin")
    from vllm.engine.arg_utils import EngineArgs

    from ctx_engine.vllm.api.routes import patch_request_types

    patch_request_types()  # this cannot wait for the engine's configuration: run-batch validates its file first
    patch_method(EngineArgs, "create_engine_config", _create_engine_config)
    scorer_memory.patch_memory_reservation()
    patch_extension_hook()
    if "CTX_ENGINE" not in (prefixes := os.environ.get(RAY_PREFIXES_VARIABLE, "")).split(","):
        os.environ[RAY_PREFIXES_VARIABLE] = f"{prefixes},CTX_ENGINE".lstrip(",")


def _create_engine_config(
    original: Original, engine_args: "EngineArgs", *args: Untyped, **kwargs: Untyped
) -> "VllmConfig":
    from vllm.engine.arg_utils import AsyncEngineArgs

    from ctx_engine.vllm.api import frontend, outputs

    settings = load_server_settings()
    if vllm.envs.VLLM_USE_RUST_FRONTEND:
        raise RuntimeError("ctx-engine requires vLLM's Python front end; unset VLLM_USE_RUST_FRONTEND")
    config, allowed = original(engine_args, *args, **kwargs), get_allowed_features(settings)
    if settings.detect_documents and config.model_config.skip_tokenizer_init:
        raise ValueError("CTX_ENGINE_DETECT_DOCUMENTS requires a tokenizer; remove --skip-tokenizer-init")
    if "anywhere" in allowed and not connectors.allows_splicing(config):
        allowed -= {"anywhere"}
        logger.warning(
            "ctx-engine cannot keep approximate blocks from %s as configured, so every request is exact",
            " and ".join(connectors.list_connectors(config)),
        )
    if connectors.has_tier_access(config):
        check_private_names("offloading")
    for validate_config in (validators := [WORKER_FEATURES[name] for name in sorted(allowed & WORKER_FEATURES.keys())]):
        validate_config(config)
        config.parallel_config.worker_extension_cls = engine_config.WORKER_EXTENSION
    if "anywhere" in allowed:  # a recomputed token reads its window, and a stored document is copied whole
        config.scheduler_config.disable_hybrid_kv_cache_manager = True
        if window := config.model_config.get_sliding_window():
            logger.warning(
                "ctx-engine: `anywhere` keeps KV outside the window of %d tokens, so fewer requests fit", window
            )
    if (reason := engine_config.find_early_binding_reason(config)) is None or validators:
        check_private_names("engine")
        config.scheduler_config.scheduler_cls = engine_config.SCHEDULERS[bool(config.scheduler_config.async_scheduling)]
    if reason is None:
        logger.info("ctx-engine is on, with the default order `%s`", settings.order)
    else:
        order = engine_config.get_fallback_order(config)
        logger.warning("ctx-engine is on, but %s, so `cache` order means `%s`", reason, order)
    if settings.detect_documents:
        logger.warning(
            "ctx-engine detects documents. Requests can probe one another's text unless `cache_salt` differs"
        )
    if "probe" in allowed and frontend.find_calibration(settings, config) is None:
        logger.warning("ctx-engine: this model is uncalibrated, so probes give no `relevance`. See `calibrate`")
    scorer_memory.plan_reservation(settings, config)
    outputs.patch_output_processor()
    if isinstance(engine_args, AsyncEngineArgs):  # a server or run-batch; the offline LLM needs no HTTP stack
        check_private_names("server")
        from ctx_engine.vllm.api import chat_handler, data_parallel, messages_handler, responses_handler

        os.environ.setdefault("CTX_ENGINE_REPLICA", uuid.uuid4().hex[:12])  # which further API servers inherit
        chat_handler.patch_chat_handler()
        messages_handler.patch_messages_handler()  # after the chat handler, which it inherits from
        responses_handler.patch_responses_handler()
        data_parallel.patch_load_balancer()
    return config

"""Every name of vLLM's that we patch, override or read and that is not public API, checked at startup."""

import inspect
import pkgutil
import re
from typing import Literal

import vllm

from ctx_engine.vllm.compat.versions import VERSION

type Component = Literal["plugin", "server", "engine", "offloading", "worker"]  # each process checks its own

# For each component, "module:owner" maps to its names. A name with a leading dot is an instance
# attribute, which does not exist before construction, so it must occur in the source of the owner's module.
# A name that ends in >=N or <N is used with those releases 0.N alone.
PRIVATE_NAMES: dict[Component, dict[str, str]] = {
    "plugin": {
        "vllm.engine.arg_utils:EngineArgs": "create_engine_config",
        "vllm.config.parallel:ParallelConfig": "_api_process_count _api_process_rank get_local_gpu_index>=33",
        "vllm.multimodal.gpu_ipc_memory": "reserve_mm_ipc_gpu_memory",
        "vllm.entrypoints.launchers.frontend_selection": "_FRONTEND_NEUTRAL_GENERAL_PLUGINS>=36",
        "vllm.v1.engine.output_processor:RequestState": (
            "observe_prefill>=35 _new_request_output .prompt_token_ids .prompt_len .parent_req"
        ),
        "vllm.v1.engine.output_processor:OutputProcessor": "_update_stats_from_output<35",
        "vllm.v1.worker.worker_base:WorkerWrapperBase": "init_device<33",
        "vllm.platforms.interface:Platform": "._enum",
        "vllm.entrypoints.llm:LLM": "_params_to_seq _lora_request_to_seq _preprocess_chat _render_and_run_requests",
    },
    "server": {
        "vllm.entrypoints.openai.chat_completion.serving:OpenAIServingChat": (
            "create_chat_completion chat_completion_full_generator chat_completion_stream_generator_raw>=33"
        ),
        "vllm.entrypoints.openai.chat_completion.protocol:ChatCompletionRequest": "to_sampling_params",
        "vllm.entrypoints.openai.completion.protocol:CompletionRequest": "to_sampling_params",
        "vllm.entrypoints.openai.responses.protocol:ResponsesRequest": "to_sampling_params",
        "vllm.entrypoints.openai.responses.serving:OpenAIServingResponses": (
            "_create_responses responses_full_generator responses_stream_generator .msg_store"
        ),
        "vllm.entrypoints.openai.responses.context:ConversationContext": "append_output",
        "vllm.entrypoints.openai.responses.utils": "_construct_message_from_response_item",
        "vllm.entrypoints.anthropic.serving:AnthropicServingMessages": (
            "to_chat_completion_request create_messages count_tokens messages_full_converter "
            "chat_completion_stream_generator message_stream_converter<33"
        ),
        "vllm.entrypoints.serve.tokenize.serving:ServingTokenization": "create_tokenize",
        "vllm.renderers.online_renderer:OnlineRenderer": "render_chat render_responses preprocess_chat",
        "vllm.v1.engine.core_client:DPLBAsyncMPClient": "get_core_engine_for_request .engine_inflight .lb_engines",
    },
    "engine": {
        "vllm.v1.core.sched.scheduler:Scheduler": (
            "add_request schedule update_from_output _free_request _get_local_prefix_cache_hit _next_waiting_queue>=34 "
            "_handle_blocked_waiting_request _refresh_queued_workload>=35 _clip_prefill_chunk_end>=36 "
            "_reserve_prefill_lookahead<36 _mamba_block_aligned_split .num_hash_lookahead_tokens>=33 .hash_block_size"
        ),
        "vllm.v1.request:Request": (
            "update_block_hashes ._all_token_ids .block_hashes .prefill_stats .prefix_cache_hit_limit>=34"
        ),
        "vllm.distributed.kv_transfer.kv_connector.v1.base:KVConnectorBase_V1": (
            "on_new_request get_num_new_matched_tokens"
        ),
        "vllm.v1.core.sched.request_queue:RequestQueue": "peek_request<34",
        "vllm.v1.core.kv_cache_manager:KVCacheManager": "allocate_slots create_kv_cache_blocks .watermark_blocks",
        "vllm.v1.core.kv_cache_coordinator:KVCacheCoordinator": "cache_blocks .single_type_managers .attention_groups",
        "vllm.v1.core.block_pool:BlockPool": "get_new_blocks _insert_block_hash .cached_block_hash_to_block",
        "vllm.v1.core.kv_cache_utils:FreeKVCacheBlockQueue": "remove prepend_n .fake_free_list_head",
    },
    "offloading": {
        "vllm.distributed.kv_transfer.kv_connector.v1.offloading.scheduler": "._req_status",
        "vllm.distributed.kv_transfer.kv_connector.v1.offloading.state:RequestOffloadState": "max_offload_tokens",
        "vllm.v1.kv_offload.cpu.manager:CPUOffloadingManager": "lookup ._num_chunks ._policy",
        "vllm.v1.kv_offload.cpu.policies.lru:LRUCachePolicy": "evict _iter_evictable _update_recency ._evictable",
    },
    "worker": {
        "vllm.v1.worker.gpu_worker:Worker": "load_model compile_or_warm_up_model extend_kv_cache>=34",
        "vllm.v1.worker.gpu.model_runner:GPUModelRunner": (
            "execute_model prepare_attn sample_tokens gather_batch_req_state _dummy_run "
            ".attn_groups .model_state .req_states"
        ),
        "vllm.v1.worker.gpu.model_runner": "sort_batch_req_ids",
        "vllm.v1.worker.gpu.kv_connector:KVConnector": "pre_forward",
        "vllm.v1.worker.gpu.states:RequestState": ".all_token_ids",
        "vllm.v1.worker.gpu.block_table:BlockTables": ".input_block_tables",
        "vllm.v1.worker.gpu.cudagraph_utils:ModelCudaGraphManager": "dispatch",
        "vllm.v1.worker.utils:AttentionGroup": "map_to_kernel_block_table>=32 .kernel_block_stride>=32",
        "vllm.v1.outputs:AsyncModelRunnerOutput": "get_output",
        "vllm.v1.attention.backend:AttentionImpl": "forward get_impl_variants",
        "vllm.model_executor.layers.attention.attention:Attention": (
            "._k_scale ._v_scale ._q_scale .query_quant get_kv_cache_config>=35"
        ),
        "vllm.model_executor.layers.attention.mla_attention:MLAAttention": "forward_impl _v_up_proj .W_UK_T",
        "vllm.model_executor.layers.rotary_embedding.base:RotaryEmbedding": "_compute_cos_sin_cache",
    },
}


def check_private_names(component: Component) -> None:
    """Fails the startup with every name that is missing."""
    entries = [
        (owner, name)
        for owner, names in PRIVATE_NAMES[component].items()
        for name, operator, minor in re.findall(r"([.\w]+)(>=|<|)(\d*)", names)
        if not operator or (operator == "<") == ((0, int(minor)) > VERSION)
    ]
    if missing := [f"{owner}.{name.lstrip('.')}" for owner, name in entries if not _has_name(owner, name)]:
        raise RuntimeError(f"ctx-engine requires {', '.join(missing)}, which vLLM {vllm.__version__} lacks")


def _has_name(owner_path: str, name: str) -> bool:
    try:
        owner = pkgutil.resolve_name(owner_path)
    except (ImportError, AttributeError):
        return False
    if name.startswith("."):
        return bool(re.search(rf"\b{name[1:]}\b", inspect.getsource(inspect.getmodule(owner) or owner)))
    return hasattr(owner, name)

"""Reads our fields of vLLM's requests, in the API process and in the engine."""

import hashlib
from typing import TYPE_CHECKING

from ctx_engine.protocol import MESSAGE_KEY, PromptMetadata, decode_message

if TYPE_CHECKING:
    from vllm.v1.engine import EngineCoreRequest
    from vllm.v1.request import Request


def get_prompt_metadata(request: "Request | EngineCoreRequest") -> PromptMetadata | None:
    extra_args = request.sampling_params and request.sampling_params.extra_args
    return decode_message(PromptMetadata, extra_args.get(MESSAGE_KEY)) if extra_args else None


def compute_scope(request: "Request | EngineCoreRequest") -> bytes:
    """Requests share state only within one cache salt and one LoRA."""
    lora = request.lora_request
    return hashlib.sha256(
        ascii((request.cache_salt or None, lora and (lora.lora_name, lora.lora_path))).encode()
    ).digest()

"""Decides which of vLLM's requests without `documents` are searched for repeated passages."""

from vllm.config import VllmConfig
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.v1.request import Request

from ctx_engine.planning.trie import KVCacheView
from ctx_engine.prompt.tokenization import TokenEncoder
from ctx_engine.protocol import RATIO_KEY
from ctx_engine.reuse.detection import DocumentDetector
from ctx_engine.vllm.compat.scheduler import get_hit_limit


def create_detector(config: VllmConfig, cache: KVCacheView) -> DocumentDetector:
    return DocumentDetector(TokenEncoder(cached_tokenizer_from_config(config.model_config)), cache)


def get_recompute_ratio(request: Request, default: float) -> float:
    """Returns 1 for a request that must be exact: one that opts out, or whose KV depends on more than its token ids."""
    if request.sampling_params is None or request.prompt_token_ids is None or request.prompt_embeds is not None:
        return 1
    if request.mm_features or request.resumable or get_hit_limit(request) is not None:
        return 1
    ratio = (request.sampling_params.extra_args or {}).get(RATIO_KEY, default)
    return float(ratio) if isinstance(ratio, int | float) and 0 <= ratio <= 1 else 1

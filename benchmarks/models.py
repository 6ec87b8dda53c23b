"""Model shapes for dummy weights, which give true timings and cache behaviour, and meaningless text."""

import os
from pathlib import Path
from typing import Any

TOKENIZER = os.environ.get("BENCHMARK_TOKENIZER", "HuggingFaceTB/SmolLM2-135M-Instruct")  # a directory works offline


def _build_shape(hidden: int, intermediate: int, layers: int, heads: int, kv_heads: int, dtype: str) -> dict[str, Any]:
    return {
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "dtype": dtype,
    }


SHAPES = {
    "8b": _build_shape(4096, 14_336, 32, 32, 8, "bfloat16"),  # Llama 3.1 8B's layers
    "wide": _build_shape(2048, 8192, 1, 32, 8, "float32"),  # one layer of Llama 3.2 1B
    "tiny": _build_shape(128, 1024, 2, 2, 1, "float32"),
}
_MIXED = {"head_dim": 64, "sliding_window": 128, "layer_types": ["sliding_attention", "full_attention"]}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 8192}
FAMILIES: dict[str, dict[str, Any]] = {  # overrides of the tiny shape
    "plain": {},
    "gemma3": {"model_type": "gemma3_text", "query_pre_attn_scalar": 64} | _MIXED,
    "gpt_oss": {"model_type": "gpt_oss", "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 128}
    | _MIXED,
    "mistral": {"model_type": "mistral", "sliding_window": 200},
    "deepseek": {
        "model_type": "deepseek_v3",
        "num_key_value_heads": 2,
        "q_lora_rank": 64,
        "first_k_dense_replace": 2,
        "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "lfm2": {"model_type": "lfm2", "layer_types": ["conv", "full_attention"], "conv_dim": 128, "block_dim": 128},
}
NULL_MODEL_FLAGS = [  # a server whose model takes no time
    *("--load-format", "dummy", "--enforce-eager", "--worker-extension-cls", "benchmarks.null_worker.NullWorker"),
    *("--no-enable-chunked-prefill", "--no-async-scheduling"),
    *("--kv-cache-memory-bytes", str(1 << 29), "--gpu-memory-utilization", "0.2"),
]


def write_model(directory: Path, shape: str, weights: bool = False, **overrides: Any) -> Path:
    """With `weights`, seeded random ones, large enough that the output depends on every part of the prompt."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    vocabulary = AutoTokenizer.from_pretrained(TOKENIZER)
    vocabulary.save_pretrained(directory)
    config = AutoConfig.for_model(
        **{"model_type": "llama", "architectures": ["LlamaForCausalLM"], "max_position_embeddings": 32_768}
        | SHAPES[shape]
        | overrides,
        vocab_size=len(vocabulary),
        eos_token_id=vocabulary.eos_token_id,
        initializer_range=0.15,
    )
    torch.manual_seed(0)
    (AutoModelForCausalLM.from_config(config) if weights else config).save_pretrained(directory)
    return directory


def write_cross_encoder(directory: Path) -> Path:
    """A tiny BERT with seeded random weights."""
    import torch
    from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification

    vocabulary = AutoTokenizer.from_pretrained(TOKENIZER)
    vocabulary.save_pretrained(directory)
    torch.manual_seed(0)
    shape = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = BertConfig(vocab_size=len(vocabulary), num_labels=1, initializer_range=0.15, **shape)
    BertForSequenceClassification(config).save_pretrained(directory)
    return directory

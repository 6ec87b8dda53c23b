"""Loads the scorers' models, and estimates their GPU memory."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from transformers import AutoConfig, AutoModel, AutoTokenizer, PreTrainedModel, TokenizersBackend
from transformers.utils import logging

from ctx_engine.request.errors import InputError

GPU_BATCH_TOKENS, CPU_BATCH_TOKENS = 16_384, 1024
CUDA_CONTEXT_BYTES = 768 << 20  # of any process, with cuBLAS and Triton loaded


def get_max_batch_tokens(device: torch.device) -> int:
    return CPU_BATCH_TOKENS if device.type == "cpu" else GPU_BATCH_TOKENS


@contextmanager
def _translate_load_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError("scorer", f"cannot load {name}: {str(error).splitlines()[0]}") from None


def load_model(
    auto_class: type[AutoModel], name: str, device: str | None, **overrides: object
) -> tuple[PreTrainedModel, TokenizersBackend]:
    """The model, on a GPU by default, and its tokenizer, which encodes special tokens in a document as text."""
    logging.disable_progress_bar()
    target = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    dtype, verbosity = torch.float32 if target.type == "cpu" else torch.bfloat16, logging.get_verbosity()
    with _translate_load_errors(name), ExitStack() as stack:
        if overrides:  # they leave weights unused, which transformers would list
            stack.callback(logging.set_verbosity, verbosity)
            logging.set_verbosity_error()
        model = auto_class.from_pretrained(name, dtype=dtype, **overrides)
        tokenizer = AutoTokenizer.from_pretrained(name, split_special_tokens=True, model_max_length=1 << 30)
    return model.to(target).eval().requires_grad_(False), tokenizer


def estimate_gpu_bytes(name: str) -> int:
    """For the model's weights, an output matrix and a full batch's activations, from its configuration alone."""
    with _translate_load_errors(name):
        config = AutoConfig.from_pretrained(name)
    with torch.device("meta"):
        num_parameters = AutoModel.from_config(config).num_parameters()
    text_config = config.get_text_config()
    return 2 * (num_parameters + text_config.hidden_size * (text_config.vocab_size + 32 * GPU_BATCH_TOKENS))

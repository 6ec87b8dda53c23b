"""Each token's surprisal and entropy under a Hugging Face causal model, in packed batches."""

from collections.abc import Sequence
from functools import partial
from inspect import signature
from itertools import accumulate, chain, islice, pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from transformers import AttentionInterface, AutoModelForCausalLM

from ctx_engine.compression import models
from ctx_engine.compression.batching import Batcher
from ctx_engine.compression.selection import TokenScores
from ctx_engine.kernels.surprisal import compute_surprisal, compute_surprisal_reference
from ctx_engine.request.errors import InputError, logger

MAX_WINDOW_SIZE = 1024  # tokens; consecutive windows of a long text overlap by an eighth
PACKED_ATTENTION = "ctx_engine_packed"
CHECK_WINDOWS = [list(range(20, 29)), list(range(40, 52))]  # token ids
# torch 2.11 has no such parameter, and always accepts fewer KV heads than query heads.
GQA_OPTIONS = {"enable_gqa": True} if "enable_gqa" in signature(varlen_attn).parameters else {}


class LanguageModel:
    """Thread-safe. Concurrent calls share batches. The constructor compiles every kernel that `score` launches."""

    def __init__(self, name: str, device: str | None = None) -> None:
        self._model, self.tokenizer = models.load_model(AutoModelForCausalLM, name, device)
        self._device, config = self._model.device, self._model.config.get_text_config()
        limits = (getattr(config, key, None) for key in ("max_position_embeddings", "sliding_window"))
        self._window_size = min([MAX_WINDOW_SIZE, *filter(None, limits)])
        self._bos_id = next(i for i in (self.tokenizer.bos_token_id, self.tokenizer.eos_token_id, 0) if i is not None)
        self._softcap = getattr(config, "final_logit_softcapping", None) or 0
        self._scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self._batcher = Batcher(self._score_windows, len, models.get_max_batch_tokens(self._device))
        self.is_packed, self.tolerance = False, 2e-3 if self._device.type == "cpu" else 0.5  # nats; a GPU uses bf16
        rows = [torch.tensor([self._bos_id, *window], device=self._device) for window in CHECK_WINDOWS]
        losses = [cross_entropy(self._model(x[None]).logits[0, :-1].float(), x[1:], reduction="none") for x in rows]
        self._expected_surprisal = torch.cat(losses).cpu().numpy()
        if mismatch := self._describe_mismatch():
            raise InputError("scorer", f"{name} transforms its logits in an unsupported way: {mismatch}")
        attention = self._model.config._attn_implementation
        if cause := self._try_packing():
            logger.warning("The scorer %s runs one forward pass per passage, since packing failed: %s", name, cause)
            self._model.set_attn_implementation(attention)
            self.is_packed = False

    def score(self, texts: Sequence[str]) -> list[TokenScores]:
        """The values of a token are its surprisal and the entropy of its prediction, in nats."""
        encoded = self.tokenizer(list(texts), add_special_tokens=False, return_offsets_mapping=True)
        size, overlap, scores = self._window_size, self._window_size // 8, []
        windows = [
            [ids[start : start + size] for start in range(0, max(len(ids) - overlap, 1), size - overlap) if ids]
            for ids in encoded.input_ids
        ]
        results = iter(self._batcher(list(chain.from_iterable(windows))))
        for offsets, num_windows in zip(encoded.offset_mapping, map(len, windows), strict=True):
            parts = [part[:, overlap if index else 0 :] for index, part in enumerate(islice(results, num_windows))]
            ends = np.array([end for _, end in offsets], int)
            scores.append(TokenScores(ends, np.hstack([np.empty((2, 0)), *parts]).T))
        return scores

    def measure_error(self) -> float:
        """The largest absolute difference in nats between our surprisal and the model's own, on CHECK_WINDOWS."""
        return float(np.abs(np.hstack(self._batcher(CHECK_WINDOWS))[0] - self._expected_surprisal).max())

    def _describe_mismatch(self) -> str | None:
        error = self.measure_error()
        return None if error <= self.tolerance else f"surprisal error={error:.3g} exceeds tolerance={self.tolerance}"

    def _try_packing(self) -> str | None:
        """Switches to packed attention. Returns the cause if that does not reproduce the model's own results."""
        layer_types = set(getattr(self._model.config.get_text_config(), "layer_types", None) or ())
        if not self._model._supports_attention_backend or layer_types - {"full_attention", "sliding_attention"}:
            return f"{type(self._model).__name__} has layers other than replaceable attention"
        AttentionInterface.register(PACKED_ATTENTION, _compute_packed_attention)
        self._model.set_attn_implementation(PACKED_ATTENTION)
        self.is_packed = True
        try:
            return self._describe_mismatch()
        except (TypeError, ValueError, RuntimeError) as error:  # the model drops `packing`, or the GPU is unsupported
            return repr(error)

    @torch.inference_mode()
    def _score_windows(self, windows: list[list[int]]) -> list[np.ndarray]:
        """[surprisal|entropy, token] for each window."""
        bounds = list(accumulate(map(len, windows), initial=0))
        tokens = np.fromiter(chain.from_iterable(windows), np.int64, bounds[-1])
        inputs, positions = np.roll(tokens, 1), np.arange(bounds[-1]) - np.repeat(bounds[:-1], np.diff(bounds))
        inputs[bounds[:-1]] = self._bos_id
        ids, position_ids, targets = torch.from_numpy(np.stack([inputs, positions, tokens])).to(self._device)[:, None]
        decoder, head = self._model.base_model, self._model.get_output_embeddings()
        if self.is_packed:
            cu_seqlens = torch.tensor(bounds, dtype=torch.int32, device=self._device)
            hidden = decoder(ids, position_ids=position_ids, use_cache=False, packing=cu_seqlens)[0][0]
        else:
            hidden = torch.cat([decoder(ids[:, a:b], use_cache=False)[0][0] for a, b in pairwise(bounds)])
        compute = compute_surprisal_reference if self._device.type == "cpu" else compute_surprisal
        hidden = (hidden * self._scale).to(head.weight.dtype)
        scores = compute(hidden, head.weight, targets[0], head.bias, self._softcap)
        return np.split(torch.stack(scores).cpu().numpy(), bounds[1:-1], axis=1)


def _compute_packed_attention(
    module: torch.nn.Module, *inputs: Tensor, packing: Tensor, scaling: float | None = None, **_: object
) -> tuple[Tensor, None]:
    """Causal attention between the bounds in `packing`, from [1, head, token, dim] to [1, token, head, dim]."""
    if packing.is_cuda:
        arguments = *(x[0].transpose(0, 1) for x in inputs[:3]), packing, packing, MAX_WINDOW_SIZE, MAX_WINDOW_SIZE
        return varlen_attn(*arguments, scale=scaling, window_size=(-1, 0), **GQA_OPTIONS)[None], None
    windows = zip(*(x.tensor_split(packing[1:-1].tolist(), 2) for x in inputs[:3]), strict=True)
    attend = partial(scaled_dot_product_attention, is_causal=True, scale=scaling, enable_gqa=True)
    return torch.cat([attend(q, k, v).transpose(1, 2) for q, k, v in windows], 1), None

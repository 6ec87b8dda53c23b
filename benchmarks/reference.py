"""Splicing and selective recomputation in transformers, which shares no code with the engine.

The tests hold the engine to these logits, and the accuracy benchmark uses them because it needs whole distributions.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, DynamicCache


class ReferenceModel:
    """KV is [layer, K|V, sequence, kv_head, position, head_size]."""

    def __init__(self, model: str) -> None:
        self.network: Any = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).requires_grad_(False)
        config = self.network.config
        self.window = getattr(config, "sliding_window", None)
        default = ["sliding_attention" if self.window else "full_attention"] * config.num_hidden_layers
        self.layer_types = getattr(config, "layer_types", None) or default

    def allocate_kv(self, length: int, num_sequences: int = 1) -> Tensor:
        config = self.network.config
        head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        if latent_size := getattr(config, "kv_lora_rank", None):  # wide enough for either form that MLA may cache
            head_size = max(latent_size, config.qk_nope_head_dim + config.qk_rope_head_dim)
        return torch.zeros(config.num_hidden_layers, 2, num_sequences, config.num_key_value_heads, length, head_size)

    def compute_rows(
        self,
        kv: Tensor,
        token_ids: Tensor,  # [sequence, row]
        rows: Sequence[int],  # ascending
        shift: int = 0,
        hidden_keys: Sequence[int] = (),
        output_attentions: bool = False,
    ) -> Any:
        """Computes `rows` over `kv`, and writes their KV to it. `shift` is added to their rotary positions."""
        positions, cache, end = torch.tensor(rows), DynamicCache(), rows[-1] + 1

        def update_cache(key: Tensor, value: Tensor, layer: int, *_: object, **__: object) -> tuple[Tensor, Tensor]:
            keys, values = (kv[layer, i, :, : x.size(1), :end, : x.size(3)] for i, x in enumerate((key, value)))
            keys[:, :, positions], values[:, :, positions] = key, value
            return keys, values

        cache.update = update_cache
        mask = torch.where(torch.arange(end) <= positions[:, None], 0, -torch.inf)
        mask[:, list(hidden_keys)] = -torch.inf
        is_outside = torch.arange(end) <= positions[:, None] - (self.window or end)
        masks = {
            "full_attention": mask[None, None],
            "sliding_attention": mask.masked_fill(is_outside, -torch.inf)[None, None],
        }
        is_mixed, is_eager = len(set(self.layer_types)) > 1, output_attentions or not self.network._supports_sdpa
        self.network.set_attn_implementation("eager" if is_eager else "sdpa")
        return self.network.base_model(
            input_ids=token_ids,
            attention_mask=masks if is_mixed else masks[self.layer_types[0]],
            position_ids=positions[None] + shift,
            past_key_values=cache,
            output_attentions=output_attentions,
        )

    def compute_logprobs(self, kv: Tensor, token_ids: Tensor, rows: Sequence[int], count: int = 1) -> Tensor:
        """Returns [sequence, count, vocabulary], for the tokens that follow the last `count` of `rows`."""
        hidden = self.compute_rows(kv, token_ids, rows).last_hidden_state
        return self.network.lm_head(hidden[:, -count:]).log_softmax(-1)

    def splice_documents(self, kv: Tensor, prompt: Tensor, spans: Sequence[range], prefix: Sequence[int]) -> None:
        """Computes each of `spans` alone behind `prefix`, at rotary positions that need no rotation afterwards."""
        for span in spans:
            token_ids = torch.tensor([[*prefix, *prompt[0, span].tolist()]])
            stored = self.allocate_kv(token_ids.size(1))
            self.compute_rows(stored, token_ids, range(token_ids.size(1)), span.start - len(prefix))
            kv[..., span, :] = stored[..., len(prefix) :, :]

    def rank_positions(self, kv: Tensor, prompt: Tensor, spans: Sequence[range], question: range) -> list[int]:
        """Returns the positions of `spans`, most attended first. `kv` must hold them, and all before the first."""
        spliced = [position for span in spans for position in span]
        holes = sorted(set(range(spans[0].start, question.start)).difference(spliced))
        output = self.compute_rows(kv, prompt[:, question], question, hidden_keys=holes, output_attentions=True)
        scores = torch.stack([layer[0].sum((0, 1))[spliced] for layer in output.attentions])
        layers = range(len(scores) // 4, len(scores))
        scores = scores[[layer for layer in layers if self.layer_types[layer] == "full_attention"] or list(layers)]
        scores = (scores / scores.sum(1, keepdim=True)).sum(0)
        return [spliced[index] for index in scores.argsort(descending=True, stable=True)]


def list_recomputed_rows(ranked: Sequence[int], count: int, end: int) -> list[int]:
    """Returns the first `count` of `ranked`, and every position that follows a spliced one and is not spliced."""
    return sorted(set(range(min(ranked), end)).difference(ranked[count:]))

"""Compares each loaded scorer, and its kernel, with a reference."""

from collections.abc import Iterator
from functools import partial

import torch

from ctx_engine.compression.encoders import SALIENCE_QUESTION, CrossEncoder, SalienceModel
from ctx_engine.compression.language_model import LanguageModel
from ctx_engine.kernels.runtime import measure_milliseconds, uses_triton
from ctx_engine.kernels.surprisal import compute_surprisal, compute_surprisal_reference
from ctx_engine.protocol import SelfTestResult

QUESTION, PASSAGES = "When does the ferry leave?", ["It leaves at seven.", "The ferry to the island is painted blue."]


@torch.inference_mode()
def compare_language_model(scorer: LanguageModel) -> Iterator[SelfTestResult]:
    weight = scorer._model.get_output_embeddings().weight
    if uses_triton(weight.device):
        num_tokens, generator = 1024 if weight.is_cuda else 8, torch.Generator(weight.device).manual_seed(0)
        hidden = torch.randn(num_tokens, weight.size(1), generator=generator, device=weight.device).to(weight.dtype)
        targets = torch.randint(len(weight), (num_tokens,), generator=generator, device=weight.device)
        results: list[tuple[torch.Tensor, ...]] = []
        launch = partial(compute_surprisal, hidden, weight, targets)
        milliseconds = measure_milliseconds(lambda: results.append(launch()), weight.device)
        expected = compute_surprisal_reference(hidden.float(), weight.float(), targets)
        error = (torch.stack(results[0]) - torch.stack(expected)).abs().max().item()
        yield SelfTestResult("surprisal kernel", error, 5e-3, f"{num_tokens} tokens", milliseconds)
    detail = "packed" if scorer.is_packed else "one forward pass per passage"
    yield SelfTestResult("entropy scorer", scorer.measure_error(), scorer.tolerance, detail)


@torch.inference_mode()
def compare_cross_encoder(scorer: CrossEncoder) -> Iterator[SelfTestResult]:
    model = scorer._model
    inputs = [scorer.tokenizer(QUESTION, passage, return_tensors="pt").to(model.device) for passage in PASSAGES]
    expected = [model(**pair).logits[0, -1].item() for pair in inputs]
    error = float(abs(scorer.score(QUESTION, PASSAGES) - expected).max())
    yield SelfTestResult("question scorer", error, 1e-3 if model.dtype == torch.float32 else 0.5, "batched")


@torch.inference_mode()
def compare_salience(scorer: SalienceModel) -> Iterator[SelfTestResult]:
    errors = []
    for passage, scores in zip(PASSAGES, scorer.score(PASSAGES), strict=True):
        pair = scorer.tokenizer(SALIENCE_QUESTION, passage, return_tensors="pt")
        is_passage = [index == 1 for index in pair.sequence_ids()]
        expected = scorer._compute_output(dict(pair.to(scorer._model.device)))[0].cpu().numpy()[is_passage]
        errors.append(float(abs(scores.values - expected).max()))
    yield SelfTestResult(
        "salience scorer", max(errors), 1e-3 if scorer._model.dtype == torch.float32 else 0.5, "batched"
    )

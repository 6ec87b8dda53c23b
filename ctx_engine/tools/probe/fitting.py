"""Calibrates a model on a live server."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ctx_engine.api.client import Callback, send_probes
from ctx_engine.probing.calibration import Calibration, compute_bias_features, compute_log_mass
from ctx_engine.tools.probe import synthetic

HEAD_SHARE = 0.03  # share of heads selected; additional heads track position rather than content
RIDGE_PENALTY = 2.0  # ridge penalty; synthetic documents overlap, which inflates the bias toward the first positions


class Example(NamedTuple):
    mass: np.ndarray  # [layer, head, document]
    tokens: np.ndarray
    gold: int


def calibrate_model(url: str, model: str | None, prompts: int, on_done: Callback) -> Calibration:
    cases = list(synthetic.generate_cases(prompts))
    requests = [request | {"ctx": {"order": "as-sent", "excerpts": 0, "probe_heads": True}} for request, _ in cases]
    results, examples = send_probes(url, requests, model, 8, on_done), []
    for result, (_, gold) in zip(results, cases, strict=True):
        tokens = np.array([region["tokens"] for region in result.ctx["attention"][2:-2]])
        examples.append(Example(np.array(result.ctx["heads"]["mass"])[..., 2:-2], tokens, gold))
    halves = examples[: prompts // 2], examples[prompts // 2 :]
    hits = [
        trained.compute_relevance(example.mass, example.tokens).argmax() == example.gold
        for trained, held_out in zip(map(fit_calibration, halves), reversed(halves), strict=True)
        for example in held_out
    ]
    return fit_calibration(examples, results[0].model, round(float(np.mean(hits)), 3))


def fit_calibration(examples: Sequence[Example], model: str = "", accuracy: float = 0) -> Calibration:
    """Selects the heads whose mass tracks the gold document, controlling for length and position, and fits `bias`."""

    def stack_rows(get_rows: Callable[[Example], np.ndarray]) -> np.ndarray:
        """Returns one row per document, centered per prompt, since only differences within a prompt matter."""
        return np.concatenate([rows - rows.mean(axis=0) for rows in map(get_rows, examples)])

    design = stack_rows(lambda e: np.c_[compute_bias_features(e.tokens), np.arange(len(e.tokens)) == e.gold])
    shares = stack_rows(lambda e: (e.mass / (e.mass.sum(axis=-1, keepdims=True) + 1e-12)).reshape(-1, len(e.tokens)).T)
    gold_effect, shape = np.linalg.lstsq(design, shares, rcond=None)[0][-1], examples[0].mass.shape[:2]
    head_count = max(round(HEAD_SHARE * gold_effect.size), 1)
    heads = np.unravel_index(np.argsort(-gold_effect, kind="stable")[:head_count], shape)
    ridge = RIDGE_PENALTY * len(examples) * np.diag([1.0, 1, 1, 1, 0])
    log_mass = stack_rows(lambda e: compute_log_mass(e.mass[heads]))
    bias = np.linalg.solve(design.T @ design + ridge, design.T @ log_mass)[:-1].round(3).tolist()
    pairs = np.transpose(heads).tolist()
    return Calibration(version=1, model=model, shape=shape, heads=pairs, bias=bias, accuracy=accuracy)

"""Fits `ctx_engine/compression/weights.json`: the odds that a word is part of an answer, under each scorer."""

import json
import random
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
import typer

from benchmarks.compressors import SETTINGS, score_by_entropy
from benchmarks.store import CACHE_PATH
from benchmarks.texts import TRAINING_KINDS, LabelledPassage, load_labelled_passages
from ctx_engine.compression import priorities
from ctx_engine.compression.encoders import SalienceModel
from ctx_engine.compression.selection import TokenScores

NQ_PASSAGES = 800
OTHER_WEIGHT = 2  # of an answer in the other kinds, which have fewer
PENALTY = 0.07  # on the squared weights of hidden states
FEATURE_SCALE = 4  # the few other features are penalized this much less


def mark_answers(passage: LabelledPassage, words: priorities.Words) -> np.ndarray:
    """Each question spreads a weight of 1 over the words of its answers."""
    targets = np.zeros(len(words.spans))
    for question in passage.questions:
        is_answer = np.zeros(len(targets), bool)
        for match in re.finditer(rf"(?i)(?<!\w)(?:{'|'.join(map(re.escape, question.answers))})(?!\w)", passage.text):
            is_answer |= (words.spans[:, 0] < match.end()) & (words.spans[:, 1] > match.start())
        targets += is_answer / max(is_answer.sum(), 1)
    return targets


def fit_weights(rows: Sequence[tuple[str, LabelledPassage]], scores: Sequence[TokenScores]) -> list[float]:
    """A softmax over each passage's words. nq's answers stand early, so its position effect is fitted apart."""
    features, targets = [], []
    for (kind, passage), token_scores in zip(rows, scores, strict=True):
        words = priorities.find_words(passage.text)
        position = priorities.compute_positions(words)[:, None] * [kind == "nq", kind != "nq"]
        features.append(np.hstack([position, words.features, priorities.average_by_word(words, token_scores)]))
        targets.append(mark_answers(passage, words) * (1 if kind == "nq" else OTHER_WEIGHT))
    x, y = (torch.from_numpy(np.concatenate(columns)).float() for columns in (features, targets))
    groups = torch.arange(len(rows)).repeat_interleave(torch.tensor([*map(len, targets)]))
    scale = torch.full([x.size(1)], float(FEATURE_SCALE))
    if x.size(1) > 100:
        scale[2 + priorities.NUM_LEXICAL_FEATURES :] = 1
    weights = torch.zeros(x.size(1), requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=60, line_search_fn="strong_wolfe")

    def compute_loss() -> torch.Tensor:
        optimizer.zero_grad()
        logits = x @ (weights * scale)
        normalizers = torch.zeros(len(rows)).index_add(0, groups, logits.exp()).log()
        loss = (y * (normalizers[groups] - logits)).sum() / y.sum() + PENALTY * weights[2:].square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
    fitted = (weights * scale)[2:].detach()
    intercept = -(x[:, 2:] @ fitted + priorities.POSITION_WEIGHT * x[:, :2].sum(1)).exp().mean().log()  # mean odds of 1
    return [round(value, 5) for value in [*fitted.tolist(), intercept.item()]]


def main(workloads: Path, corpora: Path, store: Path = CACHE_PATH) -> None:
    """WORKLOADS holds nq. CORPORA is that directory of nltk_data."""
    by_kind = {kind: load_labelled_passages(kind, workloads, corpora) for kind in TRAINING_KINDS}
    by_kind["nq"] = random.Random(0).sample(by_kind["nq"], NQ_PASSAGES)
    rows = [(kind, passage) for kind, passages in by_kind.items() for passage in passages]
    texts, count = [passage.text for _, passage in rows], priorities.NUM_LEXICAL_FEATURES
    hidden = SalienceModel(SETTINGS.salience_model).score(texts)
    salience = fit_weights(rows, hidden)
    weights = {
        "no-model": fit_weights(rows, [TokenScores(row.ends, row.values[:, :0]) for row in hidden]),
        "entropy": fit_weights(rows, score_by_entropy(texts, store)),
        "salience": [*salience[:count], 1, salience[-1]],
        "head": salience[count:-1],
    }
    priorities.WEIGHTS_PATH.write_text(json.dumps({"version": 1, "weights": weights}) + "\n")


if __name__ == "__main__":
    typer.run(main)

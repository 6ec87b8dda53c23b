"""Question-independent compression methods, ctx-engine's and its peer's, selected by name."""

import functools
import json
import os
import subprocess
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks.store import compute_cached
from ctx_engine.compression import priorities
from ctx_engine.compression.compressor import Compressor
from ctx_engine.compression.pruning import prune_text
from ctx_engine.compression.selection import TokenScores
from ctx_engine.request.options import Keep
from ctx_engine.request.settings import Settings

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

SETTINGS = Settings.from_environment()
COMPRESSOR = Compressor(SETTINGS)
PEER = "llmlingua-2"
PEER_RATES = [round(0.44 + 0.01 * step, 2) for step in range(42)]


@functools.cache
def load_tokenizer() -> "PreTrainedTokenizerBase":
    """The reader's."""
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SETTINGS.scorer)


def count_tokens(texts: Sequence[str]) -> int:
    return sum(map(len, load_tokenizer()(list(texts)).input_ids))


def run_peer(texts: Sequence[str], rates: Sequence[float]) -> dict[str, Any]:
    """PEER_PYTHON names an interpreter that has `llmlingua`."""
    command = [os.environ["PEER_PYTHON"], str(Path(__file__).with_name("lingua.py")), *map(str, rates)]
    return json.loads(subprocess.check_output(command, input=json.dumps(texts), text=True).splitlines()[-1])


def compress_with_peer(texts: Sequence[str], num_tokens: int, store: Path) -> list[str]:
    """Uses the one rate that leaves closest to `num_tokens` of the reader's tokens in all `texts`."""
    inputs = [[PEER, PEER_RATES, text] for text in texts]
    rows = compute_cached(store, inputs, lambda ids: run_peer([texts[n] for n in ids], PEER_RATES)["texts"], batch=400)
    return list(min(zip(*rows, strict=True), key=lambda outputs: abs(count_tokens(outputs) - num_tokens)))


def _score_cached(name: str, get_scorer: Callable[[], Any], texts: Sequence[str], store: Path) -> list[TokenScores]:
    def compute_scores(indices: list[int]) -> list[Any]:
        scored = get_scorer().score([texts[n] for n in indices])
        return [[row.ends.tolist(), row.values.astype(float).round(4).tolist()] for row in scored]

    rows = compute_cached(store, [[name, text] for text in texts], compute_scores, batch=256)
    return [TokenScores(*map(np.array, row)) for row in rows]


def score_by_entropy(texts: Sequence[str], store: Path) -> list[TokenScores]:
    return _score_cached(SETTINGS.scorer, lambda: COMPRESSOR.language_model, texts, store)


def compress_texts(method: str, texts: Sequence[str], keep: Keep, store: Path) -> list[str]:
    """`method` is `salience`, `entropy`, `no-model`, or the peer, which keeps as many tokens as `salience`."""
    if method == PEER:
        return compress_with_peer(texts, count_tokens(compress_texts("salience", texts, keep, store)), store)
    weights, results = priorities.load_weights(), []
    if method == "entropy":
        all_scores = score_by_entropy(texts, store)
    else:
        all_scores = _score_cached(f"salience {weights['head'].sum()}", lambda: COMPRESSOR.salience_model, texts, store)
    for text, scores in zip(texts, all_scores, strict=True):
        words, values = priorities.find_words(text), scores.values[:, : 0 if method == "no-model" else None]
        odds = priorities.compute_odds(words, TokenScores(scores.ends, values), weights[method])
        results.append(prune_text(text, words, odds, scores.ends, keep).text)
    return results

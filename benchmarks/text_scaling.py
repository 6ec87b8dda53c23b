"""CPU seconds for awkward kinds of text, at one size and at ten times that. Linear handling gives a ratio near 10."""

import base64
import random
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import typer

import ctx_engine
from benchmarks.common import RESULTS, save
from benchmarks.compressors import load_tokenizer
from ctx_engine.compression.priorities import find_words
from ctx_engine.compression.pruning import prune_text

# Each is a prefix, a pattern that is repeated to the size, and a suffix.
TEXTS = {
    "prose": ("", "The cat sat by the door, and the dog ran off. ", ""),
    "one sentence": ("", "the cat and the dog, ", ""),
    "flag emoji": ("", "🇩🇪🇫🇷", ""),
    "terminators before a mark": ("", "。‼", "\u0301"),
    "stacked marks": ("a", "\u0301\u0316", ""),
    "base64": ("", base64.b64encode(random.Random(0).randbytes(3000)).decode(), ""),
    "numbers": ("", "1, ", ""),
    "numbers in a sentence": ("The values are ", "the 1, 1, 1, ", ""),
    "Han without punctuation": ("", "字", ""),
    "spaces": ("a", " ", "b"),
    "short lines": ("", "A:\n", ""),
    "list items": ("", "- a:\n", ""),
    "table rows": ("", "| a | 1 |\n", ""),
    "open brackets": ("", "[(<{ ", ""),
}


def build_request(text: str) -> dict[str, Any]:
    messages = [{"role": "user", "content": "Which value is a 1?"}]
    return {"messages": messages, "documents": [text, "Other."], "ctx": {"excerpts": 64}}


def compress_without_model(text: str) -> None:
    """All of `compress` but the scorer's forward passes, which read windows of a fixed size."""
    tokenizer = load_tokenizer()
    ends = np.array([end for _, end in tokenizer(text, return_offsets_mapping=True).offset_mapping])
    words = find_words(text)
    prune_text(text, words, np.random.default_rng(0).random(len(words.spans)), ends, 0.7)


OPERATIONS: dict[str, Callable[[str], object]] = {
    "pack": lambda text: ctx_engine.pack(build_request(text)),
    "verify": lambda text: ctx_engine.verify(
        build_request(text), "".join(f'<quote doc="0">{quote}</quote>' for quote in (text[:40], text[5:25], text[-9:]))
    ),
    "compress": compress_without_model,
}


def main(size: int = 80_000, out: Path = RESULTS) -> None:
    """SIZE is in characters."""
    results: dict[str, dict[str, list[float]]] = {}
    for operation in OPERATIONS.values():
        operation("It is warm.")
    for kind, (prefix, pattern, suffix) in TEXTS.items():
        results[kind] = {name: [] for name in OPERATIONS}
        for text in (prefix + pattern * (factor * size // len(pattern)) + suffix for factor in (1, 10)):
            for name, operation in OPERATIONS.items():
                start = time.process_time()
                operation(text)
                results[kind][name].append(round(time.process_time() - start, 3))
        print(kind, results[kind], flush=True)
    save(out / "text-scaling.json", {"characters": [size, 10 * size], "seconds": results})


if __name__ == "__main__":
    typer.run(main)

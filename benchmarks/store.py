"""A file cache of slow results, keyed by their inputs, so that a long benchmark can resume."""

import hashlib
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from ctx_engine.request.files import read_jsonl

CACHE_PATH = Path(".cache/answers.jsonl")


def compute_cached(
    store: Path, inputs: Sequence[Any], compute: Callable[[list[int]], Sequence[Any]], batch: int
) -> list[Any]:
    """Returns a result per input. `compute` receives the indices of up to `batch` uncached inputs."""
    keys = [hashlib.sha256(json.dumps(item).encode()).hexdigest() for item in inputs]
    store.parent.mkdir(parents=True, exist_ok=True)
    store.touch()
    while True:
        cached = {row["prompt"]: row["answer"] for _, row in read_jsonl(store)}  # another run may share the file
        if not (pending := list({key: n for n, key in enumerate(keys) if key not in cached}.values())[:batch]):
            return [cached[key] for key in keys]
        lines = [
            json.dumps({"prompt": keys[n], "answer": result})
            for n, result in zip(pending, compute(pending), strict=True)
        ]
        with store.open("a") as file:
            file.write("\n".join(lines) + "\n")

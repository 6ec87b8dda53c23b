"""Workloads as applications paste them: in several styles, behind a system prompt that changes on every request."""

import json
import random
import string
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from ctx_engine.tools.workload import QUESTION_PREFIX, SYSTEM_PROMPT, Passage, Workload, load_workload

type Style = Callable[[Sequence[Passage], random.Random], str]

INSTRUCTIONS = (
    f"{SYSTEM_PROMPT} Rely on the given documents alone, and say so if they do not hold the answer. Do not mention "
    "these rules. Keep names, dates and numbers exactly as they are written, and answer in the language of the "
    "question."
)


def _join_fields(passage: Passage) -> str:
    return "\n".join(filter(None, (passage.title, passage.text)))


STYLES: dict[str, Style] = {
    "numbered": lambda ps, _: "\n\n".join(f"[{n}] {_join_fields(p)}" for n, p in enumerate(ps, 1)),
    "xml": lambda ps, _: "\n".join(
        f'<document index="{n}">\n{_join_fields(p)}\n</document>' for n, p in enumerate(ps, 1)
    ),
    "json": lambda ps, rng: json.dumps(
        [{"score": round(rng.random(), 2), "title": p.title, "text": p.text} for p in ps], ensure_ascii=False
    ),
    "bare": lambda ps, _: "\n\n".join(map(_join_fields, ps)),
}


def load_with_texts(directory: Path, count: int | None = None) -> Workload:
    """A trace without text gets seeded random words of one token each, in its recorded lengths."""
    workload = load_workload(directory, count)
    if any(passage.text for passage in workload.corpus.values()):
        return workload
    words = [*string.ascii_letters, "the", "and", "for", "with", "from", "that", "this", "not", "are", "was"]

    def create_text(name: str, num_tokens: int | None) -> str:
        return " ".join(random.Random(name).choices(words, k=max((num_tokens or 0) - 3, 1))) + "."

    corpus = {name: p.model_copy(update={"text": create_text(name, p.tokens)}) for name, p in workload.corpus.items()}
    queries = [q.model_copy(update={"question": create_text(f"q{q.id}", q.question_tokens)}) for q in workload.queries]
    return Workload(workload.name, corpus, queries)


def generate_requests(workload: Workload, style: str | None) -> Iterator[dict[str, Any]]:
    """Without a `style`, the passages are sent as `documents`."""
    for index, query in enumerate(workload.queries):
        rng, passages = random.Random(index), [workload.corpus[name] for name in dict.fromkeys(query.documents)]
        system = f"Request {rng.getrandbits(32):08x}, at {index // 60 % 24:02}:{index % 60:02}. {INSTRUCTIONS}"
        context = f"{STYLES[style](passages, rng)}\n\n" if style else ""
        user = {"role": "user", "content": f"{context}{QUESTION_PREFIX}{query.question}"}
        fields = {} if style else {"documents": workload.build_request(query)["documents"]}
        yield {"messages": [{"role": "system", "content": system}, user]} | fields

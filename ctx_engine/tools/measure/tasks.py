"""Tasks: the evidence inserted in the corpus, the question, and the answer check."""

import random
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import regex

from ctx_engine.prompt.sentences import UNSPACED
from ctx_engine.request.errors import InputError
from ctx_engine.tools.measure.corpus import Excerpt
from ctx_engine.tools.workload import Passage

NAMES = ["Alderney", "Brixham", "Calloway", "Dunmore", "Eastleigh", "Fairbank", "Glenwood", "Harrow", "Ingleton"]
_WORDS = regex.compile(rf"[{UNSPACED}]|[\w--[{UNSPACED}]]+", regex.V1)


@dataclass(frozen=True)
class Task:
    question: str
    evidence: list[Passage]  # the first is inserted at the depth under test
    expected: list[Sequence[str]]  # the answer must contain one variant of each entry
    decoys: Sequence[str] = ()  # none may precede an expected entry
    excerpts: Sequence[Excerpt] = ()  # where the evidence stands, if it is part of the corpus

    def check_answer(self, reply: str) -> bool:
        answer = _normalize_text(reply.rpartition("<answer>")[2])
        offsets = [min(_find_offsets(answer, variants), default=None) for variants in self.expected]
        first_decoy = min(_find_offsets(answer, self.decoys), default=len(answer))
        return all(offset is not None and offset < first_decoy for offset in offsets)


def contains_answer(text: str, answers: Sequence[str]) -> bool:
    """Returns whether `text` contains one of `answers` as whole words, ignoring case and English articles."""
    return bool(_find_offsets(_normalize_text(text), answers))


def _normalize_text(text: str) -> str:
    words = _WORDS.findall(unicodedata.normalize("NFC", text).lower())
    return f" {' '.join([word for word in words if word not in ('a', 'an', 'the')] or words)} "


def _find_offsets(normalized: str, variants: Sequence[str]) -> list[int]:
    return [
        offset
        for variant in map(_normalize_text, variants)
        if variant.strip() and (offset := normalized.find(variant)) >= 0
    ]


def _build_passages(*texts: str) -> list[Passage]:
    return [Passage(id=f"note {n}", text=text) for n, text in enumerate(texts)]


def _sample_entities(rng: random.Random, count: int) -> tuple[list[str], list[str]]:
    return rng.sample(NAMES, count), [str(code) for code in rng.sample(range(10_000, 100_000), count)]


def build_fact_task(rng: random.Random) -> Task:
    (name,), (code,) = _sample_entities(rng, 1)
    note = f"The access code of the {name} depot is {code}."
    return Task(f"What is the access code of the {name} depot?", _build_passages(note), [[code]])


def build_facts_task(rng: random.Random) -> Task:
    names, codes = _sample_entities(rng, 3)
    notes = (f"The access code of the {name} depot is {code}." for name, code in zip(names, codes, strict=True))
    question = f"What are the access codes of the {names[0]}, {names[1]} and {names[2]} depots?"
    return Task(question, _build_passages(*notes), [[code] for code in codes])


def build_tracking_task(rng: random.Random) -> Task:
    (a, b, c, other), (code, decoy, *_) = _sample_entities(rng, 4)
    notes = (
        f"The variable {a} is set to {code}.",
        f"The variable {b} is set to the value of {a}.",
        f"The variable {other} is set to {decoy}.",
        f"The variable {c} is set to the value of {b}.",
    )
    return Task(f"Which number does the variable {c} hold?", _build_passages(*notes), [[code]], [decoy])


def build_aggregation_task(rng: random.Random) -> Task:
    (mode, *others), codes = _sample_entities(rng, 5)
    towns = [mode, *rng.sample([mode, mode, *others[:2]], 4)]
    notes = (f"Parcel {code} was delivered to {town}." for code, town in zip(codes, towns, strict=True))
    return Task("Which town received the most parcels?", _build_passages(*notes), [[mode]], others[:2])


def build_conflict_task(rng: random.Random) -> Task:
    (name, *_), codes = _sample_entities(rng, 3)
    years = sorted(rng.sample(range(2005, 2025), 3), reverse=True)
    notes = (f"In {years[n]} the access code of the {name} depot was changed to {c}." for n, c in enumerate(codes))
    question = f"What is the most recent access code of the {name} depot?"
    return Task(question, _build_passages(*notes), [codes[:1]], codes[1:])


SYNTHETIC: dict[str, Callable[[random.Random], Task]] = {
    "fact": build_fact_task,
    "facts": build_facts_task,
    "tracking": build_tracking_task,
    "aggregation": build_aggregation_task,
    "conflict": build_conflict_task,
}


def build_synthetic_tasks(names: list[str], count: int) -> dict[str, list[Task]]:
    if unknown := [name for name in names if name not in SYNTHETIC]:
        raise InputError("--tasks", f"{unknown[0]!r} is not one of {','.join(SYNTHETIC)}")
    return {name: [SYNTHETIC[name](random.Random(f"{name} {index}")) for index in range(count)] for name in names}

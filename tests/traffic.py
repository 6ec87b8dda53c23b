"""Seeded random traffic: long and short documents, grouped and interleaved, small caches, concurrent arrivals."""

import random
from dataclasses import dataclass

from ctx_engine.tools.workload import Passage, Query, Workload
from tests.helpers import text

PATTERNS = ["grouped", "interleaved", "pinned", "topics", "drifting", "disjoint"]


@dataclass(frozen=True)
class Traffic:
    workload: Workload
    description: str
    chat: str | None
    cache_prompts: float  # the cache's size, in mean prompts
    queue: int
    max_num_seqs: int
    output_len: int


def generate_lists(rng, pattern, count, size):
    """Yields each request's topic and document names. A name that starts with L is a long document."""
    run_length, width = rng.choice([2, 6, 12]), rng.choice([2, 3])
    for index in range(count):
        topic = {
            "grouped": index // run_length,
            "interleaved": index // (run_length * width) * width + index % width,
            "pinned": rng.randrange(width),
            "topics": min(rng.randrange(8), rng.randrange(8)),
            "drifting": index // (2 * run_length) + rng.randrange(width),
            "disjoint": index,
        }[pattern]
        if pattern in ("grouped", "interleaved"):
            names = [f"L{topic}", *(f"{topic}-{n}" for n in range(size - 1))]
        elif pattern == "pinned":
            names = [f"L{topic}", *(f"any-{n}" for n in rng.sample(range(20), size - 1))]
        else:
            names = [f"{'L' * (n == 0)}{topic}-{n}" for n in rng.sample(range(size + 2), size)]
        yield topic, names


def generate_traffic(seed, count=48):
    rng = random.Random(seed)
    pattern, size = PATTERNS[seed % len(PATTERNS)], rng.choice([1, 2, 4])
    chat = rng.choice([None, None, None, "history", "last-turn", "tools"])
    corpus, queries, num_turns = {}, [], {}
    for index, (topic, names) in enumerate(generate_lists(rng, pattern, count, size)):
        for name in (name for name in names if name not in corpus):
            corpus[name] = Passage(
                id=name, text=text(name, rng.randint(15, 40) if name[0] == "L" else rng.randint(1, 10))
            )
        session = topic if pattern != "disjoint" else index % 4
        num_turns[session] = num_turns.get(session, 0) + 1
        fields = {"question": text(f"q{index}", 1), "answers": [text(f"a{index}", rng.randint(1, 6))]}
        queries.append(Query(id=index, documents=names, session=f"{session}-{num_turns[session] // 4}", **fields))
    load = rng.choice([1.5, 2.5, 4, 10]), rng.choice([1, 8, count]), rng.choice([1, 4]), rng.choice([1, 4])
    return Traffic(Workload(pattern, corpus, queries), f"{pattern}, {size} documents, chat={chat}, {load}", chat, *load)

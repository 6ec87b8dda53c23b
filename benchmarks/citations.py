"""The time to check quotes, and what each layout costs in cache hits."""

import html
import random
import statistics
import time
import timeit
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import regex
import typer

from benchmarks.common import RESULTS, compute_cache_tokens, save
from benchmarks.models import TOKENIZER
from ctx_engine import Settings, verify
from ctx_engine.tools.simulate.policies import Policy, Simulator
from ctx_engine.tools.simulate.replay import SimulatedEngine, replay_prompts
from ctx_engine.tools.workload import Workload, build_chat_messages, load_workload

MEGABYTE = 1 << 20


def time_verification(text: str, count: int, false_share: float) -> float:
    """Median milliseconds for an answer of 50 quotes against 1 MB in `count` documents, indexed anew."""
    text = text.encode()[:MEGABYTE].decode(errors="ignore")
    size, rng, times = len(text) // count, random.Random(0), []
    documents = [text[n * size : (n + 1) * size] for n in range(count)]
    request = {"messages": build_chat_messages("?"), "documents": documents}
    all_words = [document.split()[1:-1] for document in documents]
    for _ in range(15):
        quotes = []
        for number in range(50):
            words = all_words[index := rng.randrange(count)]
            quote = " ".join(words[(first := rng.randrange(len(words) - 15)) : first + 15]).lower()
            quotes.append(f'<quote doc="{index}">{quote}{" zzz" * (number < 50 * false_share)}</quote>')
        start = time.process_time()
        answer = verify(request, "\n".join(quotes))
        times.append(1000 * (time.process_time() - start))
        assert 0 <= sum(not citation.sources[0].verified for citation in answer.citations) - 50 * false_share <= 2
    return round(statistics.median(times), 1)


def time_many_quotes(text: str) -> dict[str, float]:
    """Milliseconds against 400 KB, indexed anew."""
    text, rng, times = text[:400_000], random.Random(0), {}
    request, words = {"messages": build_chat_messages("?"), "documents": [{"id": "a", "text": text}]}, text.split()
    quotes = [
        " ".join(words[start : start + 12]).replace('"', "'") for start in rng.sample(range(len(words) - 12), 1000)
    ]
    answers = {
        "100 one-letter quotes": " ".join(f'<quote doc="a">{chr(97 + n % 26)}</quote>' for n in range(100)),
        "1,000 quotes with markers": " ".join(f'It says "{quote}" [a].' for quote in quotes),
        "1,000 false quotes with markers": " ".join(f'It says "{quote} zzz" [a].' for quote in quotes),
    }
    for name, answer in answers.items():
        times[f"{name}, ms"] = round(
            1000 * min(timeit.repeat(partial(verify, request, answer), repeat=5, number=1, timer=time.process_time)), 1
        )
    return times


def break_text(text: str, rng: random.Random) -> str:
    """Wraps and hyphenates `text` as a PDF does, and emphasizes and links words as Markdown does."""

    def break_word(match: regex.Match[str]) -> str:
        word, middle = match[0], len(match[0]) // 2
        forms = [
            f"**{word}**",
            f"_{word}_",
            f"`{word}`",
            f"[{word}](https://example.org/{middle})",
            word.replace("fi", "ﬁ"),
        ]
        forms += [word[:middle] + hyphen + word[middle:] for hyphen in ("-\n", "\u00ad", "-\r\n  ", "- ", "\u00ad\n")]
        return rng.choice(forms) if rng.random() < 0.2 else word

    text = regex.sub(r"(?<=\s)\p{Ll}{6,}(?=[\s,.])", break_word, text)
    text = regex.sub(r"(?<=\w)-(?=\w)", lambda _: rng.choice(["-", "\u2011", "-\n"]), text)
    return regex.sub(" ", lambda _: rng.choices([" ", "\n", "  ", "\u00a0"], [20, 2, 1, 1])[0], text)


def measure_accuracy(texts: list[str], count: int) -> dict[str, Any]:
    """Quotes are runs of 5 to 20 words. A falsified one that happens to occur in the passage is not counted."""
    rng, outcomes, missed = random.Random(0), defaultdict[str, list[bool]](list), []
    while len(outcomes["true"]) < count:
        if len(words := (text := rng.choice(texts)).split()) < 30:
            continue
        quote = " ".join(words[(start := rng.randrange(len(words) - 20)) : start + rng.randint(5, 20)])
        request = {"messages": build_chat_messages("?"), "documents": [break_text(text, rng)]}
        negated = regex.search(r"\w+ \w+ (?:not|no|never|without) \w+ \w+", " ".join(words))
        quotes = {
            "true": quote,
            "number changed": regex.sub(r"\d+", lambda match: str(int(match[0]) + 1), quote, count=1),
            "negation dropped": regex.sub(r" (?:not|no|never|without) ", " ", negated[0], count=1) if negated else "",
            "half a word": regex.sub(r"^(\p{L}+)(\p{L}{3}\b)", lambda match: match[0][len(match[0]) // 2 :], quote),
        }
        for kind, candidate in quotes.items():
            if kind == "true" or (candidate and f" {candidate}".lower() not in f" {' '.join(words)}".lower()):
                (citation,) = verify(request, f'<quote doc="0">{html.escape(candidate)}</quote>').citations
                outcomes[kind].append(is_verified := bool(citation.sources[0].verified))
                missed += [candidate] * (is_verified != (kind == "true"))
    return {kind: {"quotes": len(rows), "verified": sum(rows)} for kind, rows in outcomes.items()} | {"missed": missed}


def measure_cached_share(workload: Workload, layout: Any, cache: int) -> float:
    """The percentage of rendered documents' tokens that are cached, by simulation on real prompts."""
    prompts = list(Simulator(workload, TOKENIZER, settings=Settings(layout=layout)).generate_prompts(Policy()))
    hits = replay_prompts(prompts, SimulatedEngine(cache // 64)).hits
    lengths = np.array([sum(prompt.lengths.values()) for prompt in prompts])
    cached = (np.array(hits) - [prompt.segments.prefix_len for prompt in prompts]).clip(0, lengths)
    return round(float(100 * cached.sum() / lengths.sum()), 1)


def main(workloads: Path, out: Path = RESULTS) -> None:
    """WORKLOADS holds the directories nq, squad and mtrag."""
    text = " ".join(passage.text for passage in load_workload(workloads / "nq").corpus.values())
    cyrillic = text.translate({ord("a") + n: 0x430 + n for n in range(26)})
    results: dict[str, Any] = {
        f"{name}, {count} documents, {false:.0%} false, ms": time_verification(some, count, false)
        for name, some in (("English", text), ("Cyrillic", cyrillic))
        for count in (1, 100)
        for false in (0, 0.2)
    }
    texts = [p.text for name in ("nq", "squad", "mtrag") for p in load_workload(workloads / name).corpus.values()]
    print(results := results | time_many_quotes(text) | {"accuracy": measure_accuracy(texts, 5000)}, flush=True)
    for name in ("squad", "mtrag"):
        workload = load_workload(workloads / name)
        cache = compute_cache_tokens(workload, "medium")
        results[name] = {
            one: measure_cached_share(workload, one, cache) for one in ("compact", "provenance", "quote-first")
        }
    save(out / "citations.json", results)


if __name__ == "__main__":
    typer.run(main)

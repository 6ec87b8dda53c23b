"""Builds the grid's requests, and runs them."""

import json
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, product
from typing import Any, NamedTuple

from ctx_engine.api.client import RequestResult, raise_on_error
from ctx_engine.api.packing import pack
from ctx_engine.prompt.excerpts import index_sentences, score_documents
from ctx_engine.request.errors import InputError
from ctx_engine.request.settings import Settings
from ctx_engine.reuse.registry import resolve_options
from ctx_engine.tools.journal import Journal
from ctx_engine.tools.measure.corpus import Corpus
from ctx_engine.tools.measure.tasks import Task
from ctx_engine.tools.workload import Passage, build_chat_messages

CONTROL = 0  # the length value that means evidence only, without distractors
BASELINE = "baseline"
_index_cached = lru_cache(65_536)(index_sentences)


def _count_bytes(passage: Passage) -> int:
    return len(f"{passage.title}{passage.text}".encode()) + 24


@dataclass(frozen=True)
class Variant:
    name: str
    ctx: dict[str, Any]
    top: int | None = None  # send only this many documents, ranked by term overlap

    @classmethod
    def parse(cls, text: str, settings: Settings) -> "Variant":
        """From `key=value,key=value`: any `ctx` option, or `top`."""
        ctx: dict[str, Any] = {}
        for key, _, value in (pair.strip().partition("=") for pair in text.split(",")):
            try:
                ctx[key.strip()] = json.loads(value)
            except ValueError:
                ctx[key.strip()] = value.strip()
        top = ctx.pop("top", None)
        if not (top is None or (isinstance(top, int) and top > 0)):
            raise InputError("--compare", f"`top` must be a positive integer; got {top!r}")
        resolve_options(settings, ctx)
        return cls(text, ctx, top)


@dataclass(frozen=True)
class Trial:
    variant: str
    task: str
    length: int
    depth: float
    question_index: int
    passed: bool
    result: RequestResult


class Case(NamedTuple):
    question_index: int
    depth: float
    context: list[Passage]


@dataclass(frozen=True)
class Grid:
    corpus: Corpus
    tasks: Mapping[str, Sequence[Task]]  # the distinct questions of each
    lengths: Sequence[int | None]  # in tokens; None is the whole corpus
    depths: Sequence[float]
    seeds: int
    variants: Sequence[Variant]
    settings: Settings
    max_tokens: int
    is_intact: bool = False  # files are sent whole and in order, and not as shuffled passages

    @property
    def size(self) -> int:
        """An upper bound on the number of trials."""
        counts = [len(row) if self.is_intact else len(self.depths) * self.seeds for row in self.tasks.values()]
        return len(self.variants) * (len(self.lengths) + 1) * sum(counts)

    def run(self, journal: Journal, advance: Callable[[int], None]) -> Iterator[Trial]:
        """Every length and variant uses the same questions as the control."""
        costs = self._estimate_tokens(journal)
        total = round(sum(costs.values()))
        if (longest := max(filter(None, self.lengths), default=0)) > 1.1 * total:
            raise InputError("--lengths", f"the corpus has about {total:,} tokens, too few to fill {longest:,}")
        build_cases = self._build_intact_cases if self.is_intact else self._build_shuffled_cases
        cells = product([CONTROL, *(n or total for n in self.lengths)], self.tasks)
        for (length, name), cases in {cell: build_cases(self.tasks[cell[1]], cell[0], costs) for cell in cells}.items():
            tasks = [self.tasks[name][case.question_index] for case in cases]
            for variant in self.variants:
                requests = [self._build_request(t, case.context, variant) for t, case in zip(tasks, cases, strict=True)]
                for case, task, result in zip(cases, tasks, journal.fetch_results(requests, advance), strict=True):
                    passed = task.check_answer(result.text)
                    yield Trial(variant.name, name, length, case.depth, case.question_index, passed, result)

    def _build_shuffled_cases(self, tasks: Sequence[Task], length: int, costs: Mapping[Passage, float]) -> list[Case]:
        """Fewer questions than `depths` times `seeds` are repeated, but no prompt is."""
        cases = dict[tuple[object, ...], Case]()
        for seed, depth in enumerate(depth for depth in self.depths for _ in range(self.seeds)):
            context = self._build_context(tasks[index := seed % len(tasks)], length, depth, seed, costs)
            cases.setdefault((index, *context), Case(index, depth, context))
        return list(cases.values())

    def _build_intact_cases(self, tasks: Sequence[Task], length: int, costs: Mapping[Passage, float]) -> list[Case]:
        """Each question once, among the neighboring files that fit in `length`. Its depth is the nearest column."""
        cases, files = [], self.corpus.files
        bounds = list(accumulate((costs[file] for file in files), initial=0.0))
        for index, task in enumerate(tasks):
            indices, excerpt = [excerpt.file_index for excerpt in task.excerpts], task.excerpts[0]
            start, end = min(indices), max(indices) + 1
            if length and (size := round(bounds[end] - bounds[start])) > 1.1 * length:
                raise InputError("--lengths", f"{files[start].id} needs {size:,} tokens to stay intact; got {length:,}")
            rng = random.Random(index)
            while fitting := [
                (a, b)
                for a, b in ((start - 1, end), (start, end + 1))
                if a >= 0 and b <= len(files) and bounds[b] - bounds[a] <= length + 1
            ]:
                start, end = rng.choice(fitting)
            file = files[excerpt.file_index]
            position = bounds[excerpt.file_index] + costs[file] * sum(excerpt.span) / 2 / len(file.text)
            depth = (position - bounds[start]) / (bounds[end] - bounds[start])
            column = min((abs(column - depth), column) for column in self.depths)[1]
            cases.append(Case(index, column, files[start:end] if length else task.evidence))
        return sorted(cases, key=lambda case: case.context[0].id)  # so that the server reads each context once

    def _estimate_tokens(self, journal: Journal) -> dict[Passage, float]:
        """Estimates each passage's token count from the server's count for a sample, since the tokenizer is unknown."""
        sample = random.Random(0).sample(self.corpus.passages, min(len(self.corpus.passages), 4))
        request = self._build_request(Task("?", [], []), sample, self.variants[0]) | {"max_tokens": 1}
        empty_request = {"messages": build_chat_messages("?"), "max_tokens": 1}
        empty, full = raise_on_error(journal.fetch_results([empty_request, request], lambda count: None))
        if full.prompt_tokens <= empty.prompt_tokens:
            raise InputError("the server", "reports no `usage` in a stream, so lengths cannot be measured")
        rate = (full.prompt_tokens - empty.prompt_tokens) / sum(map(_count_bytes, sample))
        return {p: _count_bytes(p) * rate for p in (self.corpus.files if self.is_intact else self.corpus.passages)}

    def _build_context(
        self, task: Task, length: int, depth: float, seed: int, costs: Mapping[Passage, float]
    ) -> list[Passage]:
        rng, remaining, context = random.Random(seed), length - sum(costs.get(p, 24) for p in task.evidence), []
        use_all = length >= round(sum(costs.values()))
        for passage in rng.sample(self.corpus.passages, len(self.corpus.passages)):
            if not use_all and remaining < costs[passage] / 2:
                break
            if not any(passage.text in evidence.text for evidence in task.evidence):
                context.append(passage)
                remaining -= costs[passage]
        for passage in task.evidence[1:]:
            context.insert(rng.randint(0, len(context)), passage)
        context.insert(round(depth * len(context)), task.evidence[0])
        return context

    def _build_request(self, task: Task, context: list[Passage], variant: Variant) -> dict[str, Any]:
        """Keeps the order of `context`. The ranks that other orders and `top` use come from term overlap."""
        scores = score_documents(task.question, [_index_cached(passage.text, passage.title) for passage in context])
        ranked = sorted(range(len(context)), key=lambda n: -scores[n])[: variant.top]
        documents = {n: {"title": context[n].title, "text": context[n].text, "rank": r} for r, n in enumerate(ranked)}
        defaults = {} if {"order", "compress"} & variant.ctx.keys() else {"order": "as-sent", "excerpts": 0}
        request = {
            "messages": build_chat_messages(task.question),
            "documents": [documents[n] for n in (ranked if variant.top else sorted(ranked))],
            "ctx": defaults | variant.ctx,
            "max_tokens": self.max_tokens * (4 if variant.ctx.get("layout") == "quote-first" else 1),
        }
        return pack(request, self.settings).request

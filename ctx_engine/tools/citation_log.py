"""Checks every answer in a log of requests and replies, and keeps the worst."""

import heapq
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ctx_engine.api.verification import check_reply
from ctx_engine.citations.page import PageEntry
from ctx_engine.request.errors import InputError
from ctx_engine.request.settings import Settings
from ctx_engine.tools.request_log import RequestLog

NUM_WORST = 20


@dataclass
class CitationSummary:
    num_answers: int = 0
    problems: Counter[str] = field(default_factory=Counter)  # answers with each, and under "any" with at least one
    worst: list[PageEntry] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    @property
    def fields(self) -> dict[str, Any]:
        rates = {
            name: {"answers": count, "rate": count / self.num_answers} for name, count in self.problems.most_common()
        }
        worst = [{"name": name, "citation_problems": answer.problems} for name, _, answer in self.worst]
        return {"answers": self.num_answers, "problems": rates, "worst": worst, "skipped": self.skipped}

    def describe_rates(self) -> list[str]:
        rates = [f"{name:17}{count:7,}{count / self.num_answers:8.1%}" for name, count in self.problems.most_common()]
        worst = [f"Worst: {', '.join(name for name, *_ in self.worst[:5])}"] if self.worst else ["Problems: none"]
        return [f"{self.num_answers:,} answers checked", *rates, *worst, *self.skipped]


def check_log(path: Path, settings: Settings) -> CitationSummary:
    """Answers rank by their false citations, and then by their strict findings."""
    log, summary, heap = RequestLog(path), CitationSummary(), list[tuple[tuple[int, int, int], PageEntry]]()
    for request in log:
        try:
            if request.reply is None:
                raise InputError("", "no `response`, `reply` or `answer`")
            spec, answer = check_reply(request.body, request.reply, settings)
        except InputError as error:
            log.skip_line(request.line, f"invalid `{error.field.partition('[')[0]}`" if error.field else error.problem)
            continue
        summary.num_answers += 1
        if answer.problems:
            summary.problems.update(["any", *answer.problems])
            num_false = sum(bool(source.problem) for citation in answer.citations for source in citation.sources)
            entry = (num_false, len(answer.findings), -request.line), (f"line {request.line}", spec, answer)
            heap = heapq.nlargest(NUM_WORST, [*heap, entry], key=lambda item: item[0])
    log.raise_if_empty(summary.num_answers)
    summary.worst, summary.skipped = [entry for _, entry in heap], log.describe_skipped()
    return summary

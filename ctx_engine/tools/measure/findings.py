"""Aggregates trials into accuracies with confidence intervals, an effective length and its likely cause."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import takewhile

from ctx_engine.tools.intervals import Z, compute_binomial_tail, estimate_share
from ctx_engine.tools.measure.grid import CONTROL, Trial

# With fewer, Wilson's interval can exclude the true accuracy in 11% of runs, so the exact test must agree with it.
MAX_EXACT_QUESTIONS = 200


@dataclass(frozen=True)
class Score:
    trials: int
    questions: int  # distinct ones, which are the interval's samples: answers to one question are not independent
    accuracy: float
    interval: tuple[float, float]  # Wilson's, at 95%
    prompt_tokens: int
    median_ttft_ms: float

    @classmethod
    def from_trials(cls, trials: Sequence[Trial]) -> "Score":
        groups = group_trials(trials, lambda trial: trial.question_index).values()
        share, low, high = estimate_share([statistics.fmean(trial.passed for trial in group) for group in groups])
        tokens = round(statistics.fmean(trial.result.prompt_tokens for trial in trials))
        ttft = round(1000 * statistics.median(trial.result.ttft for trial in trials), 1)
        return cls(len(trials), len(groups), round(share, 4), (round(low, 3), round(high, 3)), tokens, ttft)

    def count_missing_questions(self, threshold: float) -> int | None:
        """How many more, at this accuracy, would put `threshold` outside the interval. None if no number would."""
        if not (variance := threshold * (1 - threshold)):
            return 0
        if self.accuracy == threshold:
            return None
        count = max(math.ceil(Z * Z * variance / (self.accuracy - threshold) ** 2), self.questions)
        while count < MAX_EXACT_QUESTIONS and compute_binomial_tail(self.accuracy, count, threshold) > 0.025:
            count += 1
        return count - self.questions


@dataclass(frozen=True)
class Finding:
    variant: str
    task: str
    by_length: dict[int, Score]  # length 0 is the control
    by_cell: dict[int, dict[float, Score]]  # by length, then depth
    effective_length: int | None  # the longest length up to which every one passes; None if the next is undecided
    cause: str  # none, task, position, length or inconclusive
    verdict: str
    missing_questions: int | None  # to decide the first undecided length


def group_trials[Key](trials: Iterable[Trial], key: Callable[[Trial], Key]) -> dict[Key, list[Trial]]:
    groups = defaultdict(list)
    for trial in trials:
        groups[key(trial)].append(trial)
    return dict(groups)


def compute_findings(trials: Iterable[Trial], threshold: float) -> list[Finding]:
    """Trials whose request failed are excluded."""
    groups = group_trials((t for t in trials if not t.result.error), lambda t: (t.variant, t.task))
    return [_compute_finding(*key, group, threshold) for key, group in groups.items()]


def _compute_finding(variant: str, task: str, trials: list[Trial], threshold: float) -> Finding:
    """Lengths are tested in ascending order up to the first that does not pass, so their errors do not add up."""
    lengths = dict(sorted(group_trials(trials, lambda trial: trial.length).items()))
    by_length = {length: Score.from_trials(group) for length, group in lengths.items()}
    by_cell = {length: _score_by_depth(group) for length, group in lengths.items()}
    missing = {length: score.count_missing_questions(threshold) for length, score in by_length.items()}
    passes = {length: score.accuracy >= threshold for length, score in by_length.items() if missing[length] == 0}
    passing = list(takewhile(passes.get, lengths))
    effective, first = max(passing, default=0), next(iter(list(lengths)[len(passing) :]), None)
    holds = f"holds to {effective:,} tokens and " if effective else ""
    if first is None:
        cause, verdict = "none", f"meets the bar at every length tried, up to {effective:,} tokens"
    elif first not in passes:
        where = f"at {first:,} tokens" if first else "with the evidence alone"
        count = missing[first]
        remedy = f"about {count:,} more questions would decide" if count else "the accuracy equals the bar"
        verdict = f"{holds}{'is ' * bool(holds)}inconclusive {where}: {remedy}"
        if failing := list(takewhile(lambda length: passes.get(length) is False, reversed(lengths))):
            verdict += f"; it fails from {failing[-1]:,} tokens"
        return Finding(variant, task, by_length, by_cell, None, "inconclusive", verdict, count)
    elif first == CONTROL:
        cause, verdict = "task", "fails with the evidence alone: the task is too hard for this model, at any position"
    else:
        depths = _score_by_depth([trial for trial in trials if trial.length >= first])
        worst, best = (extremum(depths, key=lambda depth: depths[depth].accuracy) for extremum in (min, max))
        verdict = f"{holds}fails at {first:,} tokens"
        if depths[worst].interval[1] < depths[best].interval[0]:
            cause, verdict = "position", f"{verdict}, by position: depth {worst:.0%} is worse than depth {best:.0%}"
        else:
            cause, verdict = "length", f"{verdict}, with no clear difference between depths"
    return Finding(variant, task, by_length, by_cell, effective, cause, verdict, 0)


def _score_by_depth(trials: list[Trial]) -> dict[float, Score]:
    return {depth: Score.from_trials(group) for depth, group in sorted(group_trials(trials, lambda t: t.depth).items())}

"""Compares an arm's replies with the exact run's, and selects a ratio."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ctx_engine.api.client import RequestResult
from ctx_engine.tools.intervals import Estimate, estimate_mean, estimate_share
from ctx_engine.tools.measure.tasks import contains_answer
from ctx_engine.tools.request_log import LoggedRequest

MIN_PROBABILITY = 1e-6


@dataclass(frozen=True)
class Comparison:
    """Shares are of the exact run's. `extra_changed` is the share of answers that differ, less the noise floor's."""

    computed_tokens: int
    token_share: Estimate
    median_ttft_ms: float
    ttft_share: Estimate  # of the means
    identical: Estimate
    extra_changed: Estimate
    divergence: Estimate  # KL a token, in nats
    accuracy: Estimate | None
    accuracy_change: Estimate | None

    @property
    def loss(self) -> Estimate:
        """What the operator's tolerance limits."""
        if change := self.accuracy_change:
            return Estimate(-change.value, -change.high, -change.low)
        return self.extra_changed


def compare_replies(
    sample: Sequence[LoggedRequest],
    exact: Sequence[RequestResult],
    again: Sequence[RequestResult],
    ours: Sequence[RequestResult],
) -> Comparison:
    identical, is_stable = ([*map(is_identical, exact, replies)] for replies in (ours, again))
    graded = [
        [contains_answer(reply.text, request.answers) for reply in pair]
        for request, *pair in zip(sample, exact, ours, strict=True)
        if request.answers
    ]
    return Comparison(
        sum(reply.computed_tokens for reply in ours),
        estimate_mean(*([reply.computed_tokens for reply in replies] for replies in (ours, exact))),
        1000 * statistics.median(reply.ttft for reply in ours),
        estimate_mean(*([reply.ttft for reply in replies] for replies in (ours, exact))),
        estimate_share(identical),
        estimate_mean([floor - same for floor, same in zip(is_stable, identical, strict=True)]),
        estimate_mean([*map(compute_divergence, exact, ours)]),
        estimate_share([after for _, after in graded]) if graded else None,
        estimate_mean([after - before for before, after in graded]) if graded else None,
    )


def is_identical(exact: RequestResult, ours: RequestResult) -> bool:
    """Tokens also cover tool calls and reasoning."""
    return (exact.text, exact.tokens) == (ours.text, ours.tokens)


def compute_divergence(exact: RequestResult, ours: RequestResult) -> float:
    """The mean KL divergence up to the first token that differs, after which the two contexts differ too.

    Tokens outside either reply's top few count as one, so it is a lower bound.
    """
    values = []
    for first, second, p, q in zip(exact.tokens, ours.tokens, exact.top_logprobs, ours.top_logprobs, strict=False):
        pairs = [(math.exp(p[token]), math.exp(q[token])) for token in p if token in q]
        pairs.append((1 - sum(a for a, _ in pairs), 1 - sum(b for _, b in pairs)))
        values.append(sum(a * math.log(a / max(b, MIN_PROBABILITY)) for a, b in pairs if a > MIN_PROBABILITY))
        if first != second:
            break
    return max(statistics.fmean(values or [0]), 0)


def select_ratio(comparisons: Mapping[float, Comparison], tolerance: float) -> float | None:
    """Returns the cheapest ratio that saves tokens within `tolerance`.

    One that passes below a higher one that fails is taken for chance, since more recomputation is more exact.
    """
    floor = max((ratio for ratio, row in comparisons.items() if row.loss.value > tolerance), default=-1)
    costs = {
        ratio: row.computed_tokens for ratio, row in comparisons.items() if ratio > floor and row.token_share.high < 1
    }
    return min(costs, key=costs.__getitem__, default=None)

"""95% intervals."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

Z, NUM_RESAMPLES = 1.96, 2000


class Estimate(NamedTuple):
    value: float
    low: float
    high: float


def estimate_share(outcomes: Sequence[float]) -> Estimate:
    """Wilson's interval. It is conservative for outcomes between 0 and 1."""
    n, share = len(outcomes), sum(outcomes) / len(outcomes)
    center, margin = share + Z * Z / (2 * n), Z * math.sqrt(share * (1 - share) / n + (Z / (2 * n)) ** 2)
    return Estimate(share, *(abs(center + sign * margin) / (1 + Z * Z / n) for sign in (-1, 1)))


def compute_binomial_tail(share: float, count: int, probability: float) -> float:
    """The chance of a share at least this far from `probability`, on the same side, in `count` outcomes."""
    if share > probability:
        share, probability = 1 - share, 1 - probability
    hits = range(math.ceil(share * count - 0.01) + 1)  # `share` may be rounded
    return sum(math.comb(count, k) * probability**k * (1 - probability) ** (count - k) for k in hits)


def estimate_mean(values: ArrayLike, baseline: ArrayLike | None = None) -> Estimate:
    """The bootstrap's interval. With a paired `baseline`, it is of the ratio of the two means."""
    values, rng = np.asarray(values, float), np.random.default_rng(0)
    baseline = np.ones_like(values) if baseline is None else np.asarray(baseline, float)
    samples = (rng.integers(len(values), size=len(values)) for _ in range(NUM_RESAMPLES))
    low, high = np.percentile([values[sample].sum() / baseline[sample].sum() for sample in samples], [2.5, 97.5])
    return Estimate(float(values.sum() / baseline.sum()), float(low), float(high))

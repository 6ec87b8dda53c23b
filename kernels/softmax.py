"""An online softmax of `scale * scores` that also keeps a weighted mean, from which entropy follows.

Its state is (m_i, l_i, acc) for each row: the maximum in base 2, the sum of weights, and the weighted sum of values.
Scores stay unscaled, so that scaling and subtracting the maximum are one FMA. `scale` must be above 1e-9.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
MASK_VALUE = tl.constexpr(-1e30)  # finite, so that no product is NaN; once scaled, still far below the initial m_i


@triton.jit
def apply_softcap(scores: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    """Limits `scale * scores` to ±SOFTCAP by tanh. The result is unscaled."""
    if SOFTCAP > 0:
        scores = (2 * tl.sigmoid(scores * (2 * scale / SOFTCAP)) - 1) * (SOFTCAP / scale)
    return scores


@triton.jit
def init_softmax(NUM_ROWS: tl.constexpr) -> tl.tuple:
    return tl.full([NUM_ROWS], -1e20, tl.float32), tl.zeros([NUM_ROWS], tl.float32), tl.zeros([NUM_ROWS], tl.float32)


@triton.jit
def update_online_softmax(state: tl.tuple, scores: tl.tensor, values: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """`scores` and `values` are [row, n]."""
    m_i, l_i, acc = state
    m_new = tl.maximum(m_i, tl.max(scores, 1) * (scale * LOG2_E))
    p, alpha = tl.exp2(scores * (scale * LOG2_E) - m_new[:, None]), tl.exp2(m_i - m_new)
    return m_new, l_i * alpha + tl.sum(p, 1), acc * alpha + tl.sum(p * values, 1)


@triton.jit
def finalize_softmax(state: tl.tuple) -> tuple[tl.tensor, tl.tensor]:
    """The log-sum-exp in nats and the mean value. A fully masked row gives MASK_VALUE and 0."""
    m_i, l_i, acc = state
    divisor = tl.maximum(l_i, 1e-30)
    return tl.where(l_i == 0, MASK_VALUE, (m_i + tl.log2(divisor)) / LOG2_E), acc / divisor

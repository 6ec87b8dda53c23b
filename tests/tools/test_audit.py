import math

import pytest

from ctx_engine.api.client import RequestResult
from ctx_engine.tools.audit.comparison import compare_replies, compute_divergence, select_ratio
from ctx_engine.tools.request_log import LoggedRequest


def build_reply(text, computed=100, probability=0.9):
    tokens = text.split()
    logprobs = [{"yes": math.log(probability), "no": math.log(1 - probability)}] * len(tokens)
    return RequestResult(text=text, ttft=computed, prompt_tokens=computed, tokens=tokens, top_logprobs=logprobs)


def compare(num_changed, computed, num_unstable=0, answers=()):
    exact, again, ours = (
        [build_reply("no" if index < count else "yes", tokens) for index in range(100)]
        for count, tokens in ((0, 100), (num_unstable, 100), (num_changed, computed))
    )
    return compare_replies([LoggedRequest(1, {}, answers)] * 100, exact, again, ours)


def test_divergence_covers_the_tokens_with_equal_contexts():
    exact, ours = build_reply("yes yes yes"), build_reply("yes no yes", probability=0.5)
    ours.top_logprobs = [*ours.top_logprobs[:2], {"yes": -20.0}]
    assert compute_divergence(exact, ours) == pytest.approx(0.9 * math.log(1.8) + 0.1 * math.log(0.2))
    assert compute_divergence(exact, exact) == 0


def test_the_tolerance_is_on_changes_beyond_the_noise_floor_or_else_on_accuracy():
    row = compare(12, 40, num_unstable=10)
    assert (row.identical.value, row.loss.value, row.token_share.value) == pytest.approx((0.88, 0.02, 0.4))
    assert row.identical.low < 0.88 < row.identical.high and row.accuracy is None
    assert compare(12, 40, 10, ["yes"]).loss.value == -compare(12, 40, 10, ["no"]).loss.value == pytest.approx(0.12)


def test_the_cheapest_ratio_within_the_tolerance_is_selected():
    rows = {0: compare(4, 20), 0.15: compare(9, 35), 0.3: compare(3, 50), 0.5: compare(1, 70), 1: compare(0, 100)}
    assert [select_ratio(rows, tolerance) for tolerance in (0.1, 0.05, 0.02, 0)] == [0, 0.3, 0.5, None]

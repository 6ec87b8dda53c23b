import itertools
import random

import pytest

from ctx_engine.planning._merge import plan
from ctx_engine.planning.merging import BatchPlanner


def plan_requests(requests, lengths, head=0, block=1):
    batch = BatchPlanner()
    for request in requests:
        batch.add_request({key: lengths[key] for key in request})
    result = list(batch.plan_requests(head, block))
    assert sorted(number for number, _ in result) == list(range(len(requests)))
    assert all(sorted(ranks) == list(range(len(requests[number]))) for number, ranks in result)
    return [tuple(requests[number][rank] for rank in ranks) for number, ranks in result]


def count_saved_tokens(prompts, lengths, head=0, block=1):
    """By a cache that holds only the previous prompt."""
    total = 0
    for previous, prompt in itertools.pairwise(prompts):
        common = itertools.takewhile(lambda pair: pair[0] == pair[1], zip(previous, prompt, strict=False))
        total += (head + sum(lengths[key] for key, _ in common)) // block * block
    return total


@pytest.mark.parametrize(("head", "block"), [(0, 1), (20, 64)])
def test_small_plans_match_brute_force(head, block):
    rng = random.Random(0)
    for _ in range(40):
        lengths = [rng.randint(30, 300) for _ in range(6)]
        requests = [rng.sample(range(6), rng.randint(1, 3)) for _ in range(5)]
        every = itertools.product(*map(itertools.permutations, requests))
        best = max(count_saved_tokens(sorted(prompts), lengths, head, block) for prompts in every)
        assert count_saved_tokens(plan_requests(requests, lengths, head, block), lengths, head, block) == best


@pytest.mark.parametrize("count", [0, 1, 2, 300, 25_000])
def test_a_document_in_every_request_comes_first(count):
    rng = random.Random(count)
    requests = [[*rng.sample(range(1, 3 * count + 9), 3), 0] for _ in range(count)]
    prompts = plan_requests(requests, [100] * (3 * count + 9))
    assert count < 3 or {prompt[0] for prompt in prompts} == {0}


def test_identical_empty_and_lone_requests():
    requests = [[1, 2, 3]] * 100 + [[], [5, 4], []] + [[3, 2, 1]] * 100
    prompts = plan_requests(requests, [10] * 6)
    assert len(set(prompts[:200])) == 1 and prompts[200:] == [(), (5, 4), ()]


@pytest.mark.parametrize(
    ("offsets", "documents", "lengths"),
    [([], [], []), ([0, 2], [0], [1]), ([0, 1], [1], [1]), ([0, 2], [0, 0], [1]), ([0, 1], [0], [0])],
)
def test_the_native_loop_checks_its_input(offsets, documents, lengths):
    with pytest.raises(ValueError):
        plan(offsets, documents, lengths, 0, 1)

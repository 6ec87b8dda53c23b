import hashlib
import random
from array import array
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctx_engine.reuse import passages
from ctx_engine.reuse.passages import PassageIndex

CONTROL, PUNCTUATION = 2, 3
ENCODER = SimpleNamespace(control_ids=[CONTROL], has_letter=lambda token: token >= 100)
SCOPE = hashlib.sha256(b"a").digest()


def generate_text(seed, length=120):
    return random.Random(seed).choices(range(100, 50_000), k=length)


def find(index, *parts, scope=SCOPE, is_stored=False):
    """Returns each passage's start, end and whole length, and checks that the prompt has a prefix of it."""
    token_ids = array("i", [token for part in parts for token in part])
    found, end = index.find_passages(token_ids, scope, lambda _: is_stored), 0
    for passage in found:
        assert end <= passage.start <= passage.end - passages.MIN_PASSAGE_TOKENS
        assert passage.token_ids.startswith(token_ids[passage.start : (end := passage.end)].tobytes())
        assert {CONTROL, passages.SEPARATOR}.isdisjoint(array("i", passage.token_ids))
    return [(passage.start, passage.end, len(passage.token_ids) // 4) for passage in found]


@pytest.fixture
def index():
    return PassageIndex(ENCODER, 0)


A, B, C = map(generate_text, "abc")


def test_a_match_grows_to_the_passage_and_keeps_its_extent_under_other_numbering(index):
    assert find(index, [10, PUNCTUATION], A, [11, PUNCTUATION], B, [12]) == []
    assert find(index, [11, PUNCTUATION], B, [13, PUNCTUATION], A, [14]) == [(2, 122, 120), (124, 244, 120)]
    assert find(index, C, A, B) == [(120, 240, 120), (240, 360, 120)]


def test_another_scope_finds_nothing(index):
    find(index, A)
    assert find(index, A, scope=hashlib.sha256(b"b").digest()) == [] != find(index, A)


def test_no_passage_crosses_a_control_token(index):
    find(index, A, [CONTROL], B)
    assert find(index, A, [CONTROL], B) == [(0, 120, 120), (121, 241, 120)]


@pytest.mark.parametrize("edit", [[7], [60_000, 60_001], []])
def test_text_after_an_edit_is_a_passage_of_its_own(index, edit):
    for _ in range(2):
        find(index, A, B, is_stored=True)
    start = 120 + len(edit)
    assert find(index, A, edit, B[1:], is_stored=True) == [(0, 120, 240), (start, start + 119, 119)]


def test_passages_that_came_together_are_split_unless_stored(index):
    for _ in range(2):
        find(index, A, B)
    assert find(index, A, [5], is_stored=True) == [(0, 120, 240)]
    assert find(index, [5], B) == [(1, 121, 120)]
    assert find(index, A, B) == [(0, 120, 120), (120, 240, 120)]


def test_a_shared_title_stays_with_its_own_passage(index):
    title = generate_text("title", 6)
    find(index, title, A, title, B, [4], title, C)
    assert find(index, title, A, title, C) == [(0, 126, 126), (126, 252, 126)]


def test_text_in_use_outlives_the_buffer_and_other_text_does_not(monkeypatch):
    monkeypatch.setattr(passages, "MIN_CAPACITY", 4096)
    index = PassageIndex(ENCODER, 0)
    find(index, A, [CONTROL], B)
    for seed in range(100):
        assert find(index, A, generate_text(seed, 300)) == [(0, 120, 120)]
    assert find(index, B) == []


@pytest.mark.parametrize("period", [1, 2, 7, 40])
def test_repetitive_text_takes_few_comparisons(index, monkeypatch, period):
    calls, count_equal = [], passages._count_equal
    monkeypatch.setattr(passages, "_count_equal", lambda *arrays: calls.append(1) or count_equal(*arrays))
    for seed in range(12):
        for _ in range(2):
            find(index, generate_text(seed, period) * (20_000 // period))
    assert 0 < len(calls) < 200


PARTS = st.sampled_from([A, B, C, A[:50], A[30:], B[::-1], [CONTROL], [PUNCTUATION], [150] * 70, [150, 151] * 40])


@given(st.lists(st.tuples(st.lists(PARTS, max_size=8), st.booleans()), max_size=12))
def test_every_passage_is_confirmed_by_its_tokens(prompts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(passages, "MIN_CAPACITY", 1024)
        index = PassageIndex(ENCODER, 0)
    for parts, is_stored in prompts:
        assert all(end <= sum(map(len, parts)) for _, end, _ in find(index, *parts, is_stored=is_stored))

import unicodedata

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from ctx_engine import verify
from ctx_engine.citations.quotes import Quote, QuoteIndex
from ctx_engine.prompt import layout
from tests.helpers import request

SAMPLE = "the fee is not due Straße İzmir ﬁne café cafe\u0301s Ωμέγας 2.5 -7 <b> &amp; it’s “so” 薬は 😀"
WORDS = SAMPLE.split()
SPACES = [" ", "  ", "\n", "\r\n\t", "\u00a0"]
WORD_SPACE_PAIRS = st.lists(st.tuples(st.sampled_from(WORDS), st.sampled_from(SPACES)), min_size=1, max_size=30)


def verify_quote(quote, *documents):
    body = request("") | {"documents": list(documents)}
    (citation,) = verify(body, f'<quote doc="0">{quote}</quote>').citations
    return citation.sources[0]


@given(WORD_SPACE_PAIRS, st.integers(0, 1100), st.data())
def test_matching_quotes_are_verified(pairs, padding, data):
    first = data.draw(st.integers(0, len(pairs) - 1))
    last = data.draw(st.integers(first + 1, len(pairs)))
    prefix = "pad  \n" * padding + "".join(map("".join, pairs[:first]))
    original = "".join(map("".join, pairs[first:last])).rstrip()
    document = prefix + "".join(map("".join, pairs[first:]))
    quote = data.draw(st.sampled_from(SPACES)).join(word for word, _ in pairs[first:last])
    for transform in (str.upper, str.lower, lambda q: q.replace("’", "'").replace("“", '"'), layout.escape):
        quote = (
            transform(quote) if data.draw(st.booleans()) and not (transform is str.upper and "&" in quote) else quote
        )
    source = verify_quote(quote, document)
    assert source.verified and source.start_char_index <= len(prefix)
    assert source.cited_text == document[source.start_char_index : source.end_char_index] == source.cited_text.strip()
    assert Quote(source.cited_text).key == Quote(original).key


@given(WORD_SPACE_PAIRS, st.lists(st.sampled_from(WORDS), min_size=1, max_size=4))
def test_absent_quotes_are_rejected(pairs, words):
    document_words = [word for word, _ in pairs]
    assume(all(document_words[n : n + len(words)] != words for n in range(len(document_words))))
    assert verify_quote(layout.escape(" ".join(words)), "".join(map("".join, pairs))).problem == "altered"


@pytest.mark.parametrize(
    ("quote", "document"),
    [
        ("able to pay", "She is unable to pay."),
        ("5 mg", "Take 2.5 mg."),
        ("pay 30", "You pay 300."),
        ("pay 30", "You pay 30,000."),
        ("42 degrees", "It was -42 degrees."),
        ("You can", "You can’t go."),
        ("refundable", "It is non-refundable."),
        ("the rapist", "Ask the therapist."),
        ("10²", "It is 102."),
        ("fee ... due", "The fee is not due."),
        ("resume", "Send a résumé."),
    ],
)
def test_near_matches_are_rejected(quote, document):
    assert verify_quote(quote, document).problem == "altered"


def test_search_continues_after_an_invalid_boundary():
    assert verify_quote("able to pay", "Unable to pay, then able to pay.").start_char_index == 20


def test_unspaced_and_decomposed_text():
    document = "前文。" * 900 + "该药物不能与酒精同时服用。" + unicodedata.normalize("NFD", "Ngày hết hạn là mai")
    assert verify_quote("不能与酒精", document).cited_text == "不能与酒精"
    assert verify_quote("HẾT HẠN LÀ", document).cited_text == unicodedata.normalize("NFD", "hết hạn là")
    assert not [*QuoteIndex("a").find_spans(Quote("b"))]

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctx_engine import Settings, verify
from ctx_engine.api.pipeline import Pipeline
from ctx_engine.citations.answers import CitationParser
from ctx_engine.citations.grammar import build_answer_pattern
from ctx_engine.citations.scanner import get_id_style
from ctx_engine.prompt.instructions import NO_EVIDENCE
from tests.helpers import request

BODY = request("", ctx={"layout": "provenance"}) | {
    "documents": [
        {"id": "msa", "text": "Notice is 30 days. Fees are due monthly.", "page": 4, "source": "msa.pdf"},
        {"id": 1, "text": "The office opens at nine.", "page": "7-9"},
        {"id": 'odd, "id"; [2]', "text": "Dogs are not allowed."},
        "No id here.",
    ]
}
SPEC = Pipeline(Settings()).build_spec(BODY)
A, B, C, D = (rendered.label for rendered in SPEC.groups[0].documents)


def parse_answer(text, style="text"):
    return CitationParser(SPEC, style).parse(text)


def test_labels_become_ids_and_claims_get_their_sources():
    answer = parse_answer(f"Hello. Notice is 30 days [Source: {A}, Page: 4]. It opens at nine. [{B}][{D}]")
    assert answer.text == "Hello. Notice is 30 days [Source: msa, Page: 4]. It opens at nine. [1][3]"
    assert [(c.text, [(s.id, s.document_index) for s in c.sources]) for c in answer.citations] == [
        ("Notice is 30 days", [("msa", 0)]),
        ("It opens at nine.", [("1", 1), (None, 3)]),
    ]
    assert all(answer.text[c.start : c.end] == c.text for c in answer.citations) and not answer.problems


@pytest.mark.parametrize(
    ("text", "problems"),
    [
        (f'<quotes><quote doc="{A}">fees are due</quote></quotes><answer>Monthly</answer>', []),
        (f"```xml\n<quote doc='{C}'>“Dogs are not allowed.”</quote>\n```", []),
        (f"Yes [Source: {A}, Page: 4; Source: {B}, Page: 8] and no [source: {C}, page: n/a]", []),
        (f"Yes [Sources: {A}, {B}] and [Source: msa.pdf, p. 4]", []),
        (f'It says "Fees are due monthly." [Source: {B}] [Source: {A}]', []),
        (NO_EVIDENCE, []),
        (f"<quotes>\n</quotes>\n<answer>{NO_EVIDENCE}</answer>", []),
        ("Yes [Source: zzzz]", ["unknown_document"]),
        ("Yes [Source: 1]", ["unknown_document"]),  # that id is not in the prompt
        ("<quote>Fees are due</quote>", ["unknown_document"]),
        (f"Yes [Source: {A}, Page: 5]", ["wrong_page"]),
        (f"Yes [Source: {C}, Page: 1]", ["wrong_page"]),
        (f'<quote doc="{B}">Fees are due</quote>', ["misattributed"]),
        (f'<quote doc="{C}">Dogs are allowed</quote>', ["altered"]),
        (f'It says "Notice is 60 days. Fees are due" [Source: {A}]', ["altered"]),
        (f'<quote doc="{A}"> . </quote><quote doc="{A}"/>', ["empty"]),
        (f'<quote doc="{A}">Fees are due', ["unclosed"]),
        ("Thirty days.", ["uncited"]),
        (f"{NO_EVIDENCE} But it is thirty days.", ["uncited"]),
    ],
)
def test_citation_problems_are_reported(text, problems):
    assert parse_answer(text).problems == problems


def test_raw_and_served_answers_verify_offline():
    raw = f'Yes [Source: {C}]. Nine [Source: {B}, Page: 7] [{D}]. <quote doc="{C}">Dogs are not</quote>'
    served = parse_answer(raw)
    for text in (raw, served.text):
        result = verify(BODY, text)
        assert result.text == served.text and result.citations == served.citations and not result.problems


def test_markers_in_code_are_ignored():
    code = f"a[1] + f(x)[1] + rows?.[1], `[{A}]`, x = [1]\n```\nx [1]\n```\n~~~\n[{A}]\n~~~\n\n    also [1]\n\n"
    assert parse_answer(code).text == verify(BODY, code).text == code.replace(A, "msa")
    assert not (verify(BODY, code).citations or parse_answer(code).citations)
    assert len(verify(BODY, code + "Nine [1].").citations) == 1


FRAGMENTS = ["[Source: ", f"[{A}]", A, C, "]", "[", ", Page: 4", '<quote doc="', '">', "</quote>"]
FRAGMENTS += ["`", "```", "\n", " ", "x", "<"]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=25).map("".join), st.integers(1, 7))
def test_output_is_independent_of_chunk_size(text, size):
    parser = CitationParser(SPEC)
    streamed = "".join(parser.feed(text[n : n + size]) for n in range(0, len(text), size)) + parser.feed("", final=True)
    assert streamed == parse_answer(text).text and parser.build_answer() == parse_answer(text)


@given(
    st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=25).map("".join),
    st.sampled_from(["text", "json"]),
)
def test_citation_offsets_are_valid_for_any_answer(text, style):
    for answer in (parse_answer(text, style), verify(BODY, text)):
        assert all(0 <= c.start <= c.end and answer.text[c.start : c.end] == c.text for c in answer.citations)


def test_only_a_partial_marker_is_buffered():
    parser = CitationParser(SPEC)
    chunks = ["x < y, a[1", "] [Sou", "th] [Source: ", A[:2], A[2:] + "]", f' <quote doc="{A}">Fees', " are</qu"]
    expected = ["x < y, a[1", "] ", "[South] ", "", "[Source: msa]", ' <quote doc="msa">Fees', " are"]
    assert [parser.feed(chunk) for chunk in chunks] == expected


def test_structured_output_stays_valid():
    raw = json.dumps({"list": [1], "answer": f'No dogs [Source: {C}]. <quote doc="{C}">Dogs are\nnot</quote>'})
    answer = parse_answer(raw, get_id_style({"response_format": {"type": "json_object"}}))
    assert json.loads(answer.text)["answer"].startswith('No dogs [Source: odd, "id"; [2]]') and not answer.problems
    assert [citation.text for citation in answer.citations] == ["No dogs", "Dogs are\\nnot"]
    strict = {"response_format": {"type": "json_schema", "json_schema": {"schema": {"maxLength": 9}}}}
    for body in (strict, {"structured_outputs": {"regex": ".*"}}):
        assert parse_answer(raw, get_id_style(body)).text == raw


def test_a_dropped_document_cannot_be_cited():
    assert verify(BODY | {"ctx": {"budget": 18}}, "Nine [Source: 1]").problems == ["unknown_document"]


@pytest.mark.parametrize("layout", ["provenance", "quote-first"])
@given(st.data())
def test_answer_pattern_allows_only_valid_labels_and_pages(layout, data):
    spec = Pipeline(Settings()).build_spec(BODY | {"ctx": {"layout": layout}})
    text = data.draw(
        st.from_regex(re.compile(build_answer_pattern(spec, {})), fullmatch=True, alphabet=st.characters(codec="ascii"))
    )
    assert set(CitationParser(spec).parse(text).problems) <= {"altered", "empty", "misattributed"}

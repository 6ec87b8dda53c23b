"""False text that must not pass, true text that must, pages, abridged quotes and the strict check."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import ctx_engine
from ctx_engine import InputError, verify
from ctx_engine.citations import quotes
from ctx_engine.citations.tokens import TOKEN, compute_key
from ctx_engine.prompt.instructions import NO_EVIDENCE, RULES
from tests.helpers import request

DOCUMENTS = [
    {
        "id": "lease",
        "text": "The deposit is returned within ten days. Rent of 1,200 euros is due on 3 March 2024 to Ana Núñez.",
    },
    {
        "id": "rules",
        "text": "Pets are allowed in the yard. Guests may not, at any time, park there. 押金将在十天内退还。",
    },
]


def check_answer(answer, documents=DOCUMENTS, **ctx):
    return verify(request("", "Is it true that we must go now?", ctx=ctx) | {"documents": documents}, answer)


def list_results(answer, documents=DOCUMENTS):
    sources = [source for citation in check_answer(answer, documents).citations for source in citation.sources]
    return [source.problem or ("verified" if source.verified else source.name) for source in sources]


def check_quote(quote, text, attributes="", **fields):
    return (
        check_answer(f'<quote doc="0"{attributes}>{quote}</quote>', [{"text": text} | fields]).citations[0].sources[0]
    )


@pytest.mark.parametrize(
    "template",
    [
        *(
            f"It says {pair[0]}{{}}{pair[1]} [rules]."
            for pair in ('""', "''", "‘’", "“”", "„“", "«»", "»«", "『』", "「」", "‹›", "””")
        ),
        *(
            'According to [rules], "{}".',
            '[rules] says: "{}." That is all.',
            'It says "{} [rules]".',
            'It says **"{}"** (see [rules]).',
        ),
        *(
            "It says:\n\n> {}. [rules]",
            "See [rules]:\n\n> *{}*",
            '> "{}."\n> — The landlord [rules]',
            "- Item\n  > {}\n\n  [rules]",
        ),
    ],
)
def test_every_form_of_quote_is_checked(template):
    assert list_results(template.format("Pets are allowed in the yard")) == ["verified"]
    assert list_results(template.format("Pets aren't allowed in the house")) == ["altered"]
    assert list_results(template.format("The deposit is returned")) == ["misattributed"]


@pytest.mark.parametrize(
    ("answer", "results"),
    [
        ("写道：“押金将在十天内退还”[rules]。而非“押金永远不退还”[rules]。", ["verified", "altered"]),
        ('[lease] has "within ten days", while [rules] has "in the yard".', ["verified", "verified"]),
        ('Ten days [lease]. It adds "no questions are asked".', ["lease", "altered"]),
        ('Ten days [lease]. You asked if "we must go now".', ["lease"]),
        ("It's the tenants' yard, and the owners' too [rules].", ["rules"]),
        ('Ten days [lease]. Run `echo "a b c d"`.\n\n> **Note:** this is no advice.', ["lease"]),
        (
            "Days【lease】, pets［rules］, both[lease; rules] or 〔rules〕.",
            ["lease", "rules", "lease", "rules", "rules"],
        ),
        (
            "Days [lease]. Free [9]. Warm [heating]. Both [lease, doc7]. See [12] too.",
            ["lease", *["unknown_document"] * 2, "lease", *["unknown_document"] * 2],
        ),
        (
            "Days [lease]. He said [sic], [x] done, a [link](https://a.b/c), in [2019], xs[0], f(x)[3], y = [4].",
            ["lease"],
        ),
    ],
)
def test_markers_and_quotes_are_told_from_prose_and_code(answer, results):
    assert list_results(answer) == results


def test_a_subscript_is_no_marker_where_ids_are_numbers():
    answer = "Use items[1] or matrix[1][0] or foo([1]) here [0]. It is in the data[1]. Pets are fine[1] too."
    assert list_results(answer, ["a", "b"]) == ["0", "1", "1"]


def test_quotes_and_markers_in_json_strings():
    body = request("") | {"documents": ["Pets are allowed.", "No."], "response_format": {"type": "json_object"}}
    answer = verify(
        body, json.dumps({"pages": [1], "a": 'It says "Pets are allowed" [0].', "b": 'And "Cats are banned" [0]'})
    )
    assert [[source.problem for source in citation.sources] for citation in answer.citations] == [[None], ["altered"]]


@pytest.mark.parametrize(
    ("quote", "text"),
    [
        *(
            ("able to repay", f"He is un{joiner}able to repay.")
            for joiner in ("\u00ad", "-\n", "-\r\n  ", "- ", "\u200b", "**")
        ),
        *(("five days", f"In twenty{joiner}five days.") for joiner in ("-", "\u2011", " ", "-\n")),
        *(("20 mg", f"Take {sign}20 mg.") for sign in ("–", "−", "<", "1/", "10–", "0.", ".", "1:", "±")),
        *(
            ("is 10", f"It is 10{rest}.")
            for rest in (" 000", "\u202f000", "'000", " million", " bil-\nlion", "%", " 1/2", "½", "th", "万")
        ),
        *(
            ("十天", "在三十天内"),
            ("十天", "在三\n十天内"),
            ("可退还", "押金不可退还"),
            ("返金され", "返金されません"),
            ("가능", "환불은 불가능"),
        ),
        *(
            ("5 MW", "It is 5 mW."),
            ("5MW", "It is 5mW."),
            ("in MPa", "Given in mPa."),
            ("10 Mb", "Up to 10 MB."),
            ("3 G", "Add 3 g."),
        ),
        *(
            ("will resign", "He will re-sign."),
            ("is 23", "It is 2*3."),
            ("see [a](http://b.org)", "see [a](http://a.org)"),
        ),
    ],
)
def test_part_of_a_word_or_number_is_altered(quote, text):
    assert check_quote(quote, text).problem == "altered"


@pytest.mark.parametrize(
    ("quote", "text"),
    [
        *(
            ("the transport costs", f"All the trans{joiner}port costs.")
            for joiner in ("\u00ad", "-\n", "-\r\n ", "- ", "\u00ad\n")
        ),
        *(
            ("twenty-five days", "In twenty-\nfive days."),
            ("part\u2011time staff", "Part-time staff."),
            ("a cost-benefit", "A cost–benefit"),
        ),
        *(
            ("in ten days, or", f"Paid in {a}ten days{b}, or not.")
            for a, b in (("**", "**"), ("_", "_"), ("`", "`"), ("[", "](http://a.b)"))
        ),
        *(
            ("結束後の十日以内", "結束後の\n十日以内に"),
            ("and post-war art", "In pre- and post-war art."),
            ("no dogs", "> no\n> dogs"),
        ),
        *(
            ("AT 5 PM", "Come at 5 pm."),
            ("10 mL", "Add 10 ml."),
            ("10 000 euros", "It is 10\u00a0000 euros."),
            ("said 'no' twice", "said “no” twice"),
        ),
    ],
)
def test_a_broken_or_formatted_source_verifies(quote, text):
    source = check_quote(quote, text)
    assert source.verified and source.cited_text == text[source.start_char_index : source.end_char_index]


@given(
    st.lists(
        st.sampled_from(["a", "ab", "b", "1", "-", ". ", ", ", " ", "\n", "。", "天", "(", "*", "\u00ad"]), max_size=60
    ).map("".join),
    st.data(),
)
def test_segments_change_no_result(text, data):
    tokens = [*TOKEN.finditer(text)]
    first = data.draw(st.integers(0, max(len(tokens) - 1, 0)))
    quote = quotes.Quote(
        text[tokens[first].start() : tokens[first : first + data.draw(st.integers(1, 6))][-1].end()] if tokens else "a"
    )
    expected = [*quotes.QuoteIndex(text).find_spans(quote)]
    assert all(b"\0" + compute_key([m[0] for m in tokens if a <= m.start() < b]) == quote.key for a, b in expected)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(quotes, "SEGMENT_LENGTH", 2)
        assert [*quotes.QuoteIndex(text).find_spans(quote)] == expected


@pytest.mark.parametrize(
    ("quote", "omitted"),
    [
        ("[t]he fee is due", []),
        ("The fee ... in May", ["is due, after notice,"]),
        ("The fee is due […] in May [sic]", [", after notice,"]),
        ("[The charge] is due . . .", ["The fee", ", after notice, in May."]),
        ("Guests may ... park", None),
        ("... park there", None),
        ("The fee is [not] due", None),
        ("in May ... The fee", None),
        ("[un]due, after notice", None),
    ],
)
def test_an_abridged_quote_shows_what_it_omits_unless_that_negates(quote, omitted):
    source = check_quote(quote, "The fee is due, after notice, in May. Guests may not park there.")
    assert (source.problem, source.omitted) == ("altered" if omitted is None else "abridged", omitted)


def test_a_quote_of_our_own_excerpt_verifies():
    text = "The copper bridge is in Dover. Nobody knows who built the garden. The copper bridge is old."
    body = request("", ctx={"excerpts": 128, "layout": "quote-first"}) | {"documents": [text, "Bananas ripen quickly."]}
    excerpt = "The copper bridge is in Dover. ... The copper bridge is old."
    assert excerpt in ctx_engine.pack(body).request["messages"][-1]["content"]
    assert verify(body, f'<quote doc="0">{excerpt}</quote>').citations[0].sources[0].cited_text == text


@pytest.mark.parametrize(
    "fields", [{}, {"pages": [0, 20, 32]}, {"pages": [{"start": s, "label": n} for n, s in enumerate((0, 20, 32), 1)]}]
)
def test_a_quotes_page_is_reported_and_checked(fields):
    text = "Terms. Fees apply. \fNo parking.\fFees apply. No dogs.".replace("\f", " " if fields else "\f")
    fields = fields | {"sections": [{"start": 20, "label": "Rules"}]}
    source = check_quote("No dogs", text, **fields)
    assert (source.verified, source.page, source.section, source.ambiguous) == (True, "3", "Rules", None)
    wrong = check_quote("No dogs", text, ' page="1"', **fields)
    assert (wrong.problem, wrong.page) == ("wrong_page", "3")
    assert check_quote("Fees apply", text, ' page="3"', **fields).start_char_index == 32
    assert (
        check_quote("Fees apply", text, **fields).ambiguous
        and not check_quote("Fees apply", text, ' page="1"', **fields).ambiguous
    )
    body = request("", ctx={"layout": "provenance"}) | {"documents": [{"text": text} | fields]}
    assert "Page 2:\nNo parking.\n\nPage 3:" in ctx_engine.pack(body).request["messages"][-1]["content"]
    assert [verify(body, f"Yes [Source: 0, Page: {page}]").problems for page in (2, 4)] == [[], ["wrong_page"]]


def test_offsets_that_cannot_be_pages_are_refused():
    with pytest.raises(InputError, match=r"documents\[0\]\.pages: offsets must ascend"):
        check_quote("a", "a b", pages=[2, 1])


@pytest.mark.parametrize(
    ("answer", "findings"),
    [
        ("It is returned in 10 days [lease]. Ana Nunez gets 1200 euros on March 3rd, 2024. [lease]", []),
        ("It is returned in 14 days [lease].", ["14"]),
        ("Rent is due on March 10, 2025, to Ana Smith [lease].", ["March 10", "2025", "Smith"]),
        ("The rent is twelve hundred euros [rules]. Pets have ten days [rules][lease].", ["twelve hundred"]),
        (
            "Parking is free for all. Pets are allowed [rules]. Heating is included too.",
            ["Parking is free for all.", "Heating is included too."],
        ),
        (
            "# The main points\n\nThe list is:\n\n1. Pets may [rules].\n\nIs that all?\n```\nx = 1 + 2\n```",
            [],
        ),
        ('<quotes><quote doc="lease">within ten days</quote></quotes><answer>It takes 10 or 11 days.</answer>', ["11"]),
        ("押金将在十天内退还[rules]。押金在四十天内退还[rules]。", ["四十"]),
        (NO_EVIDENCE, []),
    ],
)
def test_the_strict_check(answer, findings):
    result = check_answer(answer, strict=True)
    assert [answer[finding.start : finding.end] for finding in result.findings] == findings
    assert bool(result.feedback) == bool(findings) and not check_answer(answer).problems


def test_a_probe_shows_a_citation_of_an_unread_document():
    rows = [{"region": "document", "document_index": n, "relevance": value} for n, value in enumerate((0.8, 0.2))]
    message = {"content": 'It is returned [lease]. Pets are allowed [rules]. So "in the yard" [rules].'}
    reply, body = (
        {"choices": [{"message": message}], "ctx": {"attention": rows}},
        request("") | {"documents": DOCUMENTS},
    )
    findings = verify(body | {"ctx": {"strict": True}}, reply).findings
    assert [(finding.text, finding.problem) for finding in findings] == [("Pets are allowed", "unread")]
    assert not verify(body, reply).problems


def test_the_reply_tells_which_documents_the_budget_dropped():
    body = request("") | {"documents": DOCUMENTS, "ctx": {"budget": 30}}
    for dropped, problems in (([], []), ([1], ["unknown_document"])):
        reply = {"choices": [{"message": {"content": "Pets [rules]."}}], "ctx": {"order": [0], "dropped": dropped}}
        assert verify(body, reply).problems == problems


def test_history_gets_its_labels_back():
    body = request("", ctx={"layout": "provenance", "placement": "first"}) | {
        "documents": [DOCUMENTS[0] | {"page": 1}, "Pets.", {"id": 1, "text": "No."}]
    }
    labels = (
        ctx_engine.pack(body)
        .request["messages"][1]["content"]
        .partition("best first: ")[2]
        .partition(".")[0]
        .split(", ")
    )
    raw = 'Yes [Source: {0}, Page: 1; Source: {2}]. No [{1}, {2}] or a[1]. <quote doc="{1}">Pets</quote>'.format(
        *labels
    )
    served = verify(body, raw)
    assert "[#1, 1]" in served.text and not served.problems and verify(body, served.text).citations == served.citations
    body["messages"] += [{"role": "assistant", "content": served.text}, {"role": "user", "content": "Why?"}]
    assert ctx_engine.pack(body).request["messages"][2]["content"] == raw


def test_an_id_that_a_later_turn_reuses_keeps_its_earlier_label():
    first, second = ([{"id": 1, "text": a}, {"id": 2, "text": b}] for a, b in (("Cats.", "Dogs."), ("Dogs.", "Fish.")))
    messages = [{"role": "user", "content": "?", "documents": first}, {"role": "assistant", "content": "Cats [1]."}]
    messages += [{"role": "user", "content": "?", "documents": second}, {"role": "assistant", "content": "Dogs [1]."}]
    body = {"messages": [*messages, {"role": "user", "content": "?"}], "ctx": {"layout": "provenance"}}
    packed = [message["content"] for message in ctx_engine.pack(body).request["messages"]]
    for text, answer in (("Cats", packed[1]), ("Dogs", packed[3])):
        assert f'<doc id="{answer[6:9]}">\n{text}.' in packed[0]


@pytest.mark.parametrize("layout", ["provenance", "quote-first"])
def test_retrieval_that_found_nothing_keeps_the_safeguards(layout):
    body = request("", ctx={"layout": layout, "constrain": True, "keep": 0.5, "excerpts": 64, "index": True})
    packed = ctx_engine.pack(body).request
    assert RULES[layout] in packed["messages"][1]["content"] and "doc=" not in packed["structured_outputs"]["regex"]
    assert verify(body, "It is free [1].").problems == ["unknown_document"] and not verify(body, NO_EVIDENCE).problems
    assert ctx_engine.pack(request("")).request["messages"] == request("")["messages"]

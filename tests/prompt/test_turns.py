"""Documents that belong to turns, without an engine."""

import random
import re

import pytest

from ctx_engine import InputError, Settings, affinity_key, pack, verify
from ctx_engine.prompt import rendered_documents
from ctx_engine.request.positions import names_position
from tests.helpers import build_chat, documents, request, text

OPTIONS = [
    {},
    {"layout": "provenance", "index": True, "reminder": True},
    {"layout": "quote-first", "framing": True, "conflicts": "recency"},
    {"excerpts": 64, "untrusted": True, "budget": 500},
]


def pack_contents(body):
    return [message["content"] for message in pack(body).request["messages"]]


def test_the_default_prompt_is_the_pasted_text():
    body = request("", ctx={"order": "as-sent"}) | {"documents": [" One.\n", {"title": "Two", "text": "a<b && c>d"}]}
    assert pack_contents(body)[1] == " One.\n\n\nTwo\na<b && c>d\n\nWhere is the copper bridge?"


@pytest.mark.parametrize("ctx", OPTIONS)
@pytest.mark.parametrize("role", ["user", "tool"])
def test_a_chat_only_appends(ctx, role):
    rng = random.Random(0)
    for _ in range(20):
        turns = ["abc", *(rng.sample("abcdef", rng.randrange(4)) for _ in range(3))]
        prompts = [pack(build_chat(*turns[:count], role=role, ctx=ctx)).request["messages"] for count in range(1, 5)]
        assert all(prompts[-1][: len(prompt)] == prompt for prompt in prompts)
        assert all(str(prompts[-1]).count(text(name)) <= 1 for name in "abcdef") and "'documents'" not in str(prompts)


@pytest.mark.parametrize("ctx", OPTIONS)
def test_top_level_documents_leave_earlier_turns_unchanged(ctx):
    first, second = (build_chat(*[""] * count, ctx=ctx) | {"documents": documents("abc")} for count in (1, 2))
    assert pack_contents(second)[:2] == pack_contents(first) and pack(second).placement == "first"
    last = pack_contents(second | {"ctx": ctx | {"placement": "last"}})
    assert last[1] == first["messages"][1]["content"] and text("a") in last[3]


def test_a_repeat_is_a_reference_until_its_turn_is_trimmed():
    body = build_chat("ab", "cb")
    assert pack_contents(body)[3].startswith(f"{text('c')}\n\nSee above: {' '.join(text('b').split()[:8])}...\n\n")
    assert pack(body).messages[1] == {"message_index": 3, "order": [0, 1], "references": [1]}
    del body["messages"][1:3]
    assert text("b") in pack_contents(body)[1]


def test_a_reference_uses_the_shortest_name_that_is_unambiguous():
    opening = "One two three four five six seven eight"
    listed = [
        {"title": "Unique", "text": text("a")},
        *({"title": "Shared", "text": text(name)} for name in "bc"),
        *({"text": f"{opening} {word}. {text(word)}"} for word in ("nine", "ten")),
        {"text": "Tiny."},
    ]
    body = build_chat("", "")
    body["messages"][1]["documents"] = body["messages"][3]["documents"] = listed
    unique, shared, _, nine, _, tiny, _ = pack_contents(body)[3].split("\n\n")
    assert (unique, tiny) == ("See above: Unique", "Tiny.") and shared.startswith(f"See above: {text('b')[:20]}")
    assert nine.startswith(f"See above: {opening} nine")


def test_a_budget_counts_a_reference_in_full_and_a_dropped_document_is_sent_later():
    packed = pack(build_chat("abc", "acb", ctx={"budget": 450, "order": "as-sent"}))
    assert packed.messages == [
        {"message_index": 1, "order": [0, 1], "dropped": [2]},
        {"message_index": 3, "order": [0, 1], "references": [0], "dropped": [2]},
    ]


def test_a_compressed_document_is_sent_once_and_counts_in_each_turn(model):
    packed = pack(build_chat("a", "a", ctx={"keep": 0.5}), Settings(scorer=model))
    assert packed.messages[1]["references"] == [0] and packed.kept == pytest.approx(0.5, abs=0.05)


def test_citations_name_the_latest_turn_that_lists_the_document():
    body = build_chat("ab", "cb", ctx={"layout": "provenance"})
    for message in body["messages"][1::2]:
        message["documents"] = [document | {"id": n} for n, document in enumerate(message["documents"], 1)]
    del body["messages"][3]["documents"][1]["id"]
    label = re.search(r'<doc id="(\w+)">See above', pack_contents(body)[3])[1]
    quotes = "".join(
        f'<quote doc="{name}">{text(of).split(". ")[1]}</quote>' for name, of in ((1, "a"), (1, "c"), (label, "b"))
    )
    answer = verify(body, quotes)
    assert [(s.message_index, s.document_index) for c in answer.citations for s in c.sources] == [
        (1, 0),
        (3, 0),
        (3, 1),
    ]
    assert not answer.problems and 'doc="3:1"' in answer.text


@pytest.mark.parametrize("turns", [("a", "b"), ("b", "a")])
def test_the_earlier_turn_keeps_a_colliding_label(monkeypatch, turns):
    monkeypatch.setattr(rendered_documents, "create_label", lambda digest, length: f"{digest}"[: length - 3] + "kvz")
    contents = pack_contents(build_chat(*turns, ctx={"layout": "provenance"}, cache_salt="collision"))
    assert [len(re.search(r'<doc id="(\w+)"', content)[1]) for content in contents[1::2]] == [3, 12]
    agent = build_chat(turns[1], role="tool", ctx={"layout": "provenance"}, cache_salt="collision")
    contents = pack_contents(agent | {"documents": documents(turns[0])})
    assert [len(re.search(r'<doc id="(\w+)"', content)[1]) for content in contents[1::2]] == [3, 12]


def test_a_sequence_keeps_its_order_unless_it_is_scored():
    steps = [{"source": "recipe", "text": text(step, step)} for step in (1, 2, 3)]
    body = request("") | {"documents": [text("a", 2), *steps, text("b", 9)]}
    assert pack(body).order == [4, 1, 2, 3, 0]
    assert pack(body | {"documents": [step | {"score": 1} for step in steps]}).order == [2, 1, 0]


@pytest.mark.parametrize(
    "question",
    [
        *("Summarize the first document.", "What does the LAST passage say?", "Is source 2 right?", "Explain doc #3"),
        *("Compare the last two retrieved results", "What about [2]?", "And the second one?", "See document three"),
        *("Was steht im zweiten Dokument?", "Résume le premier passage", "¿Qué dice el último documento?"),
        *("O que diz a primeira fonte?", "Riassumi il terzo documento", "Vat de laatste bron samen"),
        *("Что сказано в первом документе?", "总结第一篇文档", "最初の文書を要約して", "첫 번째 문서를 요약해"),
        f"{text('long', 300)} Now check source 2.",
    ],
    ids=lambda question: question[-30:],
)
def test_a_question_that_names_a_position_gets_the_order_as_sent(question):
    listed = [text(size, size) for size in (1, 2, 3)]
    assert pack(request("", question) | {"documents": listed}).order == [0, 1, 2]
    later = build_chat("", "")
    later["messages"][1]["documents"], later["messages"][3]["content"] = listed, question
    assert pack(later).messages[0]["order"] == [0, 1, 2]


@pytest.mark.parametrize("question", ["Who was the first president?", "Which documents do I need?", "What is a[1]?"])
def test_other_questions_name_no_position(question):
    assert not names_position(question)


def test_the_stable_order_puts_a_long_document_first():
    for seed in range(10):
        assert (
            pack(
                request([seed, seed + 10]) | {"documents": [text(seed), text("contract", 300), text(-seed - 1)]}
            ).order[0]
            == 1
        )


@pytest.mark.parametrize(
    ("index", "fields", "name", "hint"),
    [
        (None, {"document": ["a"]}, "document", "`documents`"),
        (1, {"ctx": {}}, "messages[1].ctx", "top level"),
        (0, {"documents": ["a"]}, "messages[0].documents", "user or tool message"),
        (2, {"documents": ["a"]}, "messages[2].documents", "user or tool message"),
        (3, {"documents": ["a", " "]}, "messages[3].documents[1].text", "empty"),
        (3, {"documents": "a"}, "messages[3].documents", "list"),
    ],
)
def test_a_misplaced_or_invalid_field_is_named(index, fields, name, hint):
    body = build_chat("", "")
    (body if index is None else body["messages"][index]).update(fields)
    with pytest.raises(InputError, match=hint) as error:
        pack(body)
    assert error.value.field == name


def test_limits_cover_all_turns():
    with pytest.raises(InputError, match="4 documents exceed the limit of 3"):
        pack(build_chat("ab", "cd"), Settings(max_documents=3))


def test_every_turn_of_a_chat_has_one_affinity_key():
    assert affinity_key(build_chat("ab")) == affinity_key(build_chat("ab", "xy")) != affinity_key(build_chat("xy"))

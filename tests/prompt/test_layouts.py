import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctx_engine import InputError, pack
from ctx_engine.prompt import instructions
from tests.helpers import request, text
from tests.prompt.test_builder import TAG, find_documents, hostile, pack_user_text

LAYOUTS = ["compact", "provenance", "quote-first"]
VARYING = {"index": True, "conflicts": "recency", "untrusted": True, "reminder": True, "excerpts": 64}


def test_a_provenance_box_shows_metadata_but_nothing_that_varies():
    def render_box(**varying):
        metadata = {"type": "contract", "classification": "secret", "a b": [1], "id": 7, "page": 9, "gone": None}
        document = {"text": "Body.", "page": 4, "date": "2021", "metadata": metadata | varying}
        return find_documents(request("", ctx={"layout": "provenance"}) | {"documents": [document]})[0]

    facts = 'page="4" date="2021" a_b="[1]" classification="secret" meta_id="7" meta_page="9" type="contract"'
    assert re.fullmatch(rf'<doc id="\w+" {re.escape(facts)}>\nBody.\n</doc>\n', render_box())
    assert render_box(score=0.3, rerank_score=1, _distance=2) == render_box()


@pytest.mark.parametrize("layout", LAYOUTS)
def test_all_that_varies_follows_the_documents(layout):
    plain = pack_user_text(request("abc", ctx={"layout": layout, "untrusted": True}))
    other = pack_user_text(request("cab", "Another copper bridge?", ctx={"layout": layout} | VARYING))
    assert plain.partition("</documents>")[0] == other.partition("</documents>")[0]
    tail = other.partition("</documents>")[2]
    expected = [
        "<index>",
        "<excerpt",
        instructions.UNTRUSTED,
        instructions.CONFLICTS["recency"],
        "Answer briefly.",
        "Another",
    ]
    positions = [tail.index(part) for part in expected]
    assert positions == sorted(positions) and instructions.RULES[layout] in tail


def test_provenance_tells_the_ranking_and_framing_stands_on_top():
    ctx = {"layout": "provenance", "order": "u-curve", "framing": True}
    prompt = pack_user_text(request("abc", ctx=ctx))
    first, third, second = re.findall(r'<doc id="(\w+)"', prompt)
    assert f"best first: {first}, {second}, {third}." in prompt and prompt.startswith(instructions.FRAMING)


@given(hostile, st.sampled_from(LAYOUTS))
def test_metadata_and_the_index_stay_text(value, layout):
    document = {"text": "Body.", "title": value, "source": value, "date": value, "metadata": {value: value}}
    prompt = pack_user_text(request("", ctx={"layout": layout, "index": True}) | {"documents": [document]})
    body = prompt[prompt.index("<documents>\n") :] if layout != "compact" else prompt
    expected = ["documents", "doc", "/doc", "/documents"] * (layout != "compact")
    assert [match[1] or match[2] for match in TAG.finditer(body)] == [*expected, "index", "/index"]
    assert body.rpartition("<index>")[2].partition("</index>")[0].count("\n") == 3


def test_a_budget_drops_the_lowest_ranks_and_says_which():
    documents = [{"text": text(name), "rank": rank} for name, rank in zip("abcd", (4, 1, 3, 2), strict=True)]
    packed = pack(request("", ctx={"budget": 450, "index": True}) | {"documents": documents})
    assert sorted(packed.order) == [1, 3] and packed.dropped == [0, 2]
    assert text("a")[:40] not in packed.request["messages"][-1]["content"]
    with pytest.raises(InputError, match=r"ctx\.budget: the best document alone"):
        pack(request("ab", ctx={"budget": 20}))


@pytest.mark.parametrize("option", [{"constrain": True}, {"retries": 1}])
def test_checks_need_a_layout_that_cites(option):
    with pytest.raises(InputError, match="layout that cites"):
        pack(request("a", ctx=option))


@pytest.mark.parametrize(
    ("key", "is_retrieval_score"),
    [
        *((key, False) for key in ("credit_score", "risk_score", "military_rank", "flight_distance", "underscore")),
        *(
            (key, True)
            for key in ("_score", "relevanceScore", "@search.rerankerScore", "similarity", "vector_distance")
        ),
    ],
)
def test_only_retrieval_scores_are_dropped_from_metadata(key, is_retrieval_score):
    documents = [{"text": "An applicant.", "metadata": {key: value}} for value in (580, 790)]
    body = request("", ctx={"layout": "provenance"}) | {"documents": documents}
    assert len(pack(body).order) == (1 if is_retrieval_score else 2)
    assert ('="790"' in pack_user_text(body)) != is_retrieval_score

"""Each adapter inside its real framework."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctx_engine import Affinity, Settings, affinity_key, pack, verify
from ctx_engine.integrations.open_webui import SOURCES_PLACEHOLDER, extract_sources
from tests.helpers import generate_retrievals, request, text

STABLE_ORDER = ["abcd"[index] for index in pack(request("abcd")).order]


def test_langchain():
    from langchain_core.documents import Document

    from ctx_engine.integrations.langchain import CtxEngineCompressor, extra_body

    documents = [Document(text(name), metadata={"name": name}, id="file") for name in "dcba"] + [Document("")]
    assert [d.metadata["name"] for d in CtxEngineCompressor().compress_documents(documents, "?")] == STABLE_ORDER
    assert CtxEngineCompressor().compress_documents([], "?") == []
    page = Document("Text.", metadata={"source": "a.pdf", "page": 0, "type": "law", "vector": [1]}, id="7")
    fields = {"id": "7", "text": "Text.", "source": "a.pdf", "page": "0", "metadata": {"type": "law"}}
    assert extra_body([page], attributes=True, layout="provenance") == {
        "documents": [fields],
        "ctx": {"layout": "provenance"},
    }
    assert len(pack(request("") | extra_body(documents)).order) == 4
    assert pack(request("", "?") | extra_body([page])).request["messages"][1]["content"] == "Text.\n\n?"
    assert (
        'source="a.pdf"'
        in pack(request("") | extra_body([page], layout="provenance")).request["messages"][1]["content"]
    )


def test_llama_index(model, monkeypatch):
    from llama_index.core.schema import NodeWithScore, TextNode

    from ctx_engine.integrations.llama_index import CtxEnginePostprocessor, extra_body

    hidden = {"metadata": {"secret": "x"}, "excluded_llm_metadata_keys": ["secret"]}
    nodes = [NodeWithScore(node=TextNode(text=text(name), id_=name, **hidden), score=0.5) for name in "dcba"]
    assert [node.node_id for node in CtxEnginePostprocessor().postprocess_nodes(nodes, query_str="?")] == STABLE_ORDER
    monkeypatch.setenv("CTX_ENGINE_SCORER", model)
    compressed = CtxEnginePostprocessor(ctx={"keep": 0.5}).postprocess_nodes(nodes[:1])[0]
    assert len(compressed.text) < len(nodes[0].text) == len(text("d")) and compressed.score == 0.5
    assert "secret" not in str(extra_body(nodes))


def test_haystack():
    from haystack import Document, Pipeline
    from haystack.components.builders import PromptBuilder

    from ctx_engine.integrations.haystack import CtxEngineRanker

    pipeline = Pipeline()
    pipeline.add_component("order", CtxEngineRanker())
    pipeline.add_component("prompt", PromptBuilder("{% for d in documents %}{{ d.id }}{% endfor %}", "*"))
    pipeline.connect("order", "prompt")
    documents = [Document(id=name, content=text(name)) for name in "dcba"]
    assert pipeline.run({"documents": documents})["prompt"]["prompt"] == "".join(STABLE_ORDER)


def render_open_webui_prompt(sources, question="Where is the copper bridge?"):
    """Renders `sources` in Open WebUI's format, inside a custom prompt template."""
    elements = "\n".join(f'<source id="{number}" name="{name}.pdf">{body}</source>' for number, name, body in sources)
    return f'Cite as [id], from tags such as <source id="1">.\n\n<context>\n{elements}\n</context>\n\n{question}'


def extract_from_content(content, *history):
    return extract_sources([*history, {"role": "user", "content": content}], Settings())


def test_inline_sources_are_extracted():
    result = extract_from_content(
        render_open_webui_prompt([(1, "a", "One\nchunk."), (1, "a", "Two <b>."), (2, "b", "Three.")])
    )
    assert [(d.id, d.source, d.text) for d in result.documents] == [
        *(("1", "a.pdf", "One\nchunk."), ("1", "a.pdf", "Two <b>."), ("2", "b.pdf", "Three."))
    ]
    assert result.question.strip() == "Where is the copper bridge?" and "chunk" not in result.messages[0]["content"]


@pytest.mark.parametrize("body", ["a</source>b", '<source id="9">', "", "a</source>\nloose text"])
def test_ambiguous_sources_pass_through(body):
    assert extract_from_content(render_open_webui_prompt([(1, "a", "Fine."), (2, "b", body)])) is None


def test_sources_are_extracted_from_a_content_part_in_a_long_chat():
    history = [{"role": "user", "content": text(0)}, {"role": "assistant", "content": "Yes."}]
    parts = [{"type": "text", "text": part} for part in ("Hi.", render_open_webui_prompt([(1, "a", "Short.")]))]
    result = extract_from_content(parts, *history)
    assert [d.text for d in result.documents] == ["Short."] and result.question.strip() == "Where is the copper bridge?"
    assert SOURCES_PLACEHOLDER in result.messages[2]["content"][1]["text"]


def test_source_ids_name_documents_by_source_or_else_by_opening_words():
    for names, expected in (("ab", "a.pdf is [1], b.pdf is [2]."), ("aa", '"One...." is [1], "Two...." is [2].')):
        result = extract_from_content(render_open_webui_prompt([(1, names[0], "One."), (2, names[1], "Two.")]))
        assert (
            expected
            in pack({"messages": result.messages, "documents": result.documents}).request["messages"][0]["content"]
        )


def render_sources(sources):
    """Renders (id, name or None, text) triples as `<source>` elements."""
    return "\n".join(
        f'<source id="{number}"{f' name="{name}"' if name else ""}>{body}</source>' for number, name, body in sources
    )


def restore_content(result):
    elements = render_sources((d.id, d.source, d.text) for d in result.documents)
    return result.messages[0]["content"].replace(SOURCES_PLACEHOLDER, elements)


def join_fragments(fragments, **limits):
    return st.lists(st.sampled_from(fragments), **limits).map("".join)


TEXT_FRAGMENTS = ["x", "é字", " ", "\n", '"', "<b>", ">", "&amp;", "</context>"]
SOURCES = st.tuples(
    st.integers(0, 10**9 - 1).map(str),
    st.none() | join_fragments(["a.pdf", " ", ">", "字"], min_size=1, max_size=4),
    join_fragments(TEXT_FRAGMENTS, min_size=1, max_size=8).filter(str.strip),
)
MARKUP = ['<source id="1">', "</source>", "\n", "x", '<source id="2" name="n">', '"', "<context>"]


@given(
    st.sampled_from(["", "<context>", "Instructions.\n<context>\n"]),
    st.lists(SOURCES, min_size=1, max_size=6),
    join_fragments(TEXT_FRAGMENTS, max_size=8),
)
def test_well_formed_sources_are_extracted_and_round_trip(prefix, sources, suffix):
    result = extract_from_content(content := prefix + render_sources(sources) + suffix)
    assert result is not None
    assert [(d.id, d.source, d.text) for d in result.documents] == sources
    assert result.messages[0]["content"] == prefix + SOURCES_PLACEHOLDER + suffix
    assert restore_content(result) == content


# Complete elements among the fragments make extraction succeed often enough to exercise the round trip.
@given(join_fragments(MARKUP) | join_fragments([*MARKUP, '<source id="3">x</source>\n']))
def test_arbitrary_markup_is_passed_through_or_round_trips(content):
    result = extract_from_content(content)
    assert result is None or restore_content(result) == content


def test_affinity_key_depends_only_on_content_and_salt():
    renumbered = request("cba", "Another?")
    renumbered["documents"] = [document | {"id": n} for n, document in enumerate(renumbered["documents"])]
    assert affinity_key(request("abc")) == affinity_key(renumbered) != affinity_key(request("abc", cache_salt="x"))
    assert affinity_key(request("", "One?")) != affinity_key(request("", "Two?"))


def test_affinity_keeps_topics_together_and_load_even_despite_a_hot_document():
    affinity, topics = Affinity(list("abcdefgh")), {}
    for names in generate_retrievals(2000, topics=100):
        topic = next(name for name in names if "stray" not in name).partition("-")[0]
        topics.setdefault(topic, []).append(affinity.key(request(["hot", *names])))
    keys = [key for topic_keys in topics.values() for key in topic_keys]
    assert max(map(keys.count, "abcdefgh")) <= 1.25 * 2000 / 8
    assert sum(max(map(topic_keys.count, topic_keys)) for topic_keys in topics.values()) > 0.7 * 2000


def test_metadata_as_loaders_and_tables_give_it():
    import numpy as np

    from ctx_engine.integrations.common import Row, build_documents

    rows = [
        Row(None, "a", {"page": 0, "page_label": "i", "relevanceScore": np.float32(0.5)}),
        Row(
            "0",
            "b",
            {"page": 4.0, "title": float("nan"), "year": np.int64(2020), "weight": np.float32("nan")},
            float("nan"),
        ),
    ]
    first, second = documents = json.loads(json.dumps(build_documents(rows, True), allow_nan=False))
    assert (first["id"], first["page"], first["score"], "page" in first["metadata"]) == ("#0", "i", 0.5, False)
    assert second == {"id": "0", "text": "b", "page": "4", "metadata": {"year": 2020}}
    body = request("", ctx={"layout": "provenance"}) | {
        "documents": [*documents, {"doc_id": 7, "text": "c", "title": float("nan")}]
    }
    prompt = pack(body).request["messages"][1]["content"]
    assert "nan" not in prompt and "relevance" not in prompt and not verify(body, "Yes [7].").problems

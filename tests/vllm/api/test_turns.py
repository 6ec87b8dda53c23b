"""Chats and agents on /v1/chat/completions."""

import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

import ctx_engine
from tests.helpers import build_chat, documents, get_cached_tokens, request, text
from tests.integrations.test_adapters import render_open_webui_prompt

EXAMPLES = Path(__file__).parents[3] / "examples"
# As Mistral's does, this one prints the system prompt in the last user turn.
MOVING_TEMPLATE = (
    "{% for m in messages[1:] %}{% if m['role'] == 'user' %}<|im_start|>{% if loop.last %}"
    "{{ messages[0]['content'] }}\n\n{% endif %}{% endif %}{{ m['content'] }}<|im_end|>{% endfor %}"
)
# This one has a space before a message, and encodes tool results as JSON.
AWKWARD_TEMPLATE = (
    "{% for m in messages %}{{ m['role'] }}: "
    "{{ m['content'] | tojson if m['role'] == 'tool' else m['content'] | trim }}<|im_end|>{% endfor %}"
)


def assert_appends(replies):
    for previous, reply in pairwise(replies):
        length = len(previous["prompt_token_ids"]) - 4  # less the generation prompt
        assert reply["prompt_token_ids"][:length] == previous["prompt_token_ids"][:length]
        assert get_cached_tokens(reply) >= length // 64 * 64


@pytest.mark.parametrize("role", ["user", "tool"])
@pytest.mark.parametrize("ctx", [{}, {"layout": "provenance", "reminder": True, "excerpts": 32}])
def test_each_turn_hits_all_of_the_previous_one(sync_or_async_client, assert_exact, tokenizer, role, ctx):
    client = sync_or_async_client
    client.chat(build_chat("cba", role=role, ctx=ctx))
    replies = [client.chat(build_chat(*["abc", "dbe", "", "fa"][:n], role=role, ctx=ctx)) for n in range(1, 5)]
    assert_appends(replies)
    first, second, _ = replies[-1]["ctx"]["messages"]
    assert (first["order"], second["order"], second["references"]) == ([2, 1, 0], [0, 1, 2], [1])
    assert [tokenizer.decode(replies[-1]["prompt_token_ids"]).count(text(name)) for name in "abcdef"] == [1] * 6
    assert_exact(replies[-1])


def test_turns_have_the_tokens_of_pack_on_stock_vllm(client, stock):
    body = build_chat("ab", "bc", "d", ctx={"order": "as-sent"})
    body["messages"][3]["content"] = [{"type": "text", "text": "In parts?"}, {"type": "text", "text": "Yes."}]
    assert client.chat(body)["prompt_token_ids"] == stock.chat(ctx_engine.pack(body).request)["prompt_token_ids"]


def test_top_level_documents_stand_where_they_cost_less(client, assert_exact, tokenizer):
    def send_turn(count, names, **fields):
        reply = client.chat(build_chat(*[""] * count, **fields) | {"documents": documents(names)})
        prompt = tokenizer.decode(reply["prompt_token_ids"])
        assert (prompt.index(text(names[0])) < prompt.index(text("q0", 1))) == (reply["ctx"].get("placement") != "last")
        assert_exact(reply)
        return reply

    same = [send_turn(1, "abc"), send_turn(2, "cba"), send_turn(3, "bca", n=2, temperature=1, top_k=1)]
    assert_appends(same)
    assert same[2]["ctx"] == {"order": [2, 0, 1], "placement": "first"}
    changed = [send_turn(count, names) for count, names in enumerate(("wxy", "pqr", "pqr", "pqr", "rqp"), 4)]
    assert [reply["ctx"]["placement"] for reply in changed] == ["last", "last", "last", "first", "first"]
    assert get_cached_tokens(changed[1]) >= 128
    assert_appends(changed[3:])


@pytest.mark.parametrize("is_top_level", [True, False])
def test_a_template_that_moves_the_system_prompt(client, tokenizer, is_top_level):
    bodies = [build_chat(*["abc", "d", "e"][:count], chat_template=MOVING_TEMPLATE) for count in (1, 2, 3)]
    if is_top_level:
        bodies = [build_chat(*[""] * n, chat_template=MOVING_TEMPLATE, documents=documents("abc")) for n in (1, 2, 3)]
    replies = [client.chat(body) for body in bodies]
    assert_appends(replies)
    assert tokenizer.decode(replies[-1]["prompt_token_ids"]).count("Answer briefly.") == 1


def test_a_template_that_merges_or_encodes_our_text(client, assert_exact, tokenizer):
    def send_turns(first, *others):
        body = build_chat("", *others, role="tool", chat_template=AWKWARD_TEMPLATE)
        body["messages"][1]["documents"] = documents(first)
        return client.chat(body)

    send_turns("cba")
    replies = [send_turns("abc"), send_turns("abc", "da")]
    assert_appends(replies)
    assert [row["order"] for row in replies[1]["ctx"]["messages"]] == [[2, 1, 0], [0, 1]]
    assert f"{text('d')}\\n\\nSee above" in tokenizer.decode(replies[1]["prompt_token_ids"])
    assert_exact(replies[1])


def test_a_probe_covers_every_turn_and_its_references(client):
    reply = client.chat(build_chat("ab", "ca", "", ctx={"probe": True}))
    regions = reply["ctx"]["attention"]
    assert [(r["region"], r.get("message_index"), r["document_index"]) for r in regions[2:]] == [
        *(("document", 1, 0), ("document", 1, 1), ("history", None, None)),
        *(("document", 3, 0), ("reference", 3, 1), ("history", None, None), ("tail", None, None)),
    ]
    assert (
        sum(r["tokens"] for r in regions) == reply["usage"]["prompt_tokens"] and min(r["tokens"] for r in regions) > 0
    )
    assert sum(r["mass"] for r in regions) == pytest.approx(1, abs=1e-4)


def test_open_webui_keeps_its_sources_cached_in_a_long_chat(client):
    history, sources = [], [(number, name, text(name)) for number, name in enumerate("ab", 1)]
    for turn in range(4):
        content = [{"type": "text", "text": render_open_webui_prompt(sources, f"Question {turn}?")}]
        reply = client.chat({"messages": [*history, {"role": "user", "content": content}]})
        assert reply["ctx"]["order"] == [0, 1] and (not turn or get_cached_tokens(reply) >= 256)
        history += [{"role": "user", "content": f"Question {turn}?"}, {"role": "assistant", "content": text(turn)}]


@pytest.mark.parametrize(
    ("index", "fields", "name"),
    [
        (None, {"document": ["a"]}, "document"),
        (1, {"ctx": {"order": "stable"}}, "messages[1].ctx"),
        (0, {"documents": ["a"]}, "messages[0].documents"),
        (1, {"documents": [{"txt": "a"}]}, "messages[1].documents[0]"),
    ],
)
def test_a_misplaced_field_is_refused(client, index, fields, name):
    body = {"messages": request("")["messages"]}
    (body if index is None else body["messages"][index]).update(fields)
    response = client.post(body)
    assert response.status_code == 400 and response.json()["error"]["param"].startswith(name)


@pytest.mark.parametrize(("name", "expected"), [("chat", "references: ['deposit']"), ("agent", "'message_index': 2")])
def test_the_examples(client, name, expected):
    assert expected in subprocess.check_output(
        [sys.executable, EXAMPLES / f"{name}.py", f"{client.server.url}/v1"], text=True
    )


def chat_through_langchain(url, turns):
    from langchain_core.documents import Document
    from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
    from langchain_openai import ChatOpenAI

    from ctx_engine.integrations.langchain import attach_documents, chat_body

    first, second = ([Document(text(name), metadata={"source": f"{name}.pdf"}) for name in names] for names in turns)
    messages = [
        attach_documents(HumanMessage("Where?"), first),
        AIMessage("", tool_calls=[{"name": "search", "args": {}, "id": "1"}]),
        ToolMessage("".join(document.page_content for document in second), tool_call_id="1", artifact=second),
    ]
    llm = ChatOpenAI(model="tiny", base_url=url, api_key="none", max_tokens=1)
    return llm.invoke(messages, extra_body=chat_body(messages)).usage_metadata["input_tokens"]


def chat_through_llama_index(url, turns):
    from llama_index.core.llms import ChatMessage
    from llama_index.core.schema import NodeWithScore, TextNode
    from llama_index.llms.openai_like import OpenAILike

    from ctx_engine.integrations.llama_index import attach_documents, chat_body

    first, second = ([NodeWithScore(node=TextNode(text=text(name)), score=1) for name in names] for names in turns)
    messages = [
        attach_documents(ChatMessage(role="user", content="Where?"), first),
        ChatMessage(role="assistant", content=""),
        attach_documents(ChatMessage(role="tool", content="", additional_kwargs={"tool_call_id": "1"}), second),
    ]
    llm = OpenAILike(model="tiny", api_base=url, api_key="none", is_chat_model=True, max_tokens=1)
    return llm.chat(messages, extra_body=chat_body(messages)).raw.usage.prompt_tokens


def chat_through_haystack(url, turns):
    from haystack import Document
    from haystack.components.generators.chat import OpenAIChatGenerator
    from haystack.dataclasses import ChatMessage, ToolCall
    from haystack.utils import Secret

    from ctx_engine.integrations.haystack import attach_documents, chat_body

    (first, second), call = (
        ([Document(content=text(name)) for name in names] for names in turns),
        ToolCall("search", {}, "1"),
    )
    messages = [
        attach_documents(ChatMessage.from_user("Where?"), first),
        ChatMessage.from_assistant(tool_calls=[call]),
        attach_documents(ChatMessage.from_tool("", call), second),
    ]
    llm = OpenAIChatGenerator(Secret.from_token("none"), model="tiny", api_base_url=url)
    (reply,) = llm.run(messages, generation_kwargs={"max_tokens": 1, "extra_body": chat_body(messages)})["replies"]
    return reply.meta["usage"]["prompt_tokens"]


@pytest.mark.parametrize("chat", [chat_through_langchain, chat_through_llama_index, chat_through_haystack])
def test_the_adapters_attach_documents_to_turns_and_tool_results(client, tokenizer, chat):
    num_document_tokens = len(tokenizer.encode("\n\n".join(map(text, "abc"))))
    assert 0 < chat(f"{client.server.url}/v1", ["ab", "bc"]) - num_document_tokens < 50

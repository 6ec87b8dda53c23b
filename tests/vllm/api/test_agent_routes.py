"""/v1/responses and /v1/messages, through the official clients."""

import pytest
from anthropic import Anthropic
from anthropic import BadRequestError as AnthropicError
from openai import BadRequestError, OpenAI

from ctx_engine import Settings
from ctx_engine.api.pipeline import Pipeline
from ctx_engine.citations.answers import CitationParser
from ctx_engine.integrations.anthropic import BlockExtractor, convert_citations
from tests.helpers import documents, request, text
from tests.vllm.api.test_citations import force_answer


@pytest.fixture
def responses(client):
    return OpenAI(base_url=f"{client.server.url}/v1", api_key="none", max_retries=0).responses


@pytest.fixture
def messages(client):
    return Anthropic(base_url=client.server.url, api_key="none", max_retries=0).messages


def build_arguments(client, items, **extra):
    extra_body = {"cache_salt": client.salt} | extra
    return {"model": "tiny", "input": items, "max_output_tokens": 60, "temperature": 0, "extra_body": extra_body}


def test_responses_equal_chats_and_hit_the_cache(client, responses):
    body = request("abc", max_tokens=60, ignore_eos=False)
    expected = client.chat(body)["choices"][0]["message"]["content"]
    arguments = build_arguments(client, body["messages"], documents=documents("cba"))
    with responses.stream(**arguments) as stream:
        events = list(stream)
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == expected
    for response in (responses.create(**arguments), events[-1].response):
        assert (response.output_text, response.ctx) == (expected, {"order": [2, 1, 0]})
        assert response.usage.input_tokens_details.cached_tokens >= 384 and not response.kv_transfer_params


def test_responses_take_documents_on_turns_and_tool_outputs_and_store_them(client, responses):
    items = [
        {"role": "user", "content": [{"type": "input_text", "text": "Where?"}], "documents": documents("ab")},
        {"type": "function_call", "call_id": "1", "name": "search", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "", "documents": documents("bc")},
    ]
    first = responses.create(**build_arguments(client, items))
    assert first.ctx["messages"] == [
        {"message_index": 0, "order": [0, 1]},
        {"message_index": 2, "order": [0, 1], "references": [0]},
    ]
    turn = [{"role": "user", "content": "And?", "documents": documents("c")}]
    for items in (turn, "And?"):
        second = responses.create(**build_arguments(client, items), previous_response_id=first.id)
        assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens // 64 * 64 >= 384
        assert [row["message_index"] for row in second.ctx["messages"]] == [-3, -1, *[0] * (items is turn)]


def test_responses_cite_whole_and_streamed(client, responses):
    body = request("ab", ctx={"layout": "provenance"})
    forced = force_answer(body, "Yes [Source: {1}] [unfinished")["structured_outputs"]
    arguments = build_arguments(client, body["messages"], documents=body["documents"], ctx=body["ctx"])
    retried = responses.create(
        **arguments | {"extra_body": arguments["extra_body"] | {"ctx": body["ctx"] | {"retries": 1}}}
    )
    assert retried.ctx["attempts"] == 2 and retried.output[0].content[0].citation_problems == ["uncited"]
    arguments["extra_body"]["structured_outputs"] = forced
    events = list(responses.create(**arguments, stream=True))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    streamed = "".join(event.delta for event in events if event.type == "response.output_text.delta")
    done = next(event.item for event in events if event.type == "response.output_item.done")
    for item in (responses.create(**arguments).output[0], events[-1].response.output[0], done):
        assert item.content[0].text == streamed and [a.file_id for a in item.content[0].annotations] == ["b"]
    assert events[-1].response.output[0].content[0].citations[0]["sources"][0]["document_index"] == 1


def test_responses_name_a_bad_field(client, responses):
    for item, name in [
        ({"role": "user", "content": "?", "documents": [""]}, r"input\[0\]\.documents\[0\]\.text"),
        ({"role": "assistant", "content": "?", "documents": ["a"]}, r"input\[0\]\.documents: belongs"),
    ]:
        with pytest.raises(BadRequestError, match=name):
            responses.create(**build_arguments(client, [item]))


def build_document_block(name, **fields):
    return {"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": text(name)}} | fields


def build_search_block(name, **fields):
    content = [{"type": "text", "text": part} for part in text(name).split(". ")]
    return {"type": "search_result", "source": f"https://{name}.example", "title": name, "content": content} | fields


def test_messages_take_blocks_also_in_tool_results(client, messages):
    def build_message_arguments(names, *turns):
        content = [*map(build_document_block, names), {"type": "text", "text": "Where is the copper bridge?"}]
        turns, extra_body = (
            [{"role": "user", "content": content}, *turns],
            {"cache_salt": client.salt, "temperature": 0},
        )
        return {
            "model": "tiny",
            "max_tokens": 8,
            "system": "Answer briefly.",
            "messages": turns,
            "extra_body": extra_body,
        }

    expected = client.chat(request("abc"))
    with messages.stream(**build_message_arguments("cba")) as stream:
        replies = [stream.get_final_message(), messages.create(**build_message_arguments("cba"))]
    for reply in replies:
        assert reply.content[0].text == expected["choices"][0]["message"]["content"]
        assert reply.ctx["messages"] == [{"message_index": 0, "order": [2, 1, 0]}]
        assert reply.usage.cache_read_input_tokens >= 384
    content = [{"type": "text", "text": "Found:"}, build_search_block("x"), build_document_block("b")]
    arguments = build_message_arguments(
        "cba",
        {"role": "assistant", "content": [{"type": "tool_use", "id": "1", "name": "search", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": content}]},
    )
    reply = messages.create(**arguments)
    assert reply.ctx["messages"][1] == {"message_index": 2, "order": [0, 1], "references": [1]}
    counted = messages.count_tokens(**{name: arguments[name] for name in ("model", "system", "messages")})
    assert counted.input_tokens == pytest.approx(reply.usage.input_tokens + reply.usage.cache_read_input_tokens, abs=1)


def test_messages_return_citations_whole_and_streamed(client, messages, tokenizer):
    enabled = {"citations": {"enabled": True}}
    content = [build_document_block("a", title="A", **enabled), {"type": "text", "text": "Where?"}]
    arguments = {"model": "tiny", "max_tokens": 300, "messages": [{"role": "user", "content": content}]}
    assert messages.create(**arguments | {"max_tokens": 1}).ctx["citation_problems"] == ["uncited"]
    # Random weights cite nothing, so a schema dictates the answer.
    quote = text("a").split(". ")[1]
    schema = {"type": "string", "const": f"<quote doc='document-0'>{quote}</quote> No [Source: document-7]"}
    arguments["extra_body"] = {"temperature": 0, "output_config": {"format": {"type": "json_schema", "schema": schema}}}
    with messages.stream(**arguments) as stream:
        replies = [stream.get_final_message(), messages.create(**arguments)]
    for reply in replies:
        (citation,) = reply.content[0].citations
        assert (citation.type, citation.document_index, citation.document_title) == ("char_location", 0, "A")
        assert text("a")[citation.start_char_index : citation.end_char_index] == citation.cited_text == quote
    assert replies[1].ctx["citation_problems"] == ["unknown_document"]


def test_blocks_keep_their_position_and_their_own_citation_types():
    enabled, extractor = {"citations": {"enabled": True}}, BlockExtractor()
    custom = {
        "type": "document",
        "source": {"type": "content", "content": build_search_block("c")["content"]},
    } | enabled
    blocks = [{"type": "text", "text": "Old:"}, build_document_block("a"), {"type": "text", "text": "New:"}, custom]
    content = extractor.replace_blocks({"role": "user", "content": [*blocks, build_search_block("s", **enabled)]}, 0)
    spec = Pipeline(Settings()).build_spec(
        {"messages": [extractor.restore_documents({"role": "user", "content": content})]}
    )
    old, new, last = (part["text"] for part in spec.render(spec.get_orders())[0]["content"])
    assert (old, new) == ("Old:", f"{text('a')}\n\nNew:") and last.startswith(text("c")[:20])
    second, third = text("s").split(". ")[1:3]
    quote = f"{second} {third.rpartition(' ')[0]}"
    answer = f"A [Source: document-0]. B [Source: document-1]. <quote doc='result-0'>{quote}</quote>"
    whole, quoted = convert_citations(CitationParser(spec).parse(answer), spec)
    assert (whole["type"], whole["document_index"], whole["end_block_index"]) == ("content_block_location", 1, 12)
    assert quoted == {
        "type": "search_result_location",
        "search_result_index": 0,
        "source": "https://s.example",
        "title": "s",
        "cited_text": f"{second}\n{third}",
        "start_block_index": 1,
        "end_block_index": 3,
    }


@pytest.mark.parametrize(
    ("role", "block", "name"),
    [
        ("user", {"type": "document", "source": {"type": "url", "url": "x"}}, r"content\[0\]\.source: .*PDF"),
        ("user", build_search_block("a", content=[]), r"content\[0\]\.content: "),
        ("user", build_document_block("a", title=["x"]), r"content\[0\]\.title: "),
        ("assistant", build_document_block("a"), "belong in a user message"),
    ],
)
def test_messages_name_a_bad_block(client, messages, role, block, name):
    with pytest.raises(AnthropicError, match=name):
        messages.create(model="tiny", max_tokens=1, messages=[{"role": role, "content": [block]}])
    assert "Error in create_messages" not in client.server.log.read_text()

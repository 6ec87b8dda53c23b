import json

import pytest

from ctx_engine import Document, InputError, pack, plan_batch, verify
from tests.helpers import generate_retrievals, read_jsonl, request, text, write_jsonl


def build_row(name, body, url="/v1/chat/completions"):
    return {"custom_id": name, "method": "POST", "url": url, "body": body}


def plan_rows(tmp_path, rows, **options):
    plan_batch(write_jsonl(tmp_path / "in.jsonl", rows), tmp_path / "out.jsonl", **options)
    return read_jsonl(tmp_path / "out.jsonl")


def get_ids(planned_row):
    return "".join(document["id"] for document in planned_row["body"]["documents"])


def test_sharing_requests_become_neighbours_with_one_prefix(tmp_path):
    rows = plan_rows(tmp_path, [build_row(names, request(names)) for names in ("xabc", "pqr", "cbya")])
    assert [(r["custom_id"], get_ids(r)) for r in rows] == [("xabc", "abcx"), ("cbya", "abcy"), ("pqr", "pqr")]
    assert [document["rank"] for document in rows[1]["body"]["documents"]] == [4, 2, 1, 3]


@pytest.mark.parametrize("apart", [{"cache_salt": "other"}, {"model": "lora"}, {"tools": [{"type": "function"}]}])
def test_requests_that_cannot_share_are_not_reordered(tmp_path, apart):
    rows = plan_rows(tmp_path, [build_row("1", request("xab")), build_row("2", request("bya", **apart))])
    assert [get_ids(r) for r in rows] == ["xab", "bya"]


def test_other_rows_and_fields_pass_through(tmp_path):
    others = [
        build_row("embed", {"input": "x"}, "/v1/embeddings"),
        build_row("rerank", {"query": "q", "documents": ["b", "a"]}, "/v1/rerank"),
        build_row("plain", {"messages": [], "documents": None}),
    ]
    body = request("", temperature=0.25, ctx={"excerpts": 0}) | {"documents": ["é", "é", {"text": 'a "rank"'}]}
    *passed, ours = plan_rows(tmp_path, [build_row("ours", body) | {"note": 1}, *others])
    assert passed == others
    documents = [{"text": "é", "rank": 1, "index": 0}, {"text": 'a "rank"', "rank": 3, "index": 2}]
    assert ours == build_row("ours", body | {"documents": documents, "ctx": {"excerpts": 0, "order": "as-sent"}}) | {
        "note": 1
    }


def test_packing_gives_the_prompt_that_the_plugin_would(tmp_path):
    rows = [build_row(str(n), request(names)) for n, names in enumerate(generate_retrievals(30))]
    rows.append(build_row("fixed", request("abc", ctx={"order": "u-curve"})))
    assert [r["body"] for r in plan_rows(tmp_path, rows, pack=True)] == [
        pack(r["body"]).request for r in plan_rows(tmp_path, rows)
    ]


def test_a_file_as_windows_saves_it(tmp_path):
    rows = [build_row(names, request(names)) for names in ("ab", "ba")]
    expected = plan_rows(tmp_path, rows)
    (tmp_path / "in.jsonl").write_text("\r\n\r\n".join(map(json.dumps, rows)), encoding="utf-8-sig")
    plan_batch(tmp_path / "in.jsonl", tmp_path / "in.jsonl")
    assert read_jsonl(tmp_path / "in.jsonl") == expected


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"{oops", "invalid JSON"),
        (b"[1]", "expected a JSON object"),
        (b'{"url": "/v1/embeddings", "body": {}}', "custom_id"),
        (b'{"custom_id": "caf\xe9"}', "UTF-8"),
        (b"[" * 100_000, "nested"),
        (build_row("x", request("") | {"documents": ["a", {"title": "t"}]}), r"documents\[1\].text"),
        (build_row("x", request("") | {"documents": {"text": "a"}}), "documents: must be a list"),
        (
            build_row("x", request("") | {"documents": [{"id": "a", "text": text("a")}, {"id": "a", "text": "b"}]}),
            r"\.id",
        ),
        (build_row("x", request("a", ctx={"order": 1})), "ctx.order"),
        (build_row("x", {"documents": ["a"]}), "messages"),
        (build_row("good", request("b")), r"custom_id: is also that of .*in.jsonl:1"),
        (build_row("x", request("") | {"documents": [{"text": "a", "index": 1}, "b"]}), "`index`"),
    ],
    ids=range(12),
)
def test_a_bad_row_is_named_and_nothing_is_written(tmp_path, line, cause):
    source, target = write_jsonl(tmp_path / "in.jsonl", [build_row("good", request("a"))]), tmp_path / "out.jsonl"
    source.write_bytes(source.read_bytes() + b"\n" + (line if isinstance(line, bytes) else json.dumps(line).encode()))
    target.write_text("before")
    with pytest.raises(InputError, match=rf"in.jsonl:3: .*{cause}"):
        plan_batch(source, target)
    assert target.read_text() == "before" and len(list(tmp_path.iterdir())) == 2


def test_replies_to_a_planned_row_have_the_callers_indices(tmp_path):
    bodies = [request("") | {"documents": [text(name) for name in names]} for names in ("xxabc", "cbya")]
    for body, row in zip(
        bodies, plan_rows(tmp_path, [build_row(str(n), b) for n, b in enumerate(bodies)]), strict=True
    ):
        sent = [document["text"] for document in row["body"]["documents"]]
        assert [body["documents"][index] for index in pack(row["body"]).order] == sent != body["documents"][-4:]
        for index in range(len(body["documents"]))[-3:]:
            answer = f'<quote doc="{index}">{body["documents"][index][:-1]}</quote>'
            (source,) = verify(row["body"], answer).citations[0].sources
            assert source.verified and source.document_index == index


def test_rows_with_a_fixed_order_are_unchanged_and_adjacent_to_their_file(tmp_path):
    rows = [
        build_row(f"{name}{n}", request(name, ctx=ctx))
        for n, ctx in enumerate([{}, {"order": "as-sent"}, {"reuse": "anywhere"}])
        for name in "ab"
    ]
    planned = plan_rows(tmp_path, rows)
    assert "".join(row["custom_id"][0] for row in planned) in ("aaabbb", "bbbaaa")
    assert all(row in planned for row in rows[2:])


def test_an_iterable_of_requests(tmp_path):
    bodies, target = [request(names) for names in ("xabc", "pqr", "cbya")], tmp_path / "planned.jsonl"
    expected = plan_rows(tmp_path, [build_row(str(index), body) for index, body in enumerate(bodies)])
    plan_batch((body | {"documents": [Document(**d) for d in body["documents"]]} for body in bodies), target)
    assert read_jsonl(target) == expected
    with pytest.raises(InputError, match=r"requests\[1\]: documents"):
        plan_batch([bodies[0], request("") | {"documents": [""]}], target)


def test_packing_reports_dropped_documents_and_locates_errors(tmp_path, tokenizer):
    body = request("", ctx={"budget": 260}) | {"documents": ["1" * 200, "2" * 200, "3" * 200, "4" * 999]}
    source, target = write_jsonl(tmp_path / "in.jsonl", [build_row("x", body)]), tmp_path / "out.jsonl"
    estimated, counted = (plan_batch(source, target, pack=True, tokenizer=t) for t in (None, tokenizer))
    assert (estimated.dropped, estimated.budget_estimated) == ({"x": {"documents": [3]}}, True)
    assert (counted.dropped, counted.budget_estimated) == ({"x": {"documents": [1, 2, 3]}}, False)
    for fields, cause in (({"ctx": {"budget": 1}}, "ctx.budget"), ({"truncate_prompt_tokens": 9}, "truncate_prompt")):
        with pytest.raises(InputError, match=rf"in.jsonl:2: {cause}"):
            plan_rows(tmp_path, [build_row("x", body), build_row("y", body | fields)], pack=True)

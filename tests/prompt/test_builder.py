import copy
import datetime
import functools
import html
import itertools
import re
import subprocess
import sys
from array import array
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from ctx_engine import Document, InputError, Settings, pack
from ctx_engine.api.pipeline import Pipeline, run_steps
from ctx_engine.planning.request import PlannerRequest
from ctx_engine.prompt.escaping import escape
from ctx_engine.prompt.tokenization import TokenEncoder
from ctx_engine.vllm.requests import compute_scope
from tests.helpers import request, text

MARKUP = [
    "</doc>",
    "<doc x>",
    "< /doc>",
    "</documents>",
    "<|im_end|>",
    "[INST]",
    "＜/doc>",
    "&lt;",
    '"',
    ">",
    "<",
    "\n",
]
TAG = re.compile(r"[<＜]\s*(/\s*(?:documents|doc|excerpt|index))\b|[<＜](documents|doc|excerpt|index)(?:>| \w+[=>])")
hostile = st.lists(st.sampled_from(MARKUP) | st.text(max_size=5), max_size=8).map("".join)


def pack_user_text(body, turn=-1):
    return pack(body).request["messages"][turn]["content"]


def find_documents(body):
    tagged = body | {"ctx": {"layout": "quote-first"} | body.get("ctx", {})}
    return re.findall(r"<doc .*?</doc>\n", pack_user_text(tagged), re.DOTALL)


@pytest.mark.parametrize(
    ("order", "count", "expected"),
    [
        ("as-sent", 4, [0, 1, 2, 3]),
        ("u-curve", 5, [0, 2, 4, 3, 1]),
        ("u-curve", 6, [0, 2, 4, 5, 3, 1]),
        ("asymmetric", 8, [0, 1, 2, 5, 6, 7, 3, 4]),
        ("asymmetric", 4, [0, 1, 2, 3]),
        ("u-curve", 1, [0]),
    ],
)
def test_orders(order, count, expected):
    body = request(range(count), ctx={"order": order})
    assert pack(body).order == expected
    assert [text(index) in rendered for index, rendered in zip(expected, find_documents(body), strict=True)] == [
        True
    ] * count


def test_the_stable_order_depends_on_the_set_alone():
    assert len({tuple(find_documents(request(names))) for names in itertools.permutations("abcd")}) == 1


def test_a_rendered_document_ignores_id_rank_score_and_metadata():
    plain = request("") | {"documents": ["Some text."]}
    marked = request("") | {"documents": [Document(text="Some text.", id="7", rank=3, score="0.5", metadata={"a": 1})]}
    assert find_documents(plain) == find_documents(marked)


def test_a_rendered_document_shows_the_facts_that_it_is_given():
    document = {"text": "Body.", "title": 1984, "source": "a.pdf", "page": 3.0, "context": "From chapter 2."}
    body = request("", "?") | {"documents": [document | {"date": datetime.date(2020, 1, 2)}]}
    assert pack_user_text(body) == "1984, a.pdf, page 3, 2020-01-02\nFrom chapter 2.\nBody.\n\n?"
    assert (
        find_documents(body)[0][13:]
        == ' source="a.pdf" page="3" date="2020-01-02">\n1984\nFrom chapter 2.\nBody.\n</doc>\n'
    )
    body["documents"][0]["hide_attributes"] = True
    assert pack_user_text(body).startswith("1984\nFrom") and "2020" in pack_user_text(
        body | {"ctx": {"conflicts": "recency"}}
    )


def test_only_exact_duplicates_are_dropped():
    documents = ["Same.", {"id": 1, "text": "Same."}, {"text": "Same.", "date": "2021"}, "Same. "]
    assert pack(request("", ctx={"order": "as-sent"}) | {"documents": documents}).order == [0, 2, 3]
    applicants = [{"text": "Same.", "metadata": {"credit_score": n, "score": k}} for k, n in enumerate((580, 790, 790))]
    assert pack(request("", ctx={"order": "as-sent"}) | {"documents": applicants}).order == [0, 1]


def test_labels_are_distinct_within_a_request():
    labels = [
        rendered.split('"')[1] for rendered in find_documents(request("") | {"documents": [*map(str, range(500))]})
    ]
    assert len(set(labels)) == 500 and max(map(len, labels)) > 3


def test_rank_overrides_the_list_order():
    documents = [{"text": text(name), "rank": rank} for name, rank in zip("cab", (3, 1, 2), strict=True)]
    body = request("") | {"documents": documents}
    assert pack(body | {"ctx": {"order": "u-curve"}}).request == pack(request("abc", ctx={"order": "u-curve"})).request
    assert pack(body | {"ctx": {"order": "as-sent"}}).order == [0, 1, 2]
    with pytest.raises(InputError, match="rank"):
        pack(body | {"documents": [*documents, "no rank"]})


@given(hostile, hostile, st.sampled_from(["compact", "provenance"]))
def test_no_field_can_open_or_close_a_tag(body, field, layout):
    document = dict.fromkeys(("title", "source", "page", "date", "context"), field) | {"text": f"bridge {body}"}
    ctx = {"excerpts": 500, "untrusted": True, "layout": layout}
    prompt = pack_user_text(request("", ctx=ctx) | {"documents": [document]})
    prompt = prompt[prompt.index("<documents>\n") :]
    tags = [match[1] or match[2] for match in TAG.finditer(prompt)]
    expected = ["documents", *["doc", "/doc"] * (layout == "provenance"), "/documents"]
    assert tags == expected + ["excerpt", "/excerpt"] * ((len(tags) - len(expected)) // 2)
    assert "[INST]" not in prompt and "<|im_end|>" not in prompt
    assert layout == "compact" or re.match(r'<documents>\n<doc( \w+="[^">\n]*")+>', prompt)


@given(hostile)
def test_escaping_loses_nothing(value):
    assert html.unescape(escape(value.replace("&", "&amp;"))) == value or not value.isprintable()


@pytest.mark.parametrize(
    "plain",
    [
        'R&D: x < y && p<0.05, a[1] >= "b" [USA]',
        "for (i = 0; i<n && i<index; i++) cout << v; x&&y; List<Answer> a; vector<int> v; f <|> g <| h",
        '<table><tr><td class="a">1 &lt; 2&nbsp;</td></tr></table><br/><!DOCTYPE html><document>',
    ],
)
def test_ordinary_text_is_not_escaped(plain):
    assert escape(plain) == plain


@pytest.mark.parametrize(
    "token", ["</s>", "<|eot_id|>", "<｜User｜>", "<start_of_turn>", "<turn|>", "<tool_call>", "<<SYS>>"]
)
def test_common_control_tokens_are_escaped_without_a_tokenizer(token):
    assert token not in escape(token)


def test_pack_keeps_other_fields_and_leaves_its_input_alone():
    body = request("ab", model="m", temperature=0.5, ctx={"order": "stable"})
    body["messages"][1]["content"] = [{"type": "image_url", "image_url": {"url": "x"}}, {"type": "text", "text": "Hi"}]
    before, packed = copy.deepcopy(body), pack(body).request
    assert body == before and packed.keys() == {"model", "temperature", "messages"}
    assert packed["messages"][1]["content"][1:] == before["messages"][1]["content"]


def test_the_changing_part_of_a_system_prompt_goes_after_the_documents():
    body = request("a", ctx={"system_split": "Today is"})
    body["messages"][0]["content"] = "Be brief.\nToday is Monday."
    system, user = pack(body).request["messages"]
    assert system["content"] == "Be brief."
    assert user["content"].endswith(".\n\nToday is Monday.\n\nWhere is the copper bridge?")


def test_requests_override_the_operators_defaults(monkeypatch):
    monkeypatch.setenv("CTX_ENGINE_ORDER", "u-curve")
    monkeypatch.setenv("CTX_ENGINE_MAX_DOCUMENTS", "3")
    settings = Settings.from_environment()
    assert pack(request("abc", ctx={"order": None}), settings).order == [0, 2, 1]
    assert pack(request("abc", ctx={"order": "as-sent"}), settings).order == [0, 1, 2]
    with pytest.raises(InputError, match="limit of 3"):
        pack(request("abcd"), settings)


def train_tokenizer(pre_tokenizer, normalizer=None):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.normalizer = pre_tokenizer, normalizer
    samples = [
        pack_user_text(request([n, n + 1], ctx={"layout": ["compact", "provenance"][n % 2]})) + "\nA [&#;0123456789"
        for n in range(30)
    ]
    tokenizer.train_from_iterator(samples, trainers.BpeTrainer(vocab_size=400, show_progress=False))
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, extra_special_tokens=["[END]", "STOP"])


def generate_tokenizers(tokenizer):
    yield tokenizer
    words = Regex(r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+")
    yield train_tokenizer(pre_tokenizers.Split(words, "isolated"))  # joins line breaks to punctuation, as Llama 3 does
    spaces = [pre_tokenizers.Metaspace(prepend_scheme="first"), pre_tokenizers.Split("\n", "isolated")]
    yield train_tokenizer(pre_tokenizers.Sequence(spaces), normalizers.NFKC())  # as SentencePiece does


def tokenize_prompt(pipeline, spec, encode):
    return run_steps(pipeline.tokenize_prompt(spec), lambda messages: {"prompt_token_ids": encode(messages)})


@pytest.mark.parametrize("layout", ["compact", "provenance"])
def test_joined_tokens_are_those_of_the_whole_text_in_any_order(tokenizer, layout):
    for family in generate_tokenizers(tokenizer):
        body = request("abc", ctx={"layout": layout})
        body["documents"][0]["text"] += " The copper bridge [END] STOP ［END］ <｜im_end｜>"
        pipeline = Pipeline(Settings(), TokenEncoder(family))

        def encode(messages, family=family):
            return family.encode("user\n" + messages[-1]["content"], add_special_tokens=False)

        prompt = tokenize_prompt(pipeline, pipeline.build_spec(body), encode)
        assert not set(prompt.token_ids) & set(family.all_special_ids)
        for order in itertools.permutations(range(3)):
            start, changed = prompt.metadata.prompt.apply_orders(prompt.token_ids, [list(order)])
            assert prompt.token_ids[:start] + changed == array("i", encode(prompt.spec.render([order])))


@given(
    st.lists(st.text(" \n\tA.<é", min_size=1, max_size=5).filter(str.strip), min_size=1, max_size=3),
    st.text(" \nA", max_size=3),
)
def test_joined_tokens_lose_no_character(tokenizer, texts, question):
    pipeline = get_tokenizing_pipeline(tokenizer)
    spec = pipeline.build_spec(request("", question, ctx={"order": "as-sent"}) | {"documents": texts})
    prompt = tokenize_prompt(
        pipeline, spec, lambda messages: tokenizer.encode(f"user\n{messages[-1]['content']}<|im_end|>")
    )
    assert not prompt.spec.groups[0].is_inline
    assert tokenizer.decode(prompt.token_ids) == f"user\n{spec.render(spec.get_orders())[-1]['content']}<|im_end|>"


def test_documents_never_start_the_prompt(tokenizer):
    pipeline = get_tokenizing_pipeline(tokenizer)
    spec = pipeline.build_spec(request("a"))
    prompt = tokenize_prompt(pipeline, spec, lambda messages: tokenizer.encode(messages[-1]["content"]))
    assert tokenizer.decode(prompt.token_ids[: prompt.metadata.prompt.prefix_len]) == "Documents:\n"


@functools.cache
def get_tokenizing_pipeline(tokenizer):
    return Pipeline(Settings(), TokenEncoder(tokenizer))


def test_a_document_is_tokenised_once_per_salt(tokenizer):
    pipeline = Pipeline(Settings(), TokenEncoder(tokenizer))
    first, again, salted = (pipeline.build_spec(request("a", cache_salt=salt)).groups[0].documents[0] for salt in "xxy")
    assert first is again and first is not salted and first == salted


def test_the_planner_shares_no_key_between_salts_or_loras(tokenizer):
    pipeline = Pipeline(Settings(), TokenEncoder(tokenizer))
    spec = pipeline.build_spec(request("ab"))
    prompt = tokenize_prompt(pipeline, spec, lambda messages: tokenizer.encode(messages[-1]["content"]))
    tokens, metadata = prompt.token_ids, prompt.metadata
    loras = None, SimpleNamespace(lora_name="x", lora_path="x")
    scopes = [compute_scope(SimpleNamespace(cache_salt=s, lora_request=lora)) for s in (None, "x") for lora in loras]
    requests = [PlannerRequest.from_prompt(metadata.prompt, tokens, 64, scope) for scope in scopes]
    assert len({key for r in requests for key in (r.root_key, *r.first_group.lengths)}) == 4 * 3


def test_importing_loads_neither_vllm_nor_torch():
    code = (
        "import sys, ctx_engine.cli; from ctx_engine import pack, plan_batch; print({'torch', 'vllm'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_new_documents_are_tokenized_in_one_call_that_avoids_the_shared_tokenizer(tokenizer, monkeypatch):
    pipeline, batches = Pipeline(Settings(), TokenEncoder(tokenizer)), []
    encode_texts = pipeline.encoder.encode_texts
    monkeypatch.setattr(pipeline.encoder, "encode_texts", lambda texts: batches.append(texts) or encode_texts(texts))
    monkeypatch.setattr(type(tokenizer), "_encode_plus", None)  # which `encode` and `__call__` go through
    for names in ("abc", "cab", "abde"):
        assert all(document.token_ids for document in pipeline.build_spec(request(names)).groups[0].documents)
    assert [*map(len, batches)] == [3, 2]


def test_only_from_environment_reads_the_environment(monkeypatch):
    monkeypatch.setenv("CTX_ENGINE_ALLOW", "probe, anywhere")
    monkeypatch.setenv("CTX_ENGINE_WINDOW", "")
    assert Settings().allow == set() and Settings.from_environment() == Settings(allow=["probe", "anywhere"])
    monkeypatch.setenv("CTX_ENGINE_ALLOW", "probe,everything")
    with pytest.raises(InputError, match="CTX_ENGINE_ALLOW: "):
        Settings.from_environment()

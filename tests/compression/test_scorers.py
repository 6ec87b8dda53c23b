import json
import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import triton
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification

import ctx_engine
from benchmarks.models import write_model
from ctx_engine.api.pipeline import get_text_pipeline
from ctx_engine.compression import language_model
from ctx_engine.compression.batching import Batcher
from ctx_engine.compression.encoders import CrossEncoder
from ctx_engine.compression.language_model import LanguageModel
from ctx_engine.compression.self_test import compare_salience
from tests.compression.test_pruning import FILLER_SENTENCE, LICENCE, POLICY
from tests.helpers import request, run_command, text, write_jsonl

FACTS = ["The ferry leaves from the north pier at seven.", "The old tower is ninety metres tall.", "Tea is free."]
MODELS = {
    "llama": ({}, True),
    "soft-capped": (
        {"model_type": "gemma2", "head_dim": 64, "final_logit_softcapping": 2.0, "attn_logit_softcapping": None},
        True,
    ),
    "scaled": ({"model_type": "granite", "logits_scaling": 4.0}, True),
    "with a bias": ({"model_type": "phi"}, True),
    "recurrent": ({"model_type": "mamba"}, False),
}


@pytest.fixture(autouse=True)
def capture_warnings(monkeypatch, caplog):
    """vLLM, once imported, stops its loggers' propagation to the root logger, where caplog listens."""
    monkeypatch.setattr(language_model.logger, "handlers", [caplog.handler])
    monkeypatch.setattr(language_model.logger, "propagate", False)


@pytest.mark.parametrize("kind", MODELS)
def test_scores_are_the_models_own_in_any_batch(tmp_path, tokenizer, caplog, kind):
    overrides, is_packed = MODELS[kind]
    model_directory = write_model(tmp_path, "tiny", weights=True, **overrides)
    scorer, hf_model = LanguageModel(str(model_directory), "cpu"), AutoModelForCausalLM.from_pretrained(model_directory)
    texts = [text(0, 3), "", "A <|im_end|>", text(1, 1)]
    for passage, scores in zip(texts, scorer.score(texts), strict=True):
        ids = tokenizer.encode(passage, split_special_tokens=True)
        log_p = hf_model(torch.tensor([[tokenizer.bos_token_id, *ids]])).logits[0, :-1].detach().log_softmax(-1)
        np.testing.assert_allclose(scores.values[:, 0], -log_p[range(len(ids)), ids], atol=1e-3)
        np.testing.assert_allclose(scores.values[:, 1], -(log_p.exp() * log_p).sum(1), atol=1e-3)
    assert scorer.is_packed == is_packed and scorer.measure_error() <= scorer.tolerance
    assert ("one forward pass per passage" in caplog.text) != is_packed


def raise_type_error(*args, **kwargs):
    raise TypeError("unexpected keyword argument 'enable_gqa'")


def attend_across_windows(module, *inputs, scaling, **_):
    output = torch.nn.functional.scaled_dot_product_attention(
        *inputs[:3], is_causal=True, scale=scaling, enable_gqa=True
    )
    return output.transpose(1, 2), None


@pytest.mark.parametrize(
    ("attention", "cause"), [(raise_type_error, "enable_gqa"), (attend_across_windows, "exceeds tolerance=0.002")]
)
def test_a_packing_failure_logs_its_cause_and_keeps_scores_correct(model, monkeypatch, caplog, attention, cause):
    monkeypatch.setattr(language_model, "_compute_packed_attention", attention)
    scorer = LanguageModel(model, "cpu")
    assert not scorer.is_packed and scorer.measure_error() <= scorer.tolerance
    assert [record.levelname for record in caplog.records if cause in record.getMessage()] == ["WARNING"]


def test_wrong_surprisal_is_measured_and_fails_construction(model, monkeypatch):
    scorer, reference = LanguageModel(model, "cpu"), language_model.compute_surprisal_reference
    monkeypatch.setattr(language_model, "compute_surprisal_reference", lambda *args: [x + 1 for x in reference(*args)])
    assert scorer.measure_error() == pytest.approx(1, abs=scorer.tolerance)
    with pytest.raises(ctx_engine.InputError, match="error=1 exceeds tolerance"):
        LanguageModel(model, "cpu")


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_the_last_gpu_packs_and_compiles_nothing_after_construction(model, monkeypatch):
    scorer, compiled = LanguageModel(model, f"cuda:{torch.cuda.device_count() - 1}"), []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **details: compiled.append(details["repr"]))
    for num_words in (1, 2, 16, 333, 3000):
        assert np.isfinite(scorer.score([" tower" * num_words])[0].values).all()
    assert scorer.is_packed and not compiled


def test_a_long_text_is_scored_in_windows(model, tokenizer):
    scorer, long_text = LanguageModel(model, "cpu"), text(0, 190)
    (scores,), ids = scorer.score([long_text]), tokenizer.encode(long_text)
    assert len(ids) > 1920 and len(scores.ends) == len(scores.values) == len(ids)
    np.testing.assert_allclose(
        scores.values[1024:1920, 0], scorer._score_windows([ids[896:1920]])[0][0, 128:], atol=1e-3
    )


def test_callers_share_batches_in_turn_and_share_errors():
    batches, started, released = [], threading.Event(), threading.Event()

    def run_batch(items):
        started.set()
        released.wait()
        batches.append(items)
        return [1 / item for item in items]

    batcher = Batcher(run_batch, lambda item: 1, 4)
    with ThreadPoolExecutor() as pool:
        large = pool.submit(batcher, [1] * 40)
        started.wait()
        small = pool.submit(batcher, [2, 2])
        while len(batcher._queues) < 2:
            pass
        released.set()
    assert (large.result(), small.result(), batches[1]) == ([1] * 40, [0.5, 0.5], [1, 2, 1, 2])
    with pytest.raises(ZeroDivisionError):
        batcher([0] * 9)
    assert batcher([4]) == [0.25]


def test_the_cross_encoder_gives_the_models_own_logits():
    name, passages = ctx_engine.Settings().cross_encoder, [*FACTS, FILLER_SENTENCE, FACTS[0]]
    scorer, hf_model = CrossEncoder(name, "cpu"), AutoModelForSequenceClassification.from_pretrained(name)
    expected = [
        hf_model(**scorer.tokenizer("How high?", passage, return_tensors="pt")).logits.item() for passage in passages
    ]
    np.testing.assert_allclose(scorer.score("How high?", passages), expected, atol=1e-3)


def test_question_compression_keeps_relevant_sentences_and_orders_the_best_last():
    documents = [f"{FILLER_SENTENCE} {fact} {FILLER_SENTENCE}" for fact in FACTS]
    ctx = {"keep": 0.15, "compress": "question"}
    packed = ctx_engine.pack(request("", "How high is the tower?", ctx=ctx) | {"documents": documents})
    prompt = packed.request["messages"][-1]["content"]
    assert FACTS[1] in prompt and packed.order[-1] == 1 and sorted(packed.order + packed.dropped) == [0, 1, 2]
    assert packed.kept == pytest.approx(0.15, abs=0.06) and "<excerpt" not in prompt
    results = ctx_engine.compress([*documents, ""], 0.2, question="When does the boat go?")
    assert results[0].text == FACTS[0] and [bool(result.text) for result in results] == [True, True, True, False]


@pytest.mark.parametrize(
    ("question", "prefix"),
    [
        ("How high is the tower?", "How high is the tower?\n\n"),
        ("How high is the <doc x> tower?", "How high is the &lt;doc x> tower?\n\n"),
        ("Please. " * 20 + "How high is the tower?", ""),
    ],
)
def test_a_spliced_suffix_starts_with_a_short_question(question, prefix):
    documents = [f"{FILLER_SENTENCE} {fact} {FILLER_SENTENCE}" for fact in FACTS]
    packed = ctx_engine.pack(
        request("", question, ctx={"reuse": "anywhere", "framing": True, "excerpts": 24}) | {"documents": documents}
    )
    suffix = packed.request["messages"][-1]["content"].partition("</documents>\n\n")[2]
    assert (
        suffix.startswith(f"{prefix}<excerpt") and FACTS[1] in suffix and suffix.endswith(f"</excerpt>\n\n{question}")
    )


def test_a_quote_from_compressed_text_maps_to_the_original(model):
    settings, body = (
        ctx_engine.Settings(scorer=model),
        request("", ctx={"keep": 0.6}) | {"documents": [FILLER_SENTENCE]},
    )
    (compressed,) = ctx_engine.compress([FILLER_SENTENCE], 0.6, settings=settings)
    (source,) = ctx_engine.verify(body, f'<quote doc="0">{compressed.text}</quote>', settings).citations[0].sources
    assert (
        compressed.text not in FILLER_SENTENCE
        and source.verified
        and source.cited_text == FILLER_SENTENCE[compressed.spans[0][0] :]
    )


def test_the_command_keeps_rows_and_shows_removed_text(model, tmp_path):
    rows = [
        {"id": 1, "text": f"{FILLER_SENTENCE} " * 5, "tags": ["é"], "tokens": 100, "pages": [0, 208]},
        {"text": ""},
        {"text": "Yes."},
    ]
    result = run_command("compress", write_jsonl(tmp_path / "in.jsonl", rows), "--scorer", model, "--show", "--spans")
    first, *others = map(json.loads, result.stdout.splitlines())
    assert first["text"] == "".join(rows[0]["text"][a:b] for a, b in first["spans"]) != rows[0]["text"]
    assert "tokens" not in first and first["pages"][1] == sum(min(b, 208) - a for a, b in first["spans"] if a < 208)
    assert first["tags"] == ["é"] and [row["text"] for row in others] == ["", "Yes."] and "[-" in result.stderr
    failure = run_command("compress", write_jsonl(tmp_path / "in.jsonl", [rows[0], {"text": None}]))
    assert failure.returncode == 2 and "in.jsonl:2: text" in failure.stderr and not failure.stdout


def ask(documents, question, keep, **ctx):
    ctx = {"keep": keep, "compress": "question"} | ctx
    return ctx_engine.pack(request("", question, ctx=ctx) | {"documents": documents})


def test_question_keeps_whole_wrapped_clauses_and_headings_and_marks_gaps():
    original = f"{text(0, 9)}\n\n{LICENCE}\n\n{text(1, 30)}"
    (result,) = ctx_engine.compress([original], 0.15, question="Is a Supplier liable for damages?")
    assert LICENCE[3:] in result.text
    documents = [text(0, 2), f"{POLICY}\n\nCLAIMS\n{text(1, 6)}"]
    packed = ask(documents, "Is a flood covered?", 0.2, spans=True)
    prompt, row = packed.request["messages"][-1]["content"], packed.spans[-1]
    assert (
        "- Flood from rivers." in prompt.partition("EXCLUSIONS")[2]
        and "\n...\n" in prompt
        and row["document_index"] == 1
    )
    pieces = [documents[1][start:end].strip() for start, end in row["spans"]]
    assert [piece.strip() for piece in prompt.partition("\n\nIs a")[0].split("...")][-len(pieces) :] == pieces


def test_question_follows_a_bridge_and_reads_other_languages():
    documents = [
        {"title": "Harbour Lights", "text": f"Harbour Lights is a film directed by Ivo Marsh. {text(0, 3)}"},
        *({"title": f"Film {n}", "text": f"The director of Film {n} won a prize. {text(n, 3)}"} for n in (1, 2)),
        {"title": "Ivo Marsh", "text": f"Marsh grew up in Leeds. {text(3, 3)}"},
    ]
    packed = ask(documents, "What is the home town of the director of Harbour Lights?", 0.3)
    assert "Leeds" in packed.request["messages"][-1]["content"]
    russian = "Чай подают бесплатно. Паром отходит от пирса в семь утра. Высота старой башни девяносто метров."
    assert "Паром" in ctx_engine.compress([russian], 0.33, question="Когда отправляется лодка?")[0].text


def test_salience_prefers_facts_and_auto_removes_padding():
    fact = "Ann Lee opened the Leeds branch in 1994 with $2 million."
    padded = " ".join(["We are always happy to help you with whatever you may need."] * 4 + [fact])
    assert "Leeds branch" in ctx_engine.compress([f"{FILLER_SENTENCE} {fact} It was nice."], 0.45)[0].text
    sparse, dense = ctx_engine.compress(iter([padded, " ".join([fact, *FACTS[:2]])]), "auto")
    assert "$2 million" in sparse.text and sparse.tokens / sparse.original_tokens < 0.45
    assert dense.tokens / dense.original_tokens > 0.7


def test_salience_is_the_same_in_any_batch_and_window():
    scorer = get_text_pipeline(ctx_engine.Settings()).compressor.salience_model
    assert all(result.error <= result.tolerance for result in compare_salience(scorer))
    long, empty = scorer.score([text(0, 60), ""])
    assert len(long.ends) == len(long.values) > 512 and not len(empty.values)


def test_a_forked_process_compresses():
    expected = ctx_engine.compress([FILLER_SENTENCE], 0.9)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        (result,) = pool.apply_async(ctx_engine.compress, ([f"{FILLER_SENTENCE} "], 0.9)).get(60)
    assert result.text == expected[0].text


@pytest.mark.parametrize(
    ("settings", "ctx", "expected"),
    [
        ({}, {}, "salience"),
        ({"scorer": "mine"}, {}, "entropy"),
        ({"allow": "entropy"}, {}, "entropy"),
        ({"allow": "entropy,salience"}, {}, "salience"),
        ({"allow": "entropy,question"}, {}, "question"),
        ({"allow": "entropy,question"}, {"reuse": "anywhere"}, "entropy"),
        ({"allow": "salience,question"}, {"keep": "auto"}, "salience"),
        ({"allow": "entropy,question", "compress": "entropy"}, {}, "entropy"),
    ],
)
def test_the_method_that_keep_alone_means(settings, ctx, expected):
    assert ctx_engine.Settings(**settings).merge_options({"keep": 0.5} | ctx).compress == expected


def test_auto_drops_a_quoted_mail():
    mail = "Hi Bob,\n\nThe 40 pumps leave Rotterdam on 3 May. Jana has the customs papers.\n"
    thread = f"{mail}\nThe invoice number is 7731.\n\n" + "".join(f"> {line}\n" for line in mail.splitlines())
    (result,) = ctx_engine.compress([thread], "auto")
    assert [result.text.count(word) for word in ("Rotterdam", "Jana", "7731")] == [1, 1, 1]

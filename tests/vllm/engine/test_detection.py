"""Document detection in a real engine, through vLLM's own `LLM.chat` and `LLM.generate`."""

import pytest
import torch

import ctx_engine
from benchmarks.reference import list_recomputed_rows
from tests.helpers import paste, text
from tests.vllm.engine.test_scheduler import build_greedy_params, get_scheduler
from tests.vllm.engine.test_splicing import assert_logprobs, load_model, read_reply


def assert_matches_reference(model, output, plan, neutral_prefix):
    """The reference sees this prompt alone, so no KV of another version of a passage can agree with it."""
    reference, (prompt, answer, logprobs) = load_model(model)[0], read_reply(output)
    kv, token_ids, rows = reference.allocate_kv(2048), torch.tensor([prompt]), plan.rows
    reference.compute_rows(kv, token_ids[:, : rows.head.stop], range(rows.head.stop))
    reference.splice_documents(kv, token_ids, [range(span.start, span.end) for span in plan.spans], neutral_prefix)
    ranked = reference.rank_positions(kv, token_ids, rows.spliced, rows.question)
    positions = list_recomputed_rows(ranked, rows.num_recomputed, len(prompt))
    reference.compute_rows(kv, token_ids[:, positions], positions)
    assert_logprobs(model, kv, prompt, answer, logprobs)


def test_detection_in_the_offline_llm(make_llm, monkeypatch, model):
    monkeypatch.setenv("CTX_ENGINE_ALLOW", "anywhere")
    monkeypatch.setenv("CTX_ENGINE_DETECT_DOCUMENTS", "1")
    llm, params, plans = make_llm(num_gpu_blocks_override=128), build_greedy_params(2, logprobs=5), []
    from ctx_engine.vllm.api.outputs import get_engine_report

    scheduler, tokenizer = get_scheduler(llm), load_model(model)[1]
    build_hit, prefix = scheduler._splicer.build_cache_hit, scheduler._binder._detector._encoder.neutral_prefix
    monkeypatch.setattr(scheduler._splicer, "build_cache_hit", lambda plan: plans.append(plan) or build_hit(plan))

    def send(body):
        (output,) = llm.chat(body["messages"], params, use_tqdm=False)
        expected = tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True, return_dict=False)
        assert output.prompt_token_ids == expected and output.kv_transfer_params is None
        return output, get_engine_report(output)

    def assert_exact(output):
        assert_logprobs(model, load_model(model)[0].allocate_kv(2048), *read_reply(output), start=0)

    output, report = send(paste("abc", 1))
    assert report is None
    assert_exact(output)
    output, report = send(paste("cdba", 2))
    assert_matches_reference(model, output, plans[-1], prefix)
    assert report.num_detected_tokens > 360 and 230 < report.num_spliced_tokens < 260  # the first is exact
    output, report = send(paste("eabf", 3))
    assert_matches_reference(model, output, plans[-1], prefix)
    assert output.num_cached_tokens > 130 and report.num_stored_tokens == 0

    for nonce, word in enumerate(["not", "31"], 4):  # a stored passage, with one word more
        body, middle = paste("gaf", nonce), text("a")[300:340]
        body["messages"][1]["content"] = body["messages"][1]["content"].replace(
            middle, middle.replace(" ", f" {word} ", 1)
        )
        output, report = send(body)
        assert_matches_reference(model, output, plans[-1], prefix)
        position = list(output.prompt_token_ids).index(tokenizer.encode(f" {word}")[-1], 150)
        assert report.num_spliced_tokens > 150 and not any(position in spliced for spliced in plans[-1].rows.spliced)

    body["messages"] += [{"role": "assistant", "content": "There."}, paste("hb", 0)["messages"][1]]
    turn, report = send(body)
    assert turn.num_cached_tokens > len(output.prompt_token_ids) - 64 and 100 < report.num_spliced_tokens < 130

    opted_out, half = ctx_engine.chat(
        llm, [paste("iab", 6, ctx={"reuse": "prefix"}), paste("jba", 7, ctx={"recompute_ratio": 0.5})], params
    )
    assert_exact(opted_out.output)
    assert half.ctx["recomputed_tokens"] == round(half.ctx["spliced_tokens"] / 2) > 100
    prompt = paste("kab", 0)["messages"][1]["content"]
    scoring = build_greedy_params(2, logprobs=5, prompt_logprobs=1)
    salted, scored, plain = llm.generate(
        [{"prompt": prompt, "cache_salt": "s"}, prompt, f"Hi. {prompt}"], [params, scoring, params], use_tqdm=False
    )
    assert (
        get_engine_report(salted) is None is get_engine_report(scored) and get_engine_report(plain).num_spliced_tokens
    )
    assert not (scheduler._binder.has_logged_error or scheduler._records)


def test_detection_requires_anywhere(make_llm, monkeypatch):
    monkeypatch.setenv("CTX_ENGINE_DETECT_DOCUMENTS", "1")
    with pytest.raises(ValueError, match=r"CTX_ENGINE_DETECT_DOCUMENTS: .* requires CTX_ENGINE_ALLOW=anywhere"):
        make_llm()

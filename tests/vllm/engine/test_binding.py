"""Proposing and committing orders in the real scheduler."""

from ctx_engine.prompt.segments import DocumentGroup, SegmentedPrompt, TokenSegment
from ctx_engine.protocol import MESSAGE_KEY, PromptMetadata
from tests.helpers import request, text
from tests.vllm.engine.test_scheduler import build_greedy_params, chat_once, get_scheduler


def add_request(llm, request_id, body, num_tokens=1):
    from ctx_engine.vllm.api.offline import prepare_request

    prompt, params, submission = prepare_request(llm, body, build_greedy_params(num_tokens))
    llm.llm_engine.add_request(request_id, prompt, params)
    return submission


def drain_engine(llm):
    outputs = {}
    while llm.llm_engine.has_unfinished_requests():
        outputs |= {output.request_id: output for output in llm.llm_engine.step() if output.finished}
    return outputs


def assert_equals_cold_prefill(llm, output):
    token_ids = list(output.outputs[0].token_ids)
    prompt = {"prompt_token_ids": list(output.prompt_token_ids), "cache_salt": f"cold {id(output)}"}
    assert list(llm.generate(prompt, build_greedy_params(len(token_ids)))[0].outputs[0].token_ids) == token_ids


def test_every_group_is_bound_along_the_longest_cached_path(make_llm, tokenizer):
    llm = make_llm()

    def generate_turns(*turns):
        """Each turn is (documents, question)."""
        token_ids = tokenizer.encode("System.\n")
        segments = [TokenSegment(len(token_ids))]
        for names, question in turns:
            documents, suffix = [tokenizer.encode(text(name)) for name in names], tokenizer.encode(text(question, 8))
            segments += [DocumentGroup([*map(ord, names)], [*map(len, documents)]), TokenSegment(len(suffix))]
            token_ids += [token for part in (*documents, suffix) for token in part]
        extra_args = {MESSAGE_KEY: PromptMetadata(SegmentedPrompt(segments, is_conversation=True)).encode()}
        return llm.generate({"prompt_token_ids": token_ids}, build_greedy_params(4, extra_args=extra_args))[0]

    first = generate_turns(("ab", "q1"), ("cde", "q2"))
    second = generate_turns(("ba", "q1"), ("ecd", "q2"), ("fg", "q3"))
    assert second.prompt_token_ids.report.orders == [[1, 0], [1, 2, 0], [0, 1]]
    assert second.prompt_token_ids[: len(first.prompt_token_ids)] == first.prompt_token_ids
    assert second.num_cached_tokens == len(first.prompt_token_ids) // 64 * 64
    assert_equals_cold_prefill(llm, second)


def test_a_blocked_request_commits_nothing_and_proposes_again(make_llm):
    llm = make_llm(num_gpu_blocks_override=20, max_model_len=1024)
    scheduler = get_scheduler(llm)
    chat_once(llm, request("ab"))
    add_request(llm, "running", {"messages": [{"role": "user", "content": text("long", 60)}]}, num_tokens=20)
    submission = add_request(llm, "blocked", request("vwxyba"), num_tokens=4)
    for _ in range(3):
        llm.llm_engine.step()
    (record,) = scheduler._records.values()
    assert record.report.orders[0][:2] == [5, 4] and record.request in list(scheduler.waiting)
    assert scheduler._planner._history.now == 1 and record.reuse_request.planner_request.leaf is None
    # The hit that it proposed is gone by the time that it is admitted.
    scheduler.reset_prefix_cache(reset_running_requests=True)
    output = drain_engine(llm)["blocked"]
    reference = chat_once(llm, request("vwxyba", ctx={"order": "as-sent"}, cache_salt="other"))
    assert output.num_cached_tokens == 0 and scheduler._planner._history.now == 3
    assert submission.build_reply_ctx(output)["order"] == [0, 1, 2, 3, 4, 5]
    assert output.prompt_token_ids == reference.output.prompt_token_ids
    assert_equals_cold_prefill(llm, output)


def test_an_exception_anywhere_in_the_planner_leaves_an_exact_answer(make_llm, monkeypatch):
    from ctx_engine.planning.eviction import Evictor
    from ctx_engine.planning.planner import Planner
    from ctx_engine.planning.queue import WaitingWindow
    from ctx_engine.planning.request import PlannerRequest
    from ctx_engine.vllm.api import metrics

    llm, calls = make_llm(num_gpu_blocks_override=20, max_model_len=1024, max_num_seqs=1), []
    counter, scheduler = metrics.FALLBACKS.labels("planner_error"), get_scheduler(llm)

    def raise_error(*_):
        calls.append(name)
        raise RuntimeError("broken on purpose")

    for owner, name, replacement, expected_order in [
        (PlannerRequest, "from_prompt", raise_error, [0, 1, 2]),
        (Planner, "plan_orders", raise_error, [0, 1, 2]),
        (PlannerRequest, "convert_to_orders", lambda *_: calls.append("convert_to_orders") or [[0, 0, 1]], [0, 1, 2]),
        (Planner, "commit_plan", raise_error, [2, 1, 0]),
        (Planner, "release_request", raise_error, None),
        (WaitingWindow, "reorder_requests", raise_error, None),
        (Evictor, "pop_block", raise_error, None),
    ]:
        chat_once(llm, request("abc", cache_salt=name))
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, replacement)
            submission = add_request(llm, "0", request("cba", cache_salt=name), num_tokens=4)
            add_request(llm, "1", request("wxyz", cache_salt=name))
            output, before = drain_engine(llm)["0"], counter._value.get()
        metrics.record_prompt(submission, output)
        assert submission.build_reply_ctx(output)["order"] == (expected_order or [2, 1, 0]), name
        assert name in calls and counter._value.get() - before == bool(expected_order), name
        assert_equals_cold_prefill(llm, output)
    assert not scheduler._records and scheduler.kv_cache_manager.block_pool.get_num_free_blocks() == 19


def test_the_report_joins_other_transfer_parameters(make_llm, monkeypatch):
    llm = make_llm()
    monkeypatch.setattr(get_scheduler(llm), "_connector_finished", lambda request: (False, {"remote_block_ids": [3]}))
    chat_once(llm, request("ab"))
    reply = chat_once(llm, request("ba"))
    assert reply.order == [1, 0] and reply.output.kv_transfer_params == {"remote_block_ids": [3]}


def test_a_full_probe_table_blocks_only_probes(make_llm, monkeypatch):
    from ctx_engine.vllm.engine import probes

    monkeypatch.setenv("CTX_ENGINE_ALLOW", "probe")
    monkeypatch.setattr(probes, "MAX_PROBES", 1)
    llm = make_llm()
    probed = [add_request(llm, name, request(name, ctx={"probe": True})) for name in "ab"]
    add_request(llm, "c", request("c"))
    outputs = drain_engine(llm)
    assert list(outputs) == ["a", "c", "b"]
    assert all("attention" in s.build_reply_ctx(outputs[name]) for s, name in zip(probed, "ab", strict=True))


def test_a_probe_that_misses_a_layer_says_so(make_llm, monkeypatch):
    monkeypatch.setenv("CTX_ENGINE_ALLOW", "probe")
    llm = make_llm()
    adapter = llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.worker.ctx_adapter
    del adapter.capture.layers[0].impl.forward  # as if the backend were called past our wrapper
    reply = chat_once(llm, request("a", ctx={"probe": True}))
    assert "probe_error" in reply.ctx and "attention" not in reply.ctx
    assert reply.output.prompt_token_ids.report.fallback_reason == "probe_error"

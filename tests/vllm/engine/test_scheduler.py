"""The offline LLM, and what only a look inside the real scheduler can show."""

import random

import pytest

import ctx_engine
from tests.helpers import generate_retrievals, request, text

ONE_PROMPT = {"num_gpu_blocks_override": 9, "max_model_len": 512}  # a cache in which a new prompt evicts the last


def build_greedy_params(tokens=1, **fields):
    from vllm import SamplingParams

    return SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, **fields)


def get_scheduler(llm):
    return llm.llm_engine.engine_core.engine_core.scheduler


def chat_once(llm, body, tokens=1):
    return ctx_engine.chat(llm, [body], build_greedy_params(tokens))[0]


def get_finish_order(llm, bodies, priorities=None):
    """Queues all the requests before the engine takes a step."""
    from ctx_engine.vllm.api.offline import prepare_request

    for number, body in enumerate(bodies):
        prompt, params, _ = prepare_request(llm, body, build_greedy_params())
        llm.llm_engine.add_request(str(number), prompt, params, priority=priorities[number] if priorities else 0)
    finished = []
    while llm.llm_engine.has_unfinished_requests():
        finished += [int(output.request_id) for output in llm.llm_engine.step() if output.finished]
    return finished


def test_offline_chat(make_llm):
    llm = make_llm()
    plain = {"messages": request("")["messages"]}
    first, second, third = ctx_engine.chat(llm, [request("abc"), request("cba"), plain], build_greedy_params(6))
    assert sorted(first.order) == [0, 1, 2] and third.order == []
    assert ["abc"[i] for i in first.order] == ["cba"[i] for i in second.order]
    assert first.cached_tokens + second.cached_tokens >= 384
    for reply in (first, second, third):
        cold = llm.generate(
            {"prompt_token_ids": reply.output.prompt_token_ids, "cache_salt": "cold"}, build_greedy_params(6)
        )
        assert reply.text == cold[0].outputs[0].text
    with pytest.raises(ctx_engine.InputError, match="temperature"):
        chat_once(llm, request("a", temperature=0))
    with pytest.raises(ctx_engine.InputError, match=r"documents\[0\]"):
        ctx_engine.chat(llm, [request("a"), request("") | {"documents": [""]}])
    assert not llm.llm_engine.has_unfinished_requests()


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
def test_a_cold_request_is_overtaken_a_bounded_number_of_times(make_llm, policy):
    llm = make_llm(max_num_seqs=1, scheduling_policy=policy, **ONE_PROMPT)
    chat_once(llm, request("abc"))
    warm = [request("abc", question=f"Question {n}?") for n in range(30)]
    assert get_finish_order(llm, [request("xyz"), *warm]).index(0) == ctx_engine.Settings().max_overtakes
    plain = {"messages": request("")["messages"]}  # it keeps its index, and does not block the reordering
    assert get_finish_order(llm, [request("pq"), plain, *warm[:3]]) == [2, 1, 3, 4, 0]


def test_priorities_hold(make_llm):
    llm = make_llm(max_num_seqs=1, scheduling_policy="priority", **ONE_PROMPT)
    chat_once(llm, request("abc"))
    bodies = [request("abc"), request("xyz"), request("pqr"), request("cba")]
    assert get_finish_order(llm, bodies, priorities=[1, 0, 0, 0]) == [3, 1, 2, 0]


def test_popular_documents_outlast_a_flood_and_chats_keep_their_turn(make_llm, monkeypatch):
    def count_hits(eviction):
        monkeypatch.setenv("CTX_ENGINE_EVICTION", eviction)
        llm = make_llm()
        for n in range(6):
            chat_once(llm, request(["abc", "bca", "cab", "cba", "acb", "bac"][n]))  # these savings enable it
        chat = {"messages": [{"role": "user", "content": text("chat", 30)}]}
        chat_hits = []
        for n in range(12):
            chat_once(llm, request([f"{n}-{k}" for k in range(3)]))
            if n % 4 == 3:
                chat_hits.append(chat_once(llm, chat).cached_tokens)
        return chat_once(llm, request("cba")).cached_tokens, chat_hits

    (popular, chats), (lru_popular, lru_chats) = count_hits("reuse"), count_hits("lru")
    assert popular >= 384 and lru_popular == 0
    assert chats == lru_chats and chats[-1] >= 256


def test_nothing_leaks_through_aborts_preemption_and_resets(make_llm):
    from ctx_engine.vllm.api.offline import prepare_request

    llm, rng = make_llm(max_num_batched_tokens=256), random.Random(0)
    engine, scheduler = llm.llm_engine, get_scheduler(llm)
    for number, names in enumerate(generate_retrievals(120)):
        order = rng.choice(["cache", "cache", "stable"])
        body = request(names, cache_salt=rng.choice("ab"), ctx={"order": order})
        params = build_greedy_params(rng.choice([1, 5, 70]))
        params.temperature, params.n = rng.choice([(0, 1), (1, 2)])
        engine.add_request(str(number), *prepare_request(llm, body, params)[:2])
        for _ in range(rng.randrange(8)):
            if engine.has_unfinished_requests():
                engine.step()
        if rng.random() < 0.4:
            engine.abort_request([str(rng.randint(max(number - 4, 0), number))])
        if number % 50 == 49:
            engine.reset_prefix_cache(reset_running_requests=True)
    while engine.has_unfinished_requests():
        engine.step()
    chat_once(llm, request("a"))

    pool, evictor = scheduler.kv_cache_manager.block_pool, scheduler._planner.evictor
    assert not (scheduler._records or scheduler._unreported or scheduler._planner.window.requests)
    free = pool.free_block_queue.get_all_free_blocks()
    assert len({block.block_id for block in free}) == pool.get_num_free_blocks() == pool.num_gpu_blocks - 1
    evictor.trim_nodes(0)
    assert not evictor.num_holders and not len(scheduler._planner.trie)


def test_without_a_prefix_cache_documents_stay_as_sent(make_llm):
    assert chat_once(make_llm(enable_prefix_caching=False), request("abcd")).order == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("CTX_ENGINE_RETRIES", "1", "CTX_ENGINE_RETRIES: requires a layout"),
        ("CTX_ENGINE_ORDER", "best", "CTX_ENGINE_ORDER"),
        ("VLLM_USE_RUST_FRONTEND", "1", "Python front end"),
    ],
)
def test_an_unsupported_setting_stops_the_start(make_llm, monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises((ValueError, RuntimeError), match=message):
        make_llm()


def test_the_cpu_platform_yields_to_any_other(monkeypatch):
    from vllm import platforms

    from ctx_engine.vllm import select_platform

    monkeypatch.setattr(platforms, "builtin_platform_plugins", {"cuda": lambda: None})
    assert select_platform().endswith("PortableCpuPlatform")
    monkeypatch.delenv("CTX_ENGINE_CPU")
    assert select_platform() is None
    monkeypatch.setenv("CTX_ENGINE", "1")
    platforms.builtin_platform_plugins["cpu"] = lambda: "vllm.platforms.cpu.CpuPlatform"
    assert select_platform() is None


@pytest.mark.parametrize("is_grouped", [True, False])
def test_overtaking_does_not_thrash_a_small_cache(make_llm, is_grouped):
    llm = make_llm(num_gpu_blocks_override=24, max_num_seqs=4, max_model_len=1024)
    pairs = [(name, index) for name in "abcdefg" for index in range(6)]
    if not is_grouped:  # a b a b ... c d c d ...
        pairs.sort(key=lambda pair: ((ord(pair[0]) - ord("a")) // 2, pair[1]))
    bodies = [request("", f"Question {index}?") | {"documents": [text(name, 45)]} for name, index in pairs]
    replies = ctx_engine.chat(llm, bodies, build_greedy_params(4))
    assert sum(reply.cached_tokens < 448 for reply in replies) == 7  # each document is computed once

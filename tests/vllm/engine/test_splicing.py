"""`reuse: anywhere` on real vLLM, against transformers recomputing the same tokens."""

import functools
import itertools
import json
import random
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import ctx_engine
from benchmarks.models import write_model
from benchmarks.reference import ReferenceModel, list_recomputed_rows
from ctx_engine.prompt.tokenization import NEUTRAL_TEXT
from ctx_engine.tools.simulate.policies import Policy, Simulator
from ctx_engine.tools.workload import load_workload
from tests.helpers import (
    build_chat,
    generate_retrievals,
    get_cached_tokens,
    paste,
    request,
    run_command,
    text,
    write_workload,
)
from tests.vllm.conftest import TEMPLATE
from tests.vllm.engine.test_scheduler import build_greedy_params, chat_once, get_scheduler

ANYWHERE = {"reuse": "anywhere"}
LOGPROBS = {"logprobs": True, "top_logprobs": 5, "return_tokens_as_token_ids": True}


@functools.cache
def load_model(model):
    return ReferenceModel(model), AutoTokenizer.from_pretrained(model)


def locate_document(tokenizer, prompt, name):
    token_ids = tokenizer.encode(f"{text(name)}\n\nA")[:-1]
    start = next(n for n in range(len(prompt)) if list(prompt[n : n + len(token_ids)]) == token_ids)
    return range(start, start + len(token_ids))


def splice_reference(model, kv, prompt, names, ratio, hit_len=0):
    """Computes `prompt` into `kv` after `hit_len`, with the documents `names` spliced. Returns the reply's counts."""
    (reference, tokenizer), token_ids = load_model(model), torch.tensor([prompt])
    spans = [locate_document(tokenizer, prompt, name) for name in names]
    reference.compute_rows(kv, token_ids[:, hit_len : spans[0].start], range(hit_len, spans[0].start))
    reference.splice_documents(kv, token_ids, spans, tokenizer.encode(f"{NEUTRAL_TEXT}A")[-65:-1])
    tail = tokenizer.decode(prompt).rpartition("\n\n")[2]
    ranked = reference.rank_positions(kv, token_ids, spans, range(len(prompt))[-len(tokenizer.encode(tail)) :][-64:])
    rows = list_recomputed_rows(ranked, count := round(ratio * len(ranked)), len(prompt))
    reference.compute_rows(kv, token_ids[:, rows], rows)
    return {"spliced_tokens": len(ranked), "recomputed_tokens": count}


def assert_logprobs(model, kv, prompt, answer, logprobs, start=None):
    """`logprobs` has a dictionary for each token of `answer`. `kv` holds the prompt, at least up to `start`."""
    rows = range(len(prompt) - 1 if start is None else start, len(prompt) + len(answer) - 1)
    token_ids = torch.tensor([[*prompt, *answer]])[:, rows]
    expected = load_model(model)[0].compute_logprobs(kv, token_ids, rows, len(answer))[0]
    for step, row in zip(logprobs, expected, strict=True):
        assert list(step.values()) == pytest.approx(row[list(step)].tolist(), abs=1e-3)


def read_reply(reply):
    """Returns the prompt, the answer and its log-probabilities, from the server's reply or the offline one."""
    if isinstance(reply, dict):
        choice = reply["choices"][0]
        steps = [step["top_logprobs"] for step in choice["logprobs"]["content"]]
        logprobs = [{int(top["token"].partition(":")[2]): top["logprob"] for top in step} for step in steps]
        return reply["prompt_token_ids"], choice["token_ids"], logprobs
    sample = reply.outputs[0]
    logprobs = [{token: value.logprob for token, value in step.items()} for step in sample.logprobs]
    return list(reply.prompt_token_ids), list(sample.token_ids), logprobs


def assert_spliced(model, reply, names, ratio=0.15):
    ctx, output = (reply["ctx"], reply) if isinstance(reply, dict) else (reply.ctx, reply.output)
    (prompt, answer, logprobs), kv = read_reply(output), load_model(model)[0].allocate_kv(2048)
    assert splice_reference(model, kv, prompt, names, ratio).items() <= ctx.items()
    assert_logprobs(model, kv, prompt, answer, logprobs)
    return kv


def store_documents(send, names, **fields):
    """A document is stored at its second access, unless it stands first."""
    for first in ("x", "y"):
        send(request([first, *names], ctx=ANYWHERE, **fields))


def chat_offline(llm, body, **options):
    return ctx_engine.chat(llm, [body], build_greedy_params(2, logprobs=5), **options)[0]


def assert_splices_offline(llm, model):
    store_documents(functools.partial(chat_offline, llm), "bc")
    assert_spliced(model, chat_offline(llm, request("acdb", ctx=ANYWHERE)), "cb")


def test_a_document_is_computed_in_place_then_stored_then_copied(sync_or_async_client, model, assert_exact):
    send = sync_or_async_client.chat
    first, second = (send(request(names, ctx=ANYWHERE, **LOGPROBS)) for names in ("abc", "dcb"))
    assert_exact(first)
    assert_spliced(model, second, "cb")
    counts = {"spliced_tokens": 0, "recomputed_tokens": 0, "computed_tokens": len(first["prompt_token_ids"])}
    assert first["ctx"] == {"order": [0, 1, 2]} | counts
    assert second["ctx"]["computed_tokens"] > len(second["prompt_token_ids"]) + 64 + second["ctx"]["recomputed_tokens"]
    assert get_cached_tokens(first) == get_cached_tokens(second) == 0
    body = request("ebfc", ctx=ANYWHERE, **LOGPROBS)
    body["messages"][0]["content"] = "Be very brief, and kind. " * 25  # stored KV serves any system prompt
    assert_spliced(model, third := send(body), "bc")
    kept = third["ctx"]["spliced_tokens"] - third["ctx"]["recomputed_tokens"]
    assert kept - 20 < get_cached_tokens(third) < kept  # the question is computed twice


@pytest.mark.parametrize("ratio", [0, 0.05, 0.7])
def test_the_ratio_sets_how_much_is_recomputed(client, model, ratio):
    store_documents(client.chat, "bcd")
    question = text("long question", 9) if ratio > 0.5 else "Why?"
    reply = client.chat(request("adebc", question, ctx=ANYWHERE | {"recompute_ratio": ratio}, **LOGPROBS))
    assert_spliced(model, reply, "dbc", ratio)


def test_ratio_1_gives_stock_vllms_answer_to_the_exact_prompt(client, assert_exact):
    store_documents(client.chat, "bc")
    approximate, reply = (client.chat(request("acb", ctx=ANYWHERE | {"recompute_ratio": r})) for r in (0.15, 1))
    assert_exact(reply)
    exact = client.chat(request("acb", ctx={"order": "as-sent"}))
    assert approximate["prompt_token_ids"] == reply["prompt_token_ids"] == exact["prompt_token_ids"]
    assert approximate["ctx"]["spliced_tokens"] > 0 == reply["ctx"]["spliced_tokens"]
    for ratio in (-0.1, 1.5, "all"):
        response = client.post(request("a", ctx=ANYWHERE | {"recompute_ratio": ratio}))
        assert response.status_code == 400 and "ctx.recompute_ratio" in response.text


def test_exact_requests_never_read_approximate_blocks_and_salts_stay_apart(sync_or_async_client, assert_exact):
    client, body = sync_or_async_client, request("abc", ctx=ANYWHERE, max_tokens=80)
    store_documents(client.chat, "bc")
    spliced = client.chat(body)
    prompt = spliced["prompt_token_ids"] + spliced["choices"][0]["token_ids"][:-1]
    after = client.post({"prompt": prompt}, "/v1/completions").json()
    assert_exact(after | {"prompt_token_ids": prompt})
    client.chat(request("dbc", ctx=ANYWHERE))
    assert_exact(exact := client.chat(request("dbc", ctx={"order": "as-sent"})))
    assert get_cached_tokens(exact) == 128  # the first document is exact
    assert spliced["ctx"]["spliced_tokens"]
    assert client.chat(body | {"cache_salt": uuid.uuid4().hex})["ctx"]["spliced_tokens"] == 0


def test_approximate_blocks_serve_only_the_same_question_and_ratio(client):
    store_documents(client.chat, "bc")
    first = client.chat(request("abc", "Where is it", ctx=ANYWHERE))
    for question, ratio in (("Where is it now", 0.15), ("Who is it", 0.15), ("Where is it", 0.3)):
        reply = client.chat(request("abc", question, ctx=ANYWHERE | {"recompute_ratio": ratio}))
        assert reply["ctx"]["spliced_tokens"] == first["ctx"]["spliced_tokens"] > 0
    repeat = client.chat(request("abc", "Where is it", ctx=ANYWHERE))
    assert get_cached_tokens(repeat) == (len(first["prompt_token_ids"]) - 1) // 64 * 64


@pytest.mark.parametrize("trailer", ["", "<think>\n\n</think>\n\n"])
def test_a_chats_earlier_turns_stay_cached(client, model, trailer):
    """With a `trailer`, a turn's prompt is no prefix of the next one."""
    template = TEMPLATE.replace("assistant\n{% endif %}", f"assistant\n{trailer}{{% endif %}}")
    store_documents(client.chat, "bcde")
    kv, turns, hit_len = load_model(model)[0].allocate_kv(2048), ["abc", "dfe", "", "g"], 0
    for count, spliced in enumerate(["bc", "de", "", ""], 1):
        reply = client.chat(build_chat(*turns[:count], ctx=ANYWHERE, chat_template=template, max_tokens=1, **LOGPROBS))
        prompt, answer, logprobs = read_reply(reply)
        assert get_cached_tokens(reply) >= hit_len and bool(reply["ctx"]["spliced_tokens"]) == bool(spliced)
        if not trailer:
            if spliced:
                splice_reference(model, kv, prompt, spliced, 0.15, hit_len)
            assert_logprobs(model, kv, prompt, answer, logprobs, None if spliced else hit_len)
        hit_len = (len(prompt) - 12 * bool(trailer)) // 64 * 64


def test_a_chat_about_the_same_top_level_documents_keeps_them_cached(client):
    store_documents(client.chat, "bc")
    first = client.chat(body := request("abc", ctx=ANYWHERE))
    body["messages"] += [{"role": "assistant", "content": "There."}, {"role": "user", "content": "Why?"}]
    second = client.chat(body)
    assert first["ctx"]["spliced_tokens"] and second["ctx"]["placement"] == "first"
    assert get_cached_tokens(second) == len(first["prompt_token_ids"]) // 64 * 64


def test_concurrent_requests_share_the_storing(client, model):
    client.chat(request("xbcd", ctx=ANYWHERE))
    metric, orders = 'ctx_engine_splice_tokens_total{kind="stored"}', list(itertools.permutations("bcd"))
    before = client.read_metric(metric)
    bodies = [request([index, *names], ctx=ANYWHERE, **LOGPROBS) for index, names in enumerate(orders)]
    with ThreadPoolExecutor(6) as pool:
        replies = list(pool.map(client.chat, bodies))
    for reply, names in zip(replies, orders, strict=True):
        assert_spliced(model, reply, names)
    assert client.read_metric(metric) - before == 64 + replies[0]["ctx"]["spliced_tokens"]  # with the neutral prefix


def test_samples_of_one_request_share_the_recomputation(client):
    store_documents(client.chat, "bc")
    before = client.read_metric('ctx_engine_splice_tokens_total{kind="stored"}')
    computed = client.read_metric("vllm:request_prefill_kv_computed_tokens_sum")
    reply = client.chat(request("abdc", ctx=ANYWHERE, n=3, temperature=1, seed=0))
    computed = client.read_metric("vllm:request_prefill_kv_computed_tokens_sum") - computed
    assert client.read_metric('ctx_engine_splice_tokens_total{kind="stored"}') == before
    assert 256 < computed < reply["usage"]["prompt_tokens"] and reply["ctx"]["recomputed_tokens"]


def test_selection_reads_no_tensor_on_the_host():
    """A fake tensor has no values, so reading one raises."""
    from torch._subclasses.fake_tensor import FakeTensorMode

    from ctx_engine.protocol import RowPlan
    from ctx_engine.vllm.worker.recomputation import RowSelection

    plan = RowPlan(range(16, 30), [range(30, 70), range(90, 150)], range(160, 170), 175, 15)
    selection = RowSelection(plan, torch.device("cpu"))
    with FakeTensorMode(allow_non_fake_inputs=True):
        selection.add_scores(torch.empty(3, 160), is_complete=True)
    assert len(selection.positions) == plan.end - plan.first_row == 14 + 10 + 15 + 20 + 25


def test_what_cannot_be_spliced_is_computed_in_place(client):
    store_documents(client.chat, "bc")
    assert client.chat(request("abc", ctx=ANYWHERE, echo=True))["ctx"]["spliced_tokens"] == 0
    store_documents(client.chat, range(13))
    large = client.chat(request(["a", *range(13)], ctx=ANYWHERE))  # it fits, but not beside all its sources
    assert large["ctx"]["spliced_tokens"] < 1000
    assert 'fallbacks_total{reason="full_cache"}' in client.http.get("/metrics").text


def test_a_document_too_long_for_the_neutral_prefix_is_not_stored(make_llm, monkeypatch):
    monkeypatch.setenv("CTX_ENGINE_ALLOW", "anywhere")
    llm = make_llm(max_model_len=176)
    for first in "AB":
        reply = chat_offline(llm, request("", ctx=ANYWHERE) | {"documents": [first, text("a")]})
    assert reply.ctx["spliced_tokens"] == 0


def test_simulate_agrees_with_the_server(client, model, tmp_path):
    workload = write_workload(tmp_path / "w", generate_retrievals(40, topics=2, per_topic=4))
    flags = "--reuse", "anywhere", "--json"
    live = run_command(
        "bench", workload, *flags, "--base-url", client.server.url, "--max-concurrency", 1, "--output-len", 1
    )
    simulated = Simulator(load_workload(workload), model).run_policy(Policy(reuse="anywhere"), 47 * 64)
    assert simulated.computed_tokens == pytest.approx(json.loads(live.stdout)["computed_tokens"], rel=0.03)
    assert simulated.cached_share > 0.25


def test_a_request_that_would_gain_no_time_is_exact_and_loads_no_scorer(make_llm, monkeypatch, model):
    monkeypatch.setenv("CTX_ENGINE_ALLOW", "anywhere")
    monkeypatch.setenv("CTX_ENGINE_MIN_PASS_TOKENS", "256")
    monkeypatch.setenv("CTX_ENGINE_CROSS_ENCODER", "/no/such/model")
    send = functools.partial(chat_offline, make_llm())
    store_documents(send, "bcdef")
    assert send(request("abc", ctx=ANYWHERE)).ctx["spliced_tokens"] == 0
    assert_spliced(model, send(request("gbcdef", ctx=ANYWHERE)), "bcdef")


def test_chunks_and_preemptions_in_either_pass_change_nothing(make_llm, monkeypatch, tmp_path):
    """With four layers, the first is not scored. An exact request runs beside the spliced one."""
    monkeypatch.setenv("CTX_ENGINE_ALLOW", "anywhere")
    from ctx_engine.vllm.api.offline import prepare_request

    model = str(write_model(tmp_path, "tiny", weights=True, num_hidden_layers=4))
    llm = make_llm(model, max_num_batched_tokens=50, max_num_seqs=4, async_scheduling=True)
    engine, scheduler = llm.llm_engine, get_scheduler(llm)
    store_documents(functools.partial(chat_offline, llm), "bc")
    for number, preempted_step in enumerate([None, 2, 4, 6]):
        bodies = {
            "exact": request([f"e{number}"]),
            "spliced": request([number, "c", f"d{number}", "b"], text("q", 5), ctx=ANYWHERE),
        }
        for name, body in bodies.items():
            engine.add_request(name, *prepare_request(llm, body, build_greedy_params(12, logprobs=5))[:2])
        done, steps = {}, itertools.count(-3)
        while engine.has_unfinished_requests():
            done |= {output.request_id: output for output in engine.step() if output.finished}
            if next(steps) == preempted_step:
                scheduler._preempt_request(victim := scheduler.running.pop(), 0)
                assert victim.request_id.startswith("spliced") and not victim.num_output_tokens
        kv = load_model(model)[0].allocate_kv(2048)
        assert_logprobs(model, kv, *read_reply(done["exact"]), start=0)
        splice_reference(model, kv, list(done["spliced"].prompt_token_ids), "cb", 0.15)
        assert_logprobs(model, kv, *read_reply(done["spliced"]))


@pytest.mark.parametrize("policy", ["fcfs", "priority"])
def test_preemption_aborts_resets_and_a_full_cache_lose_nothing(make_llm, monkeypatch, tmp_path, policy):
    """One layer's KV depends on token and position alone, so whatever is spliced, the logits must be exact."""
    from ctx_engine.vllm.api.offline import prepare_request
    from ctx_engine.vllm.api.outputs import count_splice_tokens
    from tests.vllm.worker.test_layers import get_worker

    monkeypatch.setenv("CTX_ENGINE_ALLOW", "anywhere")
    monkeypatch.setenv("CTX_ENGINE_DETECT_DOCUMENTS", "1")
    model, rng = str(write_model(tmp_path, "tiny", weights=True, num_hidden_layers=1)), random.Random(0)
    limits = {"max_num_batched_tokens": 200, "num_gpu_blocks_override": 36, "max_model_len": 1536}
    llm = make_llm(model, scheduling_policy=policy, async_scheduling=policy == "fcfs", **limits)
    engine, scheduler = llm.llm_engine, get_scheduler(llm)
    sent, done, aborted = {}, {}, set()

    def run_step():
        done.update({output.request_id: output for output in engine.step() if output.finished})

    for number, names in enumerate(generate_retrievals(60, topics=2, per_topic=4)):
        ctx = rng.choice([None, *(ANYWHERE | {"recompute_ratio": ratio} for ratio in (0, 0.15, 0.15, 0.6))])
        body = request(names) if number % 3 else build_chat(*["abc", names][: rng.randint(1, 2)])
        body = paste(names, number) if number % 4 == 1 else body
        prompt, params, sent[str(number)] = prepare_request(
            llm,
            body | {"ctx": ctx, "cache_salt": rng.choice("aaab")},
            build_greedy_params(rng.choice([1, 5, 70]), logprobs=1),
        )
        engine.add_request(str(number), prompt, params, priority=rng.randrange(3) * (policy == "priority"))
        for _ in range(rng.randrange(12)):
            if engine.has_unfinished_requests():
                run_step()
        if rng.random() < 0.2:
            aborted.add(name := str(rng.randint(max(number - 2, 0), number)))
            engine.abort_request([name])
        if number % 10 == 9:
            engine.reset_prefix_cache(reset_running_requests=True)
    while engine.has_unfinished_requests():
        run_step()
    chat_once(llm, request("a"), 12)

    assert done.keys() | aborted == sent.keys()
    assert sum(bool(count_splice_tokens(output)["spliced_tokens"]) for output in done.values()) > 12
    for output in done.values():
        assert_logprobs(model, load_model(model)[0].allocate_kv(2048), *read_reply(output), start=0)
    pool, splicer = scheduler.kv_cache_manager.block_pool, scheduler._splicer
    assert not (scheduler.requests or scheduler._records or scheduler._unreported or scheduler._binder.has_logged_error)
    assert not (scheduler._storer._pending or splicer._pinned_blocks or splicer._prefilling)
    assert not get_worker(llm).ctx_adapter.recomputer._selections
    assert pool.get_num_free_blocks() == pool.num_gpu_blocks - 1


def test_an_exact_request_stays_exact_after_a_preemption(make_llm, monkeypatch, model):
    monkeypatch.setenv("CTX_ENGINE_ALLOW", "anywhere")
    from ctx_engine.vllm.api.offline import prepare_request

    llm = make_llm(async_scheduling=False)
    engine, scheduler, done = llm.llm_engine, get_scheduler(llm), {}
    for name, names in (("first", "abc"), ("second", "dcb")):  # the second stores the first one's documents
        engine.add_request(
            name, *prepare_request(llm, request(names, ctx=ANYWHERE), build_greedy_params(9, logprobs=5))[:2]
        )
        for _ in range(3):
            engine.step()
    victim = scheduler.running.pop(0)
    block_ids = set(scheduler.kv_cache_manager.get_block_ids(victim.request_id)[0])
    scheduler._preempt_request(victim, 0)
    scheduler.kv_cache_manager.block_pool.evict_blocks(block_ids)
    while engine.has_unfinished_requests():
        done |= {output.request_id: output for output in engine.step() if output.finished}
    assert_logprobs(model, load_model(model)[0].allocate_kv(2048), *read_reply(done["first"]), start=0)


def test_a_lora_has_its_own_documents(make_llm, monkeypatch, model, tmp_path):
    monkeypatch.setenv("CTX_ENGINE_ALLOW", "anywhere")
    llm, layer = make_llm(enable_lora=True), "model.layers.0.self_attn.v_proj"
    from vllm.lora.request import LoRARequest

    torch.manual_seed(0)
    down, up, merged = torch.randn(8, 128) / 8, torch.randn(64, 8) / 8, AutoModelForCausalLM.from_pretrained(model)
    merged.get_submodule(layer).weight.data += up @ down
    for part in (merged, load_model(model)[1]):
        part.save_pretrained(tmp_path / "merged")
    weights = {f"base_model.model.{layer}.lora_{name}.weight": x for name, x in (("A", down), ("B", up))}
    save_file(weights, tmp_path / "adapter_model.safetensors")
    (tmp_path / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}))

    send = functools.partial(chat_offline, llm, lora_request=LoRARequest("mine", 1, str(tmp_path)))
    assert_splices_offline(llm, model)
    assert send(request("acb", ctx=ANYWHERE)).ctx["spliced_tokens"] == 0
    assert_spliced(str(tmp_path / "merged"), send(request("ebc", ctx=ANYWHERE)), "bc")


SCALED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 8192}
VARIANTS = {
    "yarn": {"model_type": "qwen3", "head_dim": 64, "rope_parameters": SCALED | {"rope_type": "yarn"}},
    "llama3": {"rope_parameters": SCALED | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    "partial and interleaved": {"model_type": "glm", "head_dim": 64, "pad_token_id": 0},
    "a layer without positions": {
        "model_type": "smollm3",
        "no_rope_layers": [1, 0],
        "pad_token_id": 0,
        "bos_token_id": 0,
    },
}


@pytest.mark.extended
@pytest.mark.parametrize("variant", VARIANTS)
def test_rotary_variants(make_llm, monkeypatch, tmp_path, variant):
    monkeypatch.setenv("CTX_ENGINE_ALLOW", "anywhere")
    model = str(write_model(tmp_path, "tiny", weights=True, **VARIANTS[variant]))
    assert_splices_offline(make_llm(model), model)


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"hf_overrides": {"rope_parameters": SCALED | {"rope_type": "dynamic"}}}, "length-dependent rotary scaling"),
        ({"compilation_config": {"pass_config": {"fuse_attn_quant": True}}}, "`fuse_attn_quant`"),
    ],
)
def test_what_cannot_be_right_is_refused_by_name(make_llm, monkeypatch, arguments, name):
    monkeypatch.setenv("CTX_ENGINE_ALLOW", "anywhere")
    with pytest.raises(ValueError, match=f"`anywhere` does not work with {name}"):
        make_llm(**arguments)

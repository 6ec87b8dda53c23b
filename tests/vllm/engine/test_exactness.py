"""In fp32, whatever we do to a prompt, the model computes what stock vLLM would, and the cache stays clean."""

import time
from concurrent.futures import ThreadPoolExecutor

from tests.helpers import generate_retrievals, get_cached_tokens, request


def test_a_reordered_cached_request_is_exact(sync_or_async_client, assert_exact):
    first = sync_or_async_client.chat(request("abcd"))
    second = sync_or_async_client.chat(request("edcba"))
    assert (first["ctx"]["order"], get_cached_tokens(first)) == ([0, 1, 2, 3], 0)
    assert second["ctx"]["order"] == [4, 3, 2, 1, 0]
    assert get_cached_tokens(second) >= 512
    assert_exact(first)
    assert_exact(second)
    assert first["choices"][0]["token_ids"] != second["choices"][0]["token_ids"]


def test_ordinary_requests_afterwards_are_exact(sync_or_async_client, stock):
    """Stale hashes would file the reordered blocks under the order that was submitted."""
    sync_or_async_client.chat(request("abcd"))
    reordered = sync_or_async_client.chat(request("dcbae"))
    submitted = sync_or_async_client.chat(
        request("dcbae", ctx={"order": "as-sent", "excerpts": 128}, cache_salt="elsewhere")
    )
    for prompt in (submitted["prompt_token_ids"], reordered["prompt_token_ids"]):
        assert sync_or_async_client.complete(prompt, 8) == stock.complete(prompt, 8)


def test_exact_under_preemption(sync_or_async_client, assert_exact):
    before = sync_or_async_client.read_metric("vllm:num_preemptions_total")
    lists = list(generate_retrievals(7, topics=5, k=3))
    for names in lists[:3]:  # so that some are reordered, in whatever order they arrive
        sync_or_async_client.chat(request(names[::-1]))
    requests = [request(names, max_tokens=130) for names in lists]
    with ThreadPoolExecutor(7) as pool:
        replies = list(pool.map(sync_or_async_client.chat, requests))
    assert sync_or_async_client.read_metric("vllm:num_preemptions_total") > before
    assert any(reply["ctx"]["order"] != [0, 1, 2] for reply in replies)
    for reply in replies:
        assert_exact(reply)


def test_exact_after_an_abort(sync_or_async_client, assert_exact):
    before = sync_or_async_client.read_metric("vllm:generation_tokens_total")
    body = sync_or_async_client.build_body(request("abcd", stream=True, max_tokens=1000))
    with sync_or_async_client.http.stream("POST", "/v1/chat/completions", json=body) as response:
        next(response.iter_lines())
    reply = sync_or_async_client.chat(request("dcba"))
    assert reply["ctx"]["order"] == [3, 2, 1, 0] and get_cached_tokens(reply) >= 512
    assert_exact(reply)
    while sync_or_async_client.read_metric("vllm:num_requests_running"):
        time.sleep(0.01)
    assert sync_or_async_client.read_metric("vllm:generation_tokens_total") - before < 1000


def test_a_cache_reset_is_seen_at_once(sync_or_async_client, assert_exact):
    sync_or_async_client.chat(request("abcd"))
    sync_or_async_client.reset_cache()
    sync_or_async_client.chat(request("cd", ctx={"order": "as-sent"}))
    reply = sync_or_async_client.chat(request("abcd"))
    assert reply["ctx"]["order"][:2] == [2, 3] and 0 < get_cached_tokens(reply) <= 320
    assert_exact(reply)


def test_exact_when_reset_while_running(sync_or_async_client, assert_exact):
    sync_or_async_client.chat(request("abc"))
    before = sync_or_async_client.read_metric("vllm:num_preemptions_total")
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(sync_or_async_client.chat, request("cba", max_tokens=300))
        while not running.done() and not sync_or_async_client.read_metric("vllm:num_requests_running"):
            time.sleep(0.01)
        sync_or_async_client.reset_cache()
    assert sync_or_async_client.read_metric("vllm:num_preemptions_total") > before
    assert running.result()["ctx"]["order"] == [2, 1, 0]
    assert_exact(running.result())


def test_a_stop_string_keeps_the_order(sync_or_async_client, assert_exact, tokenizer):
    sync_or_async_client.chat(request("abcd"))
    whole = sync_or_async_client.chat(request("dcba"))
    stop = tokenizer.decode(whole["choices"][0]["token_ids"][3])
    reply = sync_or_async_client.chat(request("dcba", stop=[stop], max_tokens=50))
    assert reply["choices"][0]["stop_reason"] == stop
    assert reply["ctx"]["order"] == [3, 2, 1, 0]
    assert_exact(reply)


def test_samples_share_one_order(sync_or_async_client, assert_exact):
    sync_or_async_client.chat(request("abc"))
    reply = sync_or_async_client.chat(request("xcba", n=3, temperature=1, top_k=1))
    assert len(reply["choices"]) == 3 and reply["ctx"]["order"] == [3, 2, 1, 0]
    assert_exact(reply)


def test_the_cpu_platform_agrees_with_transformers(client, model):
    import torch
    from transformers import AutoModelForCausalLM

    reply = client.chat(request("abcde"))  # longer than one prefill chunk
    prompt = torch.tensor([reply["prompt_token_ids"]])
    expected = AutoModelForCausalLM.from_pretrained(model).generate(prompt, max_new_tokens=8, do_sample=False)
    assert reply["choices"][0]["token_ids"] == expected[0, -8:].tolist()


def test_sampling_options_work_on_the_cpu_platform(client):
    def sample_tokens(**options):
        return client.chat(request("a", **options))["choices"][0]["token_ids"]

    sampled = {"temperature": 1, "top_p": 0.9, "top_k": 50, "min_p": 0.01, "logprobs": True, "top_logprobs": 2}
    assert sample_tokens(seed=1, **sampled) == sample_tokens(seed=1, **sampled) != sample_tokens(seed=-2, **sampled)
    assert sample_tokens(logit_bias={"500": 100}) == [500] * 8
    penalties = {"frequency_penalty": 2, "presence_penalty": 1, "repetition_penalty": 1.5, "bad_words": ["river"]}
    assert set(sample_tokens(allowed_token_ids=[500, 501], max_tokens=30, **penalties)) == {500, 501}
    assert len(sample_tokens(logit_bias={"2": 100}, min_tokens=4, ignore_eos=False)) == 5  # 2 ends the turn

"""KV cache layouts and attention backends that GPUs have, reproduced in real engines on the CPU."""

import pytest
import torch

from tests.helpers import request
from tests.vllm.engine.test_scheduler import chat_once
from tests.vllm.engine.test_splicing import assert_splices_offline
from tests.vllm.worker.test_probe import HEADS, assert_true  # noqa: F401


def get_worker(llm):
    return llm.llm_engine.engine_core.engine_core.model_executor.driver_worker.worker


def assert_probes_and_splices(llm, model, assert_attention):
    for names in ("ab", "ba"):
        reply = chat_once(llm, request(names, ctx=HEADS))
        assert_attention(reply.output.prompt_token_ids, reply.ctx)
    assert_splices_offline(llm, model)


def test_kernel_blocks_smaller_than_the_schedulers(make_llm, monkeypatch, model, assert_true):  # noqa: F811
    from ctx_engine.vllm.cpu.attention import SdpaBackend

    monkeypatch.setenv("CTX_ENGINE_ALLOW", "probe,anywhere")
    monkeypatch.setattr(SdpaBackend, "get_supported_kernel_block_sizes", staticmethod(lambda spec=None: [16]))
    llm = make_llm(block_size=64)
    (group,) = get_worker(llm).ctx_adapter.groups
    assert (group.block_size, group.caches.tensors[0].size(2)) == (64, 16)
    assert_probes_and_splices(llm, model, assert_true)


def test_a_composite_backend(make_llm, monkeypatch, model, assert_true):  # noqa: F811
    from vllm.v1.attention.backends.composite import MMPrefixAttentionRouting, create_composite_attention_backend

    from ctx_engine.vllm.cpu import attention

    causal = type("CausalBackend", (attention.SdpaBackend,), {})
    options = {"name": "SdpaBackend", "backend_name": "TRITON_FLASH_ATTN", "routing_policy": MMPrefixAttentionRouting}
    composite = create_composite_attention_backend(attention.SdpaBackend, causal, module=attention.__name__, **options)
    monkeypatch.setattr("vllm.v1.attention.selector._cached_get_attn_backend", lambda *_, **__: composite)
    monkeypatch.setenv("CTX_ENGINE_ALLOW", "probe,anywhere")
    llm = make_llm()
    assert get_worker(llm).ctx_adapter.capture.layers[0].attn_backend is composite
    assert_probes_and_splices(llm, model, assert_true)


@pytest.mark.skipif(torch.cuda.is_available(), reason="replaces a cache of the CPU platform")
def test_layers_whose_caches_differ_in_dtype_get_their_own_launches(make_llm, monkeypatch):
    from ctx_engine.vllm.worker.self_test import KernelSelfTest

    monkeypatch.setenv("CTX_ENGINE_ALLOW", "anywhere")
    llm = make_llm()
    worker = get_worker(llm)
    adapter, layer = worker.ctx_adapter, worker.ctx_adapter.splicer.layers[1]
    layer.kv_cache = torch.empty_strided(layer.kv_cache.shape, layer.kv_cache.stride(), dtype=torch.float16).zero_()
    adapter.bind_caches()
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # from here on the Triton kernel runs
    self_test = KernelSelfTest(worker.model_runner, adapter.groups)
    results = self_test.compare_kernels(adapter.splicer, adapter.recomputer, None)
    assert [group.layer_indices for group in adapter.groups] == [[0], [1]] and all(result.passed for result in results)
    assert not any(layer.kv_cache.any() for layer in adapter.splicer.layers)

import re

import numpy as np
import pytest

from ctx_engine import pack
from ctx_engine.tools.server import list_gpus, start_local_server
from tests.helpers import get_cached_tokens, request
from tests.vllm.conftest import Client
from tests.vllm.engine.test_splicing import store_documents

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not list_gpus(), reason="needs a GPU")]


def test_binding_probing_scoring_and_splicing_with_compilation_and_cuda_graphs(model, tokenizer, cross_encoder):
    flags = ["--served-model-name", "tiny", "--dtype", "bfloat16", "--gpu-memory-utilization", "0.2"]
    env = {
        "CTX_ENGINE_ALLOW": "probe,entropy,anywhere",
        "CTX_ENGINE_SCORER": model,
        "CTX_ENGINE_CROSS_ENCODER": cross_encoder,
    }
    # Chunks of this size leave one token of the probed prompt over, which looks like a step of decoding.
    probed = request("ab", ctx={"order": "stable", "probe": True})
    chunk = (
        len(tokenizer.apply_chat_template(pack(probed).request["messages"], add_generation_prompt=True).input_ids) - 1
    )
    flags += ["--max-model-len", "2048", "--max-num-seqs", "4", "--max-num-batched-tokens", str(chunk)]
    with start_local_server(model, flags, env=env) as server:
        client = Client(server.wait_until_ready())
        client.chat(request("abcd"))
        reply = client.chat(request("dcba"))
        assert reply["ctx"]["order"] == [3, 2, 1, 0] and get_cached_tokens(reply) >= 512
        cold, warm = ([region["mass"] for region in client.chat(probed)["ctx"]["attention"]] for _ in range(2))
        assert sum(cold) == pytest.approx(1, abs=1e-3) and cold == pytest.approx(warm, abs=0.02)
        assert client.chat(request("abc", ctx={"keep": 0.5}))["ctx"]["kept"] == pytest.approx(0.5, abs=0.03)
        store_documents(client.chat, "fg")
        spliced, exact = (
            client.chat(request("egf", ctx={"reuse": how, "order": "as-sent", "probe_heads": True}))["ctx"]
            for how in ("anywhere", "prefix")
        )
        # The first layer's keys depend on token and position alone.
        assert spliced["recomputed_tokens"] > 40
        assert np.array(spliced["heads"]["mass"][0]) == pytest.approx(np.array(exact["heads"]["mass"][0]), abs=0.02)
        log = server.log.read_text()
        assert "Platform plugin ctx_engine is activated" not in log and "packing failed" not in log
        assert not re.findall(
            r"JIT compilation during inference.*(?:attention_mass|splice|scattered_attention|token_scores)", log
        )
        assert "ctx-engine reserves" in log

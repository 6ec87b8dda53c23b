"""Each hook that differs between vLLM's releases. CI runs this file with the oldest."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from ctx_engine.tools.server import list_gpus, start_local_server
from tests.helpers import get_cached_tokens, request
from tests.vllm.conftest import FLAGS, Client
from tests.vllm.engine.test_splicing import ANYWHERE, LOGPROBS, assert_spliced

pytestmark = pytest.mark.extended


def test_routes_admission_probes_and_splicing(model):
    env = {"CTX_ENGINE_ALLOW": "probe,anywhere"} | ({} if list_gpus() else {"CUDA_VISIBLE_DEVICES": ""})
    with start_local_server(model, [*FLAGS, "--block-size", "64", "--max-num-seqs", "4"], env=env) as server:
        client, body = Client(server.wait_until_ready()), request("ba", max_tokens=2)
        first, chunks = client.chat(request("ab", max_tokens=2)), client.stream(body)
        assert chunks[0]["ctx"]["order"] == chunks[-1]["ctx"]["order"] == [1, 0]
        assert chunks[0]["prompt_token_ids"] == first["prompt_token_ids"] and get_cached_tokens(chunks[-1]) == 256
        text = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks[:-1])
        assert text == first["choices"][0]["message"]["content"]
        cited = client.stream(request("a", max_tokens=1, ctx={"layout": "provenance"}))
        assert "citations" in cited[-2]["choices"][0]["delta"]

        system, question = body["messages"]
        message = body | {"system": system["content"], "messages": [question]}
        assert client.post(message, "/v1/messages").json()["ctx"]["order"] == [1, 0]
        lines = client.post(message | {"stream": True}, "/v1/messages").text.splitlines()
        events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
        assert events[0]["message"]["ctx"]["order"] == [1, 0] and events[-1]["type"] == "message_stop"
        response = {"input": body["messages"], "documents": body["documents"], "max_output_tokens": 1}
        assert client.post(response, "/v1/responses").json()["ctx"]["order"] == [1, 0]

        probed = client.chat(body | {"ctx": {"probe": True}})
        assert probed["ctx"]["attention"] and get_cached_tokens(probed) == 256
        bodies = [request([first, "b"], ctx=ANYWHERE, max_tokens=1, **LOGPROBS) for first in "wxyz"]
        client.chat(bodies[0])
        with ThreadPoolExecutor(3) as pool:
            for reply in pool.map(client.chat, bodies[1:]):
                assert_spliced(model, reply, "b")
        assert client.read_metric("ctx_engine_fallbacks_total") == 0

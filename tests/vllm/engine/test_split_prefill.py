"""A prefill server and a decode server over NIXL, with this test as their proxy."""

import json
from contextlib import ExitStack

import pytest

from ctx_engine.tools.server import find_free_port, start_local_server
from tests.helpers import request, text
from tests.vllm.conftest import FLAGS, Client
from tests.vllm.engine.test_connectors import assert_exact_logprobs
from tests.vllm.engine.test_splicing import LOGPROBS

LOADED = 'vllm:prompt_tokens_by_source_total{engine="0",model_name="tiny",source="external_kv_transfer"}'


def start_side(model, role, *flags):
    connector = json.dumps({"kv_connector": "NixlConnector", "kv_role": role, "kv_buffer_device": "cpu"})
    env = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": str(find_free_port())}
    env |= {"UCX_TLS": "tcp,self", "UCX_NET_DEVICES": "lo"}
    return start_local_server(model, [*FLAGS, "--kv-transfer-config", connector, *flags], env=env)


@pytest.mark.extended
def test_the_decode_side_follows_the_prefill_sides_order(model):
    with ExitStack() as stack:
        sides = [start_side(model, "kv_producer"), start_side(model, "kv_consumer", "--no-enable-prefix-caching")]
        prefill, decode = (Client(server.wait_until_ready()) for server in [*map(stack.enter_context, sides)])
        decode.salt = prefill.salt

        def send_request(body, edit_params=lambda params: params):
            first = prefill.chat(body | {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}})
            before = decode.read_metric(LOADED)
            reply = decode.chat(body | LOGPROBS | {"kv_transfer_params": edit_params(first["kv_transfer_params"])})
            assert_exact_logprobs(model, reply)
            return first, reply, decode.read_metric(LOADED) - before

        send_request(request("abc"))
        chat = request("cab")
        chat["messages"] += [{"role": "assistant", "content": text("answer", 1)}, {"role": "user", "content": "Why?"}]
        for body, order in ((request("cxba"), [3, 2, 0, 1]), (chat, [1, 2, 0])):
            first, reply, num_loaded = send_request(body)
            assert first["ctx"] == reply["ctx"] and reply["ctx"]["order"] == order
            assert first["prompt_token_ids"] == reply["prompt_token_ids"] and num_loaded >= 384
        assert reply["ctx"]["placement"] == "first"

        # A proxy that drops or corrupts our key costs a prefill, and no wrong answer.
        for changes in (None, {"orders": [[0, 1, 2]]}, {"orders": [[7]]}, {"digest": 1}):
            _, reply, num_loaded = send_request(
                request("cba"), lambda params, c=changes: params | {"ctx_binding": c and params["ctx_binding"] | c}
            )
            assert (reply["ctx"]["order"], num_loaded) == ([0, 1, 2], 0)
        assert decode.read_metric('ctx_engine_fallbacks_total{reason="peer_mismatch"}') == 4

"""A real LMCache server beside vLLM. CI runs it with the oldest vLLM, since LMCache does not import with the newest."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from ctx_engine.tools.server import find_free_port, list_gpus, start_local_server
from tests.helpers import get_cached_tokens, request
from tests.vllm.conftest import FLAGS, Client
from tests.vllm.engine.test_connectors import assert_exact_logprobs
from tests.vllm.engine.test_splicing import ANYWHERE, LOGPROBS, store_documents

EXECUTABLE = Path(sys.executable).with_name("lmcache")
pytestmark = [pytest.mark.extended, pytest.mark.skipif(not EXECUTABLE.exists(), reason="requires lmcache")]


@contextmanager
def start_lmcache(port):
    flags = f"--host 127.0.0.1 --port {port} --http-host 127.0.0.1 --http-port {find_free_port()} --chunk-size 128"
    flags += " --l1-size-gb 0.25 --eviction-policy LRU --disable-observability --supported-transfer-mode auto"
    process = subprocess.Popen(
        [EXECUTABLE, "server", *flags.split()], env=os.environ | {"LMCACHE_TRACK_USAGE": "false"}
    )
    try:
        yield
    finally:
        process.terminate()
        process.wait()


def test_an_order_follows_what_only_lmcache_holds_and_nothing_is_spliced(model):
    port = find_free_port()
    options = {"lmcache.mp.host": "tcp://127.0.0.1", "lmcache.mp.port": port, "lmcache.mp.eager_prefetch": True}
    connector = {"kv_connector": "LMCacheMPConnector", "kv_role": "kv_both", "kv_connector_extra_config": options}
    flags = [*FLAGS, "--block-size", "64", "--max-num-seqs", "4", "--kv-transfer-config", json.dumps(connector)]
    env = {"CTX_ENGINE_ALLOW": "anywhere", "VLLM_SERVER_DEV_MODE": "1", "LMCACHE_TRACK_USAGE": "false"}
    env |= {} if list_gpus() else {"CUDA_VISIBLE_DEVICES": ""}
    with start_lmcache(port), start_local_server(model, flags, env=env) as server:
        client = Client(server.wait_until_ready())
        client.chat(request("ab", max_tokens=2))
        while not client.http.post("/reset_prefix_cache").json()["success"]:  # until the store has ended
            time.sleep(0.1)
        reply = client.chat(request("cba", max_tokens=2, **LOGPROBS))
        assert reply["ctx"]["order"] == [2, 1, 0] and get_cached_tokens(reply) == 256
        assert_exact_logprobs(model, reply)
        store_documents(client.chat, "d", max_tokens=1)
        reply = client.chat(request("ed", ctx=ANYWHERE, max_tokens=1, **LOGPROBS))
        assert reply["ctx"]["spliced_tokens"] == 0 and client.read_metric(
            'ctx_engine_fallbacks_total{reason="connector"}'
        )
        assert_exact_logprobs(model, reply)

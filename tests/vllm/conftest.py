"""Real vLLM on a tiny model: three servers, and engines in this process whose scheduler a test can inspect."""

import functools
import gc
import importlib
import json
import uuid
from contextlib import ExitStack

import httpx
import pytest

from benchmarks.soak import read_metric
from ctx_engine.tools.server import start_local_server

BLOCKS = 48
MAX_LEN = 2048
KEY = "test-key"
# Like some real templates, this one prints `documents` itself.
TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for d in documents or [] %}TEMPLATE-DOCUMENT {{ d['text'] }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m['role'] }}\n{{ m['content'] or '' }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
FLAGS = [
    *("--served-model-name", "tiny", "--dtype", "float32", "--enforce-eager", "--max-model-len", str(MAX_LEN)),
    *("--num-gpu-blocks-override", str(BLOCKS), "--gpu-memory-utilization", "0.1", "--chat-template", TEMPLATE),
    *("--enable-auto-tool-choice", "--tool-call-parser", "hermes", "--max-num-batched-tokens", "512"),
    "--trust-request-chat-template",
]


class Client:
    """Each has its own cache salt, so tests don't see one another's documents."""

    def __init__(self, server):
        self.server, self.salt = server, uuid.uuid4().hex
        headers = {"Authorization": f"Bearer {KEY}"}
        self.http = httpx.Client(base_url=server.url, headers=headers, timeout=300, trust_env=False)

    def reset_cache(self):
        self.http.post("/reset_prefix_cache?reset_running_requests=true").raise_for_status()
        return self

    def build_body(self, request):
        defaults = {"temperature": 0, "max_tokens": 8, "return_token_ids": True, "ignore_eos": True}
        return {"model": "tiny", "cache_salt": self.salt} | defaults | request

    def post(self, request, path="/v1/chat/completions"):
        data = json.dumps(self.build_body(request))
        return self.http.post(path, content=data, headers={"Content-Type": "application/json"})

    def chat(self, request):
        response = self.post(request)
        assert response.status_code == 200, response.text
        return response.json()

    def stream(self, request):
        response = self.post(request | {"stream": True, "stream_options": {"include_usage": True}})
        assert response.status_code == 200, response.text
        return [json.loads(line[6:]) for line in response.text.splitlines() if line.startswith("data: {")]

    def complete(self, prompt, count, **fields):
        response = self.post({"prompt": prompt, "max_tokens": count} | fields, "/v1/completions")
        assert response.status_code == 200, response.text
        return response.json()["choices"][0]["token_ids"]

    def read_metric(self, name):
        return read_metric(self.http, name)


@pytest.fixture(scope="session")
def servers(model):
    dev = {
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_ENABLE_COHERE_API": "1",
        "VLLM_ENABLE_RESPONSES_API_STORE": "1",
        "CTX_ENGINE_ALLOW": "probe,salience,entropy,question,anywhere",
        "CTX_ENGINE_SCORER": model,
        "CTX_ENGINE_CROSS_ENCODER": "cross-encoder/ms-marco-MiniLM-L6-v2",  # loads faster than the default
        "CTX_ENGINE_OPEN_WEBUI": "1",
    }
    with ExitStack() as stack:
        started = {
            "async": start_local_server(model, [*FLAGS, "--async-scheduling"], env=dev),
            "sync": start_local_server(
                model, [*FLAGS, "--no-async-scheduling", "--api-key", KEY, "--enable-prompt-token-ids"], env=dev
            ),
            "stock": start_local_server(model, FLAGS, plugin=False, env=dev),
        }
        running = {name: stack.enter_context(server) for name, server in started.items()}
        yield {name: server.wait_until_ready() for name, server in running.items()}


@pytest.fixture
def client(servers):
    return Client(servers["async"]).reset_cache()


@pytest.fixture(params=["async", "sync"])
def sync_or_async_client(servers, request):
    return Client(servers[request.param]).reset_cache()


@pytest.fixture
def stock(servers):
    return Client(servers["stock"])


@pytest.fixture
def assert_exact(stock):
    """Checks a reply against stock vLLM, cold, on the prompt that the reply reports."""

    def check(reply):
        assert reply["usage"]["prompt_tokens"] == len(reply["prompt_token_ids"])
        for choice in reply["choices"]:
            tokens = choice["token_ids"]
            assert tokens == stock.complete(reply["prompt_token_ids"], len(tokens), cache_salt=uuid.uuid4().hex)

    return check


@functools.cache
def freeze_imports():
    """An engine's start runs eight full collections, which would each traverse all of vLLM's modules."""
    importlib.import_module("vllm.v1.worker.cpu_worker")
    gc.collect()
    gc.freeze()


@pytest.fixture
def make_llm(model, monkeypatch):
    import ctx_engine

    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    monkeypatch.setenv("CTX_ENGINE", "1")  # so that it is unset again afterwards
    ctx_engine.enable()
    from vllm import LLM, envs
    from vllm.distributed import destroy_model_parallel

    freeze_imports()
    for name in ("freeze", "unfreeze"):
        monkeypatch.setattr(gc, name, lambda: None)

    def make(model=model, **arguments):
        gc.collect()  # an earlier engine, collected later, would take this one's process groups with it
        destroy_model_parallel()  # or a mixture of experts would find those of a dense model
        envs.disable_envs_cache()
        defaults = {"max_model_len": MAX_LEN, "num_gpu_blocks_override": BLOCKS, "gpu_memory_utilization": 0.1}
        return LLM(model, dtype="float32", enforce_eager=True, **defaults | arguments)

    return make

import os

import pytest
from hypothesis import settings

from benchmarks.models import TOKENIZER, write_cross_encoder, write_model
from ctx_engine.tools.server import LOCAL_ENVIRONMENT, list_gpus

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=150, database=None)
settings.load_profile("seeded")

for name in [name for name in os.environ if name.startswith("CTX_ENGINE")]:
    del os.environ[name]
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each vLLM process compiles its imports again
os.environ.update(
    LOCAL_ENVIRONMENT,
    CTX_ENGINE_CPU="1",
    HAYSTACK_TELEMETRY_ENABLED="False",
    OMP_NUM_THREADS="1",
    VLLM_WORKER_MULTIPROC_METHOD="spawn" if list_gpus() else "fork",  # a spawned process imports vLLM again
    TRITON_INTERPRET=str(int(not list_gpus())),
)
if list_gpus():
    os.environ["CTX_ENGINE_MIN_PASS_TOKENS"] = "0"  # so that short prompts are spliced, as on a CPU


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One worker takes all the tests that use the shared servers, so that those start once.

    The slow tests, which use a model, run first, so that both workers end together.
    """
    items.sort(key=lambda item: "model" not in item.fixturenames)
    for item in items:
        if "servers" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group("servers"))


@pytest.fixture(scope="session")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(TOKENIZER)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """Random weights: meaningless text that changes with any change to the prompt or its cache."""
    return str(write_model(tmp_path_factory.mktemp("model"), "tiny", weights=True))


@pytest.fixture(scope="session")
def cross_encoder(tmp_path_factory):
    """Random weights, so that the GPU tests need no network."""
    return str(write_cross_encoder(tmp_path_factory.mktemp("cross_encoder")))

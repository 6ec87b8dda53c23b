"""What the plugin does to vLLM at startup."""

import ast
import json
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import ctx_engine
from ctx_engine import Settings


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("vllm.v1.core.sched.scheduler.Scheduler._next_waiting_queue", "Scheduler._next_waiting_queue"),
        ("vllm.v1.worker.utils.AttentionGroup.map_to_kernel_block_table", "AttentionGroup.map_to_kernel_block_table"),
    ],
)
def test_a_missing_private_name_fails_the_startup_by_name(make_llm, monkeypatch, target, message):
    monkeypatch.setenv("CTX_ENGINE_ALLOW", "probe")
    monkeypatch.delattr(target)
    with pytest.raises(RuntimeError, match=f"ctx-engine requires .*{message}"):
        make_llm()


def test_the_table_has_every_private_name_that_we_use_and_each_exists():
    from ctx_engine.vllm.compat.names import PRIVATE_NAMES, _has_name, check_private_names

    used, defined = set(), set()
    for path in (Path(ctx_engine.__file__).parent / "vllm").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            match node:
                case ast.Call(func=ast.Name("patch_method"), args=[_, ast.Constant(name), _]):
                    used.add(name)
                case ast.FunctionDef(decorator_list=[ast.Name("override")]):
                    used.add(node.name)
                case ast.FunctionDef(name) | ast.Attribute(value=ast.Name("self"), attr=name, ctx=ast.Store()):
                    defined.add(name)
                case ast.Attribute(attr=name) if name.startswith("_") and not name.endswith("__"):
                    used.add(name)
    listed = {
        name for table in PRIVATE_NAMES.values() for names in table.values() for name in re.findall(r"\w+", names)
    }
    ours = {name for name in defined if name.startswith("_")} | {"__init__", "_C"}  # `_C` is PyTorch's
    assert used - ours - listed == set() and len(used - ours) > 30
    for component in PRIVATE_NAMES:
        check_private_names(component)
    assert not _has_name("vllm.v1.request:Request", "._absent")


def test_only_the_compat_package_reads_the_version():
    paths = Path(ctx_engine.__file__).parent.rglob("*.py")
    assert {path.parent.name for path in paths if re.search(r"vllm\.__version__|\bVERSION [<>]", path.read_text())} == {
        "compat"
    }


def test_an_older_release_is_refused_and_a_newer_one_warns(monkeypatch, caplog):
    from ctx_engine.request.errors import logger
    from ctx_engine.vllm.compat import versions

    monkeypatch.setattr(logger, "handlers", [caplog.handler])
    monkeypatch.setattr(versions, "VERSION", (0, 30))
    with pytest.raises(RuntimeError, match=r"supports vLLM 0\.31 to"):
        versions.check_version()
    monkeypatch.setattr(versions, "VERSION", (1, 0))
    versions.check_version()
    assert "Run `ctx-engine check`" in caplog.text


def test_a_release_that_derives_more_from_the_prompt_fails_the_startup(make_llm, monkeypatch):
    from vllm.v1.request import Request

    def initialize(request, *args, **kwargs):
        original(request, *args, **kwargs)
        request.last_prompt_token = request.prompt_token_ids[-1]

    original = Request.__init__
    monkeypatch.setattr(Request, "__init__", initialize)
    with pytest.raises(RuntimeError, match="self-test failed: late binding"):
        make_llm()


def test_ray_workers_inherit_our_variables(make_llm, monkeypatch):
    from vllm import envs
    from vllm.ray.ray_env import get_env_vars_to_copy

    envs.disable_envs_cache()
    monkeypatch.setenv("CTX_ENGINE_ALLOW", "probe")
    assert {"CTX_ENGINE", "CTX_ENGINE_ALLOW"} <= get_env_vars_to_copy()


def test_only_an_enabled_plugin_rules_out_the_rust_front_end():
    code = """
import json, os
from types import SimpleNamespace as Namespace
import ctx_engine.vllm
from vllm.entrypoints.launchers import frontend_selection as selection

def get_reason():
    facts = Namespace(supports_multimodal_inputs=False, mistral_tokenizer=False)
    return selection.outside_rollout_scope(Namespace(api_server_count=1), facts)

os.environ["CTX_ENGINE"] = "1"
ctx_engine.vllm.register_plugin()
enabled = get_reason()
os.environ["CTX_ENGINE"] = "0"
ctx_engine.vllm.register_plugin()
print(json.dumps([enabled, get_reason()]))
"""
    env = os.environ | {"VLLM_USE_RUST_FRONTEND": "auto", "VLLM_PLUGINS": "ctx_engine"}
    output = subprocess.check_output([sys.executable, "-c", code], env=env)
    assert json.loads(output.splitlines()[-1]) == ["general-plugin: ctx_engine", None]


@pytest.fixture
def pretend_gpus(make_llm, monkeypatch):
    """Eight GPUs, for the arithmetic of placement and reservation."""
    from vllm.platforms import current_platform

    monkeypatch.setattr(type(current_platform), "is_cuda_alike", lambda self: True)
    monkeypatch.setenv("CTX_ENGINE_RESERVED_BYTES", "{}")


def test_scorers_are_spread_over_the_local_engines(pretend_gpus):
    from vllm.config import ParallelConfig

    from ctx_engine.vllm.scorer_memory import select_scorer_device

    sizes = {"data_parallel_size": 2, "data_parallel_size_local": 2, "tensor_parallel_size": 2}
    parallel = ParallelConfig(distributed_executor_backend="mp", **sizes)
    assert [select_scorer_device(Settings(), parallel, rank) for rank in range(3)] == ["cuda:0", "cuda:2", "cuda:0"]
    assert select_scorer_device(Settings(scorer_device="cuda:5"), parallel, 1) == "cuda:5"


def test_the_scorers_memory_comes_out_of_their_own_gpus_kv_cache(pretend_gpus, monkeypatch, model):
    from vllm.config import CacheConfig, ParallelConfig
    from vllm.v1.worker import extensible_kv_cache, gpu_worker

    from ctx_engine.vllm.scorer_memory import plan_reservation

    def get_reserved_bytes(scorer_device, worker_device, available=10 << 30):
        config = SimpleNamespace(cache_config=CacheConfig(), parallel_config=ParallelConfig(_api_process_count=2))
        plan_reservation(Settings(allow=["entropy"], scorer=model, scorer_device=scorer_device), config)
        monkeypatch.setattr("torch.cuda.current_device", lambda: worker_device)
        (remaining,) = {
            module.reserve_mm_ipc_gpu_memory(available, None, 2) for module in (gpu_worker, extensible_kv_cache)
        }
        return available - remaining

    assert 2 * 768 << 20 < get_reserved_bytes(None, 0) == get_reserved_bytes("cuda:1", 1) < 2 << 30
    assert get_reserved_bytes("cuda:1", 0) == get_reserved_bytes("cpu", 0) == 0
    with pytest.raises(ValueError, match="CTX_ENGINE_SCORER_DEVICE"):
        get_reserved_bytes(None, 0, available=1 << 30)

"""`ctx-engine check` through the GPU code path: on a GPU, or else in Triton's interpreter."""

import json
import shutil
from importlib import metadata
from pathlib import Path

import pytest

import ctx_engine
from ctx_engine.tools.server import list_gpus
from tests.helpers import run_command

pytestmark = pytest.mark.extended

FLAGS = ["--max-model-len", 1024, "--num-gpu-blocks-override", 48, "--gpu-memory-utilization", 0.1, "--max-num-seqs", 4]
FLAGS += ["--block-size", 64]
GPU_PATH = {} if list_gpus() else {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}


def test_every_feature_passes(model, cross_encoder):
    scorers = {"CTX_ENGINE_SCORER": model, "CTX_ENGINE_CROSS_ENCODER": cross_encoder}
    allowed = "probe,anywhere,entropy,question"
    env = {"CTX_ENGINE_ALLOW": allowed, "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}  # as `vllm serve` does by default
    result = run_command("check", model, *FLAGS, "--json", **env, **scorers, **GPU_PATH)
    report = json.loads(result.stdout)
    assert result.returncode == 0 and report["passed"], report
    rows = {row["name"]: row for row in report["checks"]}
    kernels = {"attention mass kernel", "splice kernel", "scattered attention kernel", "surprisal kernel"}
    features = {"order", "probe", "anywhere", "anywhere: recomputation", "anywhere: rotation", "entropy", "question"}
    assert rows.keys() == kernels | features | {
        "token scores kernel",
        "entropy scorer",
        "question scorer",
        "late binding",
        "rotary positions",
    }
    assert all(rows[name]["milliseconds"] > 0 for name in kernels) and "order [1, 0]" in rows["order"]["detail"]
    assert (
        report["environment"]["vllm"] == metadata.version("vllm") and report["environment"]["compilation_mode"] == "3"
    )
    assert list_gpus() or report["environment"]["attention"] == "TRITON_ATTN"


def test_a_broken_kernel_fails_the_startup_and_the_check(model, cross_encoder, tmp_path, monkeypatch):
    package = shutil.copytree(Path(ctx_engine.__file__).parent, tmp_path / "ctx_engine")
    with (package / "kernels/splice.py").open("a") as source:
        source.write("\n_correct = splice_kv\nsplice_kv = lambda *arguments: _correct(*arguments[:3], False)\n")
    monkeypatch.chdir(tmp_path)
    env = {"CTX_ENGINE_ALLOW": "probe,anywhere", "CTX_ENGINE_CROSS_ENCODER": cross_encoder, "COLUMNS": "400"}
    result = run_command("check", model, *FLAGS, "--enforce-eager", **env, **GPU_PATH)
    rows = [line.split() for line in result.stdout.splitlines()]
    assert result.returncode == 1 and ["attention", "mass", "kernel", "pass"] in [row[:4] for row in rows]
    assert ["splice", "kernel", "FAIL"] in [row[:3] for row in rows]
    assert "RuntimeError: ctx-engine's self-test failed: splice kernel" in result.stdout  # the cause, not the log's end

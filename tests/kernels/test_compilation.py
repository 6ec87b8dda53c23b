"""Compiles every kernel through its launcher for each supported GPU, without a GPU.

That takes a subprocess, which runs this file, since Triton chooses between compiler and interpreter at import.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from ctx_engine.kernels import launch, scattered_attention
from ctx_engine.kernels.attention_mass import ProbeRequest, compute_attention_mass, get_workspace_size
from ctx_engine.kernels.scattered_attention import RowSpan, ScatteredBatch, compute_scattered_attention
from ctx_engine.kernels.splice import splice_kv
from ctx_engine.kernels.surprisal import compute_surprisal
from ctx_engine.kernels.token_scores import compute_token_scores

pytestmark = pytest.mark.extended

SHARED_MEMORY_BYTES = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10, 100: 227 << 10}  # A100, L4 and L40S, H100, B200
REQUEST_SIZES = [(1, 1), (16, 1), (333, 3), (4096, 16)]  # num_tokens, num_requests; the first is the warm-up
NUM_LAYERS = 3

pytestmark = pytest.mark.xdist_group("compilation")  # so that one worker compiles


def generate_caches(num_kv_heads, head_size, dtype, block_size=16):
    return torch.empty(NUM_LAYERS, 4, block_size, num_kv_heads, 2 * head_size, dtype=dtype).transpose(2, 3)


def launch_attention_mass(num_heads, caches, dtype, num_tokens, num_requests, **options):
    num_rows, head_size = min(num_tokens, 32), caches.size(-1) // 2
    probes = [
        ProbeRequest(n, n * num_rows, num_rows, [*range(0, num_tokens, 9), num_tokens]) for n in range(num_requests)
    ]
    queries = torch.empty(NUM_LAYERS, num_requests * num_rows, num_heads, head_size, dtype=dtype)
    keys = launch.LayerCaches(caches[..., :head_size].unbind())
    block_table = torch.zeros(num_requests, triton.cdiv(num_tokens, caches.size(3)), dtype=torch.int32)
    workspace = torch.empty(get_workspace_size(num_requests, len(probes[0].region_bounds), num_heads, num_rows))
    compute_attention_mass(queries, keys, block_table, probes, torch.ones(NUM_LAYERS), workspace=workspace, **options)


def launch_surprisal(hidden_size, vocab_size, dtype, num_tokens, _, has_bias=False, softcap=0):
    hidden, weight = (torch.empty(num_rows, hidden_size, dtype=dtype) for num_rows in (num_tokens, vocab_size))
    targets = torch.zeros(2, num_tokens, dtype=torch.int64)[1]  # its alignment varies with num_tokens, as in the scorer
    compute_surprisal(hidden, weight, targets, torch.empty(vocab_size, dtype=dtype) if has_bias else None, softcap)


def launch_splice(caches, rotary_dim, num_tokens, _, **options):
    moves = torch.zeros(3, num_tokens, dtype=torch.int64)
    splice_kv(launch.LayerCaches(caches.unbind()), moves, torch.empty(100, rotary_dim), **options)


def launch_recomputation(num_heads, caches, dtype, is_large, num_tokens, num_requests, window=0, latent_size=0):
    spans = [RowSpan(n, slice(0, num_tokens), num_tokens, np.zeros(num_tokens, bool)) for n in range(num_requests)]
    block_table = torch.zeros(num_requests, triton.cdiv(num_tokens, caches.size(3)), dtype=torch.int32)
    with mock.patch.object(scattered_attention, "MIN_LARGE_PAIRS", 0 if is_large else 1 << 30):
        batch = ScatteredBatch(
            spans, torch.arange(num_tokens), block_table, caches[0], num_heads, dtype, window, latent_size
        )
    query, scores = (
        torch.empty(num_tokens, num_heads, batch.head_size + batch.rotary_size, dtype=dtype),
        torch.empty(2, batch.key_offsets[-1])[1],
    )
    compute_scattered_attention(query, caches[0], batch, query, 1.0, 1.0, torch.empty(num_heads) if window else None)
    compute_token_scores(query, caches[0], batch, scores, 1.0)


BF16, FP16, FP32, E4M3, E5M2 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2
CASES = {
    "splice 8b": partial(launch_splice, generate_caches(8, 128, BF16), 128),
    "splice e4m3": partial(launch_splice, generate_caches(8, 80, E4M3), 20, is_neox_style=False),
    "splice e5m2": partial(launch_splice, generate_caches(8, 128, E5M2), 128),
    "splice latent": partial(launch_splice, generate_caches(1, 288, BF16), 64, is_neox_style=False, offset=512),
    "rows 8b": partial(launch_recomputation, 32, generate_caches(8, 128, BF16, block_size=64), BF16, False),
    "rows 8b large": partial(launch_recomputation, 32, generate_caches(8, 128, BF16), BF16, True),
    "rows e4m3": partial(launch_recomputation, 28, generate_caches(4, 128, E4M3, block_size=64), BF16, True),
    "rows wide": partial(launch_recomputation, 8, generate_caches(1, 256, FP16), FP16, True),
    "rows window and sinks": partial(launch_recomputation, 64, generate_caches(8, 64, BF16), BF16, True, window=128),
    "rows latent": partial(launch_recomputation, 16, generate_caches(1, 288, BF16, 64), BF16, True, latent_size=512),
    "rows fp32": partial(launch_recomputation, 2, generate_caches(1, 64, FP32), FP32, True),
    "surprisal small": partial(launch_surprisal, 576, 49_152, BF16),
    "surprisal large": partial(launch_surprisal, 4096, 131_072, BF16),
    "surprisal unaligned": partial(launch_surprisal, 1004, 50_257, FP16, has_bias=True, softcap=30.0),
    "surprisal fp32": partial(launch_surprisal, 64, 256, FP32),
    "mass 8b": partial(launch_attention_mass, 32, generate_caches(8, 128, BF16), BF16),
    "mass e4m3": partial(launch_attention_mass, 64, generate_caches(4, 128, E4M3, block_size=128), BF16),
    "mass e5m2": partial(launch_attention_mass, 8, generate_caches(8, 64, E5M2), BF16),
    "mass wide": partial(launch_attention_mass, 16, generate_caches(4, 256, FP16), FP16, window=100, softcap=50.0),
    "mass fp32": partial(launch_attention_mass, 2, generate_caches(1, 256, FP32), FP32),
}


def describe_binary(binary):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(binary.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return {
        "name": binary.name,
        "capability": binary.metadata.target.arch,
        "shared_memory_bytes": binary.metadata.shared,
        "stack_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "instructions": sorted(set(re.findall(r"\b(?:mma|wgmma|tcgen05|cp\.async|st\.global)\S*", binary.asm["ptx"]))),
    }


def compile_cases(capability):
    """The distinct binaries of each case. The tensors' device has `capability`, and the default device is an sm_75."""
    device_stack, binaries, run_kernel = [75], {}, triton.JITFunction.run

    @contextmanager
    def select_device(_):
        device_stack.append(capability)
        yield
        device_stack.pop()

    def compile_kernel(kernel, *args, warmup, **kwargs):
        binary = run_kernel(kernel, *args, warmup=True, **kwargs)
        binaries.setdefault(case, {})[binary.hash] = binary

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", device_stack[-1], 32),
        get_current_device=lambda: device_stack[-1],
        get_current_stream=lambda device: 0,
    )
    triton.runtime.driver.set_active(driver)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.cuda, "device_of", select_device)
        patch.setattr(triton.JITFunction, "run", compile_kernel)
        patch.setattr(launch, "INTERPRETER_LIMITS", launch.DeviceLimits(capability, SHARED_MEMORY_BYTES[capability]))
        for case in CASES:
            for size in REQUEST_SIZES:
                CASES[case](*size)
    return {case: [describe_binary(binary) for binary in binaries[case].values()] for case in CASES}


@pytest.fixture(scope="module", params=SHARED_MEMORY_BYTES, ids="sm_{}".format)
def target(request):
    return request.param


@pytest.fixture(scope="module")
def binaries(target, pytestconfig):
    command = [sys.executable, "-m", "tests.kernels.test_compilation", str(target)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    return json.loads(subprocess.check_output(command, env=environment, cwd=pytestconfig.rootpath))


def test_kernels_compile_for_the_device_of_their_tensors(target, binaries):
    assert {binary["capability"] for case in CASES for binary in binaries[case]} == {target}


def test_kernels_fit_in_shared_memory_and_registers(target, binaries):
    for case in CASES:
        for binary in binaries[case]:
            assert binary["shared_memory_bytes"] <= SHARED_MEMORY_BYTES[target], case
            assert binary["stack_bytes"] <= 256 or "fp32" in case, case


def test_one_binary_serves_every_request_size(binaries):
    for case in CASES:
        assert len(binaries[case]) == len({binary["name"] for binary in binaries[case]}), case


def test_common_shapes_use_tensor_cores_and_wide_memory_instructions(target, binaries):
    mma = {90: "wgmma", 100: "tcgen05.mma"}.get(target, "mma")
    surprisal_load = "cp.async.bulk.tensor" if target >= 90 else "cp.async.cg"
    loads = {
        "mass 8b": "cp.async.cg",
        "rows 8b": "cp.async.cg",
        "surprisal small": surprisal_load,
        "surprisal large": surprisal_load,
    }
    for case, load in loads.items():
        for prefix in (mma, load):
            assert any(name.startswith(prefix) for name in binaries[case][0]["instructions"]), (case, prefix)
    assert binaries["splice 8b"][0]["instructions"] == ["st.global.v4.b32"]


if __name__ == "__main__":
    print(json.dumps(compile_cases(int(sys.argv[1]))))

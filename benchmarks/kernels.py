"""Each Triton kernel beside PyTorch and its peers. Without a GPU this only checks that it runs, on tiny shapes.

`ms` is the time between CUDA events around a launcher, with a cold L2 cache; host work may overlap earlier GPU work,
as it does in the worker. `latency_ms` is the wall time of one call on an idle GPU, so it includes all host work.
"""

import importlib.util
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
import triton
import typer
from torch import Tensor

from benchmarks.common import RESULTS, save
from ctx_engine.kernels.attention_mass import ProbeRequest, compute_attention_mass
from ctx_engine.kernels.launch import LayerCaches
from ctx_engine.kernels.scattered_attention import RowSpan, ScatteredBatch, compute_scattered_attention
from ctx_engine.kernels.splice import splice_kv, splice_kv_reference
from ctx_engine.kernels.surprisal import compute_surprisal
from ctx_engine.kernels.token_scores import compute_token_scores

HAS_GPU = torch.cuda.is_available()
DEVICE = "cuda" if HAS_GPU else "cpu"
NUM_LAYERS, NUM_HEADS, NUM_KV_HEADS, HEAD_SIZE = (32, 32, 8, 128) if HAS_GPU else (1, 2, 1, 64)  # Llama 3.1 8B
BLOCK_SIZE, NUM_ROWS = 64, 32
SEQ_LENS, SPLICE_LENS = ((4096, 32_768, 131_072), (2048, 16_384)) if HAS_GPU else ((256,), (256,))
BATCH_SHAPES = [(1, 2048), (1, 8192), (1, 32_768), (16, 2048), (8, 8192)] if HAS_GPU else [(2, 256)]  # requests, keys
SCORER_SHAPES = [(576, 49_152), (960, 49_152), (1024, 151_936), (4096, 131_072)] if HAS_GPU else [(64, 256)]

generate_normal = partial(torch.randn, dtype=torch.bfloat16, device=DEVICE)


def measure_latency_ms(function: Callable[[], object]) -> float:
    times = []
    for _ in range(21 if HAS_GPU else 1):
        start = time.perf_counter()
        function()
        if HAS_GPU:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return round(1000 * statistics.median(times), 4)


def measure_ms(function: Callable[[], object]) -> float:
    return (
        round(triton.testing.do_bench(function, return_mode="median"), 4) if HAS_GPU else measure_latency_ms(function)
    )


def measure_launcher(launch: Callable[[], object], num_bytes: int, bytes_per_ms: float) -> dict[str, float]:
    ms = measure_ms(launch)
    share = round(num_bytes / ms / bytes_per_ms, 3)
    return {"ms": ms, "latency_ms": measure_latency_ms(launch), "share_of_bandwidth": share}


def compile_function[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    return torch.compile(function, dynamic=False, disable=not HAS_GPU)


def generate_caches(num_tokens: int, num_layers: int = NUM_LAYERS) -> list[Tensor]:
    shape = num_tokens // BLOCK_SIZE, BLOCK_SIZE, NUM_KV_HEADS, 2 * HEAD_SIZE
    return [generate_normal(shape).transpose(1, 2) for _ in range(num_layers)]


def compute_torch_mass(queries: Tensor, keys: Tensor, blocks: Tensor, regions: Tensor) -> tuple[Tensor, Tensor]:
    k = keys[blocks].transpose(0, 1).flatten(1, 2)
    scores = (queries.transpose(0, 1).reshape(NUM_KV_HEADS, -1, HEAD_SIZE) @ k.mT).view(NUM_HEADS, NUM_ROWS, -1)
    positions = torch.arange(k.size(1), device=k.device)
    p = (scores.float() / HEAD_SIZE**0.5).masked_fill(positions > positions[-NUM_ROWS:, None], -torch.inf).softmax(-1)
    return p.mean(1) @ regions, torch.special.entr(p).sum(-1).mean(1)


def benchmark_attention_mass(seq_len: int, bytes_per_ms: float) -> dict[str, float]:
    keys = LayerCaches([cache[..., :HEAD_SIZE] for cache in generate_caches(seq_len)])
    block_table = torch.randperm(seq_len // BLOCK_SIZE, dtype=torch.int32, device=DEVICE)[None]
    queries = generate_normal(NUM_LAYERS, NUM_ROWS, NUM_HEADS, HEAD_SIZE)
    scales = torch.full([NUM_LAYERS], HEAD_SIZE**-0.5, device=DEVICE)
    bounds = [0, 1, *(seq_len * n // 20 for n in range(1, 21))]
    region_ids = torch.bucketize(torch.arange(seq_len), torch.tensor(bounds[1:]), right=True)
    regions = torch.nn.functional.one_hot(region_ids.to(DEVICE)).float()

    def run_layers(function: Callable[[Tensor, Tensor, Tensor, Tensor], object]) -> list[object]:
        return [function(q, k, block_table[0], regions) for q, k in zip(queries, keys.tensors, strict=True)]

    launch = partial(compute_attention_mass, queries, keys, block_table, [ProbeRequest(0, 0, NUM_ROWS, bounds)], scales)
    return measure_launcher(launch, sum(k.nbytes for k in keys.tensors), bytes_per_ms) | {
        "eager_ms": measure_ms(partial(run_layers, compute_torch_mass)),
        "compiled_ms": measure_ms(partial(run_layers, compile_function(compute_torch_mass))),
    }


def compute_torch_surprisal(hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    log_p = (hidden @ weight.T).float().log_softmax(-1)
    return -log_p.gather(1, targets[:, None])[:, 0], -(log_p.exp() * log_p).sum(1)


def benchmark_surprisal(hidden_size: int, vocab_size: int) -> dict[str, float]:
    num_tokens = 8192 if HAS_GPU else 16
    hidden, weight = generate_normal(num_tokens, hidden_size), generate_normal(vocab_size, hidden_size) / 16
    arguments = hidden, weight, torch.randint(vocab_size, (num_tokens,), device=DEVICE)
    functions: dict[str, Callable[[], object]] = {
        "ms": partial(compute_surprisal, *arguments),
        "matrix_product_ms": partial(torch.mm, hidden, weight.T),
        "compiled_ms": partial(compile_function(compute_torch_surprisal), *arguments),
    }
    # These two compute the surprisal alone.
    if HAS_GPU and importlib.util.find_spec("liger_kernel"):
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        functions["liger_ms"] = partial(liger_fused_linear_cross_entropy, *arguments, reduction="none")
    if HAS_GPU and importlib.util.find_spec("cut_cross_entropy"):
        from cut_cross_entropy import linear_cross_entropy

        functions["cut_cross_entropy_ms"] = partial(linear_cross_entropy, *arguments, reduction="none")
    results = {name: measure_ms(function) for name, function in functions.items()}
    return results | {
        "tflops": round(2 * num_tokens * hidden_size * vocab_size / results["ms"] / 1e9, 1),
        "share_of_matrix_product": round(results["matrix_product_ms"] / results["ms"], 3),
    }


def benchmark_splice(num_tokens: int, bytes_per_ms: float) -> dict[str, float]:
    caches = LayerCaches(generate_caches(2 * num_tokens))
    slots = (torch.randperm(2 * num_tokens // BLOCK_SIZE)[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE)).view(2, -1)
    moves = torch.cat([slots, torch.arange(num_tokens)[None] // 200 * 200]).to(DEVICE)
    arguments = caches, moves, torch.randn(num_tokens, HEAD_SIZE, device=DEVICE) / 2
    results = measure_launcher(partial(splice_kv, *arguments), sum(x.nbytes for x in caches.tensors), bytes_per_ms)
    return results | {"eager_ms": measure_ms(partial(splice_kv_reference, *arguments))}


def benchmark_recomputation(num_requests: int, seq_len: int) -> dict[str, float]:
    """One layer, with 15% of each request's rows. These times are of CUDA graphs, so they leave out host work."""
    measure = triton.testing.do_bench_cudagraph if HAS_GPU else measure_latency_ms
    (cache,), count = generate_caches(num_requests * seq_len, 1), seq_len * 15 // 100
    block_table = torch.randperm(len(cache), dtype=torch.int32, device=DEVICE).view(num_requests, -1)
    query, output = generate_normal(2, num_requests * count, NUM_HEADS, HEAD_SIZE)

    def build_batch(positions: Tensor, is_hole: np.ndarray | None) -> ScatteredBatch:
        spans = [
            RowSpan(n, slice(n * positions.size(1), (n + 1) * positions.size(1)), seq_len, is_hole)
            for n in range(num_requests)
        ]
        return ScatteredBatch(spans, positions.flatten().to(DEVICE), block_table, cache, NUM_HEADS, query.dtype)

    batch = build_batch(torch.rand(num_requests, seq_len).topk(count).indices.sort().values, None)
    question = build_batch(
        torch.arange(seq_len - NUM_ROWS, seq_len).expand(num_requests, -1), np.zeros(seq_len - NUM_ROWS, bool)
    )
    scores, scale = torch.empty(question.key_offsets[-1], device=DEVICE), HEAD_SIZE**-0.5
    functions: dict[str, Callable[[], object]] = {
        "ms": partial(compute_scattered_attention, query, cache, batch, output, scale),
        "question_ms": partial(compute_scattered_attention, query, cache, question, output, scale),
        "token_scores_ms": partial(compute_token_scores, query, cache, question, scores, scale),
    }
    if HAS_GPU and torch.cuda.get_device_capability()[0] == 9:
        from vllm.vllm_flash_attn import flash_attn_varlen_func

        starts = torch.arange(num_requests + 1, dtype=torch.int32, device=DEVICE) * count
        arguments = query, *cache.transpose(1, 2).chunk(2, -1), count, starts, seq_len
        options = {"seqused_k": torch.full_like(starts[1:], seq_len), "causal": True, "block_table": block_table}
        functions["flash_attention_3_last_rows_ms"] = partial(
            flash_attn_varlen_func, *arguments, **options, fa_version=3
        )
    return {name: round(measure(function), 4) for name, function in functions.items()}


def main(out: Path = RESULTS) -> None:
    """Without a GPU, set TRITON_INTERPRET=1."""
    source, target = torch.zeros(2, 1 << (30 if HAS_GPU else 20), dtype=torch.uint8, device=DEVICE)
    bytes_per_ms = 2 * source.nbytes / measure_ms(partial(target.copy_, source))
    results = {
        "bandwidth_gb_s": round(bytes_per_ms / 1e6),
        "attention_mass": {seq_len: benchmark_attention_mass(seq_len, bytes_per_ms) for seq_len in SEQ_LENS},
        "surprisal": {"{} x {}".format(*shape): benchmark_surprisal(*shape) for shape in SCORER_SHAPES},
        "recomputation": {"{} x {}".format(*shape): benchmark_recomputation(*shape) for shape in BATCH_SHAPES},
        "splice": {num_tokens: benchmark_splice(num_tokens, bytes_per_ms) for num_tokens in SPLICE_LENS},
    }
    print(results)
    save(out / "kernels.json", results)


if __name__ == "__main__":
    typer.run(main)

"""Tokens computed with an offload tier, and on windowed and hybrid models: simulated, and in the real engine."""

import os
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import typer

import ctx_engine
from benchmarks.common import RESULTS, compute_cache_tokens, save
from benchmarks.models import FAMILIES, TOKENIZER, write_model
from benchmarks.ordering import ANYWHERE, NAMES
from ctx_engine.tools.server import LOCAL_ENVIRONMENT
from ctx_engine.tools.simulate.policies import BASELINE, Policy, Simulator
from ctx_engine.tools.simulate.pool import CacheLayout
from ctx_engine.tools.workload import Workload, load_workload

LAYOUTS = {"gpt-oss": CacheLayout(0, 1, 128), "Gemma 3": CacheLayout(0, 5, 1024), "hybrid": CacheLayout(0, 3, 0)}
LIVE_LAYOUTS = {"plain": CacheLayout(), "gemma3": CacheLayout(0, 1, 128), "lfm2": CacheLayout(0, 1, 0)}
TOKEN_BYTES = 1024  # of the tiny model's KV


def simulate_workload(workload: Workload) -> Iterator[tuple[str, float]]:
    simulator, tight = Simulator(workload), compute_cache_tokens(workload, "tight")

    def count_tokens(policy: Policy, cache_tokens: int, layout: CacheLayout) -> int:
        simulator.layout = layout
        return simulator.run_policy(policy, cache_tokens * (1 + layout.num_state_groups)).computed_tokens

    for policy in (Policy(), ANYWHERE):
        alone, medium = (count_tokens(policy, size, CacheLayout()) for size in (tight, 10 * tight))
        yield (
            f"{policy.reuse}: tier over no tier",
            (count := count_tokens(policy, tight, CacheLayout(10 * tight))) / alone,
        )
        yield f"{policy.reuse}: tier over medium", count / medium
    for size, cache_tokens in (("tight", tight), ("medium", 10 * tight)):
        plain, *savings = (
            1 - count_tokens(Policy(), cache_tokens, layout) / count_tokens(BASELINE, cache_tokens, layout)
            for layout in (CacheLayout(), *LAYOUTS.values())
        )
        yield from (
            (f"{name}, {size}: share of the plain saving", s / plain) for name, s in zip(LAYOUTS, savings, strict=True)
        )


def run_engine(
    workload: Workload, family: str, cache_tokens: int, offload_tokens: int, policies: list[Policy]
) -> list[dict[str, Any]]:
    """Sends the requests one at a time, to a tiny model with random weights."""
    os.environ["CTX_ENGINE_ALLOW"] = "anywhere" * (ANYWHERE in policies)
    from vllm import LLM, SamplingParams

    layout, rows = replace(LIVE_LAYOUTS[family], offload_tokens=offload_tokens), []
    num_blocks, simulator = (
        cache_tokens // 64 * (1 + layout.num_state_groups),
        Simulator(workload, TOKENIZER, layout=layout),
    )
    options = {"kv_offloading_size": offload_tokens * TOKEN_BYTES / 2**30} if offload_tokens else {}
    with tempfile.TemporaryDirectory() as directory:
        model = str(write_model(Path(directory), "tiny", weights=True, intermediate_size=128, **FAMILIES[family]))
        sizes = {
            "num_gpu_blocks_override": num_blocks + 1,
            "block_size": 64,
            "max_model_len": max(simulator.prompt_lengths) + 256,
        }
        llm = LLM(model, enforce_eager=True, gpu_memory_utilization=0.1, **sizes, **options)
        for index, policy in enumerate(policies):
            computed = 0
            llm.reset_prefix_cache(reset_connector=True)
            for body in workload.generate_requests(None, policy == BASELINE):
                body |= {"cache_salt": str(index)} | ({"ctx": {"reuse": "anywhere"}} if policy == ANYWHERE else {})
                (reply,) = ctx_engine.chat(llm, [body], SamplingParams(max_tokens=1), use_tqdm=False)
                computed += reply.ctx.get("computed_tokens") or len(reply.output.prompt_token_ids) - reply.cached_tokens
            simulated = simulator.run_policy(policy, 64 * num_blocks)
            rows.append(
                {"family": family, "cache_tokens": cache_tokens, "offload_tokens": offload_tokens}
                | {"policy": "stock" if policy == BASELINE else policy.reuse, "prompt_tokens": simulated.prompt_tokens}
                | {"computed": computed, "simulated": simulated.computed_tokens}
            )
            print(rows[-1], flush=True)
        llm.llm_engine.engine_core.shutdown()
    return rows


def main(workloads: Path, live_workload: str = "squad", num_prompts: int = 600, out: Path = RESULTS) -> None:
    """WORKLOADS holds the directories ragpulse, mtrag, squad and nq."""
    os.environ.update(LOCAL_ENVIRONMENT)
    ctx_engine.enable()
    workload, live = load_workload(workloads / live_workload, num_prompts), []
    tight = compute_cache_tokens(workload, "tight")
    for family in LIVE_LAYOUTS:
        live += run_engine(workload, family, tight, 0, [BASELINE, Policy()])
    live += run_engine(workload, "plain", tight, 0, [ANYWHERE])
    for sizes in ((10 * tight, 0), (tight, 10 * tight)):
        live += run_engine(workload, "plain", *sizes, [BASELINE, Policy()]) + run_engine(
            workload, "plain", *sizes, [ANYWHERE]
        )
    simulated = {}
    for name in NAMES:
        simulated[name] = {key: round(value, 3) for key, value in simulate_workload(load_workload(workloads / name))}
        print(name, simulated[name], flush=True)
    save(
        out / "configurations.json",
        {"live": {"workload": live_workload, "requests": num_prompts, "runs": live}, "simulated": simulated},
    )


if __name__ == "__main__":
    typer.run(main)

"""The time that ctx-engine's own code adds to a request of 20 known documents of 500 tokens, in real vLLM."""

import os
import random
import statistics
import tempfile
from collections import Counter
from pathlib import Path

import typer

import ctx_engine
from benchmarks.common import RESULTS, save, time_method
from benchmarks.models import write_model
from ctx_engine.tools.workload import load_workload


def main(workloads: Path, repeats: int = 100, out: Path = RESULTS) -> None:
    """WORKLOADS holds the directory mtrag. Each request shuffles the documents and asks a new question."""
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    ctx_engine.enable()
    from vllm import LLM, SamplingParams
    from vllm.v1.engine.output_processor import RequestState

    from ctx_engine.api import pipeline
    from ctx_engine.prompt.assembly import PromptAssembler
    from ctx_engine.protocol import Message
    from ctx_engine.reuse.prefix import PrefixReuse
    from ctx_engine.vllm.engine.binder import OrderBinder

    with tempfile.TemporaryDirectory() as directory:
        model = str(write_model(Path(directory), "tiny"))
        llm = LLM(model, load_format="dummy", max_model_len=12_288, enforce_eager=True, gpu_memory_utilization=0.1)
    spent = Counter[str]()
    parts: dict[str, list[tuple[object, str]]] = {
        "validate, look up, lay out": [(pipeline.Pipeline, "build_spec")],
        "join tokens": [(PromptAssembler, "locate_placeholders"), (pipeline, "assemble_prompt"), (Message, "encode")],
        "plan, rearrange, rehash": [
            *((OrderBinder, name) for name in ("receive_request", "propose_plan", "commit_plan")),
            (PrefixReuse, "release_request"),
        ],
        "report the bound prompt": [(RequestState, "observe_prefill")],
    }
    for part, methods in parts.items():
        for owner, name in methods:
            time_method(owner, name, spent, part)

    workload, rng = load_workload(workloads / "mtrag"), random.Random(0)
    passages = sorted(workload.corpus.values(), key=lambda passage: abs((passage.tokens or 0) - 500))[:20]
    rows = []
    for query in workload.queries[: repeats + 1]:
        request = workload.build_request(
            query.model_copy(update={"documents": [p.id for p in rng.sample(passages, 20)]})
        )
        spent.clear()
        (reply,) = ctx_engine.chat(llm, [request], SamplingParams(max_tokens=1), use_tqdm=False)
        rows.append({**spent, "total": spent.total()})
    results = {
        "prompt_tokens": len(reply.output.prompt_token_ids),
        "median_ms": {part: round(statistics.median(row[part] for row in rows[1:]) / 1e6, 3) for part in rows[0]},
        "first_sight_ms": round(rows[0]["total"] / 1e6, 1),
    }
    print(results)
    save(out / "overhead.json", results)


if __name__ == "__main__":
    typer.run(main)

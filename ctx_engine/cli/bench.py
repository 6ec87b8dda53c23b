"""`ctx-engine bench`."""

import json
import math
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ctx_engine.cli.common import LOCAL_URL, ChatFlag, Model, show_progress
from ctx_engine.request.errors import InputError
from ctx_engine.request.options import Method, Order, Reuse


def bench(
    workload: Annotated[Path, typer.Argument(help="A directory with corpus.jsonl and requests.jsonl.")],
    base_url: str = LOCAL_URL,
    model: Model = None,
    num_prompts: Annotated[int | None, Option(min=1, help="Default: all.")] = None,
    request_rate: Annotated[float, Option(min=1e-6, help="Per second; inf sends all at once.")] = math.inf,
    burstiness: Annotated[float, Option(min=1e-3, help="1 is Poisson; lower is burstier.")] = 1.0,
    max_concurrency: Annotated[int | None, Option(min=1)] = None,
    seed: int = 0,
    output_len: Annotated[int, Option(min=1, help="The most tokens per answer.")] = 16,
    ignore_eos: Annotated[bool, Option("--ignore-eos")] = False,
    stock: Annotated[bool, Option("--stock", help="The baseline: inline the documents into the message.")] = False,
    chat: ChatFlag = None,
    order: Annotated[Order | None, Option(help="Default: the server's.")] = None,
    excerpts: Annotated[int | None, Option(min=0, help="Default: the server's.")] = None,
    reuse: Annotated[Reuse | None, Option(help="Default: the server's.")] = None,
    recompute_ratio: Annotated[float | None, Option(min=0, max=1, help="Default: the server's.")] = None,
    keep: Annotated[float | None, Option(help="Default: the server's.")] = None,
    compress: Annotated[Method | None, Option(help="Default: the server's.")] = None,
    orders: Annotated[Path | None, Option(help="Replay these {id, documents} lines instead.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    save_result: Annotated[bool, Option("--save-result", help="Write the JSON to a file.")] = False,
    result_dir: Path = Path(),
    result_filename: Annotated[str | None, Option(help="Default: bench.json.")] = None,
) -> None:
    """Measure TTFT, throughput and cache hits against a live server."""
    from ctx_engine.api.client import TrafficConfig, send_requests
    from ctx_engine.request.files import write_atomically
    from ctx_engine.tools.bench import summarize_results
    from ctx_engine.tools.workload import Query, load_workload, read_rows

    ctx = {"order": order, "excerpts": excerpts, "reuse": reuse, "keep": keep, "compress": compress}
    ctx["recompute_ratio"] = recompute_ratio
    if stock and (conflicts := [name for name, value in ctx.items() if value is not None]):
        raise InputError("--stock", f"sends no `documents`, so --{conflicts[0].replace('_', '-')} does not apply")
    data = load_workload(workload, num_prompts)
    data = data.apply_orders(read_rows(orders, Query)) if orders else data
    ctx["order"] = order or ("as-sent" if orders else None)
    requests = [request if stock else request | {"ctx": ctx} for request in data.generate_requests(chat, stock)]
    traffic = TrafficConfig(request_rate, max_concurrency, burstiness, seed, output_len, ignore_eos)
    with show_progress(data.name, len(requests)) as advance:
        summary = summarize_results(*send_requests(base_url, requests, traffic, model, lambda *_: advance(1)))

    if save_result or result_filename:
        result_dir.mkdir(parents=True, exist_ok=True)
        with write_atomically(result_dir / (result_filename or "bench.json")) as file:
            file.write(json.dumps(summary, indent=2).encode())
    if as_json:
        typer.echo(json.dumps(summary, indent=2))
    else:
        for key, value in summary.items():
            if isinstance(value, int | float):
                typer.echo(f"{key:24}{value:>14,{'.3f' if isinstance(value, float) else 'd'}}")
    if summary["cached_tokens"] is None:
        typer.echo("For cache figures, start the server with --enable-prompt-tokens-details.", err=True)
    if summary["failed"]:
        typer.echo(f"{summary['failed']} requests failed, such as: {summary['errors'][0]}", err=True)
        raise typer.Exit(1)

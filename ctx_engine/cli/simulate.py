"""`ctx-engine simulate`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ctx_engine.cli.common import ChatFlag, HtmlFlag, show_progress
from ctx_engine.request.errors import InputError, logger
from ctx_engine.request.options import Eviction, Order, Reuse
from ctx_engine.request.settings import Settings


def simulate(
    workload: Annotated[
        Path, typer.Argument(help="A JSONL log of requests, or a directory with corpus.jsonl and requests.jsonl.")
    ],
    cache_tokens: Annotated[int | None, Option(min=1, help="The KV cache. Default: 200 mean prompts.")] = None,
    offload_tokens: Annotated[int, Option(min=0, help="A KV connector's tier, such as host memory.")] = 0,
    state_groups: Annotated[
        int, Option(min=0, max=64, help="Windowed or recurrent layers for each full-attention layer.")
    ] = 0,
    sliding_window: Annotated[int, Option(min=0, help="Of those layers. Default: they are recurrent.")] = 0,
    order: Order = "cache",
    queue: Annotated[int, Option(min=1, max=256, help="Requests that wait at all times.")] = 1,
    batch: Annotated[bool, Option("--batch", help="Plan all requests in advance.")] = False,
    eviction: Annotated[Eviction | None, Option(help="Default: reuse for the order `cache`, else lru.")] = None,
    reuse: Annotated[Reuse, Option(help="`anywhere` splices documents at any position.")] = "prefix",
    recompute_ratio: Annotated[float | None, Option(min=0, max=1, help="Default: the server's.")] = None,
    chat: ChatFlag = None,
    max_num_seqs: Annotated[int, Option(min=1, help="Requests that may run together.")] = 1,
    output_len: Annotated[int, Option(min=1, help="Steps for which each holds its blocks.")] = 1,
    block_size: Annotated[int, Option(min=1, max=65_536)] = 64,
    num_prompts: Annotated[int | None, Option(min=1, help="Default: all.")] = None,
    tokenizer: Annotated[str | None, Option(help="Count this model's real tokens. A log needs it.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON; of a directory, for the chosen policy alone.")] = False,
    orders: Annotated[Path | None, Option(help="Write {id, documents} lines in execution order.")] = None,
    plot: Annotated[Path | None, Option(help="Draw hits against cache size, as PNG, SVG or PDF.")] = None,
    html: HtmlFlag = None,
) -> None:
    """Tell what your logged traffic or a recorded workload would gain, without a model."""
    from ctx_engine.request.files import write_atomically
    from ctx_engine.reuse.registry import STRATEGIES
    from ctx_engine.tools.simulate import report
    from ctx_engine.tools.simulate.policies import POLICIES, Policy, Simulator
    from ctx_engine.tools.simulate.pool import CacheLayout
    from ctx_engine.tools.workload import load_workload

    if sliding_window and not state_groups:
        raise InputError("--sliding-window", "requires --state-groups")
    if state_groups and (offload_tokens or not STRATEGIES[reuse].is_exact):
        raise InputError("--state-groups", "cannot be simulated with --offload-tokens or --reuse anywhere")
    settings, layout = Settings.from_environment(), CacheLayout(offload_tokens, state_groups, sliding_window)
    if recompute_ratio is not None:
        settings = settings.model_copy(update={"recompute_ratio": recompute_ratio})
    if not workload.is_dir():
        flags = {"order": order != "cache", "queue": queue > 1, "batch": batch, "eviction": eviction, "chat": chat}
        flags |= {"state-groups": state_groups > 0}
        flags |= {"reuse": reuse != "prefix", "max-num-seqs": max_num_seqs > 1, "output-len": output_len > 1}
        if names := [name for name, value in (flags | {"orders": orders, "plot": plot}).items() if value]:
            raise InputError(f"--{names[0]}", "applies to a workload directory, and not to a log")
        return _simulate_log(
            workload, tokenizer, settings, cache_tokens, offload_tokens, block_size, num_prompts, as_json, html
        )
    if html:
        raise InputError("--html", "applies to a log; for a workload directory, use --plot")
    if batch and (order != "cache" or queue > 1):
        raise InputError("--batch", "chooses every order itself, so --order and --queue do not apply")
    if batch and (chat or not STRATEGIES[reuse].is_exact):
        raise InputError("--batch", "orders single turns, so --chat and --reuse anywhere do not apply")
    data = load_workload(workload, num_prompts, ["gold"] if chat else ["gold", "answers", "output_tokens"])
    simulator = Simulator(data, tokenizer or "", block_size, settings, chat, max_num_seqs, output_len, layout)
    size = cache_tokens or simulator.compute_cache_tokens(200)
    is_planned = order == "cache" and not batch
    chosen = Policy(order, eviction or ("reuse" if is_planned else "lru"), queue, batch, reuse)
    result = simulator.run_policy(chosen, size)
    if orders:
        with write_atomically(orders) as file:
            for query, documents in result.served:
                file.write(json.dumps({"id": query.id, "documents": documents}).encode() + b"\n")
    policies = {name: policy for name, policy in POLICIES.items() if policy.supports_chats or not chat}
    policies = {name: p for name, p in policies.items() if STRATEGIES[p.reuse].is_exact or not state_groups}
    policies |= {} if chosen in policies.values() else {"Your flags": chosen}
    if as_json:
        typer.echo(json.dumps(report.summarize_replay(chosen, size, result), indent=2))
    else:
        results = {name: result if p == chosen else simulator.run_policy(p, size) for name, p in policies.items()}
        report.print_table(simulator, size, results, next(name for name in policies if policies[name] == chosen))
    if plot:
        report.plot_hits(simulator, policies, size, plot)


def _simulate_log(
    path: Path,
    tokenizer: str | None,
    settings: Settings,
    cache_tokens: int | None,
    offload_tokens: int,
    block_size: int,
    num_prompts: int | None,
    as_json: bool,
    html: Path | None,
) -> None:
    from ctx_engine.tools.request_log import RequestLog
    from ctx_engine.tools.simulate.log import LogTokenizer, simulate_log
    from ctx_engine.tools.simulate.log_report import build_report, summarize_log
    from ctx_engine.tools.simulate.policies import load_chat_tokenizer
    from ctx_engine.tools.simulate.pool import CacheLayout

    if str(path) != "-" and not path.exists():
        raise InputError(str(path), "no such log, or directory with corpus.jsonl and requests.jsonl")
    if not tokenizer:
        raise InputError("--tokenizer", "a log requires the name or the directory of your model")
    logger.disabled = True  # the planner's advice is meant for a server's log
    log, source = RequestLog(path), LogTokenizer(load_chat_tokenizer(tokenizer), settings)
    with show_progress("Simulating", num_prompts) as advance:
        prompts = source.generate_prompts(log, num_prompts)
        summary = simulate_log(
            prompts,
            source.encoder,
            settings,
            cache_tokens,
            block_size,
            advance=advance,
            layout=CacheLayout(offload_tokens),
        )
    log.raise_if_empty(summary.requests)
    report = build_report(summary, log, settings.recompute_ratio)
    if as_json:
        typer.echo(json.dumps(summarize_log(summary, log), indent=2))
    else:
        report.print_summary()
    if html:
        report.write_page(html)

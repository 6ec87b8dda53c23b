"""Shows simulated results as JSON, a table and a plot."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from ctx_engine.tools.figures import create_figure, escape_label
from ctx_engine.tools.simulate.policies import Policy, Simulator
from ctx_engine.tools.simulate.replay import ReplayResult


def summarize_replay(policy: Policy, cache_tokens: int, result: ReplayResult) -> dict[str, Any]:
    counts = {name: getattr(result, name) for name in ("prompt_tokens", "cached_tokens", "computed_tokens")}
    return asdict(policy) | {
        "cache_tokens": cache_tokens,
        "requests": len(result.served),
        **counts,
        "cached_share": result.cached_share,
    }


def print_table(simulator: Simulator, cache_tokens: int, results: Mapping[str, ReplayResult], chosen: str) -> None:
    """The first result is the baseline."""
    baseline = next(iter(results.values()))
    sessions = [query.session for query in simulator.workload.queries if query.session]
    has_chats = not simulator.chat and len(set(sessions)) < len(sessions)
    counted = "Our own tokens are counted." + " These requests have sessions: try --chat history." * has_chats
    table = Table(
        "Policy",
        *(Column(name, justify="right") for name in ("Cached", "Computed tokens", "Against stock")),
        title=Text(f"{simulator.workload.name}: {len(baseline.served):,} requests, a cache of {cache_tokens:,} tokens"),
        caption=f"Simulated. * is the policy of your flags. {counted}",
    )
    for name, result in results.items():
        table.add_row(
            f"{name} *" if name == chosen else name,
            f"{result.cached_share:.1%}",
            f"{result.computed_tokens:,}",
            f"{result.computed_tokens / baseline.computed_tokens:.2f}",
        )
    Console().print(table)


def plot_hits(simulator: Simulator, policies: Mapping[str, Policy], cache_tokens: int, path: Path) -> None:
    sizes = sorted({max(int(cache_tokens * 4.0**step), simulator.compute_cache_tokens(0)) for step in range(-3, 2)})
    with create_figure(path, (7.5, 5.6)) as figure:
        axes = figure.subplots()
        for name, policy in policies.items():
            axes.plot(
                sizes, [100 * simulator.run_policy(policy, size).cached_share for size in sizes], marker="o", label=name
            )
        axes.axvline(cache_tokens, color="grey", linestyle=":", label="Your cache size")
        axes.set(
            xscale="log",
            xlabel="KV cache (tokens)",
            ylabel="Prompt tokens not computed (%); higher is better",
            ylim=(0, None),
        )
        axes.set_title(f"{escape_label(simulator.workload.name)}, simulated")
        axes.grid(alpha=0.3)
        figure.legend(loc="outside lower center", ncols=2, fontsize="small", title="How documents are ordered and kept")

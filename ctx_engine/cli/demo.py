"""`ctx-engine demo`."""

from typing import Annotated

import typer

from ctx_engine.cli.common import MODEL, connect_or_start_server


def demo(model: Annotated[str, typer.Option(help="A Hugging Face name or a directory.")] = MODEL) -> None:
    """Answer a few questions through real vLLM, at each level of reuse, and probe one."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from ctx_engine.api.client import TrafficConfig, send_requests
    from ctx_engine.tools.bench import summarize_results
    from ctx_engine.tools.probe import chart, survey
    from ctx_engine.tools.workload import SAMPLE_DIRECTORY, load_workload

    console, sample = Console(), load_workload(SAMPLE_DIRECTORY)
    pasted, explicit = (
        [*map(build, sample.queries)] for build in (sample.build_baseline_request, sample.build_request)
    )
    arms = {
        "Stock vLLM": [request | {"ctx": {"reuse": "prefix"}} for request in pasted],
        "Reordering (exact)": explicit,
        "Reuse at any position": [request | {"ctx": {"reuse": "anywhere"}} for request in explicit],
        "Detection (no client change)": pasted,
    }
    # The sample is too short to gain time on a GPU, where it would thus be computed exactly.
    env = {"CTX_ENGINE_ALLOW": "probe,anywhere", "CTX_ENGINE_DETECT_DOCUMENTS": "1", "CTX_ENGINE_MIN_PASS_TOKENS": "0"}
    with connect_or_start_server(None, model, "--max-model-len", "2048", **env) as url:
        with console.status("Probing one question"):  # this also warms the code up
            probed = survey.run_survey(url, None, explicit[0], rotations=0)
        with console.status("Asking each question at each level of reuse"):
            runs = [
                send_requests(url, requests, TrafficConfig(max_concurrency=1, output_len=20))
                for requests in arms.values()
            ]

    totals = [summarize_results(*run) for run in runs]
    table = Table("Question", *arms, show_lines=True)
    for query, *replies in zip(sample.queries, *(samples for samples, _ in runs), strict=True):
        cells = [
            Text.assemble(
                reply.error or reply.text.strip(),
                (
                    f"\n{reply.computed_tokens}/{reply.prompt_tokens} computed, TTFT {reply.ttft * 1000:.0f} ms",
                    "cyan",
                ),
            )
            for reply in replies
        ]
        table.add_row(Text.assemble(query.question, (f"\n({query.answers[0]})", "dim")), *cells)
    sums = [f"{t['computed_tokens']} tokens computed\nmedian TTFT {t['median_ttft_ms']:.0f} ms" for t in totals]
    table.add_row("In all", *sums, style="bold")
    console.print(table)
    console.print(Text(f"\nWhere the model looked for: {sample.queries[0].question}"))
    chart.print_survey(probed, console)
    console.print(
        "The sample's documents overlap heavily. `ctx-engine simulate LOG` tells what your own traffic gains."
    )

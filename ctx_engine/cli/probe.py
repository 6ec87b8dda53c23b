"""`ctx-engine probe` and `ctx-engine calibrate`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ctx_engine.cli.common import connect_or_start_server, show_progress

BaseUrl = Annotated[str | None, Option(help="A server that allows probes. Default: start one for this command.")]
MODEL_HELP = "Default: the server's first, or the demo's."


def probe(
    request: Annotated[Path, typer.Argument(help="A chat request with `documents`, as JSON; - for stdin.")],
    base_url: BaseUrl = None,
    model: Annotated[str | None, Option(help=MODEL_HELP)] = None,
    rotations: Annotated[int, Option(min=0, help="The most extra requests, to measure the position curve.")] = 8,
    regions: Annotated[str | None, Option(help="Split each document by page, section or a token count.")] = None,
    plot: Annotated[Path | None, Option(help="Draw it too, as PNG, SVG or PDF.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Show where a model's attention goes: by region, by document and by position."""
    from rich.console import Console

    from ctx_engine.request.files import read_json
    from ctx_engine.tools.probe import chart, survey

    body = read_json(request)
    if regions and isinstance(ctx := body.get("ctx") or {}, dict):
        body["ctx"] = ctx | {"probe_regions": int(regions) if regions.isdecimal() else regions}
    survey.get_labels(body)  # validates the request before a server starts
    with connect_or_start_server(base_url, model) as url:
        result = survey.run_survey(url, model, body, rotations)
    if as_json:
        typer.echo(json.dumps(asdict(result), indent=2))
    else:
        chart.print_survey(result, Console())
    if plot:
        chart.plot_survey(result, plot)


def calibrate(
    model: Annotated[str | None, typer.Argument(help=MODEL_HELP)] = None,
    base_url: BaseUrl = None,
    output: Annotated[Path, Option("--output", "-o")] = Path("calibration.json"),
    prompts: Annotated[int, Option(min=8, max=4096, help="Synthetic prompts to send.")] = 64,
) -> None:
    """Find the heads that indicate which document a model reads, for the probe's `relevance`."""
    from ctx_engine.request.files import write_atomically
    from ctx_engine.tools.probe import fitting

    with write_atomically(output) as file:
        with (
            connect_or_start_server(base_url, model, "--max-model-len", "2048") as url,
            show_progress("Probing", prompts) as advance,
        ):
            calibration = fitting.calibrate_model(url, model, prompts, lambda *_: advance(1))
        file.write(calibration.model_dump_json().encode() + b"\n")
    count, accuracy = len(calibration.heads), calibration.accuracy
    typer.echo(f"Chose {count} heads. On hard held-out prompts they score {accuracy:.0%}; chance is 21%.")
    typer.echo(f"Serve with CTX_ENGINE_ALLOW=probe CTX_ENGINE_CALIBRATION={output}")

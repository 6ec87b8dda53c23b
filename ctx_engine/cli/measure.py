"""`ctx-engine measure`."""

import re
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from pydantic import Field, PositiveInt
from typer import Option

from ctx_engine.cli.common import LOCAL_URL, Concurrency, Model, parse_numbers, show_progress, split_list
from ctx_engine.request.errors import InputError
from ctx_engine.request.settings import Settings

LENGTHS = "1000,2000,4000"
TASKS = "fact,facts,tracking,aggregation,conflict"


def measure(
    corpus: Annotated[Path, typer.Argument(help="A directory of text files, or JSONL rows with `text`.")],
    base_url: str = LOCAL_URL,
    model: Model = None,
    lengths: Annotated[str | None, Option(help=f"Such as 4k, or `all` for the corpus. Default: {LENGTHS}.")] = None,
    depths: Annotated[str, Option(help="Evidence positions, from 0 (first) to 1 (last).")] = "0,0.25,0.5,0.75,1",
    seeds: Annotated[int, Option(min=1, help="Questions for each cell.")] = 5,
    tasks: Annotated[str | None, Option(help=f"Of {TASKS}. Default: all, or none with --questions.")] = None,
    questions: Annotated[
        Path | None, Option(help="Your own: JSONL rows with `question`, `answers`, `evidence`.")
    ] = None,
    intact: Annotated[
        bool, Option("--intact", help="Send the files whole and in order; default length `all`.")
    ] = False,
    compare: Annotated[list[str] | None, Option(help="Also run with options such as order=u-curve or top=3.")] = None,
    bar: Annotated[float, Option(min=0, max=1, help="The accuracy threshold for a length to pass.")] = 0.85,
    max_tokens: Annotated[int, Option(min=1, help="For each answer.")] = 64,
    concurrency: Concurrency = 4,
    journal: Annotated[Path, Option(help="Keeps replies, so that a run resumes.")] = Path("measure.journal"),
    plot: Annotated[Path | None, Option(help="Draw heat maps, as PNG, SVG or PDF.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Find how much context a model really reads, on your corpus and any OpenAI-compatible server."""
    from rich.console import Console

    from ctx_engine.request.files import encode_json
    from ctx_engine.tools.journal import Journal
    from ctx_engine.tools.measure import report
    from ctx_engine.tools.measure.corpus import read_corpus
    from ctx_engine.tools.measure.findings import compute_findings
    from ctx_engine.tools.measure.grid import BASELINE, Grid, Variant
    from ctx_engine.tools.measure.questions import read_questions
    from ctx_engine.tools.measure.tasks import build_synthetic_tasks

    if intact and (tasks or not questions):
        raise InputError("--intact", "requires --questions and no --tasks, whose evidence is not in the files")
    settings, texts = Settings.from_environment(), read_corpus(corpus)
    settings = settings.model_copy(update={"max_documents": len(texts.excerpts) + 16})
    items = split_list(lengths or ("all" if intact else LENGTHS))
    sizes = [None if item == "all" else re.sub(r"^(\d+)k$", r"\g<1>000", item) for item in items]
    positions = parse_numbers("--depths", split_list(depths), Annotated[float, Field(ge=0, le=1)])
    all_tasks = build_synthetic_tasks(split_list(tasks or ("" if questions else TASKS)), len(positions) * seeds)
    skipped: dict[str, str] = {}
    if questions:
        all_tasks["questions"], skipped = read_questions(questions, texts)
    for location, cause in skipped.items():
        typer.echo(f"{location}: left out, until you give its `evidence`: {cause}", err=True)
    grid = Grid(
        texts,
        all_tasks,
        parse_numbers("--lengths", sizes, PositiveInt | None),
        positions,
        seeds,
        [Variant(BASELINE, {}), *(Variant.parse(text, settings) for text in dict.fromkeys(compare or ()))],
        settings,
        max_tokens,
        intact,
    )
    with show_progress("Measuring", grid.size) as advance:
        trials = list(grid.run(Journal(journal, base_url, model, concurrency), advance))
    findings = compute_findings(trials, bar)
    if as_json:
        typer.echo(
            encode_json(
                {"bar": bar, "findings": [asdict(finding) for finding in findings], "skipped": skipped}, indent=2
            )
        )
    else:
        report.print_findings(findings, Console())
    if plot and findings:
        report.plot_findings(findings, plot)
    if failed := [trial for trial in trials if trial.result.error]:
        first = f"at {failed[0].length:,} tokens: {failed[0].result.error}"
        typer.echo(f"{len(failed):,} requests failed and are left out. The first, {first}", err=True)
        raise typer.Exit(1)

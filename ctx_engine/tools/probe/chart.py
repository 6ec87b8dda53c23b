"""Renders a survey as a terminal table and as a figure."""

from pathlib import Path
from typing import Any

from rich.bar import Bar
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ctx_engine.tools.figures import create_figure, escape_label
from ctx_engine.tools.probe.survey import Survey

WIDTH = 14
CURVE_TITLE = "Attention per token by position, over all rotations of the documents (1 is the mean)"


def _format_region(survey: Survey, region: dict[str, Any]) -> str:
    if "start" in region:
        return f"  {(region['label'] or '')[:16]} {region['start']}-{region['end']}"
    index = region["document_index"]
    if "message_index" in region:
        return f"[{region['message_index']}:{index}] {region['region']}"
    return region["region"] if index is None else f"[{index}] {survey.labels[index][:24]}"


def print_survey(survey: Survey, console: Console) -> None:
    table = Table("Region", "Tokens", "Mass", "", "Relevance", "", box=None)
    max_mass = max(region["mass"] for region in survey.attention)
    for region in (row for parent in survey.attention for row in (parent, *parent.get("regions", ()))):
        mass, relevance = region["mass"], region["relevance"]
        cells: list[str | Bar] = [] if relevance is None else [f"{relevance:6.1%}", Bar(1, 0, relevance, width=WIDTH)]
        bar = Bar(max_mass, 0, mass, width=WIDTH, color="cyan")
        table.add_row(Text(_format_region(survey, region)), f"{region['tokens']:6}", f"{mass:6.1%}", bar, *cells)
    console.print(table)
    if not survey.calibrated:
        console.print("This model is uncalibrated, so there is no relevance. Run `ctx-engine calibrate`.")
    if survey.by_position:
        curve = Table(box=None, show_header=False)
        for position, value in enumerate(survey.by_position, 1):
            curve.add_row(str(position), f"{value:.2f}", Bar(max(survey.by_position), 0, value, width=2 * WIDTH))
        console.print(f"\n{CURVE_TITLE}", curve)


def plot_survey(survey: Survey, path: Path) -> None:
    with create_figure(path, (9, 7)) as figure:
        top, bottom = figure.subplots(2)
        indices = range(len(survey.attention))
        top.bar(
            [n - 0.2 for n in indices],
            [r["mass"] for r in survey.attention],
            0.4,
            label="Share of all attention (mass)",
        )
        if survey.calibrated:
            top.bar(
                [n + 0.2 for n in indices],
                [r["relevance"] or 0 for r in survey.attention],
                0.4,
                label="Share of the evidence (relevance)",
            )
        labels = [escape_label(_format_region(survey, region)) for region in survey.attention]
        top.set_xticks(indices, labels, rotation=30, ha="right")
        top.set_title("Attention by region, in prompt order")
        top.legend()
        bottom.plot(range(1, len(survey.by_position) + 1), survey.by_position, "o-")
        bottom.axhline(1, color="grey", linewidth=0.5, label="No preference for a position")
        bottom.set(title=CURVE_TITLE, xlabel="Position of the document in the prompt", ylim=(0, None))
        bottom.legend()
        bottom.locator_params("x", integer=True)

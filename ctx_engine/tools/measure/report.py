"""Renders findings as terminal tables and as heat maps."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from ctx_engine.tools.figures import create_figure, escape_label
from ctx_engine.tools.measure.findings import Finding, Score


def _format_length(tokens: int) -> str:
    return f"{tokens:,}" if tokens else "alone"


def _format_cell(score: Score | None) -> Text:
    if score is None:
        return Text("")
    red, green = round(255 - 135 * score.accuracy), round(120 + 100 * score.accuracy)
    return Text(f"{score.accuracy:4.0%}", f"black on rgb({red},{green},120)")


def print_findings(findings: Sequence[Finding], console: Console) -> None:
    for finding in findings:
        depths = sorted({depth for row in finding.by_cell.values() for depth in row})
        table = Table(
            "Length",
            *(f"{depth:.0%}" for depth in depths),
            "Accuracy (95%)",
            "Questions",
            "Tokens",
            "TTFT ms",
            box=None,
        )
        for length, score in finding.by_length.items():
            cells = [_format_cell(finding.by_cell[length].get(depth)) for depth in depths]
            accuracy = f"{score.accuracy:4.0%} ({100 * score.interval[0]:.0f}-{100 * score.interval[1]:.0f})"
            tokens, ttft = f"{score.prompt_tokens:,}", f"{score.median_ttft_ms:,.0f}"
            table.add_row(_format_length(length), *cells, accuracy, str(score.questions), tokens, ttft)
        console.print(Text.assemble((f"\n{finding.task}, {finding.variant}: ", "bold"), finding.verdict), table)


def plot_findings(findings: Sequence[Finding], path: Path) -> None:
    tasks, variants = (list(dict.fromkeys(getattr(f, name) for f in findings)) for name in ("task", "variant"))
    with create_figure(path, (3.2 * len(tasks) + 1, 2.8 * len(variants))) as figure:
        panels = figure.subplots(len(variants), len(tasks), squeeze=False)
        for finding in findings:
            axes, cells = panels[variants.index(finding.variant), tasks.index(finding.task)], finding.by_cell
            depths = sorted({depth for row in cells.values() for depth in row})
            accuracies = [[row[d].accuracy if d in row else float("nan") for row in cells.values()] for d in depths]
            image = axes.imshow(accuracies, cmap="RdYlBu", vmin=0, vmax=1, aspect="auto")
            axes.set_xticks(range(len(cells)), map(_format_length, cells))
            axes.set_yticks(range(len(depths)), [f"{depth:.0%}" for depth in depths])
            axes.set(
                title=escape_label(f"{finding.task}, {finding.variant}"),
                xlabel="Context length, tokens",
                ylabel="Evidence position (0% is first)",
            )
        figure.colorbar(image, ax=panels, label="Share of right answers")

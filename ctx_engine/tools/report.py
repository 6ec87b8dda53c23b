"""A verdict with its evidence, for the terminal or as one HTML page that has no script and loads nothing."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from html import escape
from pathlib import Path

from rich import table as rich_table
from rich.console import Console
from rich.text import Text

from ctx_engine.request.files import write_atomically

DETECTION_SETTINGS = "CTX_ENGINE=1", "CTX_ENGINE_ALLOW=anywhere", "CTX_ENGINE_DETECT_DOCUMENTS=1"
TEMPLATE = Path(__file__).with_name("report.html")


@dataclass(frozen=True)
class Bar:
    label: str
    value: float  # the axis ends at 1, or at the largest value
    text: str
    is_highlighted: bool = False


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class Report:
    title: str
    verdict: str
    charts: dict[str, list[Bar]]  # by title
    settings: list[str]  # the environment variables to set
    tables: list[Table]
    notes: list[str]
    appendix: list[Table] = field(default_factory=list)  # with users' text, which only the page shows

    def print_summary(self) -> None:
        console = Console(markup=False, highlight=False, emoji=False)
        console.print(Text(self.verdict, "bold"))
        if self.settings:
            console.print(f"\n  {' '.join(self.settings)} vllm serve MODEL", soft_wrap=True)
        for table in self.tables:
            output = rich_table.Table(
                *(rich_table.Column(name, overflow="fold") for name in table.header), title=table.title
            )
            for row in table.rows:
                output.add_row(*row)
            console.print("", output)
        console.print(*self.notes, sep="\n")

    def write_page(self, path: Path) -> None:
        parts = [_wrap("h1", self.title), f'<p id="verdict">{escape(self.verdict)}</p>']
        parts += [_render_chart(title, bars) for title, bars in self.charts.items()]
        if self.settings:
            parts += [_wrap("h2", "Settings to use"), _wrap("pre", " \\\n".join([*self.settings, "vllm serve MODEL"]))]
        parts += [*map(_render_table, self.tables), *(_wrap("p", note) for note in self.notes)]
        parts += map(_render_table, self.appendix)
        head, middle, tail = TEMPLATE.read_text(encoding="utf-8").split("{}")
        with write_atomically(path) as file:
            file.write((head + escape(self.title) + middle + "\n".join(parts) + tail).encode(errors="backslashreplace"))


def _wrap(tag: str, text: str) -> str:
    return f"<{tag}>{escape(text)}</{tag}>"


def _render_chart(title: str, bars: list[Bar]) -> str:
    scale = 100 / max(1, *(bar.value for bar in bars))
    rows = (
        f'{_wrap("span", bar.label)}<div class="track"><div class="bar{" chosen" * bar.is_highlighted}" '
        f'style="width:{max(bar.value, 0) * scale:.1f}%"></div></div>{_wrap("b", bar.text)}'
        for bar in bars
    )
    return f"{_wrap('h2', title)}<figure>{''.join(rows)}</figure>"


def _render_table(table: Table) -> str:
    def render_row(tag: str, cells: Iterable[str]) -> str:
        return f"<tr>{''.join(_wrap(tag, cell) for cell in cells)}</tr>"

    rows = render_row("th", table.header) + "".join(render_row("td", row) for row in table.rows)
    return f"{_wrap('h2', table.title)}<table>{rows}</table>"

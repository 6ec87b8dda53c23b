"""`ctx-engine compress`."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from ctx_engine.cli.common import parse_numbers, show_progress
from ctx_engine.request.files import encode_json, read_texts, write_atomically
from ctx_engine.request.options import Keep
from ctx_engine.request.pages import find_form_feeds
from ctx_engine.request.settings import Settings

if TYPE_CHECKING:
    from ctx_engine.prompt.compressed import Compressed

MAX_BATCH_ROWS = 512  # rows per scorer call


def compress(
    documents: Annotated[Path, typer.Argument(help="JSONL rows with `text`; - for stdin.")],
    keep: Annotated[str, Option(help="The share of tokens to keep, or `auto`.")] = "0.7",
    question: Annotated[str | None, Option(help="Keep the sentences relevant to this question.")] = None,
    output: Annotated[Path | None, Option("--output", "-o", help="Default: standard output.")] = None,
    scorer: Annotated[str | None, Option(help="Score by entropy under this causal model.")] = None,
    spans: Annotated[bool, Option("--spans", help="Add `spans`: the original offsets of the kept text.")] = False,
    show: Annotated[bool, Option("--show", help="Show the deleted text, on standard error.")] = False,
) -> None:
    """Print the same rows with shorter `text`."""
    from rich.console import Console
    from rich.text import Text

    from ctx_engine.api import compression

    settings, console = Settings.from_environment(), Console(stderr=True)
    settings = settings.model_copy(update={"scorer": scorer, "compress": "entropy"} if scorer else {})
    share: Keep = "auto" if keep == "auto" else parse_numbers("--keep", [keep], float)[0]
    compression.compress([], share, question=question)
    rows, kept, total, offset = list(read_texts(documents)), 0, 0, 0  # validated before the scorer loads
    with write_atomically(output) as file, show_progress("Compressing", len(rows)) as advance:
        while batch := rows[offset : offset + min(8 + offset // 4, MAX_BATCH_ROWS)]:  # small at first, for the bar
            results = compression.compress([row["text"] for row in batch], share, question=question, settings=settings)
            for row, result in zip(batch, results, strict=True):
                file.write(encode_json(_update_row(row, result) | ({"spans": result.spans} if spans else {})) + b"\n")
                kept, total = kept + result.tokens, total + result.original_tokens
                if show:
                    console.print(Text.assemble(*_format_diff(row["text"], result.spans)), end="\n\n")
            offset += len(batch)
            advance(len(batch))
    typer.echo(f"Kept {kept:,} of {total:,} tokens ({kept / max(total, 1):.1%}) in {len(rows):,} rows.", err=True)


def _update_row(row: dict[str, Any], result: "Compressed") -> dict[str, Any]:
    """Moves the starts of pages and sections with the text. `tokens` counted the old text by an unknown tokenizer."""

    def move_start(part: Any) -> Any:
        if isinstance(part, dict) and "start" in part:
            return part | {"start": move_start(part["start"])}
        return result.locate_offset(part) if isinstance(part, int) else part

    if result.text == row["text"]:
        return row
    fields = {name: [*map(move_start, row[name])] for name in ("pages", "sections") if isinstance(row.get(name), list)}
    if not row.get("pages") and (starts := find_form_feeds(row["text"])):  # a form feed may have been deleted
        fields["pages"] = [*map(move_start, starts)]
    return {name: value for name, value in row.items() if name != "tokens"} | fields | {"text": result.text}


def _format_diff(original: str, spans: Sequence[tuple[int, int]]) -> Iterator[tuple[str, str]]:
    """Yields (text, style) pairs. Deletions use `git diff --word-diff` markers, which need no color support."""
    for (_, previous_end), (start, end) in pairwise([(0, 0), *spans, (len(original), len(original))]):
        if previous_end < start:
            yield f"[-{original[previous_end:start]}-]", "red strike"
        yield original[start:end], ""

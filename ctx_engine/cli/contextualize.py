"""`ctx-engine contextualize`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from ctx_engine.cli.common import LOCAL_URL, Concurrency, Model, show_progress


def contextualize(
    chunks: Annotated[Path, typer.Argument(help="JSONL rows with `text` and `parent`, each parent's in order.")],
    output: Annotated[Path, Option("--output", "-o", help="The same rows, with `context`.")],
    base_url: str = LOCAL_URL,
    model: Model = None,
    concurrency: Concurrency = 8,
    window: Annotated[int, Option(min=1, help="The most characters of a parent in one prompt.")] = 16_000,
) -> None:
    """Write a short note that locates each chunk in its document. Run it again to resume."""
    from ctx_engine.request.files import encode_json, read_texts, write_atomically
    from ctx_engine.tools.contextualize import add_contexts, get_parent
    from ctx_engine.tools.journal import Journal

    rows = list(read_texts(chunks))
    if count := sum(get_parent(row) is None for row in rows):
        typer.echo(f"{count:,} rows have no `parent`, `source` or `title`, so each is its own document.", err=True)
    journal = Journal(output.with_name(f"{output.name}.journal"), base_url, model, concurrency)
    with show_progress("Writing notes", len(rows)) as advance:
        annotated, errors = add_contexts(rows, journal, window, advance)
    if errors:
        typer.echo(f"{len(errors):,} chunks failed; the same command resumes. The first: {errors[0]}", err=True)
        raise typer.Exit(1)
    with write_atomically(output) as file:
        file.writelines(encode_json(row) + b"\n" for row in annotated)
    journal.path.unlink()

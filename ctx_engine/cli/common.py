"""What several commands share."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from pydantic import Field, TypeAdapter, ValidationError

from ctx_engine.request.errors import InputError

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LOCAL_URL = "http://127.0.0.1:8000"

Model = Annotated[str | None, typer.Option(help="Default: the server's first.")]
ChatFlag = Annotated[
    Literal["history", "last-turn", "tools"] | None,
    typer.Option("--chat", help="Join each `session` into a chat, whose documents stand there. Default: single turns."),
]
HtmlFlag = Annotated[Path | None, typer.Option("--html", help="Write the report as one self-contained page.")]
Concurrency = Annotated[int, typer.Option(min=1, max=1024, help="Requests at a time.")]


@contextmanager
def show_progress(title: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """A bar on standard error, if that is a terminal, and the function that advances it."""
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False) as bar:
        yield partial(bar.advance, bar.add_task(escape(title), total=total))


@contextmanager
def connect_or_start_server(base_url: str | None, model: str | None, *flags: str, **env: str) -> Iterator[str]:
    """The URL of the user's server, or else of a private one that allows probes."""
    from ctx_engine.tools.server import start_local_server

    if base_url:
        yield base_url
        return
    typer.echo(f"Starting vLLM with {model or MODEL}. On a CPU this takes about a minute.", err=True)
    with start_local_server(
        model or MODEL, ["--enforce-eager", *flags], env={"CTX_ENGINE_ALLOW": "probe"} | env
    ) as server:
        yield server.wait_until_ready().url


def split_list(text: str) -> list[str]:
    return list(dict.fromkeys(text.lower().replace(",", " ").split()))


def parse_numbers(flag: str, items: Sequence[str | None], kind: object) -> list[Any]:
    try:
        return TypeAdapter(Annotated[list[kind], Field(min_length=1)]).validate_python(items)  # type: ignore[valid-type, arg-type]
    except ValidationError as error:
        raise InputError.from_pydantic(flag, error) from None

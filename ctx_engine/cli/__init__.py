"""The `ctx-engine` command."""

import os
import signal
import sys
import zlib
from pathlib import Path
from typing import Annotated

import typer

from ctx_engine.cli.audit import audit
from ctx_engine.cli.bench import bench
from ctx_engine.cli.check import check
from ctx_engine.cli.compress import compress
from ctx_engine.cli.contextualize import contextualize
from ctx_engine.cli.demo import demo
from ctx_engine.cli.measure import measure
from ctx_engine.cli.probe import calibrate, probe
from ctx_engine.cli.simulate import simulate
from ctx_engine.cli.verify import verify
from ctx_engine.request.errors import InputError
from ctx_engine.request.options import Order
from ctx_engine.request.settings import Settings, describe_settings

app = typer.Typer(
    help="Orders RAG documents to hit vLLM's prefix cache.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
VLLM_FLAGS = {"allow_extra_args": True, "ignore_unknown_options": True}
ESTIMATE_NOTICE = "`budget` is an estimate, at four bytes per token. Pass --tokenizer MODEL to count the tokens."
Tokenizer = Annotated[str | None, typer.Option(help="The model whose tokens ctx.budget counts. Default: an estimate.")]
app.command()(demo)


def print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        typer.echo(f"ctx-engine {version('ctx-engine')}")
        raise typer.Exit


@app.callback()
def read_options(
    version: Annotated[bool, typer.Option("--version", callback=print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command(context_settings=VLLM_FLAGS, add_help_option=False)
def serve(context: typer.Context) -> None:
    """`vllm serve MODEL`, with any of its flags, and ctx-engine on."""
    from ctx_engine.reuse.registry import load_server_settings
    from ctx_engine.tools.server import build_vllm_command
    from ctx_engine.vllm import enable_in_environment

    if {"-h", "--help"} & {*context.args}:
        typer.echo(f"{describe_settings()}\nvLLM's own flags follow.\n")
    load_server_settings()  # a bad setting should not wait for vLLM to load
    enable_in_environment()
    os.execv(sys.executable, build_vllm_command("serve", *context.args))


app.command(context_settings=VLLM_FLAGS)(check)


@app.command()
def pack(
    request: Annotated[Path, typer.Argument(help="A chat request with `documents`, as JSON; - for stdin.")],
    order: Annotated[Order | None, typer.Option(help="Overrides the request's ctx.order.")] = None,
    tokenizer: Tokenizer = None,
) -> None:
    """Print a request with its documents written into the messages, for any OpenAI-compatible server."""
    from ctx_engine.api import packing
    from ctx_engine.request.files import encode_json, read_json

    body = read_json(request)
    if order and isinstance(ctx := body.get("ctx") or {}, dict):
        body["ctx"] = ctx | {"order": order}
    packed = packing.pack(body, Settings.from_environment(), tokenizer)
    typer.echo(encode_json(packed.request, indent=2))
    for field, indices in packed.dropped_by_field.items():
        typer.echo(f"Dropped the {field} at these indices: {indices}", err=True)
    if packed.budget_estimated:
        typer.echo(ESTIMATE_NOTICE, err=True)


@app.command()
def batch(
    source: Annotated[Path, typer.Argument(help="A `vllm run-batch` file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The planned file.")],
    pack: Annotated[bool, typer.Option("--pack", help="Write documents into the messages, for stock vLLM.")] = False,
    tokenizer: Tokenizer = None,
) -> None:
    """Plan a whole `vllm run-batch` file: the order of its requests and of their documents."""
    from ctx_engine.api.batch import plan_batch

    summary = plan_batch(source, output, pack=pack, settings=Settings.from_environment(), tokenizer=tokenizer)
    for custom_id, dropped in summary.dropped.items():
        for field, indices in dropped.items():
            typer.echo(f"{custom_id!r}: dropped the {field} at these indices: {indices}", err=True)
    if summary.budget_estimated:
        typer.echo(ESTIMATE_NOTICE, err=True)
    typer.echo(f"{summary.planned:,} requests planned, {summary.passed_through:,} passed through. Next:", err=True)
    typer.echo(f"  {'' if pack else 'CTX_ENGINE=1 '}vllm run-batch -i {output} -o RESULTS --model MODEL", err=True)


for command in (simulate, audit, bench, compress, probe, calibrate, verify, contextualize, measure):
    app.command()(command)


def main() -> None:
    signal.signal(
        signal.SIGTERM, lambda *_: sys.exit(143)
    )  # so that temporary files and private servers are cleaned up
    try:
        app()
    except (InputError, OSError, EOFError, zlib.error) as error:
        typer.echo(f"ctx-engine: {error}", err=True)
        sys.exit(2)
    except RecursionError:  # the depth at which it occurs depends on the interpreter and on the library that recurses
        typer.echo("ctx-engine: the input's JSON is nested too deeply", err=True)
        sys.exit(2)

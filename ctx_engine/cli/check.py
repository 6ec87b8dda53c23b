"""`ctx-engine check`."""

from typing import Annotated

import typer


def check(
    context: typer.Context,
    model: Annotated[str, typer.Argument(help="As for `vllm serve`. Any vLLM flags follow it.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON, for a bug report.")] = False,
) -> None:
    """Verify `order` and each feature in CTX_ENGINE_ALLOW on this model, GPU and vLLM. Exits with 1 on a failure."""
    import msgspec
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    from ctx_engine.request.files import encode_json
    from ctx_engine.tools.check import run_checks

    typer.echo(f"Starting vLLM with {model}. This takes a minute or more.", err=True)
    report = run_checks(model, context.args)
    if as_json:
        rows = [msgspec.to_builtins(result) | {"passed": result.passed} for result in report.results]
        typer.echo(encode_json({"passed": report.passed, "environment": report.environment, "checks": rows}, indent=2))
    else:
        table = Table(
            Column("Check", no_wrap=True), "Result", "Error", "Limit", "ms", Column("Detail", overflow="fold"), box=None
        )
        for result in report.results:
            numbers = ("" if x is None else f"{x:.3g}" for x in (result.error, result.tolerance, result.milliseconds))
            status = Text("pass", "green") if result.passed else Text("FAIL", "bold red")
            table.add_row(result.name, status, *numbers, Text(result.detail))
        Console().print(table)
        typer.echo("\n" + ", ".join(f"{name} {value}" for name, value in report.environment.items()))
    raise typer.Exit(not report.passed)

"""`ctx-engine audit`."""

from itertools import islice
from pathlib import Path
from typing import Annotated

import typer
from pydantic import Field
from typer import Option

from ctx_engine.cli.common import LOCAL_URL, Concurrency, HtmlFlag, Model, parse_numbers, show_progress, split_list


def audit(
    log: Annotated[Path, typer.Argument(help="JSONL of requests, as `simulate` takes.")],
    base_url: str = LOCAL_URL,
    model: Model = None,
    num_prompts: Annotated[int, Option(min=1, help="Consecutive requests to replay.")] = 200,
    skip: Annotated[int, Option(min=0, help="Requests to pass over first.")] = 0,
    ratios: Annotated[str, Option(help="The values of recompute_ratio to try.")] = "0,0.15,0.3,0.5",
    tolerance: Annotated[
        float, Option(min=0, max=1, help="The loss of accuracy; without expected answers, the share that may change.")
    ] = 0.05,
    max_tokens: Annotated[int, Option(min=1, help="For each answer.")] = 64,
    concurrency: Concurrency = 1,
    journal: Annotated[Path, Option(help="Keeps replies, so that a run resumes.")] = Path("audit.journal"),
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    html: HtmlFlag = None,
) -> None:
    """Replay a log on a live server, exactly and with reuse, and compare the savings and the answers."""
    from ctx_engine.request.files import encode_json
    from ctx_engine.tools.audit.report import run_audit
    from ctx_engine.tools.journal import Journal
    from ctx_engine.tools.request_log import RequestLog

    values = sorted(set(parse_numbers("--ratios", split_list(ratios), Annotated[float, Field(ge=0, le=1)])))
    sample = list(islice(requests := RequestLog(log), skip, skip + num_prompts))
    requests.raise_if_empty(len(sample))
    with show_progress("Auditing", len(sample) * (2 + len(values))) as advance:
        replies = Journal(journal, base_url, model, concurrency)
        result = run_audit(requests, sample, replies, values, tolerance, max_tokens, advance)
    if as_json:
        typer.echo(encode_json(result.summarize(), indent=2))
    else:
        result.build_report().print_summary()
    if html:
        result.build_report().write_page(html)

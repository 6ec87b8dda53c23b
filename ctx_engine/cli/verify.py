"""`ctx-engine verify`."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from ctx_engine.request.settings import Settings


def verify(
    request: Annotated[
        Path, typer.Argument(help="The chat request with `documents`, as JSON; or alone, a JSONL log with replies.")
    ],
    answer: Annotated[Path | None, typer.Argument(help="The answer's text, or the whole reply; - for stdin.")] = None,
    strict: Annotated[bool, Option("--strict", help="Also check each claim's citation, numbers and names.")] = False,
    html: Annotated[Path | None, Option(help="Write a page where a click on a citation shows its source.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
) -> None:
    """Check the citations and quotes of an answer, or of a log. Exits with 1 on any problem."""
    from ctx_engine.api.verification import check_reply
    from ctx_engine.citations.page import render_page
    from ctx_engine.request.files import encode_json, read_json, read_text, write_atomically
    from ctx_engine.tools.citation_log import check_log

    settings = Settings.from_environment()
    settings = settings.model_copy(update={"strict": True}) if strict else settings
    if answer is None:
        summary = check_log(request, settings)
        entries, fields, lines, has_problems = (
            summary.worst,
            summary.fields,
            summary.describe_rates(),
            bool(summary.problems),
        )
    else:
        spec, result = check_reply(read_json(request), _parse_reply(read_text(answer)), settings)
        entries, fields, lines, has_problems = (
            [("", spec, result)],
            {"text": result.text} | result.fields,
            [],
            bool(result.problems),
        )
        for citation in result.citations:
            for source in citation.sources:
                status = source.problem or (
                    "ambiguous" if source.ambiguous else "verified" if source.verified else "cited"
                )
                notes = f"  page {source.page!r}" * bool(source.page) + f"  omits {source.omitted!r}" * bool(
                    source.omitted
                )
                lines.append(f"{status:17}{source.name!r}  {(source.cited_text or citation.text)[:200]!r}{notes}")
        lines += [f"{finding.problem:17}{finding.text[:200]!r}" for finding in result.findings]
        lines.append(f"Problems: {', '.join(result.problems) or 'none'}")
    if html:
        with write_atomically(html) as file:
            file.write(render_page(entries, [] if answer else lines).encode())
    typer.echo(encode_json(fields, indent=2) if as_json else "\n".join(lines))
    raise typer.Exit(has_problems)


def _parse_reply(text: str) -> str | dict[str, Any]:
    """An answer can be JSON too, so a reply is known by its envelope."""
    with suppress(ValueError, RecursionError):
        if isinstance(reply := json.loads(text), dict) and (
            ("choices" in reply and reply.keys() & {"object", "ctx", "usage"})
            or reply.get("object") == "response"
            or (reply.get("type"), reply.get("role")) == ("message", "assistant")
        ):
            return reply
    return text

"""Runs an audit, and shows its result."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any

from ctx_engine.api.client import RequestResult
from ctx_engine.request.errors import InputError
from ctx_engine.request.messages import get_message_text
from ctx_engine.tools.audit.comparison import Comparison, compare_replies, is_identical, select_ratio
from ctx_engine.tools.audit.replay import EXACT, EXACT_AGAIN, check_server, replay_arm
from ctx_engine.tools.intervals import Estimate
from ctx_engine.tools.journal import Journal
from ctx_engine.tools.report import DETECTION_SETTINGS, Bar, Report, Table
from ctx_engine.tools.request_log import LoggedRequest, RequestLog

NUM_CHANGED_ANSWERS, PROMPT_END_CHARACTERS = 10, 240


@dataclass(frozen=True)
class Audit:
    log: RequestLog
    num_requests: int
    tolerance: float
    exact: Comparison  # with itself
    noise_floor: Comparison
    ratios: dict[float, Comparison]
    recommended_ratio: float | None
    shown_ratio: float  # of `most_changed`
    most_changed: list[dict[str, Any]]

    def summarize(self) -> dict[str, Any]:
        def convert(row: Comparison) -> dict[str, Any]:
            return {
                name: value._asdict() if isinstance(value, Estimate) else value for name, value in vars(row).items()
            }

        return {
            "requests": self.num_requests,
            "tolerance": self.tolerance,
            "recommended_ratio": self.recommended_ratio,
            "exact": convert(self.exact),
            "noise_floor": convert(self.noise_floor),
            "ratios": [{"recompute_ratio": ratio} | convert(row) for ratio, row in self.ratios.items()],
            "most_changed": [{"recompute_ratio": self.shown_ratio} | row for row in self.most_changed],
            "skipped": {reason: vars(row) for reason, row in self.log.skipped.items()},
        }

    def build_report(self) -> Report:
        arms = {"Exact": self.exact, "Exact again (noise floor)": self.noise_floor}
        arms |= {f"Recompute {ratio:.0%}": row for ratio, row in self.ratios.items()}
        chosen = self.ratios.get(-1 if self.recommended_ratio is None else self.recommended_ratio)
        values = {
            "Prompt tokens computed. Shorter is better": [row.token_share.value for row in arms.values()],
            "Answers identical to the exact run's. Longer is better": [row.identical.value for row in arms.values()],
        }
        charts = {
            title: [
                Bar(name, value, f"{value:.0%}", row is chosen)
                for (name, row), value in zip(arms.items(), column, strict=True)
            ]
            for title, column in values.items()
        }
        savings = [
            [name, _format(r.token_share), _format(r.ttft_share), f"{r.median_ttft_ms:,.0f}"]
            for name, r in arms.items()
        ]
        answers = [
            [
                name,
                _format(r.identical),
                _format(r.divergence, ".4f"),
                *(
                    [_format(r.accuracy), _format(r.accuracy_change, "+.0%")]
                    if r.accuracy and r.accuracy_change
                    else []
                ),
            ]
            for name, r in arms.items()
        ]
        tables = [
            Table("Savings", ["Run", "Tokens computed", "Mean time to first token", "Its median, ms"], savings),
            Table(
                "Answers",
                ["Run", "Identical", "KL divergence a token", "Accuracy", "Its change"][: len(answers[0])],
                answers,
            ),
        ]
        notes = [
            f"{self.num_requests:,} requests, in the log's order with greedy sampling. Brackets are 95% intervals.",
            "Each run starts with an empty cache, so a longer sample saves more. Shares are of the exact run's.",
            *self.log.describe_skipped(),
        ]
        header = ["End of the prompt", "Exact answer", f"With {self.shown_ratio:.0%} recomputed"]
        rows = [[f"Line {row['line']}: {row['prompt_end']}", row["exact"], row["answer"]] for row in self.most_changed]
        settings = [*DETECTION_SETTINGS, f"CTX_ENGINE_RECOMPUTE_RATIO={self.recommended_ratio:g}"] if chosen else []
        appendix = [Table("The most changed answers", header, rows)] if rows else []
        return Report(
            f"Audit of {self.log.path.name}", self._write_verdict(chosen), charts, settings, tables, notes, appendix
        )

    def _write_verdict(self, chosen: Comparison | None) -> str:
        measure = "of accuracy" if self.exact.accuracy else "of answers changed beyond the noise floor"
        limit = f"{self.tolerance:.0%} {measure}"
        if chosen is None:
            if all(row.token_share.high >= 1 for row in self.ratios.values()):
                return (
                    "Keep reuse off: it saved no tokens on this sample. Too little of it repeats, or it is too short."
                )
            return f"Keep reuse off: no tested recompute_ratio saves tokens within the tolerance of {limit}."
        doubt = " The interval reaches beyond it, so audit more requests." * (chosen.loss.high > self.tolerance)
        accuracy = (
            f", and accuracy changes by {100 * chosen.accuracy_change.value:+.1f} points"
            if chosen.accuracy_change
            else ""
        )
        return (
            f"Use recompute_ratio {self.recommended_ratio:g}. It saves {1 - chosen.token_share.value:.0%} of the "
            f"computed prompt tokens, the first token takes {chosen.ttft_share.value:.0%} of the time, "
            f"{chosen.identical.value:.0%} of answers are identical{accuracy}. That is within the tolerance of "
            f"{limit}.{doubt}"
        )


def run_audit(
    log: RequestLog,
    sample: list[LoggedRequest],
    journal: Journal,
    ratios: Sequence[float],
    tolerance: float,
    max_tokens: int,
    advance: Callable[[int], None],
) -> Audit:
    check_server(journal, sample)
    replies: dict[str | float, list[RequestResult]] = {}
    for arm in list[str | float]([EXACT, EXACT_AGAIN, *ratios]):
        replies[arm] = results = replay_arm(journal, sample, arm, max_tokens, advance)
        if errors := {
            request.line: result.error for request, result in zip(sample, results, strict=True) if result.error
        }:
            first_error = next(iter(errors.values()))
            if (
                arm != EXACT
                or len(errors) == len(sample)
                or not all(error.startswith("4") for error in errors.values())
            ):
                raise InputError(
                    "the server", f"{len(errors)} requests failed; run again to resume. The first: {first_error}"
                )
            for line in errors:
                log.skip_line(line, "the server refuses it")
            sample = [request for request, result in zip(sample, results, strict=True) if not result.error]
            replies[arm] = [result for result in results if not result.error]
            advance(len(errors) * (1 + len(ratios)))
    if any(result.cached_tokens is None for result in replies[EXACT]):
        raise InputError(
            "--base-url", "replies lack cached_tokens; start the server with --enable-prompt-tokens-details"
        )
    rows = {
        arm: compare_replies(sample, replies[EXACT], replies[EXACT_AGAIN], results) for arm, results in replies.items()
    }
    by_ratio = {ratio: rows[ratio] for ratio in ratios}
    recommended = select_ratio(by_ratio, tolerance)
    shown = max(ratios, key=lambda ratio: (ratio < 1, ratio)) if recommended is None else recommended
    changed = _list_most_changed(sample, replies[EXACT], replies[shown])
    return Audit(log, len(sample), tolerance, rows[EXACT], rows[EXACT_AGAIN], by_ratio, recommended, shown, changed)


def _list_most_changed(
    sample: list[LoggedRequest], exact: list[RequestResult], ours: list[RequestResult]
) -> list[dict[str, Any]]:
    changed = [row for row in zip(sample, exact, ours, strict=True) if not is_identical(*row[1:])]
    changed.sort(key=lambda row: SequenceMatcher(None, row[1].tokens, row[2].tokens).ratio())
    return [
        {
            "line": request.line,
            "prompt_end": _get_prompt_end(request),
            "exact": _get_text(before),
            "answer": _get_text(after),
        }
        for request, before, after in changed[:NUM_CHANGED_ANSWERS]
    ]


def _get_prompt_end(request: LoggedRequest) -> str:
    text = str(request.body.get("prompt") or get_message_text(request.body["messages"][-1]))
    return "…" * (len(text) > PROMPT_END_CHARACTERS) + text[-PROMPT_END_CHARACTERS:]


def _get_text(result: RequestResult) -> str:
    return result.text or "".join(result.tokens)  # a tool call has no text


def _format(estimate: Estimate, spec: str = ".0%") -> str:
    return f"{estimate.value:{spec}} [{estimate.low:{spec}}, {estimate.high:{spec}}]"

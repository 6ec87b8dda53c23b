"""Shows what a simulated log would gain."""

from dataclasses import asdict
from typing import Any

from ctx_engine.tools.report import DETECTION_SETTINGS, Bar, Report, Table
from ctx_engine.tools.request_log import RequestLog
from ctx_engine.tools.simulate.log import Level, LogSummary

TITLES: dict[Level, str] = {
    "stock": "Stock vLLM",
    "reordering": "Reordering (exact; clients send documents)",
    "detection": "Detection (approximate; no client change)",
}
MIN_SAVING = 0.1  # of stock's tokens, below which a level is not recommended


def summarize_log(summary: LogSummary, log: RequestLog) -> dict[str, Any]:
    by_size = [{"cache_tokens": size, "computed_tokens": row} for size, row in summary.computed_tokens.items()]
    return asdict(summary) | {
        "repeated_share": summary.repeated_tokens / summary.prompt_tokens,
        "computed_tokens": summary.computed_tokens[summary.cache_tokens],
        "by_cache_size": by_size,
        "skipped": {reason: asdict(row) for reason, row in log.skipped.items()},
    }


def build_report(summary: LogSummary, log: RequestLog, recompute_ratio: float) -> Report:
    computed = summary.computed_tokens[summary.cache_tokens]
    savings = {level: 1 - count / computed["stock"] for level, count in computed.items()}
    verdict, settings = "Reuse would save little on this traffic. Stay with stock vLLM.", []
    if savings["detection"] >= max(MIN_SAVING, savings["reordering"]):
        verdict = (
            f"Detection would save {savings['detection']:.0%} of the prompt tokens that stock vLLM computes, with no "
            "change to clients. It is approximate, so check the answers with ctx-engine audit first."
        )
        settings = [*DETECTION_SETTINGS, f"CTX_ENGINE_RECOMPUTE_RATIO={recompute_ratio:g}"]
    elif savings["reordering"] >= MIN_SAVING:
        verdict = (
            f"Reordering would save {savings['reordering']:.0%} of the prompt tokens that stock vLLM computes, if "
            "clients send documents."
        )
        settings = ["CTX_ENGINE=1"]
    rows = [
        [
            f"{size:,}" + " (selected)" * (size == summary.cache_tokens),
            *(f"{n:,} ({n / row['stock']:.2f})" for n in row.values()),
        ]
        for size, row in summary.computed_tokens.items()
    ]
    notes = [
        f"{summary.requests:,} requests have {summary.prompt_tokens:,} prompt tokens, of which "
        f"{summary.repeated_tokens / summary.prompt_tokens:.0%} are in passages that were sent before.",
        "Simulated, one request at a time from an empty cache. Storing, scoring and recomputation are counted. For "
        "pasted text, reordering is a low estimate, from the passages that were detected.",
        *log.describe_skipped(),
    ]
    bars = [
        Bar(TITLES[level], count / computed["stock"], f"{count / computed['stock']:.0%}")
        for level, count in computed.items()
    ]
    charts = {f"Prompt tokens computed, with a cache of {summary.cache_tokens:,} tokens. Shorter is better": bars}
    table = Table("Prompt tokens computed, and their share of stock's", ["Cache, tokens", *TITLES.values()], rows)
    return Report(f"Simulation of {log.path.name}", verdict, charts, settings, [table], notes)

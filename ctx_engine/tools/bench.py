"""Summarizes a benchmark run against a live server."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ctx_engine.api.client import RequestResult
from ctx_engine.request.errors import InputError


def summarize_results(results: Sequence[RequestResult], duration: float) -> dict[str, Any]:
    """Returns the keys of `vllm bench serve`, plus the cached token counts."""
    completed = [result for result in results if not result.error]
    errors = list(dict.fromkeys(result.error for result in results if result.error))
    if not completed:
        raise InputError("--base-url", f"every request failed: {errors[0]}")
    prompt, output = sum(r.prompt_tokens for r in completed), sum(r.output_tokens for r in completed)
    cached = [result.cached_tokens for result in completed if result.cached_tokens is not None]
    summary: dict[str, Any] = {
        "duration": duration,
        "completed": len(completed),
        "failed": len(results) - len(completed),
        "total_input_tokens": prompt,
        "total_output_tokens": output,
        "cached_tokens": sum(cached) if cached else None,
        "computed_tokens": sum(result.computed_tokens for result in completed) if cached else None,
        "cached_share": sum(cached) / prompt if cached else None,
        "request_throughput": len(completed) / duration,
        "output_throughput": output / duration,
        "total_token_throughput": (prompt + output) / duration,
    }
    for name, seconds in (("ttft", [r.ttft for r in completed]), ("e2el", [r.latency for r in completed])):
        ms = 1000 * np.array(seconds)
        statistics = {"mean": ms.mean(), "median": np.median(ms), "std": ms.std(), "p99": np.percentile(ms, 99)}
        summary |= {f"{statistic}_{name}_ms": float(value) for statistic, value in statistics.items()}
    return summary | {"errors": errors[:5]}

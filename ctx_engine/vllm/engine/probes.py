"""The scheduler's side of probes: which query rows each step computes, and the sum of the worker's results."""

from collections.abc import Iterable, Mapping

import numpy as np
from vllm.v1.request import RequestStatus

from ctx_engine.probing.regions import MAX_PROBES, get_region_bounds
from ctx_engine.protocol import AttentionStats, ProbeRows
from ctx_engine.vllm.engine.record import RequestRecord


def get_first_row(record: RequestRecord) -> int | None:
    """Returns the position of the first query row, while the probe is pending. Cached tokens have no queries."""
    probe = record.metadata.probe
    return record.region_bounds[-1] - probe.num_rows if probe and record.region_bounds else None


def locate_regions(record: RequestRecord) -> None:
    if probe := record.metadata.probe:
        prompt, num_tokens = record.metadata.prompt, record.request.num_prompt_tokens
        record.region_bounds = get_region_bounds(prompt, record.report.orders, probe, num_tokens)


def is_probe_table_full(records: Iterable[RequestRecord]) -> bool:
    """Only running requests count: a waiting one, such as a preempted one, could wait indefinitely."""
    return sum(bool(r.region_bounds) and r.request.status == RequestStatus.RUNNING for r in records) >= MAX_PROBES


def select_rows(records: Mapping[str, RequestRecord], num_scheduled: Mapping[str, int]) -> dict[str, ProbeRows]:
    """Selects the rows of a step that has just been scheduled."""
    rows = {}
    for request_id, record in records.items():
        if request_id in num_scheduled and record.region_bounds and (first_row := get_first_row(record)) is not None:
            start = record.request.num_computed_tokens - num_scheduled[request_id]
            first, end = max(start, first_row), min(record.request.num_computed_tokens, record.region_bounds[-1])
            if first < end:
                rows[request_id] = ProbeRows(first - start, end - first, [min(b, end) for b in record.region_bounds])
    return rows


def add_attention(record: RequestRecord, rows: ProbeRows, values: np.ndarray | None) -> None:
    """Adds one step's result, and completes the report after the last row. `values` is None if the worker failed."""
    if (first_row := get_first_row(record)) is None:
        return
    if values is None:
        record.region_bounds, record.report.fallback_reason = None, "probe_error"
        return
    is_first_step = rows.region_bounds[-1] - rows.count == first_row  # also after a preemption
    record.attention_sum = rows.count * values + (0 if is_first_step else record.attention_sum)
    if rows.region_bounds == record.region_bounds:
        mean = np.asarray(record.attention_sum / (rows.region_bounds[-1] - first_row), np.float32)
        record.report.attention = AttentionStats(rows.region_bounds, len(mean), mean.tobytes())

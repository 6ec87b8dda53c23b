"""The probe's part of a reply."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ctx_engine.probing.calibration import Calibration
from ctx_engine.prompt.segments import Orders
from ctx_engine.prompt.spec import PromptSpec, Subregion
from ctx_engine.protocol import AttentionStats


def build_attention_report(
    stats: AttentionStats, spec: PromptSpec, orders: Orders, calibration: Calibration | None
) -> dict[str, Any]:
    """A reference has its own mass, and the relevance of the document that it refers to."""
    rows: list[dict[str, Any]] = [{"region": "sink"}, {"region": "system"}]
    row_by_digest, relevance_rows, subregions = dict[int, int](), dict[int, int](), dict[int, Sequence[Subregion]]()
    for group, order in zip(spec.groups, orders, strict=True):
        for rank in order:
            digest, is_reference = group.documents[rank].digest, group.items[rank].is_reference
            row_by_digest.setdefault(digest, len(rows))
            relevance_rows[len(rows)] = row_by_digest[digest] if is_reference else len(rows)
            subregions[len(rows)] = spec.get_subregions(group, rank)
            region = "reference" if is_reference else "document"
            rows.append({"region": region} | spec.locations[group.indices[rank]].get_fields())
        rows.append({"region": "history"})
    rows.append({"region": "tail"})
    # The worker measured each subregion, and a document is their sum.
    entropy, split_mass, split_tokens = stats.values[..., 0], stats.values[..., 1:], np.diff(stats.region_bounds)
    starts = np.cumsum([0, *(len(subregions.get(index, ())) or 1 for index in range(len(rows)))])
    mass, tokens = (np.add.reduceat(values, starts[:-1], axis=-1) for values in (split_mass, split_tokens))
    mean = mass.mean(axis=(0, 1), dtype=float)
    relevance, document_rows = dict[int, float](), list(dict.fromkeys(relevance_rows.values()))
    if calibration:
        shares = calibration.compute_relevance(mass[..., document_rows], tokens[document_rows])
        relevance = dict(zip(document_rows, shares.tolist(), strict=True))
    for index, row in enumerate(rows):
        row.setdefault("document_index", None)
        row |= {"tokens": int(tokens[index]), "mass": float(mean[index])}
        row["relevance"] = relevance.get(relevance_rows.get(index, -1))
        if parts := subregions.get(index):
            columns = slice(starts[index], starts[index + 1])
            measurements = split_mass[..., columns], split_tokens[columns]
            row["regions"] = [*_describe_subregions(parts, *measurements, row["relevance"], calibration)]
    fields = {"attention": rows, "entropy": float(entropy.mean()), "calibrated": calibration is not None}
    return (
        fields | {"heads": {"mass": mass.tolist(), "entropy": entropy.tolist()}} if spec.options.probe_heads else fields
    )


def _describe_subregions(
    parts: Sequence[Subregion], mass: np.ndarray, tokens: np.ndarray, relevance: float, calibration: Calibration | None
) -> Iterator[dict[str, Any]]:
    """The parts divide their document's `relevance`. One without tokens, such as a blank page, gets none of it."""
    shares, mean = np.zeros(len(parts)), mass.mean(axis=(0, 1), dtype=float)
    if calibration:
        shares[tokens > 0] = relevance * calibration.compute_relevance(mass[..., tokens > 0], tokens[tokens > 0])
    for index, part in enumerate(parts):
        yield {
            "start": part.start,
            "end": part.end,
            "label": part.label,
            "tokens": int(tokens[index]),
            "mass": float(mean[index]),
            "relevance": float(shares[index]) if calibration else None,
        }

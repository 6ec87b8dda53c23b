"""Probes one request on a live server, and then its documents in every position."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ctx_engine.api.client import send_probes
from ctx_engine.api.pipeline import get_text_pipeline
from ctx_engine.request.settings import Settings


@dataclass(frozen=True)
class Survey:
    attention: list[dict[str, Any]]  # as in a reply
    entropy: float
    calibrated: bool
    labels: list[str]  # of the top-level documents
    by_position: list[float]  # attention per token at each position, normalized to a mean of 1


def get_labels(request: dict[str, Any]) -> dict[int, str]:
    """Validates `request`, and returns a display label for each top-level document."""
    spec = get_text_pipeline(Settings()).build_spec(request | {"ctx": None})
    documents = {at[1]: d for d, at in zip(spec.documents, spec.locations, strict=True) if at.message_index is None}
    return {index: " ".join((d.id or d.title or d.text[:40]).split()) for index, d in documents.items()}


def run_survey(url: str, model: str | None, request: dict[str, Any], rotations: int) -> Survey:
    """Rotating the top-level documents averages out their content, and leaves the model's position bias."""
    labels = get_labels(request)
    body = {name: request[name] for name in ("messages", "documents", "tools") if name in request}
    ctx = (request.get("ctx") or {}) | {"probe": True}
    first = send_probes(url, [body | {"ctx": ctx}], model, 1)[0].ctx
    sent = dict(zip(labels, request.get("documents") or (), strict=True))
    documents = [sent[index] for index in first["order"]]
    count, curve = min(rotations, len(documents)), []
    if count > 1:
        fixed = ctx | {"order": "as-sent", "excerpts": 0, "probe_regions": None, "placement": first.get("placement")}
        shifts = [index * len(documents) // count for index in range(count)]
        bodies = [body | {"documents": documents[n:] + documents[:n], "ctx": fixed} for n in shifts]
        replies = [result.ctx for result in send_probes(url, bodies, model, 4)]
        rows = [
            [r for r in c["attention"] if r["document_index"] is not None and "message_index" not in r] for c in replies
        ]
        density = np.mean([[region["mass"] / region["tokens"] for region in row] for row in rows], axis=0)
        curve = (density / density.mean()).tolist()
    return Survey(
        first["attention"],
        first["entropy"],
        first["calibrated"],
        [labels.get(n, "") for n in range(max(labels, default=-1) + 1)],
        curve,
    )

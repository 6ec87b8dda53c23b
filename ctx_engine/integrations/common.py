"""Conversion and ordering shared by the framework adapters."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ctx_engine.api.pipeline import get_text_pipeline
from ctx_engine.request.documents import RETRIEVAL_KEY, normalize_scalar
from ctx_engine.request.settings import Settings

_METADATA_KEYS = {
    "title": ("title",),
    "source": ("source", "file_name", "file_path", "url"),
    "page": ("page_label", "page_number", "page"),
    "date": ("date",),
    "context": ("context",),
}


class Row(NamedTuple):
    """A framework's document."""

    id: str | None
    text: str | None
    metadata: Mapping[str, Any]
    score: float | None = None


def _convert_rows(rows: Sequence[Row], attributes: bool) -> dict[int, dict[str, Any]]:
    """Maps row index to document, skipping blank rows. A missing or duplicate id is replaced by the index."""
    id_counts, documents = Counter(row.id for row in rows), {}
    for index, (name, text, metadata, score) in enumerate(rows):
        if text and text.strip():
            values = ((key, normalize_scalar(value)) for key, value in metadata.items())
            scalars = {key: value for key, value in values if isinstance(value, str | int | float) and value != ""}
            matched = {field: next(filter(scalars.__contains__, keys), None) for field, keys in _METADATA_KEYS.items()}
            fields: dict[str, Any] = {field: str(scalars.pop(key)) for field, key in matched.items() if key}
            for key in _METADATA_KEYS["page"]:  # an index beside the printed label would be cited
                scalars.pop(key, None)
            if not attributes and fields.keys() & {"source", "page", "date"}:  # as in the frameworks' own prompts
                fields["hide_attributes"] = True
            scores = (
                v
                for key, v in scalars.items()
                if not isinstance(metadata[key], str | int)
                and not isinstance(v, str)
                and RETRIEVAL_KEY.fullmatch(str(key))
            )
            if (score := next(scores, None) if score is None else score) is not None and math.isfinite(
                score
            ):  # so it is in no sequence
                fields["score"] = float(score)
            document_id = name if name and id_counts[name] == 1 else str(index)
            while document_id != name and document_id in id_counts:
                document_id = f"#{document_id}"
            documents[index] = {"id": document_id, "text": text, "metadata": scalars} | fields
    return documents


def build_documents(rows: Sequence[Row], attributes: bool) -> list[dict[str, Any]]:
    return list(_convert_rows(rows, attributes).values())


def get_documents_field(message_fields: Mapping[str, Any]) -> dict[str, Any]:
    return {} if (documents := message_fields.get("documents")) is None else {"documents": documents}


def build_extra_body(ctx: Mapping[str, Any] | None, **fields: object) -> dict[str, Any]:
    """OpenAI's client merges it into the request, so its `messages` replace those that the framework converted."""
    return fields | ({"ctx": dict(ctx)} if ctx else {})


def order_documents(rows: Sequence[Row], question: str, ctx: Mapping[str, Any] | None) -> list[tuple[int, str]]:
    """Returns each document's (row index, text), ordered and compressed as by `pack`."""
    if not (documents := _convert_rows(rows, attributes=False)):
        return []
    request = {"messages": [{"role": "user", "content": question}], "documents": [*documents.values()]}
    spec = get_text_pipeline(Settings.from_environment()).build_spec(request | {"ctx": {**(ctx or {}), "excerpts": 0}})
    indices, (group,), (order,) = list(documents), spec.groups, spec.get_orders()
    return [(indices[group.indices[rank]], group.documents[rank].body) for rank in order]

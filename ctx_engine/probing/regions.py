"""The regions of a probed prompt, and the probe's limits."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, pairwise

from ctx_engine.prompt.layout import render_document_start
from ctx_engine.prompt.rendered_documents import RenderedDocument
from ctx_engine.prompt.segments import Orders, SegmentedPrompt
from ctx_engine.prompt.spec import PromptSpec, Subregion
from ctx_engine.prompt.tokenization import TokenEncoder
from ctx_engine.protocol import ProbeSpec
from ctx_engine.request.documents import Document
from ctx_engine.request.errors import InputError

MAX_ROWS = 32  # a prompt's last tokens, whose attention is measured
MAX_DOCUMENTS = 256
MAX_PROBES = 16  # probed requests in one step; more wait for the next
MAX_REGIONS = MAX_DOCUMENTS + 4


def get_region_bounds(prompt: SegmentedPrompt, orders: Orders, probe: ProbeSpec, num_tokens: int) -> list[int]:
    """Returns the bounds of the sink, the system prompt, each document, the history after each group and the rest."""
    bounds = [0, 1]
    for index, ((start, group), order) in enumerate(zip(prompt.locate_groups(), orders, strict=True)):
        starts = list(accumulate((group.lengths[rank] for rank in order), initial=start))
        for rank, document_start in zip(order, starts, strict=False):
            bounds += [document_start + cut for cut in (probe.cuts[index][rank] if probe.cuts else [0])]
        bounds.append(starts[-1])
    return [*bounds, bounds[-1] + probe.history_len, num_tokens]


def list_cuts(spec: PromptSpec) -> list[list[list[int]]]:
    """Returns `ProbeSpec.cuts`."""
    return [
        [[region.token_offset for region in spec.get_subregions(group, rank)] or [0] for rank in group.submitted_order]
        for group in spec.groups
        if spec.subregions
    ]


def split_documents(spec: PromptSpec, encoder: TokenEncoder) -> PromptSpec:
    """Adds the subregions that `ctx.probe_regions` asks for."""
    subregions, count = dict[int, list[Subregion]](), len(spec.groups) - 1
    for index, rendered in spec.list_documents():
        starts = _list_starts(spec.documents[index], spec.options.probe_regions, encoder)
        if (count := count + len(starts)) > MAX_DOCUMENTS:
            raise InputError("ctx.probe_regions", f"gives over {MAX_DOCUMENTS} regions; pass a larger token count")
        subregions[index] = [*_locate_subregions(spec, index, rendered, starts, encoder)]
    alternative = spec.alternative and replace(spec.alternative, subregions=subregions)
    return replace(spec, subregions=subregions, alternative=alternative)


def _list_starts(document: Document, unit: str | int | None, encoder: TokenEncoder) -> list[tuple[int, str | None]]:
    """Returns each subregion's first character and label. The first starts at 0."""
    if isinstance(unit, int):
        ends = encoder.locate_token_ends(document.text)[:-1]
        return [(start, None) for start in dict.fromkeys([0, *ends[unit - 1 :: unit]])]
    starts = document.page_starts if unit == "page" else document.section_starts
    return [*starts] if starts and starts[0][0] == 0 else [(0, document.page if unit == "page" else None), *starts]


def _locate_subregions(
    spec: PromptSpec,
    index: int,
    rendered: RenderedDocument,
    starts: list[tuple[int, str | None]],
    encoder: TokenEncoder,
) -> Iterator[Subregion]:
    """The document's opening tags count for the first subregion, and its closing ones for the last."""
    document, compressed = spec.documents[index], spec.compressed_by_index.get(index)
    token_ends, token_offset = encoder.locate_token_ends(rendered.text), 0
    arguments = document, rendered.body, rendered.label, spec.options.layout, encoder.control_pattern
    for (start, label), (end, _) in pairwise([*starts, (len(document.text), None)]):
        if start:
            prefix = render_document_start(*arguments, compressed.locate_offset(start) if compressed else start)
            token_offset = max(token_offset, bisect_right(token_ends, len(prefix)))
        yield Subregion(start, end, label, token_offset)

"""Has vLLM keep the state of windowed and recurrent layers at each checkpoint of a plan. It takes one per request."""

from collections.abc import Mapping

from vllm.v1.request import Request

from ctx_engine.vllm.compat.patching import Original, Untyped
from ctx_engine.vllm.engine.record import RequestRecord


def clip_chunk(record: RequestRecord | None, start: int, num_tokens: int) -> int:
    """A recurrent layer writes its state only where a chunk ends."""
    return min(
        [num_tokens, *(position - start for position in (record.checkpoints if record else ()) if position > start)]
    )


def cache_blocks(
    records: Mapping[str, RequestRecord], original: Original, request: Request, num_tokens: int
) -> Untyped:
    """Caches the blocks up to each checkpoint in turn, as if the prompt branched there."""
    if not ((record := records.get(request.request_id)) and record.checkpoints):
        return original(request, num_tokens)
    junction = request.shared_prefix_boundary
    for position in sorted({*record.checkpoints, junction} - {0}):
        request.shared_prefix_boundary = position
        original(request, min(position, num_tokens))
        if position >= num_tokens:
            break
    request.shared_prefix_boundary = junction
    record.checkpoints = [position for position in record.checkpoints if position > num_tokens]
    return original(request, num_tokens)

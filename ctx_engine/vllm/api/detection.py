"""With document detection on, passes the `ctx` of a request without `documents` to the engine, and reports back."""

from collections.abc import AsyncIterator
from typing import Any

from vllm import RequestOutput

from ctx_engine.protocol import RATIO_KEY
from ctx_engine.request.settings import Settings
from ctx_engine.reuse.registry import STRATEGIES
from ctx_engine.vllm.api.outputs import count_splice_tokens, get_engine_report

EXACT_ARGS = {RATIO_KEY: 1.0}


def build_extra_args(settings: Settings, ctx: object) -> dict[str, float]:
    """`ctx.reuse` defaults to `anywhere` here, whatever the default for `documents` is."""
    if not settings.detect_documents or ctx is None:
        return {}
    options = settings.merge_options(ctx)
    assert isinstance(ctx, dict)
    return (
        EXACT_ARGS if ctx.get("reuse") and STRATEGIES[options.reuse].is_exact else {RATIO_KEY: options.recompute_ratio}
    )


def build_reply_ctx(output: RequestOutput) -> dict[str, Any]:
    report = get_engine_report(output)
    return {"detected_tokens": report.num_detected_tokens if report else 0} | count_splice_tokens(output)


class DetectionContext:
    """As `RequestContext`, for a chat without documents."""

    output: RequestOutput = None  # the engine's first

    @property
    def reply_ctx(self) -> dict[str, Any]:
        return build_reply_ctx(self.output)

    async def observe_outputs(self, outputs: AsyncIterator[RequestOutput]) -> AsyncIterator[RequestOutput]:
        async for output in outputs:
            self.output = self.output or output
            yield output

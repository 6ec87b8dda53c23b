"""Makes vLLM's outputs carry the prompt that the scheduler bound, not the one that was submitted."""

import functools
from array import array

from prometheus_client import Counter
from vllm import RequestOutput
from vllm.v1.engine import EngineCoreOutput
from vllm.v1.engine.output_processor import RequestState

from ctx_engine.protocol import MESSAGE_KEY, EngineReport, decode_message
from ctx_engine.vllm.compat.frontend import observe_first_outputs
from ctx_engine.vllm.compat.patching import Original, Untyped, patch_method

# Counted here, since requests without documents pass no other code of ours on some routes.
SPLICE_TOKENS = Counter("ctx_engine_splice_tokens", "Tokens that splicing detected, copied and computed.", ["kind"])
SPLICE_KINDS = "detected", "spliced", "recomputed", "stored", "scoring"


class BoundPrompt(list[int]):
    """An output's `prompt_token_ids`, with the engine's report."""

    report: EngineReport


def get_engine_report(output: RequestOutput) -> EngineReport | None:
    return getattr(output.prompt_token_ids, "report", None)


def count_splice_tokens(output: RequestOutput) -> dict[str, int]:
    """Returns the counts of a reply's `ctx`. Unlike `cached_tokens`, they show when storing cost more than it saved."""
    report, num_uncached = (
        get_engine_report(output),
        len(output.prompt_token_ids or ()) - (output.num_cached_tokens or 0),
    )
    return {
        "spliced_tokens": report.num_spliced_tokens if report else 0,
        "recomputed_tokens": report.num_recomputed_tokens if report else 0,
        "computed_tokens": (report and report.num_computed_tokens) or num_uncached,
    }


@functools.cache
def patch_output_processor() -> None:
    observe_first_outputs(_apply_report)
    patch_method(RequestState, "_new_request_output", _create_output)
    for kind in SPLICE_KINDS:
        SPLICE_TOKENS.labels(kind)


def _apply_report(state: RequestState, output: EngineCoreOutput) -> None:
    if report := decode_message(EngineReport, (output.kv_transfer_params or {}).pop(MESSAGE_KEY, None)):
        submitted = array("i", report.alternative_token_ids) or state.prompt_token_ids
        start, slices = report.prompt.get_slices(report.orders)
        prompt = state.prompt_token_ids = BoundPrompt(submitted[:start])
        for part in slices:
            prompt += submitted[part]
        # Later samples hit the first one's blocks, so its report describes what all of them read.
        prompt.report = vars(state.parent_req).setdefault(MESSAGE_KEY, report) if state.parent_req else report
        state.prompt_len = len(prompt)
        for kind in SPLICE_KINDS:
            if count := getattr(report, f"num_{kind}_tokens"):
                SPLICE_TOKENS.labels(kind).inc(count)


def _create_output(original: Original, *args: Untyped, **kwargs: Untyped) -> object:
    output = original(*args, **kwargs)
    if getattr(output, "kv_transfer_params", None) == {}:  # emptied of our report
        output.kv_transfer_params = None
    return output

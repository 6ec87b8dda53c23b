"""Renders a prompt spec through vLLM's own chat template: the steps that the server and the offline LLM share."""

import uuid
from dataclasses import dataclass
from typing import Any

from msgspec import structs
from vllm import RequestOutput

from ctx_engine.api.pipeline import RenderSteps, TokenizedPrompt
from ctx_engine.probing.report import build_attention_report
from ctx_engine.prompt.segments import Orders
from ctx_engine.prompt.spec import PromptSpec
from ctx_engine.protocol import MESSAGE_KEY
from ctx_engine.reuse.registry import STRATEGIES, get_required_features
from ctx_engine.vllm.api.detection import EXACT_ARGS
from ctx_engine.vllm.api.frontend import Frontend
from ctx_engine.vllm.api.outputs import count_splice_tokens, get_engine_report
from ctx_engine.vllm.api.trailer import count_common_suffix
from ctx_engine.vllm.config import get_fallback_order, uses_our_scheduler


@dataclass(frozen=True)
class Submission:
    frontend: Frontend
    prompt: TokenizedPrompt
    fallback_reason: str  # why the scheduler cannot do what the request asks
    extra_args: dict[str, bytes | float]

    def get_bound_spec(self, output: RequestOutput) -> tuple[PromptSpec, Orders]:
        """Returns the spec and the orders that the model read, from any of the engine's outputs for this request."""
        report = get_engine_report(output)
        spec = (report and report.alternative_token_ids and self.prompt.alternative_spec) or self.prompt.spec
        orders, bound_orders = [group.submitted_order for group in spec.groups], iter(report.orders if report else ())
        for index in (index for index, group in enumerate(spec.groups) if report and not group.is_inline):
            orders[index] = [orders[index][position] for position in next(bound_orders)]
        return spec, orders

    def build_reply_ctx(self, output: RequestOutput) -> dict[str, Any]:
        report, (spec, orders) = get_engine_report(output), self.get_bound_spec(output)
        fields, options = spec.get_reply_fields(orders), spec.options
        if not STRATEGIES[options.reuse].is_exact:
            fields |= count_splice_tokens(output)
        if options.retries:
            fields["attempts"] = spec.attempt
        if report and (stats := report.attention):
            fields |= build_attention_report(stats, spec, orders, self.frontend.calibration)
        elif "probe" in get_required_features(options):
            fields["probe_error"] = "the worker did not capture this request's queries in every attention layer"
        return fields | {"replica": self.frontend.settings.replica} if options.identify else fields


def render_submission(
    frontend: Frontend, spec: PromptSpec, num_samples: int, has_tools: bool, requires_text: bool, template_key: str
) -> RenderSteps[Submission]:
    """Completes the last engine input in place.

    `requires_text` is for requests that read or index the prompt as submitted, which is then rendered whole.
    `template_key` identifies the request's own chat template and its arguments.
    """
    config, has_media, fallback = frontend.config, spec.has_media, get_fallback_order(frontend.config)
    is_cache_aware, is_exact = spec.is_movable or bool(spec.alternative), STRATEGIES[spec.options.reuse].is_exact
    reasons = {
        "media": has_media,
        "prompt_text": requires_text,
        "engine": not frontend.binds_late,
        "samples": is_cache_aware and num_samples > 1 and config.parallel_config.data_parallel_size > 1,
    }
    if reason := next(filter(reasons.get, reasons), ""):
        spec = spec.fix_orders(fallback, is_inline=requires_text or has_media)
    if not requires_text:
        spec = yield from frontend.system_anchor.anchor_system_prompt(spec, (template_key, has_tools))
    trailer = () if is_exact or reason else (yield from frontend.trailers.get_trailer((template_key, has_tools)))
    prompt = yield from frontend.pipeline.tokenize_prompt(spec, has_tools, fallback)
    if splice := prompt.metadata.splice:
        # Its first token ends the question, and so tells it from a longer one that starts alike.
        splice.trailer_len = count_common_suffix(prompt.token_ids, trailer[1:])
    inline_flags, extra_args = [group.is_inline for group in prompt.spec.groups], dict[str, bytes | float]()
    if frontend.settings.detect_documents:  # documents that are rendered as text stay exact
        extra_args |= EXACT_ARGS
    if not all(inline_flags):
        prompt.template_output["prompt_token_ids"] = prompt.token_ids.tolist()
        prompt.template_output.pop("prompt", None)
        if uses_our_scheduler(config):
            parent_request_id = uuid.uuid4().hex if num_samples > 1 else ""
            extra_args[MESSAGE_KEY] = structs.replace(prompt.metadata, parent_request_id=parent_request_id).encode()
    reason = reason or "template" * any(inline_flags)
    return Submission(frontend, prompt, reason if is_cache_aware or not is_exact else "", extra_args)

"""Prometheus metrics, on vLLM's own `/metrics`. No label holds text from a request."""

from prometheus_client import Counter, Histogram
from vllm import RequestOutput

from ctx_engine.citations.answers import Answer
from ctx_engine.vllm.api.outputs import get_engine_report
from ctx_engine.vllm.api.submission import Submission

_SECONDS = [step * 10.0**power for power in range(-4, 2) for step in (1, 2.5, 5)]

REQUESTS = Counter("ctx_engine_requests", "Requests with documents that the engine began.", ["layout", "reuse"])
DOCUMENT_TOKENS = Counter("ctx_engine_document_tokens", "Tokens of rendered documents.", ["state"])
SAVED_TOKENS = Counter("ctx_engine_compression_saved_tokens", "Tokens removed, by the scorer's tokenizer.")
REFERENCED_TOKENS = Counter("ctx_engine_reference_saved_tokens", "Tokens that references to earlier turns replaced.")
EXCERPT_TOKENS = Counter("ctx_engine_excerpt_tokens", "Tokens spent on excerpts.")
PLANNING = Histogram("ctx_engine_planning_seconds", "Choosing and binding an order.", buckets=_SECONDS)
SCORING = Histogram("ctx_engine_scoring_seconds", "Preparing a request that needs a scorer.", buckets=_SECONDS)
FALLBACKS = Counter("ctx_engine_fallbacks", "Requests served in a slower way than asked.", ["reason"])
QUOTES = Counter("ctx_engine_quotes", "Quotes checked.", ["result"])
PROBLEMS = Counter("ctx_engine_citation_problems", "Answers with each kind of problem.", ["problem"])


def record_prompt(submission: Submission, output: RequestOutput) -> None:
    (spec, _), report = submission.get_bound_spec(output), get_engine_report(output)
    num_tokens = sum(item.num_tokens for group in spec.groups for item in group.items)
    groups = (report or submission.prompt.metadata).prompt.locate_groups()
    spans = [(start, group.length) for start, group in groups] or [(0, num_tokens)]
    num_cached = sum(min(max((output.num_cached_tokens or 0) - start, 0), length) for start, length in spans)
    REQUESTS.labels(spec.options.layout, spec.options.reuse).inc()
    DOCUMENT_TOKENS.labels("cached").inc(num_cached)
    DOCUMENT_TOKENS.labels("computed").inc(num_tokens - num_cached)
    REFERENCED_TOKENS.inc(max(sum(document.num_tokens for _, document in spec.list_documents()) - num_tokens, 0))
    SAVED_TOKENS.inc(sum(max(text.original_tokens - text.tokens, 0) for text in spec.compressed_by_index.values()))
    if spec.excerpts and (encoder := submission.frontend.pipeline.encoder):
        EXCERPT_TOKENS.inc(len(encoder.encode_texts([spec.excerpts])[0]))
    reason = submission.fallback_reason or (report and report.fallback_reason)
    if report and (spec.is_movable or submission.prompt.metadata.splice):
        PLANNING.observe(report.planning_seconds)
    if reason:
        FALLBACKS.labels(reason).inc()


def record_answer(answer: Answer) -> None:
    for problem in answer.problems:
        PROBLEMS.labels(problem).inc()
    for source in (source for citation in answer.citations for source in citation.sources):
        if source.cited_text is not None:
            QUOTES.labels("verified" if source.verified else "failed").inc()

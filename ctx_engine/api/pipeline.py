"""From a chat request with documents to a prompt: validate, deduplicate, compress, lay out, tokenize."""

from array import array
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from msgspec import structs

from ctx_engine.citations.history import restore_labels
from ctx_engine.compression.compressor import Compressor
from ctx_engine.probing import regions
from ctx_engine.prompt.assembly import PromptAssembler, assemble_prompt
from ctx_engine.prompt.builder import PromptBuilder
from ctx_engine.prompt.rendered_documents import RenderedDocumentCache
from ctx_engine.prompt.spec import PromptSpec
from ctx_engine.prompt.tokenization import (
    Encoder,
    TokenEncoder,
    TokenIds,
    TokenizerSource,
    compute_digest,
    load_tokenizer,
)
from ctx_engine.protocol import AlternativePrompt, ProbeSpec, PromptMetadata, SpliceSpec
from ctx_engine.request.attachments import Attachment, has_documents, strip_documents
from ctx_engine.request.documents import DocumentList, parse_document_lists
from ctx_engine.request.errors import InputError
from ctx_engine.request.messages import Message, get_question, get_user_turns, read_messages
from ctx_engine.request.options import Options, Order
from ctx_engine.request.settings import Settings
from ctx_engine.reuse.registry import (
    STRATEGIES,
    get_allowed_features,
    get_required_features,
    resolve_options,
    scores_excerpts,
)

MAX_SCORED_RATIO = 40  # characters to compress for each token of the model's context: about ten contexts

type TemplateOutput = dict[str, Any]  # as vLLM's engine input, with `prompt_token_ids`
# Yields messages for the chat template, and receives its output. So one generator serves async and sync callers.
type RenderSteps[Result] = Generator[list[Message], TemplateOutput, Result]


def run_steps[Result](steps: RenderSteps[Result], render: Callable[[list[Message]], TemplateOutput]) -> Result:
    try:
        messages = next(steps)
        while True:
            messages = steps.send(render(messages))
    except StopIteration as stop:
        return stop.value


@dataclass(frozen=True)
class ContextLimit:
    max_model_len: int
    max_chars_per_token: int  # bounds a text's tokens without tokenizing it

    def check_length(self, num_tokens: int, is_lower_bound: bool = False) -> None:
        if (excess := num_tokens + 1 - self.max_model_len) > 0:
            bound = "at least " if is_lower_bound else ""
            raise InputError(
                "documents",
                f"the prompt has {bound}{num_tokens} tokens, {bound}{excess} too many for this model's maximum "
                f"context length of {self.max_model_len}, which includes the answer. Send fewer or shorter documents",
            )


@dataclass(frozen=True)
class TokenizedPrompt:
    spec: PromptSpec
    token_ids: TokenIds
    metadata: PromptMetadata
    template_output: TemplateOutput  # of the last step, with placeholders
    alternative_spec: PromptSpec | None = None  # of `metadata.alternative`


class Pipeline:
    """One per tokenizer. Without one it builds text only. With a `limit` it serves an engine, within its settings."""

    def __init__(self, settings: Settings, encoder: Encoder | None = None, limit: ContextLimit | None = None) -> None:
        self.settings, self.encoder, self.limit, self.compressor = settings, encoder, limit, Compressor(settings)
        self._cache, self._assembler = RenderedDocumentCache(encoder), encoder and PromptAssembler(encoder)

    def build_spec(self, request: Mapping[str, Any], options: Options | None = None, question: str = "") -> PromptSpec:
        """`options` is the request's `ctx`, if already resolved. `question` overrides the last user message's text."""
        options = options or resolve_options(self.settings, request.get("ctx"))
        if not has_documents({**request, "ctx": None}, options.cites):
            raise InputError("documents", "there are none, at the top level or on a message")
        lists = parse_document_lists(request, self.settings, options) or [DocumentList(Attachment([]), None, [], [])]
        messages = strip_documents(read_messages(request.get("messages")))
        if self.limit:
            self._check_limits(self.limit, options, lists)
        scope = compute_digest(str(request.get("model")), str(request.get("cache_salt")))
        flags = not STRATEGIES[options.reuse].is_exact, scores_excerpts(options) and len(lists) == 1
        builder = PromptBuilder(self._cache, self.compressor.compress_documents, options, scope, *flags)
        spec = builder.build_spec(messages, lists, question)
        if not spec.documents:  # the scheduler has nothing to order
            spec = spec.fix_orders("as-sent", is_inline=True)
        if options.probe_regions and self.limit and isinstance(self.encoder, TokenEncoder):
            spec = regions.split_documents(spec, self.encoder)
        return restore_labels(spec) if options.cites else spec

    def tokenize_prompt(
        self, spec: PromptSpec, has_tools: bool = False, fallback: Order = "stable"
    ) -> RenderSteps[TokenizedPrompt]:
        """If the cache decides the placement, the prompt has the placement "last", and its alternative "first"."""
        if spec.alternative is None:
            return (yield from self._tokenize_spec(spec, has_tools, fallback))
        first = None
        with suppress(InputError):  # it can be too long where the other fits
            first = yield from self._tokenize_spec(replace(spec, alternative=None), has_tools, fallback)
        last = yield from self._tokenize_spec(spec.alternative, has_tools, fallback)
        if first is None or any(group.is_inline for group in (*first.spec.groups, *last.spec.groups)):
            return last
        alternative = AlternativePrompt(first.token_ids.tobytes(), first.metadata.prompt, first.metadata.probe)
        metadata = structs.replace(last.metadata, alternative=alternative)
        return replace(last, metadata=metadata, alternative_spec=first.spec)

    def _tokenize_spec(self, spec: PromptSpec, has_tools: bool, fallback: Order) -> RenderSteps[TokenizedPrompt]:
        assert self._assembler and self.encoder
        while True:
            if self.limit:  # before the template tokenizes them again
                inline_items = (item for group in spec.groups if group.is_inline for item in group.items)
                self.limit.check_length(sum(item.num_tokens for item in inline_items), is_lower_bound=True)
            output = yield spec.render_with_placeholders()
            template_ids = array("i", output.get("prompt_token_ids") or ())
            spans, missing = self._assembler.locate_placeholders(spec, template_ids)
            if not missing:
                break
            spec = spec.degrade_groups(missing, fallback)
        (token_ids, prompt), probe = assemble_prompt(spec, template_ids, spans, has_tools), None
        if self.limit:
            self.limit.check_length(len(token_ids))
        if option := get_required_features(spec.options).get("probe"):
            if len(spans) < len(spec.groups):
                problem = "does not work with media, beam search, options that return the prompt, or this chat template"
                raise InputError(f"ctx.{option}", problem)
            probe = self._locate_probe(spec, token_ids[len(token_ids) - prompt.segments[-1].length :])
        metadata = PromptMetadata(prompt, spec.options.reuse, probe=probe)
        if not STRATEGIES[metadata.reuse].is_exact:
            metadata.splice = SpliceSpec(spec.options.recompute_ratio, self.encoder.neutral_prefix)
        return TokenizedPrompt(spec, token_ids, metadata, output)

    def _check_limits(self, limit: ContextLimit, options: Options, lists: Sequence[DocumentList]) -> None:
        """Rejects, before any work, what this engine cannot serve."""
        features = get_required_features(options)
        for feature, option in features.items():
            if feature not in get_allowed_features(self.settings):
                raise InputError(f"ctx.{option}", f"requires an engine started with CTX_ENGINE_ALLOW={feature}")
        # The text between two lists takes a region too.
        if "probe" in features and (count := sum(len(row.ranked) + 1 for row in lists) - 1) > regions.MAX_DOCUMENTS:
            raise InputError("ctx.probe", f"{count:,} documents and turns exceed its limit of {regions.MAX_DOCUMENTS}")
        num_chars = sum(map(len, {row.documents[index].text for row in lists for index in row.ranked}))
        if options.keep != 1 and num_chars > (maximum := MAX_SCORED_RATIO * limit.max_model_len):
            raise InputError("ctx.keep", f"{num_chars:,} characters exceed the {maximum:,} that a request may compress")
        if options.keep == 1 and not options.budget:
            limit.check_length(num_chars // limit.max_chars_per_token, is_lower_bound=True)

    def _locate_probe(self, spec: PromptSpec, suffix_ids: Sequence[int]) -> ProbeSpec:
        assert self.encoder
        question, count_tokens = get_question(spec.messages).strip(), self.encoder.count_trailing_tokens
        num_rows = count_tokens(suffix_ids[-regions.MAX_ROWS :], question) if question else 1
        if (last_turn := get_user_turns(spec.messages)[-1]) <= spec.groups[-1].turn:
            return ProbeSpec(0, num_rows, regions.list_cuts(spec))
        last_turn_len = count_tokens(suffix_ids, f"{spec.suffixes[last_turn]}{spec.feedback}".strip() or question)
        return ProbeSpec(len(suffix_ids) - max(last_turn_len, num_rows), num_rows, regions.list_cuts(spec))


@lru_cache(4)
def get_text_pipeline(settings: Settings, tokenizer: TokenizerSource | None = None) -> Pipeline:
    """`tokenizer` counts the tokens of `ctx.budget`, which are otherwise estimated."""
    return Pipeline(settings, None if tokenizer is None else TokenEncoder(load_tokenizer(tokenizer)))

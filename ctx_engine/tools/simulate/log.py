"""Replays a log of requests through each level of reuse at several cache sizes, in one pass."""

import hashlib
import json
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import batched, chain, islice
from typing import Any, Literal, get_args

from cachetools import FIFOCache

from ctx_engine.api.packing import pack
from ctx_engine.api.pipeline import Pipeline, run_steps
from ctx_engine.prompt.segments import DocumentGroup, SegmentedPrompt, TokenSegment
from ctx_engine.prompt.tokenization import TokenEncoder, TokenIds, compute_digest
from ctx_engine.protocol import PromptMetadata
from ctx_engine.request.attachments import has_documents
from ctx_engine.request.errors import InputError
from ctx_engine.request.messages import Message, get_user_turns
from ctx_engine.request.settings import Settings
from ctx_engine.reuse.detection import Detection, DocumentDetector
from ctx_engine.reuse.passages import MIN_PASSAGE_TOKENS
from ctx_engine.tools.request_log import LoggedRequest, RequestLog
from ctx_engine.tools.simulate.pool import PLAIN_LAYOUT, CacheLayout
from ctx_engine.tools.simulate.replay import SimulatedEngine

Level = Literal["stock", "reordering", "detection"]

type PromptForm = tuple[TokenIds, PromptMetadata]

REFERENCE_TOKENS = 16
CACHE_FACTORS = 1, 0.25, 4
DEFAULT_CACHE_PROMPTS, BATCH_SIZE = 200, 64


@dataclass(frozen=True)
class LoggedPrompt:
    token_ids: TokenIds  # as stock vLLM gets them
    scope: bytes
    is_single_turn: bool
    explicit: dict[Level, PromptForm]  # of a request with `documents`


@dataclass
class LogSummary:
    cache_tokens: int
    computed_tokens: dict[int, dict[Level, int]]  # by cache size
    requests: int = 0
    prompt_tokens: int = 0
    repeated_tokens: int = 0


class LogTokenizer:
    def __init__(self, tokenizer: Any, settings: Settings) -> None:
        self._tokenizer, self.encoder, self._settings = tokenizer, TokenEncoder(tokenizer), settings
        self._pipeline = Pipeline(settings, self.encoder)

    def generate_prompts(self, log: RequestLog, limit: int | None) -> Iterator[LoggedPrompt]:
        for batch in batched(islice(self._generate_texts(log), limit), BATCH_SIZE):
            encoded = self.encoder.encode_prompts([text for text, _ in batch])
            for token_ids, (_, prompt) in zip(encoded, batch, strict=True):
                yield replace(prompt, token_ids=prompt.token_ids + token_ids)

    def _generate_texts(self, log: RequestLog) -> Iterator[tuple[str, LoggedPrompt]]:
        """Yields each prompt's text, and the prompt with the tokens that precede that text."""
        from jinja2 import TemplateError

        for request in log:
            try:
                yield self._render_request(request)
            except InputError as error:
                log.skip_line(request.line, f"invalid `{error.field.partition('[')[0].partition('.')[0]}`")
            except UnicodeEncodeError:
                log.skip_line(request.line, "an unpaired surrogate, which UTF-8 cannot encode")
            except (TemplateError, TypeError, LookupError, AttributeError):
                log.skip_line(request.line, "the chat template rejects it")

    def _render_request(self, request: LoggedRequest) -> tuple[str, LoggedPrompt]:
        body, explicit = request.body, dict[Level, PromptForm]()
        scope = hashlib.sha256(ascii(body.get("cache_salt")).encode()).digest()
        if isinstance(text := body.get("prompt"), list):
            return "", LoggedPrompt(array("i", text), scope, True, {})
        if text is not None:
            return text.encode().decode(), LoggedPrompt(array("i", self.encoder.bos_ids), scope, True, {})
        render = partial(self._apply_template, body)
        if has_documents(body):
            ctx = (body.get("ctx") or {}) | {"keep": 1, "probe": False, "probe_heads": False}
            for level, options in (
                ("reordering", {"reuse": "prefix"}),
                ("detection", {"reuse": "anywhere", "excerpts": 0}),
            ):
                steps = self._pipeline.tokenize_prompt(
                    self._pipeline.build_spec(body | {"ctx": ctx | options}), "tools" in body
                )
                prompt = run_steps(steps, lambda m: {"prompt_token_ids": self.encoder.encode_prompts([render(m)])[0]})
                explicit[level] = prompt.token_ids, prompt.metadata  # type: ignore[index]
            body = pack(
                body | {"ctx": ctx | {"order": "as-sent", "reuse": "prefix", "placement": "last"}}, self._settings
            ).request
        return render(body["messages"]), LoggedPrompt(
            array("i"), scope, len(get_user_turns(body["messages"])) < 2, explicit
        )

    def _apply_template(self, body: dict[str, Any], messages: list[Message]) -> str:
        options = {"add_generation_prompt": True} | body.get("chat_template_kwargs", {}) | {"tokenize": False}
        text = self._tokenizer.apply_chat_template([*map(_parse_arguments, messages)], body.get("tools"), **options)
        return text.encode().decode()


def _parse_arguments(message: Message) -> Message:
    """As vLLM does, since templates expect a tool call's arguments as an object."""
    with suppress(KeyError, ValueError, TypeError):
        functions = [
            call["function"] | {"arguments": json.loads(call["function"]["arguments"])}
            for call in message["tool_calls"]
        ]
        return message | {
            "tool_calls": [c | {"function": f} for c, f in zip(message["tool_calls"], functions, strict=True)]
        }
    return message


class LogSimulator:
    """Each level of reuse at each cache size. Requests run one at a time, and the first size's engine detects."""

    def __init__(
        self, encoder: TokenEncoder, settings: Settings, sizes: Sequence[int], block_size: int, layout: CacheLayout
    ) -> None:
        self._engines = {
            (size, level): SimulatedEngine(
                max(size // block_size, 1),
                block_size,
                settings.model_copy(update={"reuse": "anywhere" if level == "detection" else "prefix"}),
                layout,
            )
            for size in sizes
            for level in get_args(Level)
        }
        self._detector = DocumentDetector(encoder, self._engines[sizes[0], "detection"].pool.view)
        self._ratio, self._prefixes = settings.recompute_ratio, FIFOCache[int, None](65_536)
        self.summary = LogSummary(sizes[0], {size: dict.fromkeys(get_args(Level), 0) for size in sorted(sizes)})

    def run_prompt(self, prompt: LoggedPrompt) -> None:
        detection = self._detector.detect_documents(prompt.token_ids, prompt.scope, self._ratio)
        plain = prompt.token_ids, PromptMetadata(SegmentedPrompt([TokenSegment(len(prompt.token_ids))]))
        movable = self._gather_passages(prompt, detection) if detection and prompt.is_single_turn else None
        is_detected = self._ratio < 1 and not prompt.explicit
        for size, computed in self.summary.computed_tokens.items():
            run = partial(self._run_request, size, prompt)
            computed["stock"] += (num_stock := run("stock", plain))
            computed["detection"] += run("detection", plain, detection if is_detected else None)
            if prompt.explicit or prompt.is_single_turn:
                computed["reordering"] += run("reordering", movable or plain)
            else:
                computed["reordering"] += num_stock - _count_referenced_tokens(prompt.token_ids, detection, num_stock)
        self.summary.requests += 1
        self.summary.prompt_tokens += len(prompt.token_ids)
        self.summary.repeated_tokens += detection.num_tokens if detection else 0

    def _run_request(
        self, size: int, prompt: LoggedPrompt, level: Level, form: PromptForm, detection: Detection | None = None
    ) -> int:
        """Returns the tokens computed. `form` applies unless the request has `documents`."""
        engine, (token_ids, metadata) = self._engines[size, level], prompt.explicit.get(level) or form
        if len(token_ids) > size - 2 * engine.pool.view.block_size:  # no server with this cache would take it
            return len(token_ids)
        if detection:
            request = engine.create_detected_request(detection, token_ids, prompt.scope)
        else:
            request, token_ids = engine.create_request(
                metadata.prompt, token_ids, prompt.scope, metadata.alternative, metadata.splice
            )
        num_cached = engine.run_request(request, token_ids, prompt.scope).num_cached_tokens
        return max(len(token_ids if prompt.explicit else prompt.token_ids) - num_cached, 1)

    def _gather_passages(self, prompt: LoggedPrompt, detection: Detection) -> PromptForm | None:
        """Moves the passages of the last message that has any to that message's start, as a group of documents."""
        token_ids = prompt.token_ids
        start = max(position or 1 for position in detection.message_starts if position <= detection.spans[-1].start)
        is_new_prefix = (key := compute_digest(prompt.scope, token_ids[:start])) not in self._prefixes
        self._prefixes[key] = None
        documents, rest, position = dict[int, bytes](), array("i"), start
        for span in (span for span in detection.spans if start <= span.start < span.end and not is_new_prefix):
            # A passage that lacks only its last separators is the same document.
            is_whole = span.end - span.start > span.length - MIN_PASSAGE_TOKENS
            data = span.token_ids if is_whole else token_ids[span.start : span.end].tobytes()
            documents[compute_digest(data)], position, rest = data, span.end, rest + token_ids[position : span.start]
        if len(documents) < 2:
            return None
        group = DocumentGroup(list(documents), [len(data) // token_ids.itemsize for data in documents.values()])
        rest += token_ids[position:]
        moved = token_ids[:start] + array("i", b"".join(documents.values())) + rest
        return moved, PromptMetadata(SegmentedPrompt([TokenSegment(start), group, TokenSegment(len(rest))]))


def _count_referenced_tokens(token_ids: TokenIds, detection: Detection | None, num_uncached: int) -> int:
    """Counts what references would save: a chat's uncached passages that an earlier turn has too."""
    data, size, hit_len = token_ids.tobytes(), token_ids.itemsize, len(token_ids) - num_uncached
    spans = [span for span in detection.spans if span.start >= hit_len] if detection else []
    # A passage's last tokens may be markup that differs between turns.
    cores = ((span, data[size * span.start : size * (span.end - REFERENCE_TOKENS)]) for span in spans)
    return sum(len(core) // size for span, core in cores if data.find(core, 0, size * span.start) >= 0)


def simulate_log(
    prompts: Iterable[LoggedPrompt],
    encoder: TokenEncoder,
    settings: Settings,
    cache_tokens: int | None,
    block_size: int,
    factors: Sequence[float] = CACHE_FACTORS,
    advance: Callable[[int], None] = lambda count: None,
    layout: CacheLayout = PLAIN_LAYOUT,
) -> LogSummary:
    first = list(islice(prompts := iter(prompts), DEFAULT_CACHE_PROMPTS))
    size = cache_tokens or DEFAULT_CACHE_PROMPTS * sum(len(prompt.token_ids) for prompt in first) // max(len(first), 1)
    simulator = LogSimulator(encoder, settings, [round(size * factor) for factor in factors], block_size, layout)
    for prompt in chain(first, prompts):
        simulator.run_prompt(prompt)
        advance(1)
    return simulator.summary

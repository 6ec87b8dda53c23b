"""Renders and tokenizes each document once, and caches the result."""

import math
import threading
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, batched

from cachetools import LRUCache

from ctx_engine.prompt.excerpts import SentenceIndex, index_sentences
from ctx_engine.prompt.layout import LABEL_LENGTH, LONG_LABEL, create_label, render_document, render_reference
from ctx_engine.prompt.tokenization import Encoder, TokenIds, compute_digest, estimate_num_tokens
from ctx_engine.request.documents import DocumentList
from ctx_engine.request.errors import InputError, encode_utf8
from ctx_engine.request.options import Layout, Options

MAX_CACHED_CHARACTERS = 64_000_000  # each costs about seven bytes
ENTRY_OVERHEAD = 256  # the cost of an entry besides its text, in characters
BUDGET_BATCH_SIZE = 16  # under a `budget`, at most this many documents are tokenized and then dropped


@dataclass(frozen=True)
class RenderedDocument:
    """A pure function of one document's content and the layout."""

    text: str
    digest: int  # of `text`
    token_ids: TokenIds  # empty without a tokenizer
    body: str = ""  # empty in a reference
    title: str = ""
    content_digest: int = 0  # before compression
    label: str = ""
    original_length: int = 0  # of the text before compression, which the cache key holds

    @property
    def is_reference(self) -> bool:
        return not self.body

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids) or math.ceil(estimate_num_tokens(self.text))

    @property
    def cache_size(self) -> int:
        return max(len(self.text), self.original_length) + ENTRY_OVERHEAD

    @cached_property
    def sentence_index(self) -> SentenceIndex:
        return index_sentences(self.body, self.title)


class RenderedDocumentCache:
    """Thread-safe. Entries are kept per scope, or a fast reply would tell one tenant what another sent."""

    def __init__(self, encoder: Encoder | None) -> None:
        self._encoder, self._lock = encoder, threading.Lock()
        self.control_pattern = encoder.control_pattern if encoder else None
        self._entries = LRUCache[tuple[object, ...], RenderedDocument](MAX_CACHED_CHARACTERS, lambda d: d.cache_size)

    def render_documents(
        self, row: DocumentList, texts: Mapping[int, str], options: Options, scope: int, label_owners: dict[str, int]
    ) -> list[RenderedDocument]:
        """Renders the leading entries of `texts` that fit in the budget. It maps indices of `row` to their text.

        `label_owners` maps the labels of earlier turns to content digests, and gains those of this turn.
        """
        layout, budget = options.layout, options.budget

        def render_batch(indices: Iterable[int], label_length: int) -> dict[int, RenderedDocument]:
            def render_miss(index: int) -> RenderedDocument:
                document, body = row.documents[index], texts[index]
                label = create_label(content_digest := compute_digest(*document.get_content(layout)), label_length)
                text = render_document(document, body, label, layout, self.control_pattern)
                digest = compute_digest(encode_utf8(text, f"{row.attachment.field}[{index}]"))
                title = document.title or ""
                return RenderedDocument(
                    text, digest, array("i"), body, title, content_digest, label, len(document.text)
                )

            keys = {i: (scope, layout, label_length, texts[i], row.documents[i].get_content(layout)) for i in indices}
            return self._get_entries(keys, render_miss)

        rendered: dict[int, RenderedDocument] = {}
        for batch in batched(texts, BUDGET_BATCH_SIZE if budget else len(texts) or 1):
            rendered |= render_batch(batch, LABEL_LENGTH)
            if budget and (count := _count_within(budget, rendered.values())) < len(rendered):
                rendered = dict(list(rendered.items())[: count + 1])
                break
        if options.cites:
            # An earlier turn keeps its label, and with it its cached KV. Within a turn, the lowest digest does.
            collisions = [
                index
                for index, entry in sorted(rendered.items(), key=lambda item: item[1].content_digest)
                if label_owners.setdefault(entry.label, entry.content_digest) != entry.content_digest
            ]
            rendered |= render_batch(collisions, LONG_LABEL)
        return list(rendered.values())[: _count_within(budget, rendered.values()) if budget else None]

    def render_references(self, names: Sequence[str], layout: Layout, scope: int) -> list[RenderedDocument]:
        def render_miss(index: int) -> RenderedDocument:
            text = render_reference(names[index], layout, self.control_pattern)
            return RenderedDocument(text, compute_digest(text), array("i"))

        keys = {index: (scope, layout, name) for index, name in enumerate(names)}
        return list(self._get_entries(keys, render_miss).values())

    def _get_entries(
        self, keys: Mapping[int, tuple[object, ...]], render_miss: Callable[[int], RenderedDocument]
    ) -> dict[int, RenderedDocument]:
        """Looks up each key. The misses are rendered, and tokenized in one call."""
        with self._lock:
            results = {index: entry for index, key in keys.items() if (entry := self._entries.get(key))}
        if misses := {index: render_miss(index) for index in keys if index not in results}:
            if self._encoder:
                encoded = self._encoder.encode_texts([entry.text for entry in misses.values()])
                misses = {i: replace(misses[i], token_ids=ids) for i, ids in zip(misses, encoded, strict=True)}
            with self._lock:
                self._entries.update({keys[i]: e for i, e in misses.items() if e.cache_size <= MAX_CACHED_CHARACTERS})
        return {index: results.get(index) or misses[index] for index in keys}


def _count_within(budget: int, documents: Iterable[RenderedDocument]) -> int:
    totals = list(accumulate(document.num_tokens for document in documents))
    if totals and totals[0] > budget:
        raise InputError("ctx.budget", f"the best document alone takes {totals[0]:,} tokens; got budget={budget}")
    return bisect_right(totals, budget)

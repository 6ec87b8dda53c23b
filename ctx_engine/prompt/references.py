"""Replaces a document that an earlier turn holds with a short reference to it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ctx_engine.prompt.layout import NUM_OPENING_WORDS, get_opening_words
from ctx_engine.prompt.rendered_documents import RenderedDocument, RenderedDocumentCache
from ctx_engine.prompt.tokenization import compute_digest
from ctx_engine.request.options import Layout


def list_names(document: RenderedDocument) -> list[str]:
    """Returns the names by which a prompt without labels can refer to `document`, shortest first."""
    title = [" ".join(document.title.split())] if 0 < len(document.title.strip()) <= 80 else []
    return [*title, *(get_opening_words(document.body, factor * NUM_OPENING_WORDS) for factor in (1, 3))]


class ReferenceTable:
    """The documents that a prompt holds so far. A reference depends on no later turn."""

    def __init__(self, cache: RenderedDocumentCache, layout: Layout, scope: int) -> None:
        self._cache, self._layout, self._scope = cache, layout, scope
        self._held: dict[int, RenderedDocument] = {}  # by digest
        self._name_counts, self._uncounted = Counter[str](), list[RenderedDocument]()

    def add_group(self, documents: Sequence[RenderedDocument]) -> list[RenderedDocument]:
        """Returns each document or its reference, with digests that are distinct."""
        repeats = {rank: document for rank, document in enumerate(documents) if document.digest in self._held}
        names = [self._select_name(document) for document in repeats.values()]
        items = list(documents)
        for rank, reference in zip(
            repeats, self._cache.render_references(names, self._layout, self._scope), strict=True
        ):
            if len(reference.text) < len(items[rank].text):
                items[rank] = reference
        new = {document.digest: document for document in documents if document.digest not in self._held}
        self._held |= new
        self._uncounted += new.values()
        counts = Counter[int]()
        for rank, item in enumerate(items):
            if occurrence := counts[item.digest]:  # equal texts, of documents that the caller can tell apart
                items[rank] = replace(item, digest=compute_digest(str(item.digest), str(occurrence)))
            counts[item.digest] += 1
        return items

    def _select_name(self, document: RenderedDocument) -> str:
        if self._layout != "compact":
            return document.label
        while self._uncounted:
            self._name_counts.update(set(list_names(self._uncounted.pop())))
        names = list_names(document)
        return next((name for name in names if self._name_counts[name] == 1), names[-1])

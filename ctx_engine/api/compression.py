"""Compresses texts outside any request."""

from collections.abc import Iterable

from ctx_engine.api.pipeline import get_text_pipeline
from ctx_engine.prompt.compressed import Compressed
from ctx_engine.request.documents import Document
from ctx_engine.request.errors import InputError
from ctx_engine.request.options import Keep, Method
from ctx_engine.request.settings import Settings


def compress(
    texts: Iterable[str], keep: Keep = 0.7, *, question: str | None = None, settings: Settings | None = None
) -> list[Compressed]:
    """Keeps about `keep` of each text's tokens: the most informative, or those that bear on `question`."""
    settings, rows = settings or Settings(), [None] if isinstance(texts, str) else list(texts)
    if not all(isinstance(text, str) for text in rows):
        raise InputError("texts", "must be a list of strings; wrap a single text in [ ]")
    if not (keep == "auto" and question is None) and (isinstance(keep, str) or not 0 < keep <= 1):
        raise InputError("keep", 'must be above 0 and at most 1, or "auto" without a question')
    documents = [Document.model_construct(text=text) for text in rows]
    if (longest := max((len(document.text) for document in documents), default=0)) > settings.max_characters:
        raise InputError("text", f"{longest:,} characters exceed the limit of {settings.max_characters:,}")
    method: Method = settings.text_method if question is None else "question"
    compressor = get_text_pipeline(settings).compressor
    return compressor.compress_documents(documents, keep, method, question or "", scope=0, shared=False)

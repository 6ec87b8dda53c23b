"""Compression without a question, cached per text, and by question, cached per question and list of texts."""

import threading
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Any, cast

from cachetools import LRUCache

from ctx_engine.compression import priorities
from ctx_engine.compression.relevance import SentenceTable, build_tables, prune_by_question
from ctx_engine.prompt.compressed import Compressed
from ctx_engine.request.documents import Document
from ctx_engine.request.errors import InputError, encode_utf8, get_install_hint
from ctx_engine.request.options import Keep, Method
from ctx_engine.request.settings import Settings

if TYPE_CHECKING:
    from ctx_engine.compression.encoders import CrossEncoder, SalienceModel
    from ctx_engine.compression.language_model import LanguageModel

CACHE_SIZE = 32_000_000  # in characters, which take about four bytes each


class Compressor:
    """Thread-safe. Each scorer loads on first use."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._scorers = settings, dict[str, object]()
        self.cross_encoder_device = settings.scorer_device
        self._load_lock, self._lock = threading.Lock(), threading.Lock()
        self._cache = LRUCache[object, tuple[int, Any]](CACHE_SIZE, lambda entry: entry[0])

    @property
    def language_model(self) -> "LanguageModel":
        name, device = self._settings.scorer, self._settings.scorer_device
        return cast("LanguageModel", self._load_scorer("language_model", "LanguageModel", name, device))

    @property
    def salience_model(self) -> "SalienceModel":
        arguments = self._settings.salience_model, self._settings.scorer_device, priorities.load_weights()["head"]
        return cast("SalienceModel", self._load_scorer("encoders", "SalienceModel", *arguments))

    @property
    def cross_encoder(self) -> "CrossEncoder":
        name, device = self._settings.cross_encoder, self.cross_encoder_device
        return cast("CrossEncoder", self._load_scorer("encoders", "CrossEncoder", name, device))

    def compress_documents(
        self, documents: Sequence[Document], keep: Keep, method: Method, question: str, scope: int, shared: bool = True
    ) -> list[Compressed]:
        """Under the method `question`, documents may have a `shared` budget. Those that get none of it are empty."""
        for document in documents:
            encode_utf8(f"{document.title}{document.text}", "documents")
        if method != "question" or not documents:
            return self._get_cached(
                [(scope, keep, method, document.text) for document in documents],
                lambda missing: self._prune_texts([key[-1] for key in missing], keep, method),
                lambda key, result: len(key[-1]) + _estimate_size(result),
            )
        assert keep != "auto"
        keys = [(scope, document.title or "", document.text) for document in documents]

        def prune_documents(_: object) -> list[list[Compressed]]:
            tables: list[SentenceTable] = self._get_cached(
                keys,
                lambda missing: build_tables([key[1:] for key in missing], self.cross_encoder),
                lambda key, table: 3 * len(key[-1]) + 128 * len(table.units) + 256,
            )
            valid_question = question.encode(errors="replace").decode()
            return [prune_by_question(tables, valid_question, keep, self.cross_encoder, shared)]

        # A chat sends each earlier turn again, and its text must not change with the scorer's rounding.
        size = len(question) + sum(len(title) + len(text) for _, title, text in keys)
        return self._get_cached(
            [(keep, question, shared, *keys)], prune_documents, lambda _, row: size + sum(map(_estimate_size, row))
        )[0]

    def _get_cached[Key, Value](
        self, keys: Sequence[Key], compute: Callable[[list[Key]], list[Value]], get_size: Callable[[Key, Value], int]
    ) -> list[Value]:
        """Computes the missing entries in one call. The first result stays, since rounding depends on the batch."""
        with self._lock:
            results = {key: entry[1] for key in keys if (entry := self._cache.get(key))}
        if missing := [key for key in dict.fromkeys(keys) if key not in results]:
            for key, value in zip(missing, compute(missing), strict=True):
                with self._lock:
                    size = get_size(key, value)
                    results[key] = self._cache.setdefault(key, (size, value))[1] if size <= CACHE_SIZE else value
        return [results[key] for key in keys]

    def _prune_texts(self, texts: Sequence[str], keep: Keep, method: Method) -> list[Compressed]:
        from ctx_engine.compression.pruning import prune_text  # its patterns take 30 ms to compile

        model, results = self.language_model if method == "entropy" else self.salience_model, []
        for text, scores in zip(texts, model.score(texts), strict=True):
            words = priorities.find_words(text)
            odds = priorities.compute_odds(words, scores, priorities.load_weights()[method])
            results.append(prune_text(text, words, odds, scores.ends, keep))
        return results

    def _load_scorer(self, module: str, class_name: str, *arguments: object) -> object:
        if class_name not in self._scorers:
            with self._load_lock:
                try:
                    scorer = getattr(import_module(f"ctx_engine.compression.{module}"), class_name)
                except ModuleNotFoundError as error:
                    raise InputError("keep", f"requires {error.name}; {get_install_hint('compress')}") from None
                self._scorers[class_name] = self._scorers.get(class_name) or scorer(*arguments)
        return self._scorers[class_name]


def _estimate_size(result: Compressed) -> int:
    return len(result.text) + 48 * len(result.spans) + 64

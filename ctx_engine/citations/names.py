"""The names by which an answer cites documents: labels, the caller's ids, and sources."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain

import regex

from ctx_engine.prompt.spec import PromptSpec
from ctx_engine.request.documents import Content

type Reference = tuple[str, str | None]  # a name and a page

_NEXT_SOURCE = regex.compile(r"(?i)[;；]\s*+(?:sources? ?:)?|,\s*+sources? ?:")
_NAME_AND_PAGE = regex.compile(r"(?i)(.*?)[,;]?\s++(?:pages?\b|pp?\.)\s*+:?\s*+(.*)|(.*?),(?:pages?)\s*+:\s*+(.*)")
_COMMA, _RANGE = regex.compile(r"[,，、]"), regex.compile(r"(\d{1,2})[-–](\d{1,2})")
_PREFIX = regex.compile(r"(?i)^(?:\^|doc(?:ument)? |source |id: ?)")


class DocumentNames:
    def __init__(self, spec: PromptSpec, live: bool) -> None:
        """`live` means raw model output. The prompt has no caller ids, so a numeric id in it is invalid."""
        self._spec, self._live, documents = spec, live, spec.list_documents()
        self._references: dict[str, list[Reference]] = {}
        self.indices = [index for index, _ in documents]
        # A repeated document is the latest turn's. Under `compact`, the model sees no label.
        self.labels = {document.label: index for index, document in documents if spec.options.cites or not live}

    def get_name(self, index: int) -> str:
        """Returns the document's `id`. Without one it is its index, after that of its message, and no other's `id`."""
        if name := self._spec.documents[index].id:
            return name
        name = ":".join(str(number) for number in self._spec.locations[index] if number is not None)
        while name in self._ids:
            name = f"#{name}"
        return name

    def resolve_name(self, name: str) -> list[int]:
        """Returns the indices of the documents whose label, `id` or `source` is `name`."""
        return self.by_name.get(name) or self.by_name.get(_PREFIX.sub("", name.strip("\"' "))) or []

    def parse_references(self, body: str) -> list[Reference]:
        """Returns each reference in a marker's `body`. An id may contain a comma or a semicolon."""
        if body not in self._references:
            self._references[body] = list(self._iterate_references(body))
        return self._references[body]

    def _iterate_references(self, body: str) -> Iterator[Reference]:
        name, page = self._parse_entry(body)
        is_single = self.resolve_name(name) and not _NEXT_SOURCE.search(page or "")
        for names, page in map(self._parse_entry, [body] if is_single else _NEXT_SOURCE.split(body)):
            for name in [names] if self.resolve_name(names) else map(str.strip, _COMMA.split(names)):
                bounds = None if self.resolve_name(name) else _RANGE.fullmatch(name)
                numbers = range(int(bounds[1]), int(bounds[2]) + 1) if bounds else ()
                yield from [(str(number), page) for number in numbers] or [(name, page)]

    def _parse_entry(self, entry: str) -> Reference:
        entry = entry.strip()
        match = None if self.resolve_name(entry) else _NAME_AND_PAGE.fullmatch(entry)
        return (match[1] or match[3] or "", match[2] or match[4] or "") if match else (entry, None)

    @cached_property
    def _ids(self) -> set[str | None]:
        return {document.id for document in self._spec.documents}

    @cached_property
    def by_name(self) -> Mapping[str, list[int]]:
        # Turns may use one id for different documents, so later lists go first.
        by_source, by_id = self._index_documents(chain.from_iterable(reversed(self.lists.values())))
        by_label = {label: [index] for label, index in self.labels.items()}
        return by_source | by_id | by_label if self._live else by_source | by_label | by_id

    @cached_property
    def lists(self) -> dict[int | None, list[int]]:
        """By message index, the documents that the model reads, and their duplicates."""
        shown, lists = set(map(self._get_content, self.indices)), defaultdict[int | None, list[int]](list)
        for index, location in enumerate(self._spec.locations):
            lists[location.message_index] += [index] * (self._get_content(index) in shown)
        return dict(lists)

    def index_list(self, message_index: int | None) -> dict[str, list[int]]:
        """As `by_name`, for one list and without labels."""
        by_source, by_id = self._index_documents(self.lists.get(message_index, ()))
        return by_source | by_id

    def _index_documents(self, indices: Iterable[int]) -> tuple[dict[str, list[int]], dict[str, list[int]]]:
        by_source, by_id = dict[str, list[int]](), dict[str, list[int]]()
        for index in indices:
            if source := self._spec.documents[index].source:
                by_source.setdefault(source, []).append(index)
            if not (self._live and self.get_name(index).isdigit()):
                by_id.setdefault(self.get_name(index), []).append(index)
        return by_source, by_id

    def find_label(self, name: str) -> str | None:
        """Returns the label of the document that `name` stands for."""
        indices = self.resolve_name(name)
        return self._labels_by_content.get(self._get_content(indices[0])) if indices else None

    def _get_content(self, index: int) -> Content:
        return self._spec.documents[index].get_content(self._spec.options.layout)

    @cached_property
    def _labels_by_content(self) -> dict[Content, str]:
        return {self._get_content(index): label for label, index in self.labels.items()}

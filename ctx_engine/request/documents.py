"""Validates the `documents` fields."""

import datetime
import math
import numbers
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import Annotated, Any, ClassVar

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictStr,
    TypeAdapter,
    ValidationError,
)
from pydantic_core import to_json

from ctx_engine.request.attachments import Attachment, list_attachments
from ctx_engine.request.errors import InputError
from ctx_engine.request.options import Layout, Options
from ctx_engine.request.pages import Parts, Starts, find_form_feeds, list_starts
from ctx_engine.request.settings import Settings


def normalize_scalar(value: object) -> object:
    if isinstance(value, numbers.Real) and not isinstance(value, int):  # from a table's column that has gaps, or NumPy
        return None if not math.isfinite(value) else int(value) if float(value).is_integer() else float(value)  # type: ignore[call-overload]
    return str(value) if isinstance(value, datetime.date) else value


Label = Annotated[Annotated[str, Field(max_length=16_384)] | None, BeforeValidator(normalize_scalar)]
type Content = tuple[str, ...]
# Retrievers put these in metadata. They differ in every request, and would keep a document out of the cache.
RETRIEVAL_KEY = re.compile(
    r"(?:_*+(?:search|query|retrieval|rerank(?:er|ing)?|relevance(?!$)|similarity(?!$)|vector|hybrid|bm25|semantic|dense"
    r"|sparse|rrf|cosine))*+_*+(?:scores?|rank|distance|similarity|relevance|certainty)|query|retrieved_?at",
    re.I,
)


def _serialize_metadata(value: object) -> str:
    try:
        return to_json(value, fallback=str).decode()
    except ValueError:
        raise InputError("documents", "`metadata` is nested too deeply, or is not text") from None


class Document(BaseModel):
    """One passage. `id`, `rank`, `index` and `score` never reach the prompt, and `metadata` only in `provenance`."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    shares_id: ClassVar[bool] = False

    text: StrictStr
    id: Annotated[Label, Field(validation_alias=AliasChoices("id", "doc_id"))] = None  # the latter is Granite's
    title: Label = None
    source: Label = None
    page: Label = None
    date: Label = None
    pages: Parts = None  # without it, form feeds separate pages
    sections: Parts = None
    context: StrictStr | None = None
    rank: int | None = None  # lower is better; for a list that is not best first
    index: Annotated[int, Field(ge=0, lt=1 << 20)] | None = None  # what replies report in place of its list index
    score: float | None = None
    metadata: Annotated[dict[str, Any], Field(max_length=256)] | None = None
    hide_attributes: bool | None = None  # under `compact`, `source`, `page` and `date` stay out of the prompt

    @cached_property
    def page_starts(self) -> Starts:
        """Empty for a document of one page."""
        return list_starts(self.pages or find_form_feeds(self.text), len(self.text), self.page)

    @cached_property
    def section_starts(self) -> Starts:
        return list_starts(self.sections or (), len(self.text), None)

    def get_attributes(self, layout: Layout) -> dict[str, str]:
        """The facts that the prompt shows with its text."""
        if self.hide_attributes and layout == "compact":
            return {}
        attributes = {name: value for name in ("source", "page", "date") if (value := getattr(self, name))}
        if layout == "provenance" and self.metadata:
            for key, value in sorted(self.metadata.items()):
                name = re.sub(r"\W", "_", key)
                if value not in (None, "") and value == value and not RETRIEVAL_KEY.fullmatch(name):
                    text = value if isinstance(value, str) else _serialize_metadata(value)
                    while name in ("", "id") or attributes.get(name, text) != text:
                        name = f"meta_{name}"
                    attributes[name] = text
        return attributes

    def get_content(self, layout: Layout) -> Content:
        """All that the model reads, text first, and so the document's identity."""
        fields = self.text, self.title or "", self.context or "", self.source or "", self.page or "", self.date or ""
        if layout == "provenance" and (self.metadata or self.pages):
            num_own, pages = sum(map(bool, fields[3:])), [repr(self.page_starts)] if self.pages else []
            return (*fields, *chain(*list(self.get_attributes(layout).items())[num_own:]), *pages)
        return (*fields[:3], "", "", "") if self.hide_attributes and layout == "compact" else fields


_DOCUMENTS = TypeAdapter(Annotated[list[Document], Field(fail_fast=True)])


@dataclass(frozen=True)
class DocumentList:
    attachment: Attachment
    turn: int | None  # the index of its message; None for the top-level list
    documents: list[Document]
    ranked: list[int]  # the indices of the distinct documents, best first

    def get_reported_index(self, index: int) -> int:
        """Returns the number by which a reply names `documents[index]`."""
        return self.attachment.first_index + index if (own := self.documents[index].index) is None else own


def sort_by_rank(documents: Sequence[Document]) -> list[int]:
    """Returns all indices, best first."""
    return sorted(range(len(documents)), key=lambda index: documents[index].rank or 0)


def parse_document_lists(request: Mapping[str, Any], settings: Settings, options: Options) -> list[DocumentList]:
    """Validates every list, in the order of `list_attachments`. The limits apply to all lists together."""
    lists, num_documents, contents = [], 0, set[Content]()
    for turn, attachment in list_attachments(request):
        if not isinstance(raw := attachment.documents, list | tuple):
            raise InputError(attachment.field, "must be a list of strings or objects")
        if (num_documents := num_documents + len(raw)) > settings.max_documents:
            raise InputError(
                attachment.field, f"{num_documents:,} documents exceed the limit of {settings.max_documents:,}"
            )
        documents = _parse_documents(raw, attachment.field)
        if options.conflicts:  # that rule refers to dates and sources
            documents = [d.model_copy(update={"hide_attributes": None}) if d.hide_attributes else d for d in documents]
        index_by_content = _deduplicate_documents(documents, options.layout, attachment.field)
        lists.append(DocumentList(attachment, turn, documents, list(index_by_content.values())))
        contents.update(index_by_content)
    if (size := sum(map(len, chain.from_iterable(contents)))) > settings.max_characters:
        raise InputError("documents", f"{size:,} characters exceed the limit of {settings.max_characters:,}")
    return lists


def find_sequences(documents: Sequence[Document], indices: Sequence[int]) -> list[bool]:
    """Returns whether each of `indices` continues the previous one's sequence, or [] if none does.

    Adjacent documents with one `source` and no `score` or `rank` are a sequence, such as the steps of a recipe.
    """
    sources = [d.source if d.score is None and d.rank is None else None for d in documents]
    follows = [bool(sources[a]) and len(set(sources[a : b + 1])) == 1 for a, b in pairwise(indices)]
    return [False, *follows] if any(follows) else []


def _parse_documents(raw: Sequence[object], field: str) -> list[Document]:
    try:
        return _DOCUMENTS.validate_python([{"text": item} if isinstance(item, str) else item for item in raw])
    except ValidationError as error:
        cause = InputError.from_pydantic(field, error)
        hint = "; put your own fields in `metadata`" if cause.problem == "unknown field" else ""
        raise InputError(cause.field, cause.problem + hint) from None


def _validate_offsets(document: Document, field: str) -> None:
    for name, attribute in (("pages", "page_starts"), ("sections", "section_starts")):
        try:
            getattr(document, attribute)
        except ValueError as error:
            raise InputError(f"{field}.{name}", str(error)) from None


def _deduplicate_documents(documents: Sequence[Document], layout: Layout, field: str) -> dict[Content, int]:
    """Checks the documents as a set, and returns each one's index, best first and without duplicates."""
    if 0 < sum(document.rank is not None for document in documents) < len(documents):
        raise InputError(field, "give `rank` on every document or on none")
    if 0 < len({document.index for document in documents} - {None}) < len(documents):
        raise InputError(field, "give a different `index` on every document, or none")
    index_by_content: dict[Content, int] = {}
    text_by_id: dict[str, str] = {}
    for index in sort_by_rank(documents):
        document = documents[index]
        if document.pages or document.sections:
            _validate_offsets(document, f"{field}[{index}]")
        content, document_id = document.get_content(layout), document.id
        first = documents[index_by_content.setdefault(content, index)]
        # Metadata tells documents apart, also in a layout that does not show it.
        if first is not document and (identity := document.get_content("provenance")) != first.get_content(
            "provenance"
        ):
            index_by_content.setdefault((*identity, ""), index)
        if not (text := content[0]) or text.isspace():
            raise InputError(f"{field}[{index}].text", "is empty")
        if document_id and text_by_id.setdefault(document_id, text) != text and not document.shares_id:
            raise InputError(f"{field}[{index}].id", "another document has this id and a different text")
    return index_by_content

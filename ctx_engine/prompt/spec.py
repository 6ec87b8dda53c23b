"""A request that is laid out, except for the order of its documents."""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

from ctx_engine.prompt.compressed import Compressed
from ctx_engine.prompt.layout import prepend_texts
from ctx_engine.prompt.ordering import get_fixed_order
from ctx_engine.prompt.rendered_documents import RenderedDocument
from ctx_engine.prompt.segments import Orders
from ctx_engine.request.attachments import DOCUMENT_ROLES
from ctx_engine.request.documents import Document
from ctx_engine.request.messages import Message, get_text_parts, get_user_turns
from ctx_engine.request.options import Options, Order

HEADING = "Documents:\n"  # opens a group whose first token would otherwise merge with the chat template's text
_BEFORE_SPACE = re.compile(r'(<doc "\d+">\n)\n(?!\S)')


def get_placeholders(group_index: int) -> tuple[str, str]:
    """Returns the texts that stand for a group while the chat template runs.

    The first ends as documents do, so finding its tokens proves that they tokenize in context as they do alone. The
    second is used before white space or a message's end, where final line breaks would be merged or trimmed. A
    template that encodes a message as JSON changes both.
    """
    return f'<doc "{group_index}">\n\n', f'<doc "{group_index}">\n0'


class Location(NamedTuple):
    """Where the caller sent a document."""

    message_index: int | None  # None for the top-level list
    document_index: int

    def get_fields(self) -> dict[str, int]:
        return {name: value for name, value in self._asdict().items() if value is not None}


class Subregion(NamedTuple):
    """A part of a document that a probe measures separately."""

    start: int  # in characters of the caller's text
    end: int
    label: str | None  # of its page or section
    token_offset: int  # in the rendered document


@dataclass(frozen=True)
class GroupSpec:
    """The documents of one list that the model reads. All lists are by rank."""

    message_index: int | None  # as in `Location`
    turn: int  # the index in `PromptSpec.messages` of the message in which it stands
    part_index: int
    indices: list[int]  # into `PromptSpec.documents`
    documents: list[RenderedDocument]
    dropped: list[int]  # by the budget, or by compression
    follows: list[bool]  # as in `DocumentGroup`
    fixed_order: list[int] | None = None  # None if the cache decides
    items: list[RenderedDocument] = field(default_factory=list)  # each document, or the reference that replaces it
    opening: str = ""
    closing: str = ""
    is_inline: bool = False  # rendered as text by the chat template, in place of a placeholder

    def compute_order(self, order: Order) -> list[int]:
        if order == "as-sent":
            return sorted(range(len(self.indices)), key=self.indices.__getitem__)
        digests, lengths = [d.digest for d in self.documents], [len(d.text) for d in self.documents]
        return get_fixed_order(order, digests, lengths, self.follows)

    @property
    def submitted_order(self) -> list[int]:
        return self.fixed_order or list(range(len(self.indices)))


@dataclass(frozen=True)
class PromptSpec:
    options: Options
    messages: list[Message]
    documents: list[Document]  # all of the caller's, list after list
    locations: list[Location]  # of `documents`
    compressed_by_index: dict[int, Compressed]
    groups: list[GroupSpec]  # in prompt order
    suffixes: dict[int, str]  # by turn: the text between its documents, if any, and the caller's text
    excerpts: str = ""  # those in the last turn's suffix
    placement: str = ""  # of the top-level documents, in a chat: "first" or "last"
    alternative: "PromptSpec | None" = None  # with the placement "last", if the cache decides
    prefixes: dict[int, str] = field(default_factory=dict)  # by turn: the text before its documents
    feedback: str = ""  # on the previous attempt
    attempt: int = 1
    subregions: dict[int, list[Subregion]] = field(default_factory=dict)  # by index into `documents`

    @property
    def has_media(self) -> bool:
        return any(None in get_text_parts(message) for message in self.messages)

    @property
    def is_movable(self) -> bool:
        """Whether the cache decides an order."""
        return any(group.fixed_order is None for group in self.groups)

    @property
    def has_history_prefix(self) -> bool:
        return self.groups[0].turn > get_user_turns(self.messages)[0]

    def list_documents(self) -> list[tuple[int, RenderedDocument]]:
        """Returns the documents that the model reads with their indices, those of the current turn last."""
        groups = sorted(self.groups, key=lambda group: group.message_index is None)
        return [pair for group in groups for pair in zip(group.indices, group.documents, strict=True)]

    def get_subregions(self, group: GroupSpec, rank: int) -> Sequence[Subregion]:
        return () if group.items[rank].is_reference else self.subregions.get(group.indices[rank], ())

    def get_orders(self, fallback: Order = "stable") -> Orders:
        """Returns the orders without a scheduler. Only a group that other conversations can share gains by moving."""
        is_shared = not self.has_history_prefix
        return [
            group.fixed_order or group.compute_order(fallback if is_shared and not index else "as-sent")
            for index, group in enumerate(self.groups)
        ]

    def fix_orders(self, fallback: Order, is_inline: bool = False) -> Self:
        pairs = zip(self.groups, self.get_orders(fallback), strict=True)
        groups = [replace(group, fixed_order=order, is_inline=is_inline or group.is_inline) for group, order in pairs]
        return replace(self, groups=groups, alternative=None)

    def degrade_groups(self, group_indices: Collection[int], fallback: Order) -> Self:
        """Gives groups whose placeholder was not found a heading, or if they have one, renders them as text."""
        groups, orders = list(self.groups), self.get_orders(fallback)
        for index in group_indices:
            if opening := groups[index].opening:
                opening = opening.removesuffix(HEADING)
                groups[index] = replace(groups[index], opening=opening, fixed_order=orders[index], is_inline=True)
            else:
                groups[index] = replace(groups[index], opening=HEADING)
        return replace(self, groups=groups)

    def get_reply_fields(self, orders: Orders) -> dict[str, Any]:
        """Returns the part of a reply's `ctx` that needs no engine."""
        reports_dropped = self.options.budget or self.options.by_question
        rows = defaultdict[int | None, dict[str, list[int]]](dict, {None: {"order": []}})
        for group, order in zip(self.groups, orders, strict=True):
            columns = {"order": [group.indices[rank] for rank in order]}
            if references := [group.indices[rank] for rank in order if group.items[rank].is_reference]:
                columns["references"] = references
            if reports_dropped:
                columns["dropped"] = group.dropped
            for name, indices in columns.items():
                row = rows[group.message_index].setdefault(name, [])
                row += [self.locations[index].document_index for index in indices]
        fields: dict[str, Any] = rows.pop(None)
        if rows:
            fields["messages"] = [{"message_index": index} | row for index, row in rows.items()]
        if self.placement:
            fields["placement"] = self.placement
        if compressed := self.compressed_by_index:
            num_kept = sum(compressed[index].tokens for group in self.groups for index in group.indices)
            fields["kept"] = round(num_kept / max(sum(text.original_tokens for text in compressed.values()), 1), 4)
        if self.options.spans:
            fields["spans"] = [
                self.locations[index].get_fields() | {"spans": self._list_spans(index)}
                for group in self.groups
                for index in sorted(group.indices)
            ]
        return fields

    def _list_spans(self, index: int) -> list[list[int]]:
        compressed = self.compressed_by_index.get(index)
        return [[*span] for span in compressed.spans] if compressed else [[0, len(self.documents[index].text)]]

    def render(self, orders: Orders) -> list[Message]:
        """Returns ordinary chat messages, with the documents as text."""
        return self._insert([_join_items(group, order) for group, order in zip(self.groups, orders, strict=True)])

    def render_with_placeholders(self) -> list[Message]:
        bodies = [
            _join_items(group, group.submitted_order) if group.is_inline else get_placeholders(index)[0]
            for index, group in enumerate(self.groups)
        ]
        return self._insert(bodies, has_placeholders=True)

    def _insert(self, bodies: Sequence[str], has_placeholders: bool = False) -> list[Message]:
        texts = defaultdict[tuple[int, int], str](str, {(turn, 0): text for turn, text in self.prefixes.items()})
        for group, body in zip(self.groups, bodies, strict=True):
            texts[group.turn, group.part_index] += group.opening + body + group.closing
        last_parts = {group.turn: group.part_index for group in self.groups}
        last_turn = max(index for index, message in enumerate(self.messages) if message.get("role") in DOCUMENT_ROLES)
        for turn, suffix in [*self.suffixes.items(), (last_turn, self.feedback)]:
            texts[turn, last_parts.get(turn, 0)] += suffix
        for turn, part_index in {(g.turn, g.part_index) for g in self.groups if has_placeholders and not g.is_inline}:
            following = ([*get_text_parts(self.messages[turn]), None][part_index] or " ")[0]
            texts[turn, part_index] = _BEFORE_SPACE.sub(r"\g<1>0", texts[turn, part_index] + following)[:-1]
        return prepend_texts(self.messages, texts)


def _join_items(group: GroupSpec, order: Sequence[int]) -> str:
    return "".join(group.items[rank].text for rank in order)

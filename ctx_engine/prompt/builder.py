"""Lays out a conversation's validated documents: what each turn holds, and the text around it.

A turn's text depends only on that turn and earlier ones, so a chat only appends to its previous prompt.
"""

import sys
from bisect import bisect_right
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from ctx_engine.prompt import instructions
from ctx_engine.prompt.compressed import Compressed
from ctx_engine.prompt.escaping import escape
from ctx_engine.prompt.excerpts import TAG_SHARE, select_excerpts
from ctx_engine.prompt.layout import get_opening_words, render_excerpts
from ctx_engine.prompt.ordering import sort_sequences
from ctx_engine.prompt.references import ReferenceTable
from ctx_engine.prompt.rendered_documents import RenderedDocument, RenderedDocumentCache
from ctx_engine.prompt.spec import GroupSpec, Location, PromptSpec
from ctx_engine.prompt.tokenization import estimate_num_tokens
from ctx_engine.request.documents import Document, DocumentList, find_sequences
from ctx_engine.request.messages import Message, get_message_text, get_system_text, get_user_turns, split_system
from ctx_engine.request.options import Keep, Method, Options
from ctx_engine.request.positions import names_position

type Compress = Callable[[Sequence[Document], Keep, Method, str, int], list[Compressed]]  # with the question and scope


@dataclass
class PromptBuilder:
    """Builds the spec of one request."""

    cache: RenderedDocumentCache
    compress: Compress
    options: Options
    scope: int  # separates tenants' cache entries
    is_order_free: bool  # whether any order hits the cache, so that documents stay as sent
    scores_excerpts: bool  # whether the cross-encoder chooses the last turn's excerpts

    def build_spec(self, messages: list[Message], lists: Sequence[DocumentList], question: str = "") -> PromptSpec:
        """`lists` are in the order of `list_attachments`. `question` overrides the last user message's text."""
        moved_text, num_messages = "", len(messages)
        if self.options.system_split:
            messages, moved_text = split_system(messages, self.options.system_split)
        self._turns, self._moved_text = get_user_turns(messages), moved_text
        self._questions = {turn: get_message_text(messages[turn]) for turn in self._turns}
        self._questions[self._turns[-1]] = question.strip() or self._questions[self._turns[-1]]
        self._positional_turns = [turn for turn, text in self._questions.items() if names_position(text)]
        documents = [document for row in lists for document in row.documents]
        locations = [
            Location(row.attachment.message_index, row.get_reported_index(index))
            for row in lists
            for index in range(len(row.documents))
        ]
        self._spec = PromptSpec(self.options, messages, documents, locations, {}, [], {})
        self._label_owners: dict[str, int] = {}
        turns = [self._turns[-1] if row.turn is None else row.turn + len(messages) - num_messages for row in lists]
        offsets = list(accumulate((len(row.documents) for row in lists), initial=0))
        # Labels go to earlier turns first. Top-level documents that may stand in the last turn count as the latest.
        is_leading = len(self._turns) == 1 or self.options.placement == "first"
        indices = sorted(range(len(lists)), key=lambda index: not (is_leading and lists[index].turn is None))
        selected = {index: self._select_documents(lists[index], turns[index], offsets[index]) for index in indices}
        groups = [selected[index] for index in range(len(lists))]
        if groups[-1].message_index is not None or len(self._turns) == 1:
            return self._lay_out_groups(groups)
        placement = self.options.placement
        if placement == "last":
            return replace(self._lay_out_groups(groups), placement="last")
        spec = replace(
            self._lay_out_groups([*groups[:-1], replace(groups[-1], turn=self._turns[0])]), placement="first"
        )
        if placement == "first" or self.scores_excerpts:
            return spec
        return replace(spec, alternative=replace(self._lay_out_groups(groups), placement="last"))

    def _get_user_turn(self, turn: int) -> int:
        """Returns the user turn that the message at `turn` is, or answers."""
        return self._turns[max(bisect_right(self._turns, turn) - 1, 0)]

    def _select_documents(self, row: DocumentList, turn: int, offset: int) -> GroupSpec:
        """Compresses and renders a list, and applies the budget to it. A repeated document counts in full."""
        spec, options, attachment = self._spec, self.options, row.attachment
        compressed: dict[int, Compressed] = {}
        if options.keep != 1 and options.compress and row.documents:
            documents, question = [row.documents[i] for i in row.ranked], self._questions[self._get_user_turn(turn)]
            results = self.compress(documents, options.keep, options.compress, question, self.scope)
            compressed = dict(zip(row.ranked, results, strict=True))
            spec.compressed_by_index.update({offset + index: text for index, text in compressed.items()})
        texts = {index: text for index in row.ranked if (text := (compressed.get(index) or row.documents[index]).text)}
        rendered = self.cache.render_documents(row, texts, options, self.scope, self._label_owners)
        indices = list(texts)[: len(rendered)]
        return GroupSpec(
            attachment.message_index,
            turn,
            attachment.part_index,
            [offset + index for index in indices],
            rendered,
            dropped=[offset + index for index in sorted({*row.ranked} - {*indices}, key=row.get_reported_index)],
            follows=find_sequences(row.documents, indices),
        )

    def _lay_out_groups(self, groups: list[GroupSpec]) -> PromptSpec:
        options, table = self.options, ReferenceTable(self.cache, self.options.layout, self.scope)
        groups = sorted(groups, key=lambda group: (group.turn, group.message_index is not None))
        is_tagged = options.cites or options.framing or options.untrusted
        laid_out: list[GroupSpec] = []
        for group, next_turn in zip(groups, [*(group.turn for group in groups[1:]), sys.maxsize], strict=True):
            # A question refers to its own turn's documents, or without any, to the latest before it.
            start = self._get_user_turn(group.turn)
            end = sys.maxsize if group.message_index is None else max(next_turn, start + 1)
            opening = "" if laid_out else instructions.render_opening(options)
            laid_out.append(
                replace(
                    group,
                    fixed_order=self._select_order(group, any(start <= t < end for t in self._positional_turns)),
                    items=table.add_group(group.documents),
                    opening=opening + "<documents>\n" * is_tagged,
                    closing="</documents>\n\n" * is_tagged + self._render_contents(group),
                )
            )
        # Every turn from the first group on has the rules, so that none vanishes when it becomes history.
        turns = sorted({*(group.turn for group in groups), *(turn for turn in self._turns if turn >= groups[0].turn)})
        excerpts = {turn: self._render_lexical_excerpts(turn, groups) for turn in turns}
        if self.scores_excerpts and groups[0].documents:
            excerpts[turns[-1]] += self._render_scored_excerpts(groups[0].documents)
        closing = instructions.render_closing(options, get_system_text(self._spec.messages))
        suffixes = {turn: text + closing for turn, text in excerpts.items()}
        suffixes[self._turns[-1]] = suffixes.get(self._turns[-1], "") + self._moved_text
        return replace(self._spec, groups=laid_out, suffixes=suffixes, excerpts=excerpts[turns[-1]])

    def _select_order(self, group: GroupSpec, is_positional: bool) -> list[int] | None:
        if self.options.order != "cache" or is_positional or self.is_order_free:
            return group.compute_order("as-sent" if self.options.order == "cache" else self.options.order)
        if not self.options.by_question:
            return None
        # No other request will share these documents, so the best stands last.
        scores = [self._spec.compressed_by_index[index].score for index in group.indices]
        return sort_sequences(group.follows, len(scores), lambda ranks: (max(scores[rank] for rank in ranks),))

    def _render_contents(self, group: GroupSpec) -> str:
        """Renders the ranking, the index and the ids to cite, if the request has them."""
        documents, control = [self._spec.documents[index] for index in group.indices], self.cache.control_pattern
        ranking = index = ids = None
        if self.options.layout == "provenance" and documents:
            ranking = instructions.render_ranking([document.label for document in group.documents])
        if self.options.index:
            lines = "\n".join(map(instructions.render_index_line, map(self._get_name, group.documents), documents))
            index = f"<index>\nid | date | title | source\n{escape(lines, control)}\n</index>"
        if documents and documents[0].shares_id:
            names = [*map(self._get_name, group.documents)]
            ids = escape(instructions.render_source_ids(names, documents, self.options.cites), control)
        return instructions.join_paragraphs(ranking, index, ids)

    def _get_name(self, document: RenderedDocument) -> str:
        return document.label if self.options.cites else get_opening_words(document.body)

    def _render_excerpts(self, excerpts: list[tuple[RenderedDocument, str]]) -> str:
        rows = [(document.label if self.options.cites else document.title[:80], text) for document, text in excerpts]
        return render_excerpts(rows, self.cache.control_pattern)

    def _render_lexical_excerpts(self, turn: int, groups: list[GroupSpec]) -> str:
        """Selects from the top-level documents, and from those of the latest turn up to `turn` that has any."""
        if self.scores_excerpts or not (self.options.excerpts and self._spec.documents):
            return ""
        groups = [group for group in groups if group.turn <= turn]
        documents = [d for g in groups if g.turn == groups[-1].turn or g.message_index is None for d in g.documents]
        question = self._questions[self._get_user_turn(turn)]
        chosen = select_excerpts(question, [d.sentence_index for d in documents], self.options.excerpts)
        return self._render_excerpts([(documents[rank], text) for rank, text in chosen])

    def _render_scored_excerpts(self, documents: list[RenderedDocument]) -> str:
        """Returns the cross-encoder's excerpts for the last question."""
        question = self._questions[self._turns[-1]]
        num_tokens, question_len = sum(d.num_tokens for d in documents), estimate_num_tokens(question)
        budget, lead = (self.options.excerpts or 0) * (1 - TAG_SHARE), ""
        if question_len <= budget / 2:  # a short question also precedes the excerpts, so that they attend to it
            lead = instructions.join_paragraphs(escape(question.strip(), self.cache.control_pattern))
        bodies = [Document.model_construct(text=d.body, title=d.title) for d in documents]
        chosen = self.compress(
            bodies, (budget - question_len * bool(lead)) / num_tokens, "question", question, self.scope
        )
        pairs = sorted(zip(documents, chosen, strict=True), key=lambda pair: pair[1].score)
        excerpts = self._render_excerpts([(document, kept.text) for document, kept in pairs if kept.text])
        return lead + excerpts

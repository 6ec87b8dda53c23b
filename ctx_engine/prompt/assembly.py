"""Joins the chat template's tokens and the documents' cached tokens into a segmented prompt."""

import functools
from array import array

from ctx_engine.prompt.segments import DocumentGroup, SegmentedPrompt, TokenSegment
from ctx_engine.prompt.spec import PromptSpec, get_placeholders
from ctx_engine.prompt.tokenization import Encoder, TokenIds, find_unique
from ctx_engine.request.messages import get_user_turns

type Spans = dict[int, tuple[int, int]]  # by group index, the start and end of its placeholder


class PromptAssembler:
    def __init__(self, encoder: Encoder) -> None:
        self._encode_placeholders = functools.cache(lambda index: encoder.encode_texts(get_placeholders(index)))
        once, twice = encoder.encode_texts([get_placeholders(0)[0] * count for count in (1, 2)])
        self._is_concatenable = twice == 2 * once

    def locate_placeholders(self, spec: PromptSpec, template_ids: TokenIds) -> tuple[Spans, list[int]]:
        """Returns the placeholders that occur once and in order, and the indices of the groups whose do not."""
        spans, missing, data = dict[int, tuple[int, int]](), [], template_ids.tobytes()
        end = 1  # probes and splicing require a token before the first document
        for index in (index for index, group in enumerate(spec.groups) if not group.is_inline):
            for placeholder_ids in self._encode_placeholders(index) if self._is_concatenable else ():
                if (start := find_unique(data, placeholder_ids)) is not None and start >= end:
                    spans[index] = start, (end := start + len(placeholder_ids))
                    break
            else:
                missing.append(index)
        return spans, missing


def assemble_prompt(
    spec: PromptSpec, template_ids: TokenIds, spans: Spans, has_tools: bool
) -> tuple[TokenIds, SegmentedPrompt]:
    """`template_ids` are the tokens of `spec.render_with_placeholders()`."""
    token_ids, position = array("i"), 0
    segments: list[TokenSegment | DocumentGroup] = []
    for index, (start, end) in spans.items():
        group = spec.groups[index]
        items = [group.items[rank] for rank in group.submitted_order]
        token_ids += template_ids[position:start]
        for item in items:
            token_ids += item.token_ids
        is_fixed, is_transient = group.fixed_order is not None, group.message_index is None and spec.placement == "last"
        digests, lengths = [item.digest for item in items], [len(item.token_ids) for item in items]
        segments += [
            TokenSegment(start - position),
            DocumentGroup(digests, lengths, is_fixed, [] if is_fixed else group.follows, is_transient),
        ]
        position = end
    is_conversation = (
        has_tools
        or get_user_turns(spec.messages)[0] < len(spec.messages) - 1
        or any(group.message_index is not None for group in spec.groups)
    )
    prompt = SegmentedPrompt(
        [*segments, TokenSegment(len(template_ids) - position)], is_conversation, spec.has_history_prefix
    )
    return token_ids + template_ids[position:], prompt

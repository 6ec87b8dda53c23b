"""Lets the real prompt builder run without a tokenizer or any text, on a workload's recorded lengths.

Four bytes are one token. Each text is replaced by filler of its recorded length, and our own text counts as it is.
"""

import re
from array import array
from collections.abc import Sequence

from ctx_engine.prompt.tokenization import NEUTRAL_PREFIX_LEN, TokenIds, compute_digest, estimate_num_tokens
from ctx_engine.request.errors import InputError
from ctx_engine.request.messages import Message, get_message_text
from ctx_engine.tools.workload import QUESTION_PREFIX, Passage, Query, Workload

SYSTEM_TOKENS = 64
_PARAGRAPH_END = re.compile(r"(?<=\n)(?!\n)")


class CountingEncoder:
    control_pattern: re.Pattern[str] | None = None

    def __init__(self) -> None:
        self.neutral_prefix = [0] * NEUTRAL_PREFIX_LEN

    def encode_texts(self, texts: Sequence[str]) -> list[TokenIds]:
        """Each line is padded to whole tokens, so that texts can be joined at line breaks."""
        lines = [[line.encode() for line in _PARAGRAPH_END.split(text)] for text in texts]
        return [array("i", b"".join([line + bytes(-len(line) % 4) for line in row])) for row in lines]

    def count_trailing_tokens(self, token_ids: Sequence[int], text: str) -> int:
        return len(self.encode_texts([text])[0])

    def apply_template(self, messages: list[Message]) -> TokenIds:
        """The recorded lengths include the template's tokens and the question's prefix."""
        texts = (get_message_text(message).replace(QUESTION_PREFIX, "") for message in messages[1:])
        return sum(self.encode_texts([*texts]), array("i", [0]) * SYSTEM_TOKENS)


def _create_filler(name: str, num_tokens: int, suffix_len: int = 0) -> str:
    """Starts with a digest of `name`, and has words of a typical length, since references quote them."""
    return (f"{compute_digest(name) >> 23:010x}" + " word" * num_tokens)[: max(4 * num_tokens - suffix_len, 0)]


def build_counted_workload(workload: Workload) -> Workload:
    def count_tokens(recorded: int | None, text: str) -> int:
        return round(estimate_num_tokens(text)) if recorded is None else recorded

    corpus, queries = {}, []
    for name, passage in workload.corpus.items():  # the recorded length includes the two final line breaks
        num_tokens = passage.tokens or count_tokens(None, f"{passage.title}\n{passage.text}\n\n") * bool(passage.text)
        corpus[name] = Passage(id=name, text=_create_filler(name, num_tokens and max(num_tokens, 3), 2))
    for index, query in enumerate(workload.queries):
        if not all(corpus[name].text for name in query.documents):
            raise InputError(f"request {query.id!r}", "requires `tokens` or `text` on each of its documents")
        question = _create_filler(f"q{index}", count_tokens(query.question_tokens, query.question))
        answer = _create_filler(f"a{index}", count_tokens(query.output_tokens, "".join(query.answers[:1])))
        queries.append(
            Query(id=query.id, documents=query.documents, session=query.session, question=question, answers=(answer,))
        )
    return Workload(workload.name, corpus, queries)

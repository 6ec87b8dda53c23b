"""The retry rule of `ctx.retries`, for the server and the offline `LLM`."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from ctx_engine.citations.answers import Answer
from ctx_engine.prompt.instructions import join_paragraphs
from ctx_engine.prompt.spec import PromptSpec


class RetryLoop[Reply]:
    """While `is_pending`, the caller runs `next_spec` inside `start_attempt`, and then calls `record_reply`."""

    def __init__(self) -> None:
        self.replies: list[Reply] = []
        self.next_spec: PromptSpec | None = None  # None for the first attempt, which builds its own
        self.is_pending = True

    @contextmanager
    def start_attempt(self, rejection: type[Exception]) -> Iterator[None]:
        """If a retry is rejected, since its feedback does not fit in the context, the previous reply is final."""
        self.is_pending = False
        try:
            yield
        except rejection:
            if not self.replies:
                raise

    def record_reply(self, reply: Reply, spec: PromptSpec | None, answers: Sequence[Answer]) -> None:
        self.replies.append(reply)
        self.is_pending = False
        if spec and answers and spec.attempt <= spec.options.retries and (feedback := answers[0].feedback):
            self.next_spec = replace(spec, feedback=join_paragraphs(feedback), attempt=spec.attempt + 1)
            self.is_pending = True

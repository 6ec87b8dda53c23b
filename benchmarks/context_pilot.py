"""ContextPilot's prompts for chats, from its own package, with no more markup than its hints need."""

import contextlib
import copy
import io
from collections.abc import Iterator
from typing import Any

from ctx_engine.tools.workload import Chat, Passage, Workload

HINT = "See [{doc_id}]."  # its default is four times as long


def deduplicate_turns(workload: Workload, chat: Chat) -> Iterator[dict[str, Any]]:
    """It reorders a session's first turn, and replaces the repeats in later turns with hints."""
    from contextpilot import ContextPilot

    pilot, sessions, queries = ContextPilot(use_gpu=False), set[str | None](), []
    numbers = {name: number for number, name in enumerate(workload.corpus)}
    corpus = {
        str(numbers[name]): Passage(id=name, title=f"[{numbers[name]}] {passage.title}".strip(), text=passage.text)
        for name, passage in workload.corpus.items()
    }
    for query in workload.queries:
        documents, hints = [numbers[name] for name in query.documents], ""
        with contextlib.redirect_stdout(io.StringIO()):
            if query.session in sessions:
                (result,) = pilot.deduplicate([documents], query.session, HINT)
                documents, hints = result["new_docs"], " ".join(result["reference_hints"])
            else:
                (documents,), _ = pilot.reorder([documents], conversation_id=query.session)
        sessions.add(query.session)
        corpus[hints] = Passage(id=hints, text=hints)
        queries.append(query.model_copy(update={"documents": [*map(str, documents), *[hints] * bool(hints)]}))
    return Workload(workload.name, corpus, queries).generate_requests(chat, is_pasted=True)


def deduplicate_blocks(request: dict[str, Any]) -> dict[str, Any]:
    """Its proxy replaces the runs of lines that a request repeats."""
    from contextpilot.dedup.block_dedup import dedup_chat_completions

    dedup_chat_completions(request := copy.deepcopy(request))
    return request

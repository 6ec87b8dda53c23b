"""A recorded stream of RAG requests, for `bench` and `simulate`. docs/workloads.md gives the format."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    model_validator,
)

from ctx_engine.request.errors import InputError
from ctx_engine.request.files import read_jsonl
from ctx_engine.request.messages import Message

SAMPLE_DIRECTORY = Path(__file__).parents[1] / "sample"
SYSTEM_PROMPT = "Answer the question from the documents. Reply with the answer only, in a few words."
QUESTION_PREFIX = "Question: "

# Where a session's turns have their documents: kept in each user message, in the last turn only, or in tool results.
Chat = Literal["history", "last-turn", "tools"]


def wrap_in_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


Strings = Annotated[tuple[str, ...], BeforeValidator(wrap_in_list)]  # a list, or one value


class Row(BaseModel):
    model_config = ConfigDict(frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, row: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in row.items() if value is not None}


class Passage(Row):
    id: str
    title: str = ""
    text: str = ""
    tokens: PositiveInt | None = None


class Query(Row):
    id: str
    documents: tuple[str, ...]
    question: str = ""
    question_tokens: NonNegativeInt | None = None
    answers: Strings = ()
    gold: Strings = ()
    session: str | None = None
    output_tokens: NonNegativeInt | None = None


@dataclass(frozen=True)
class Workload:
    name: str
    corpus: dict[str, Passage]
    queries: list[Query]

    def build_request(self, query: Query) -> dict[str, Any]:
        """The chat request that a ctx-engine client sends."""
        documents = [{"id": p.id, "title": p.title, "text": p.text} for p in self._get_passages(query)]
        return {"messages": build_chat_messages(query.question), "documents": documents}

    def build_baseline_request(self, query: Query) -> dict[str, Any]:
        """The baseline request: passages are inlined before the question, with minimal markup."""
        return {"messages": build_chat_messages(query.question, self._paste_passages(query))}

    def generate_requests(self, chat: Chat | None, is_pasted: bool) -> Iterator[dict[str, Any]]:
        """Yields each query's request. With `chat`, it follows its session's earlier turns and recorded answers."""
        histories: dict[str | None, list[Message]] = {}
        for query in self.queries:
            request = self.build_baseline_request(query) if is_pasted else self.build_request(query)
            if chat is None:
                yield request
                continue
            (system, turn), question = request["messages"], build_chat_messages(query.question)[1]
            history = histories.setdefault(query.session, [system]) if query.session else [system]
            turns = [turn] if is_pasted or chat == "last-turn" else [turn | {"documents": request.pop("documents")}]
            if chat == "tools":
                function = {"name": "search", "arguments": "{}"}
                call = {"id": f"call{len(history):05}", "type": "function", "function": function}
                result = {
                    "role": "tool",
                    "tool_call_id": call["id"],
                    "content": self._paste_passages(query) * is_pasted,
                }
                turns = [question, {"role": "assistant", "content": "", "tool_calls": [call]}, turns[0] | result]
            yield request | {"messages": history + turns}
            answer = {"role": "assistant", "content": "".join(query.answers[:1])}
            history += [question, answer] if chat == "last-turn" else [*turns, answer]

    def apply_orders(self, orders: Iterable[tuple[str, Query]]) -> "Workload":
        """Returns the requests listed in `orders`, with its request order and document order."""
        by_id, queries = {query.id: query for query in self.queries}, []
        for location, row in orders:
            if row.id in by_id:
                if set(row.documents) != set(by_id[row.id].documents):
                    raise InputError(location, f"`documents` differs from that of request {row.id!r}")
                queries.append(by_id[row.id].model_copy(update={"documents": row.documents}))
        if not queries:
            raise InputError("orders", "no `id` matches a request of the workload")
        return Workload(self.name, self.corpus, queries)

    def _paste_passages(self, query: Query) -> str:
        passages = dict.fromkeys(self._get_passages(query))
        return "".join(f"{p.title}\n{p.text}\n\n" if p.title else f"{p.text}\n\n" for p in passages)

    def _get_passages(self, query: Query) -> list[Passage]:
        passages = [self.corpus[name] for name in query.documents]
        for passage in passages:
            if not passage.text:
                raise InputError(self.name, f"document {passage.id!r} has no text, so it can only be simulated")
        return passages


def build_chat_messages(question: str, context: str = "") -> list[Message]:
    """The wording is identical with and without ctx-engine, so only document handling is compared."""
    return [
        {"role": "system", "content": SYSTEM_PROMPT},
        {"role": "user", "content": f"{context}{QUESTION_PREFIX}{question}"},
    ]


def load_workload(directory: Path, limit: int | None = None, ignored_fields: Collection[str] = ()) -> Workload:
    """The corpus, and the first `limit` requests, whose `ignored_fields` may hold anything."""
    corpus: dict[str, Passage] = {}
    for location, passage in read_rows(_find_jsonl(directory, "corpus"), Passage):
        if corpus.setdefault(passage.id, passage) != passage:
            raise InputError(location, f"id {passage.id!r} is already used by a different document")
    queries = []
    for location, query in islice(read_rows(_find_jsonl(directory, "requests"), Query, ignored_fields), limit):
        if unknown := [name for name in query.documents if name not in corpus]:
            raise InputError(location, f"document {unknown[0]!r} is not in the corpus")
        queries.append(query)
    if not queries:
        raise InputError(str(directory), "has no requests")
    return Workload(directory.resolve().name, corpus, queries)


def _find_jsonl(directory: Path, stem: str) -> Path:
    for path in (directory / f"{stem}.jsonl", directory / f"{stem}.jsonl.gz"):
        if path.is_file():
            return path
    raise InputError(str(directory), f"expected a directory with {stem}.jsonl or {stem}.jsonl.gz")


def read_rows[R: Row](path: Path, model: type[R], ignored_fields: Collection[str] = ()) -> Iterator[tuple[str, R]]:
    for line, row in read_jsonl(path):
        try:
            yield f"{path}:{line}", model.model_validate(row | dict.fromkeys(ignored_fields))
        except ValidationError as error:
            raise InputError(f"{path}:{line}", str(InputError.from_pydantic("", error))) from None

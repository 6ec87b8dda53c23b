"""The user's own questions, and where their evidence stands in the corpus."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Field, NonNegativeInt

from ctx_engine.prompt.sentences import Span, hash_terms
from ctx_engine.request.errors import InputError
from ctx_engine.tools.measure.corpus import Corpus, Excerpt
from ctx_engine.tools.measure.tasks import Task, contains_answer
from ctx_engine.tools.workload import Row, Strings, read_rows, wrap_in_list

_VERDICTS = {"yes", "no", "true", "false", "none", "unknown"}  # answers that are not words of their evidence
_FUNCTION_TERMS = frozenset(hash_terms("a an the of in on to for and or is are was what which who when how does do"))


class EvidenceSpan(Row):
    id: str
    start: NonNegativeInt
    end: NonNegativeInt


class Question(Row):
    question: str
    answers: Annotated[Strings, Field(min_length=1)]
    gold: Strings = ()
    evidence: Annotated[tuple[str | EvidenceSpan, ...], BeforeValidator(wrap_in_list)] = ()


class UnknownEvidenceError(Exception):
    """The evidence was left to be inferred, and is ambiguous or absent."""


def read_questions(path: Path, corpus: Corpus) -> tuple[list[Task], dict[str, str]]:
    """Returns the distinct questions whose evidence is known, and by `file:line` why each other one is left out."""
    tasks, skipped = dict[Question, Task](), {}
    for location, question in read_rows(path, Question):
        try:
            evidence = _find_evidence(question, corpus, location)
        except UnknownEvidenceError as error:
            skipped[location] = f"{question.question!r}: {error}"
        else:
            passages = list(dict.fromkeys(excerpt.passage for excerpt in evidence))
            tasks[question] = Task(question.question, passages, [question.answers], excerpts=evidence)
    if not tasks:
        causes = "".join(f"\n{location}: {cause}" for location, cause in skipped.items())
        raise InputError(str(path), f"has no question whose evidence is known; give `evidence`{causes}")
    return list(tasks.values()), skipped


def _find_evidence(question: Question, corpus: Corpus, location: str) -> list[Excerpt]:
    names = {*question.gold, *(item.id for item in question.evidence if isinstance(item, EvidenceSpan))}
    if unknown := sorted(names - {file.id for file in corpus.files}):
        raise InputError(location, f"the corpus has no document {unknown[0]!r}")
    if question.evidence:
        return [_widen_span(corpus, *_locate_span(item, question, corpus, location)) for item in question.evidence]
    if not question.gold:
        return [_infer_excerpt(question, corpus.excerpts)]
    by_name = [[excerpt for excerpt in corpus.excerpts if excerpt.passage.id == name] for name in question.gold]
    return [row[0] if len(row) == 1 else _infer_excerpt(question, row) for row in by_name]


def _locate_span(item: str | EvidenceSpan, question: Question, corpus: Corpus, location: str) -> tuple[int, Span]:
    if isinstance(item, EvidenceSpan):
        index = [file.id for file in corpus.files].index(item.id)
        if not item.start < item.end <= (length := len(corpus.files[index].text)):
            raise InputError(location, f"evidence: requires start < end <= {length}; got {item.start} and {item.end}")
        return index, (item.start, item.end)
    pattern = re.compile(r"\s+".join(map(re.escape, item.split())) or "(?!)")
    files = [(index, file) for index, file in enumerate(corpus.files) if not question.gold or file.id in question.gold]
    matches = [(index, match.span()) for index, file in files for match in pattern.finditer(file.text)]
    if len(matches) != 1:
        hint = "quote more of it, or name its file in `gold`" if matches else "quote it exactly"
        raise InputError(location, f"evidence: the text occurs {len(matches)} times; {hint}")
    return matches[0]


def _widen_span(corpus: Corpus, file_index: int, span: Span) -> Excerpt:
    """Returns the passages that overlap `span`, as one."""
    spans = [
        e.span for e in corpus.excerpts if e.file_index == file_index and e.span[0] < span[1] and span[0] < e.span[1]
    ]
    return corpus.cut_excerpt(file_index, (spans[0][0], spans[-1][1]) if spans else span)


def _infer_excerpt(question: Question, excerpts: list[Excerpt]) -> Excerpt:
    """Returns the only passage that has an answer, if it also shares a term with the question."""
    if any(answer.strip(" .!").lower() in _VERDICTS for answer in question.answers):
        raise UnknownEvidenceError("its answer does not tell which passage is the evidence")
    matches = {e.passage.text: e for e in excerpts if contains_answer(e.passage.text, question.answers)}
    if len(matches) != 1:
        raise UnknownEvidenceError(f"{len(matches)} passages contain its answer")
    (excerpt,) = matches.values()
    terms = set(hash_terms(question.question)) - _FUNCTION_TERMS
    if terms.isdisjoint(hash_terms(f"{excerpt.passage.title} {excerpt.passage.text}")):
        raise UnknownEvidenceError("the passage that contains its answer shares no word with it")
    return excerpt

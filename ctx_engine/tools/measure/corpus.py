"""Reads the user's corpus, as whole files and as passages."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ctx_engine.prompt.sentences import Span, find_sentence_spans, split_sentence
from ctx_engine.request.errors import InputError
from ctx_engine.request.files import read_text, read_texts
from ctx_engine.tools.workload import Passage

SUFFIXES = (".txt", ".md", ".markdown", ".rst", ".text")
PASSAGE_CHARS = 800  # characters; a longer text is split into passages of about this length


@dataclass(frozen=True)
class Excerpt:
    """A passage, and where it stands."""

    passage: Passage  # with the id of its file or row
    file_index: int
    span: Span


class Corpus:
    def __init__(self, files: list[Passage]) -> None:
        self.files = files
        self.excerpts = [
            self.cut_excerpt(index, span) for index, file in enumerate(files) for span in _split_text(file.text)
        ]
        self.passages = list({excerpt.passage.text: excerpt.passage for excerpt in self.excerpts}.values())

    def cut_excerpt(self, file_index: int, span: Span) -> Excerpt:
        file = self.files[file_index]
        return Excerpt(file.model_copy(update={"text": file.text[slice(*span)]}), file_index, span)


def read_corpus(path: Path) -> Corpus:
    if path.is_dir():
        files = sorted(file for file in path.rglob("*") if file.suffix.lower() in SUFFIXES and file.is_file())
        names = [file.relative_to(path) for file in files]
        visible = [name for name in names if not any(part.startswith(".") for part in name.parts)]
        rows = [(name.as_posix(), name.stem, read_text(path / name)) for name in visible]
    else:
        rows = [(str(r.get("id", n)), str(r.get("title") or ""), r["text"]) for n, r in enumerate(read_texts(path))]
    if not (passages := [Passage(id=name, title=title, text=text) for name, title, text in rows if text.strip()]):
        raise InputError(str(path), f"has no text; expected JSONL rows, or a directory of {', '.join(SUFFIXES)} files")
    return Corpus(passages)


def _split_text(text: str) -> Iterator[Span]:
    start, end, stop = len(text) - len(text.lstrip()), 0, len(text.rstrip())
    for span in find_sentence_spans(text) if len(text) > 2 * PASSAGE_CHARS else ():
        for piece in split_sentence(text, *span):
            offset = text.index(piece, end)
            if end - start >= PASSAGE_CHARS:
                yield start, end
                start = offset
            end = offset + len(piece)
    yield start, stop

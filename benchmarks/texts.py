"""Passages of several kinds with short answers, for fitting and evaluating compression.

nq and squad have their own questions. The others' questions and answers in `labels/` are model-labelled: a language
model wrote them from the passage alone. Their passages are read from NLTK's corpora and from mtrag, by index.
"""

import html
import random
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from ctx_engine.request.files import read_jsonl
from ctx_engine.tools.workload import load_workload

LABELS = Path(__file__).with_name("labels")
TRAINING_KINDS = "nq", "rural", "leaflets", "speeches"
HELD_OUT_KINDS = "squad", "science", "manuals", "finance"
MIN_CHARS, MAX_CHARS = 600, 1100


class Question(NamedTuple):
    text: str  # empty in a training kind
    answers: list[str]


class LabelledPassage(NamedTuple):
    text: str
    questions: list[Question]


def _group_paragraphs(paragraphs: Iterable[str]) -> Iterator[str]:
    passage = ""
    for paragraph in paragraphs:
        passage = f"{passage}\n{' '.join(paragraph.split())}".strip()
        if len(passage) >= MIN_CHARS:
            yield passage
            passage = ""


def read_passages(kind: str, workloads: Path, corpora: Path) -> list[str]:
    """Returns chunks from anywhere in their documents, in a seeded order. `corpora` is that directory of nltk_data."""

    def read_files(pattern: str) -> Iterator[str]:
        return (path.read_text("latin-1") for path in sorted(corpora.glob(pattern)))

    if kind in ("science", "rural"):
        documents = [story.splitlines() for story in re.split(r"\n\s*\n", next(read_files(f"abc/{kind}.txt")))]
    elif kind == "finance":
        documents = [re.split(r"\n {6}", html.unescape(text))[1:] for text in read_files("reuters/test/1[45]*")]
    elif kind == "speeches":
        documents = [text.splitlines() for text in read_files("state_union/*.txt")]
    elif kind == "leaflets":
        blocks = (re.findall(r"(?s)<(?:BLOCK|HEAD|ITEM)[^>]*>(.*?)</", text) for text in read_files("pil/*.sgml"))
        documents = [[html.unescape(re.sub("<.*?>", "", block)) for block in row] for row in blocks]
    else:  # government pages and IBM Cloud's documentation; the ids with an underscore are Wikipedia's
        corpus = load_workload(workloads / "mtrag").corpus
        documents = [passage.text.splitlines() for name, passage in corpus.items() if not re.match(r"\d+_", name)]
    passages = sorted({text for row in documents for text in _group_paragraphs(row) if len(text) <= MAX_CHARS})
    return random.Random(0).sample(passages, len(passages))


def load_labelled_passages(kind: str, workloads: Path, corpora: Path) -> list[LabelledPassage]:
    questions = defaultdict[str, list[Question]](list)
    if kind in ("nq", "squad"):
        workload = load_workload(workloads / kind)
        for query in workload.queries:
            questions[workload.corpus[query.gold[0]].text].append(Question(query.question, [*query.answers]))
    else:
        passages = read_passages(kind, workloads, corpora)
        for _, row in read_jsonl(LABELS / f"{kind}.jsonl"):
            assert row["answer"] in passages[row["passage"]], f"{kind} differs from the labelled edition"
            questions[passages[row["passage"]]].append(Question(row.get("question", ""), [row["answer"]]))
    return [LabelledPassage(*pair) for pair in questions.items()]

import random
import re

import pytest

from ctx_engine import InputError, Settings
from ctx_engine.api.client import RequestResult
from ctx_engine.tools.journal import Journal
from ctx_engine.tools.measure.corpus import Corpus
from ctx_engine.tools.measure.findings import Score, compute_findings
from ctx_engine.tools.measure.grid import Grid, Trial, Variant
from ctx_engine.tools.measure.questions import read_questions
from ctx_engine.tools.measure.tasks import SYNTHETIC, build_synthetic_tasks, contains_answer
from ctx_engine.tools.workload import Passage
from tests.helpers import text, write_jsonl


def build_trials(passes):
    return [
        Trial("v", "t", length, depth, (depth, seed), passes(length, depth, seed), RequestResult(ttft=0.1))
        for length in (0, 1000, 2000, 4000)
        for depth in (0, 0.5, 1)
        for seed in range(10)
    ]


@pytest.mark.parametrize(
    ("passes", "effective", "cause"),
    [
        (lambda length, depth, seed: True, 4000, "none"),
        (lambda length, depth, seed: seed < 5, 0, "task"),
        (lambda length, depth, seed: length < 2000 or seed < 8, None, "inconclusive"),
        (lambda length, depth, seed: length < 2000 or depth != 0.5, 1000, "position"),
        (lambda length, depth, seed: length != 2000 or seed < 5, 1000, "length"),
    ],
)
def test_effective_length_and_cause(passes, effective, cause):
    (finding,) = compute_findings(build_trials(passes), 0.85)
    assert (finding.effective_length, finding.cause) == (effective, cause)


def test_the_interval_is_wilsons():
    assert Score.from_trials(build_trials(lambda length, depth, seed: seed < 8)[:10]).interval == (0.49, 0.943)


@pytest.mark.parametrize("name", SYNTHETIC)
def test_each_task_accepts_only_the_correct_answer(name):
    for seed in range(20):
        task = SYNTHETIC[name](random.Random(seed))
        correct = " and ".join(variants[0] for variants in task.expected)
        assert task.check_answer(f"It is {correct}.") and not task.check_answer(f"It is 1{correct}1.")
        assert not task.check_answer(f"<quotes>{correct}</quotes><answer>Unknown</answer>")
        assert all(not task.check_answer(f"{decoy} or {correct}") for decoy in task.decoys)


def test_answers_match_in_any_script():
    assert contains_answer("答案是北京。", ["北京"]) and contains_answer("The  U.S. Navy", ["u s navy"])
    assert not contains_answer("Romeo", ["Rome"])


def test_evidence_is_inserted_at_the_requested_depth():
    corpus = [Passage(id=str(n), text=text(n)) for n in range(40)]
    grid = Grid(Corpus(corpus), {}, [], [], 1, [Variant("", {})], Settings(), 8)
    task = SYNTHETIC["tracking"](random.Random(0))
    for depth in (0, 0.5, 1):
        context = grid._build_context(task, 2100, depth, 0, dict.fromkeys(grid.corpus.passages, 100))
        prompt = grid._build_request(task, context, grid.variants[0])["messages"][-1]["content"]
        assert len(context) == 24 and prompt.index(task.evidence[0].text) / len(prompt) == pytest.approx(
            depth, abs=0.08
        )


def test_a_journal_never_overwrites_another_file(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(InputError, match="version 1"):
        Journal(tmp_path / "notes", "", "model", 1).fetch_results([], lambda count: None)
    assert (tmp_path / "notes").read_text() == "mine"


class Reader:
    """Stands in for a server. `answer` maps a prompt to a reply, and a token is four characters."""

    def __init__(self, answer):
        self.answer, self.prompts = answer, []

    def fetch_results(self, requests, advance):
        prompts = [request["messages"][-1]["content"] for request in requests]
        self.prompts += prompts
        return [RequestResult(text=self.answer(p), ttft=0.1, prompt_tokens=len(p) // 4) for p in prompts]


def run_grid(corpus, tasks, lengths, reader, **options):
    grid = Grid(corpus, tasks, lengths, [0, 0.25, 0.5, 0.75, 1], 5, [Variant("", {})], Settings(), 8, **options)
    return compute_findings(grid.run(reader, lambda count: None), 0.85)[0]


def test_the_grid_finds_a_planted_length():
    reader = Reader(lambda prompt: "".join(re.findall(r"depot is (\d+)", prompt)) * (len(prompt) < 4 * 1500))
    corpus = Corpus([Passage(id=str(n), text=text(n)) for n in range(20)])
    assert run_grid(corpus, build_synthetic_tasks(["fact"], 25), [500, 1000, 2000], reader).effective_length == 1000


@pytest.mark.parametrize("count", [4, 25, 100])
@pytest.mark.parametrize(("within", "beyond"), [(1, 0.5), (0.97, 0.7), (0.9, 0.8), (0.86, 0.84), (0.99, 0.84)])
def test_a_planted_length_is_seldom_misnamed(count, within, beyond):
    rng, result, named = random.Random(0), RequestResult(ttft=0.1), []
    for _ in range(200):
        trials = [
            Trial("v", "t", length, 0, index, rng.random() < (within if length <= 2000 else beyond), result)
            for length in (0, 1000, 2000, 4000, 8000)
            for index in range(count)
        ]
        named.append(compute_findings(trials, 0.85)[0].effective_length)
    assert sum(length not in (None, 2000) for length in named) <= 10
    assert named.count(2000) >= 180 or count == 4 or beyond > 0.5


def test_one_miss_in_four_is_inconclusive():
    trials = [Trial("v", "t", 1500, 0, index, index > 0, RequestResult(ttft=0.1)) for index in range(4)]
    (finding,) = compute_findings(trials, 0.85)
    assert finding.verdict == "inconclusive at 1,500 tokens: about 60 more questions would decide"
    assert finding.effective_length is None and finding.missing_questions == 60


FILES = [
    Passage(id="lease", text=f"2.1 Terms. There is no fee.\n\n{text(0, 60)}\n\nPets are\n  forbidden. {text(1, 20)}"),
    Passage(id="rates", text=f"{text(2, 30)} The interest rate is 2.1 percent. The lender is Acme. {text(3, 30)}"),
]


def read_rows(tmp_path, *rows):
    return read_questions(write_jsonl(tmp_path / "q.jsonl", rows), Corpus(FILES))


def test_evidence_is_given_or_unambiguous(tmp_path):
    start = FILES[1].text.index("The interest")
    tasks, skipped = read_rows(
        tmp_path,
        {"question": "Are pets allowed?", "answers": "no"},
        {"question": "What is the interest rate?", "answers": 2.1},
        {"question": "Who signed?", "answers": "Nobody"},
        {"question": "Who pays?", "answers": "Acme"},
        {"question": "Are pets allowed?", "answers": "no", "evidence": "Pets are forbidden."},
        {"question": "What is the interest rate?", "answers": 2.1, "gold": "rates"},
        {"question": "The rate?", "answers": 2.1, "evidence": {"id": "rates", "start": start, "end": start + 30}},
        {"question": "Who is the lender?", "answers": "Acme"},
    )
    assert [location[-1] for location in skipped] == [*"1234"] and "Are pets allowed?" in next(iter(skipped.values()))
    for task, expected in zip(tasks, ["forbidden", "2.1 percent", "2.1 percent", "Acme"], strict=True):
        assert expected in task.evidence[0].text and len(task.evidence[0].text) < 1800


@pytest.mark.parametrize("evidence", ["river", "absent", " ", {"id": "lease", "start": 0, "end": 10**6}])
def test_wrong_evidence_is_an_error(tmp_path, evidence):
    with pytest.raises(InputError, match=r"q.jsonl:1: evidence"):
        read_rows(tmp_path, {"question": "?", "answers": "no", "evidence": evidence})


def test_repeated_questions_do_not_narrow_the_interval(tmp_path):
    tasks, _ = read_rows(tmp_path, *({"question": q, "answers": "Acme"} for q in ("The lender?", "Which lender?")))
    finding = run_grid(Corpus(FILES), {"questions": tasks}, [1000], Reader(lambda prompt: "Acme"))
    assert (finding.by_length[0].trials, finding.cause) == (2, "inconclusive")
    assert {score.interval for score in finding.by_length.values()} == {(0.342, 1)}


def test_intact_files_keep_their_order_and_the_real_depth(tmp_path):
    tasks, _ = read_rows(tmp_path, {"question": "Who is the lender?", "answers": "Acme"})
    reader = Reader(lambda prompt: "Acme")
    finding = run_grid(Corpus(FILES), {"questions": tasks}, [1300, None], reader, is_intact=True)
    assert reader.prompts[-1].startswith(f"{FILES[0].text}\n\n{FILES[1].text}\n\nQuestion")
    assert reader.prompts[-2].startswith(f"{FILES[1].text}\n\nQuestion")
    assert [list(cells) for cells in finding.by_cell.values()][1:] == [[0.5], [0.75]]
    with pytest.raises(InputError, match="rates needs"):
        run_grid(Corpus(FILES), {"questions": tasks}, [300], reader, is_intact=True)

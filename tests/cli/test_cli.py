import json
from importlib.metadata import version

import pytest

from ctx_engine import pack
from ctx_engine.tools.workload import SAMPLE_DIRECTORY
from tests.helpers import generate_retrievals, read_jsonl, request, run_command, write_jsonl, write_workload


def run_simulate(workload, *flags):
    result = run_command("simulate", workload, "--json", *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)


def test_pack_reads_files_and_standard_input(tmp_path):
    body = request("abc", question="Où est le pont 橋?")
    (tmp_path / "request.json").write_text(json.dumps(body, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert json.loads(run_command("pack", tmp_path / "request.json").stdout) == pack(body).request
    piped = run_command("pack", "-", "--order", "u-curve", stdin=json.dumps(body))
    assert json.loads(piped.stdout) == pack(body | {"ctx": {"order": "u-curve"}}).request


@pytest.mark.parametrize(
    ("arguments", "stdin", "message"),
    [
        (["pack", "-"], '{\n"a": }', "-:2: invalid JSON"),
        (["pack", "-"], '{"documents": [1]}', "documents[0]"),
        (["batch", "-", "-o", "."], "", "directory"),
        (["pack", "missing.json"], None, "missing.json"),
        (["simulate", "missing"], None, "corpus.jsonl"),
        (["simulate", SAMPLE_DIRECTORY, "--cache-tokens", 100], None, "--cache-tokens"),
    ],
)
def test_a_fault_is_one_line(arguments, stdin, message):
    result = run_command(*arguments, stdin=stdin)
    assert result.returncode == 2 and message in result.stderr and result.stderr.count("\n") == 1


def test_simulate_counts_a_case_worked_by_hand(tmp_path):
    workload = write_workload(tmp_path, map(list, ["ab", "ba", "", "abb"]))  # 64 + 130 a document + 12
    stock, ours = run_simulate(workload, "--order", "as-sent"), run_simulate(workload)
    assert stock["prompt_tokens"] == ours["prompt_tokens"] == 3 * 336 + 76
    assert (stock["cached_tokens"], ours["cached_tokens"]) == (64 + 64 + 320, 320 + 64 + 320)


def test_simulate_counts_chats_references_and_tags(tmp_path):
    workload = write_workload(tmp_path, map(list, ["ab", "ba"]))
    rows = [row | {"session": 1, "output_tokens": 20} for row in read_jsonl(workload / "requests.jsonl")]
    write_jsonl(workload / "requests.jsonl", rows)
    stock, ours = (run_simulate(workload, "--chat", "history", *flags) for flags in (["--order", "as-sent"], []))
    assert (stock["prompt_tokens"], stock["cached_tokens"]) == (336 + 336 + 20 + 272, 320)
    assert ours["prompt_tokens"] == stock["prompt_tokens"] - 2 * 130 + 2 * 16  # a reference takes 16 tokens
    tagged = json.loads(run_command("simulate", workload, "--json", CTX_ENGINE_LAYOUT="provenance").stdout)
    assert tagged["prompt_tokens"] > 2 * (336 + 50)


def test_each_lever_saves_prefill(tmp_path):
    workload = write_workload(tmp_path, generate_retrievals(400))
    levers = [["--order", "as-sent"], ["--eviction", "lru"], [], ["--queue", 32], ["--batch"]]
    computed = [run_simulate(workload, "--cache-tokens", 5000, *flags)["computed_tokens"] for flags in levers]
    assert computed == sorted(set(computed), reverse=True)


@pytest.mark.parametrize("flags", [["--queue", 16], ["--batch"]])
def test_orders_are_complete_and_the_same_under_any_hash_seed(tmp_path, flags):
    lists = list(generate_retrievals(200))
    workload, files = write_workload(tmp_path, lists), [tmp_path / "1.jsonl", tmp_path / "2.jsonl"]
    for file in files:
        run_command(
            "simulate", workload, "--json", "--cache-tokens", 5000, "--orders", file, *flags, PYTHONHASHSEED=file.stem
        )
    assert read_jsonl(files[0]) == read_jsonl(files[1])
    served = {row["id"]: sorted(row["documents"]) for row in read_jsonl(files[0])}
    assert served == {f"q{n}": sorted(names) for n, names in enumerate(lists)}


def test_simulate_prints_a_table_and_draws_a_plot(tmp_path):
    result = run_command("simulate", SAMPLE_DIRECTORY, "--order", "u-curve", "--plot", tmp_path / "hits.png")
    assert "Whole batch" in result.stdout and "Your flags *" in result.stdout
    assert (tmp_path / "hits.png").read_bytes().startswith(b"\x89PNG")


def test_a_workload_with_numeric_ids_and_nulls(tmp_path):
    write_jsonl(tmp_path / "corpus.jsonl", [{"id": 1, "tokens": 128, "title": None}, {"id": "2", "tokens": "64"}])
    rows = [{"id": n, "documents": ["1", 2], "question_tokens": 5, "answers": None} for n in (1, 2)]
    write_jsonl(tmp_path / "requests.jsonl", rows)
    assert run_simulate(tmp_path)["cached_tokens"] == 256
    write_jsonl(tmp_path / "requests.jsonl", [*rows, {"id": 3, "documents": [9]}])
    assert "requests.jsonl:3: document '9'" in run_command("simulate", tmp_path).stderr


def test_version_and_short_help():
    assert run_command("--version").stdout == f"ctx-engine {version('ctx-engine')}\n"
    assert "check" in run_command("-h").stdout and "--json" in run_command("check", "-h").stdout


def test_simulate_takes_a_second_tier_and_state_layers(tmp_path):
    workload = write_workload(tmp_path, generate_retrievals(100))

    def count_tokens(*flags):
        return run_simulate(workload, "--cache-tokens", 3000, *flags)["computed_tokens"]

    windowed = count_tokens("--state-groups", 1, "--sliding-window", 128)
    assert count_tokens("--offload-tokens", 30_000) < count_tokens() < windowed
    assert "requires --state-groups" in run_command("simulate", workload, "--sliding-window", 128).stderr


def test_simulate_ignores_fields_that_it_does_not_use(tmp_path):
    expected = run_simulate(workload := write_workload(tmp_path, map(list, ["ab", "ba"])))
    unused = {"answers": [{"text": "a"}], "gold": {"a": 1}, "output_tokens": "many", "scores": "high"}
    write_jsonl(workload / "requests.jsonl", [row | unused for row in read_jsonl(workload / "requests.jsonl")])
    assert run_simulate(workload) == expected

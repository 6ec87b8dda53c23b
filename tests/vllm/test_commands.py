"""The commands that need a real engine."""

import json
import os
import subprocess

from ctx_engine import Settings
from ctx_engine.tools.server import build_vllm_command, start_local_server
from tests.helpers import (
    generate_retrievals,
    get_cached_tokens,
    paste,
    read_jsonl,
    request,
    run_command,
    write_jsonl,
    write_workload,
)
from tests.vllm.conftest import BLOCKS, FLAGS, TEMPLATE


def test_simulate_agrees_with_bench_on_a_real_server(model, tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer, "chat_template", TEMPLATE)
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    workload = write_workload(tmp_path / "workload", generate_retrievals(150))
    with start_local_server(model, FLAGS) as server:  # its own: a planner learns from all the traffic that it has seen
        flags = ["--base-url", server.wait_until_ready().url, "--max-concurrency", 1, "--output-len", 1, "--json"]
        real = json.loads(run_command("bench", workload, *flags).stdout)
    size = (BLOCKS - 1) * 64  # vLLM keeps one block for padding
    flags = ["--tokenizer", tmp_path / "tokenizer", "--cache-tokens", size, "--json"]
    simulated = json.loads(run_command("simulate", workload, *flags).stdout)
    assert real["completed"] == 150 and real["cached_share"] > 0.1
    assert 0 < real["median_ttft_ms"] <= real["p99_ttft_ms"]
    assert (simulated["prompt_tokens"], simulated["cached_tokens"]) == (
        real["total_input_tokens"],
        real["cached_tokens"],
    )


def test_bench_notices_a_server_that_drops_documents(stock, tmp_path):
    workload = write_workload(tmp_path, generate_retrievals(3))
    result = run_command("bench", workload, "--base-url", stock.server.url)
    assert result.returncode == 2 and "ignored `documents`" in result.stderr
    result = run_command("bench", workload, "--base-url", stock.server.url, "--stock", "--request-rate", 50)
    assert result.returncode == 0 and "median_ttft_ms" in result.stdout


def test_run_batch_planned_and_not(model, tmp_path):
    def build_row(name, body):
        return {"custom_id": name, "method": "POST", "url": "/v1/chat/completions", "body": body | {"max_tokens": 2}}

    source = write_jsonl(tmp_path / "in.jsonl", [build_row(names, request(names)) for names in ("xabc", "pq", "cbya")])
    assert run_command("batch", source, "-o", tmp_path / "planned.jsonl").returncode == 0
    rows = [*read_jsonl(tmp_path / "planned.jsonl"), build_row("def", request("def")), build_row("fed", request("fed"))]
    write_jsonl(source, [*rows, build_row("bad", request("a", ctx={"order": "best"}))])
    flags = ["--model", model, "--max-model-len", "2048", "--enforce-eager", "--gpu-memory-utilization", "0.1"]
    run = build_vllm_command("run-batch", "-i", str(source), "-o", str(tmp_path / "out.jsonl"), *flags)
    result = subprocess.run(run, env=os.environ | {"CTX_ENGINE": "1"}, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    responses = {row["custom_id"]: row["response"] for row in read_jsonl(tmp_path / "out.jsonl")}
    assert responses.pop("bad")["status_code"] == 400
    hits = {name: get_cached_tokens(response["body"]) for name, response in responses.items()}
    assert hits["xabc"] + hits["cbya"] >= 384 and hits["def"] + hits["fed"] >= 384
    assert responses["xabc"]["body"]["ctx"] == {"order": [1, 2, 3, 0]}


def test_a_planned_batch_cannot_lose_its_documents_on_stock_vllm(stock, tmp_path):
    row = {"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": request("ab")}
    source = write_jsonl(tmp_path / "in.jsonl", [row])
    for flags, status in (([], 400), (["--pack"], 200)):
        run_command("batch", source, "-o", tmp_path / "out.jsonl", *flags)
        assert stock.post(read_jsonl(tmp_path / "out.jsonl")[0]["body"]).status_code == status


def test_serve_lists_our_settings_and_passes_its_flags_to_vllm():
    result = run_command("serve", "--help")
    assert result.returncode == 0 and "vllm serve" in result.stdout
    assert all(f"CTX_ENGINE_{name.upper()}=" in result.stdout for name in Settings.model_fields)


def test_audit_refuses_a_server_that_would_ignore_the_ratio(client, tmp_path):
    log = write_jsonl(tmp_path / "log.jsonl", [paste("ab", 0)])
    result = run_command("audit", log, "--base-url", client.server.url, "--journal", tmp_path / "journal")
    assert result.returncode == 2 and "CTX_ENGINE_DETECT_DOCUMENTS=1" in result.stderr

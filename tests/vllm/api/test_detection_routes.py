"""Document detection on a live server: its routes, `simulate` and `audit`."""

import json
import shutil

import pytest

from ctx_engine.tools.server import start_local_server
from tests.helpers import generate_retrievals, get_cached_tokens, open_page, paste, request, run_command, write_jsonl
from tests.vllm.conftest import FLAGS, Client

pytestmark = [pytest.mark.extended, pytest.mark.xdist_group("detection")]

XSS_PAYLOAD = "</td><img src=x onerror=alert(1)>[/bold]"
SPLICED = 'ctx_engine_splice_tokens_total{kind="spliced"}'


@pytest.fixture(scope="module")
def server(model):
    env = {"CTX_ENGINE_ALLOW": "anywhere", "CTX_ENGINE_DETECT_DOCUMENTS": "1", "VLLM_SERVER_DEV_MODE": "1"}
    flags = [
        *FLAGS[: FLAGS.index("--chat-template")],
        "--num-gpu-blocks-override",
        "129",
        "--enable-prompt-tokens-details",
    ]
    with start_local_server(model, flags, env=env) as started:
        yield started.wait_until_ready()


def convert_body(route, body):
    (system, user), fields = body["messages"], {"ctx": body["ctx"]} if "ctx" in body else {}
    return (
        fields
        | {
            "chat/completions": body,
            "completions": {"prompt": system["content"] + user["content"]},
            "responses": {"instructions": system["content"], "input": user["content"], "max_output_tokens": 2},
            "messages": {"system": system["content"], "messages": [user]},
        }[route]
    )


@pytest.mark.parametrize("route", ["chat/completions", "completions", "responses", "messages"])
def test_every_route_splices_unless_it_opts_out(server, route):
    client, counts = Client(server), []
    for nonce, (names, ctx) in enumerate(
        [("abc", None), ("dcb", None), ("ebc", {"reuse": "prefix"}), ("fcb", {"recompute_ratio": 1})]
    ):
        before, body = client.read_metric(SPLICED), paste(names, nonce, **({"ctx": ctx} if ctx else {}))
        response = client.post(convert_body(route, body), f"/v1/{route}")
        assert response.status_code == 200 and not response.json().get("kv_transfer_params"), response.text
        counts.append(client.read_metric(SPLICED) - before)
    assert counts[1] > 200 and counts[0] == counts[2] == counts[3] == 0
    response = client.post(convert_body(route, paste("a", 0, ctx={"recompute_ratio": 2})), f"/v1/{route}")
    assert response.status_code == 400 and "ctx.recompute_ratio" in response.text


def test_a_chat_reply_counts_tokens_and_documents_stay_exact(server):
    client = Client(server)
    assert client.chat(paste("abc", 0))["ctx"]["detected_tokens"] == 0
    client.chat(paste("dcb", 1))
    *_, last = client.stream(paste("ebc", 2))
    assert last["ctx"]["detected_tokens"] > 230 > get_cached_tokens(last) > 130 and last["ctx"]["recomputed_tokens"]
    before = client.read_metric(SPLICED)
    for fields in ({}, {"echo": True}):
        client.chat(request("fbc", **fields))
    assert client.read_metric(SPLICED) == before


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_audit_resumes_and_agrees_with_simulate(server, model, tmp_path):
    lists = generate_retrievals(24, topics=1, k=6)
    rows = [paste(names, nonce, XSS_PAYLOAD, answers=["zebra"]) for nonce, names in enumerate(lists)]
    log, journal, client = (
        write_jsonl(tmp_path / "log.jsonl", [*rows, paste(range(40), 0)]),
        tmp_path / "j",
        Client(server),
    )
    flags = ["--base-url", server.url, "--journal", journal, "--max-tokens", 4, "--ratios", "0.15,1"]
    result = run_command("audit", log, *flags, "--json", "--html", tmp_path / "page.html")
    audit = json.loads(result.stdout or result.stderr)
    approximate, whole = audit["ratios"]
    assert audit["requests"] == 24 and audit["skipped"] == {"the server refuses it": {"count": 1, "first_lines": [25]}}
    assert (
        audit["noise_floor"]["identical"]["value"]
        == whole["identical"]["value"]
        == 1
        > approximate["identical"]["value"]
    )
    assert approximate["divergence"]["low"] > 1e-4 > whole["divergence"]["high"]
    assert audit["recommended_ratio"] == 0.15  # no answer is right either way
    flags_of_log = "--tokenizer", model, "--cache-tokens", 128 * 64, "--num-prompts", 24, "--json"
    simulated = json.loads(run_command("simulate", log, *flags_of_log).stdout)["computed_tokens"]
    assert simulated["stock"] == audit["exact"]["computed_tokens"]
    assert simulated["detection"] / simulated["stock"] == pytest.approx(approximate["token_share"]["value"], abs=0.03)
    with open_page(tmp_path / "page.html") as page:
        assert page.text_content("#verdict").startswith("Use recompute_ratio 0.15") and page.locator("img").count() == 0
        assert page.locator("table").last.locator("td").first.text_content().endswith(XSS_PAYLOAD)

    lines, before = journal.read_bytes().splitlines(keepends=True), client.read_metric("vllm:request_success_total")
    journal.write_bytes(b"".join(lines[:-30]))  # in the middle of the first ratio
    resumed = json.loads(run_command("audit", log, *flags, "--num-prompts", 24, "--json").stdout)
    assert resumed["ratios"][0]["identical"] == approximate["identical"]
    assert resumed["ratios"][0]["computed_tokens"] == pytest.approx(approximate["computed_tokens"], rel=0.05)
    assert client.read_metric("vllm:request_success_total") - before <= 2 * 24 + 1


def test_audit_takes_completions(server, tmp_path):
    rows = [
        convert_body("completions", paste(names, nonce)) for nonce, names in enumerate(generate_retrievals(8, topics=1))
    ]
    flags = "--base-url", server.url, "--journal", tmp_path / "j", "--max-tokens", 4, "--ratios", 0, "--tolerance", 0
    result = run_command("audit", write_jsonl(tmp_path / "log.jsonl", rows), *flags, COLUMNS="200")
    assert result.stdout.startswith("Keep reuse off: no tested recompute_ratio saves tokens"), result.stderr

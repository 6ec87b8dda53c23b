import json
import shutil

import pytest

from tests.helpers import open_page, request, run_command, write_jsonl

XSS_PAYLOAD = '</script><script>document.title="owned"</script><img src=x onerror="document.title=`owned`"> {DATA} <!--'
TEXT = f"😀 {XSS_PAYLOAD}\nThe fee is 30 euros. \u2028 The end."


@pytest.fixture
def files(tmp_path):
    documents = [{"id": "a", "text": "Something else."}, {"id": "<b>id</b>", "title": XSS_PAYLOAD, "text": TEXT}]
    (tmp_path / "request.json").write_text(json.dumps(request("", XSS_PAYLOAD) | {"documents": documents}))
    return tmp_path / "request.json", tmp_path / "answer.txt"


@pytest.mark.parametrize(
    ("answer", "status", "word"),
    [
        ('\ufeff<quote doc="a">Something\r\nelse</quote>\r\n', 0, "verified"),
        ('<quote doc="a">Nothing else</quote>', 1, "altered"),
        ("No source.", 1, "uncited"),
    ],
)
def test_exit_status(files, answer, status, word):
    files[1].write_bytes(answer.encode())
    result = run_command("verify", *files)
    assert result.returncode == status and word in result.stdout


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_click_highlights_the_source_and_html_is_escaped(files, tmp_path):
    quotes = '<quote doc="&lt;b&gt;id&lt;/b&gt;">the FEE is 30 euros</quote> <quote doc="a">Untrue</quote>'
    files[1].write_text(f"😀 {XSS_PAYLOAD} {quotes}")
    assert run_command("verify", *files, "--html", tmp_path / "page.html").returncode == 1
    with open_page(tmp_path / "page.html") as page:
        assert page.locator("mark").count() == 0
        page.click(".citation.verified")
        assert page.locator("mark").all_text_contents() == ["The fee is 30 euros"]
        assert page.text_content("article.cited p") == TEXT and page.text_content("#question") == XSS_PAYLOAD
        page.click(".citation.false")
        assert page.locator("mark").count() == 0 and page.text_content("#detail") == "a: altered"
        assert page.title() == "Checked answer" and page.locator("img, b").count() == 0


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_a_log_gives_rates_and_one_page_that_links_the_worst_answers(tmp_path):
    body = request("") | {"documents": [{"id": "a", "text": "The fee is 30 euros."}]}
    answers = [
        'Happily, "the fee is 30 euros" [a].',
        "It is 31 euros [a].",
        'So "it is all free" [a], and "the fee is 30 euros" [a] [7].',
    ]
    rows = [{"request": body, "response": {"choices": [{"message": {"content": answer}}]}} for answer in answers]
    log = write_jsonl(tmp_path / "log.jsonl", [*rows, {"request": body, "answer": answers[0]}, {"request": body}])
    result = run_command("verify", log, "--strict", "--json", "--html", tmp_path / "page.html")
    summary = json.loads(result.stdout)
    rates = {name: row["rate"] for name, row in summary["problems"].items()}
    assert (
        rates == {"any": 0.5, "unsupported": 0.25, "altered": 0.25, "unknown_document": 0.25} and result.returncode == 1
    )
    assert "line 5" in summary["skipped"][0]
    with open_page(tmp_path / "page.html") as page:
        assert [text[:6] for text in page.locator("#worst a").all_text_contents()] == ["line 3", "line 2"]
        assert page.locator(".verified").all_text_contents() == ["the fee is 30 euros"]  # and not its sentence
        page.locator("#worst a").nth(1).click()
        page.wait_for_selector("#answer >> text=31")
        assert page.locator(".false").all_text_contents() == ["31"] and page.text_content("#answer") == answers[1]

import json
import os
import random
import shutil
import subprocess
import sys
from contextlib import contextmanager

WORDS = (  # noqa: SIM905
    "river stone market winter engine garden letter bridge copper signal harbour valley window forest ticket "
    "orange silver doctor castle pencil island monday rocket butter"
).split()


def text(seed, sentences=12):
    """About 130 tokens."""
    rng = random.Random(seed)
    return " ".join(" ".join(rng.choices(WORDS, k=9)).capitalize() + "." for _ in range(sentences))


def documents(names, sentences=12):
    return [{"id": str(name), "text": text(name, sentences)} for name in names]


def request(names, question="Where is the copper bridge?", **fields):
    messages = [{"role": "system", "content": "Answer briefly."}, {"role": "user", "content": question}]
    return {"messages": messages, "documents": documents(names)} | fields


def build_chat(*turns, role="user", **fields):
    """Each turn names its documents, which stand on its question or on a tool result."""
    messages = [{"role": "system", "content": "Answer briefly."}]
    for index, names in enumerate(turns):
        messages += [{"role": "assistant", "content": text(f"a{index}", 3)}] * bool(index)
        messages.append({"role": "user", "content": text(f"q{index}", 1)})
        if role == "tool":
            call = {"id": f"call{index}", "type": "function", "function": {"name": "search", "arguments": "{}"}}
            messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": ""})
        messages[-1] |= {"documents": documents(names)} if names else {}
    return {"messages": messages} | fields


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def generate_retrievals(count, seed=0, topics=8, per_topic=6, k=4):
    """Retrieval lists that mostly stay within a topic, in a new order each time."""
    rng = random.Random(seed)
    for _ in range(count):
        topic = min(rng.randrange(topics), rng.randrange(topics))
        names = [f"{topic}-{n}" for n in rng.sample(range(per_topic), k - 1)]
        names.insert(rng.randrange(k), f"stray-{rng.randrange(100)}")
        yield names


def write_workload(directory, lists):
    lists = list(lists)
    directory.mkdir(exist_ok=True)
    names = dict.fromkeys(name for names in lists for name in names)
    write_jsonl(directory / "corpus.jsonl", ({"id": name, "text": text(name), "tokens": 130} for name in names))
    write_jsonl(
        directory / "requests.jsonl",
        (
            {"id": f"q{n}", "question": text(n, 1), "question_tokens": 12, "documents": names}
            for n, names in enumerate(lists)
        ),
    )
    return directory


def get_cached_tokens(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def run_command(*arguments, stdin=None, **env):
    return subprocess.run(
        [sys.executable, "-m", "ctx_engine", *map(str, arguments)],
        input=stdin,
        env=os.environ | env,
        capture_output=True,
        encoding="utf-8",
    )


def paste(names, nonce, question="Where is the copper bridge?", **fields):
    """A request without `documents`, whose system prompt starts with `nonce`."""
    context = "".join(f"[{number}] {text(name)}\n\n" for number, name in enumerate(names, 1))
    messages = [{"role": "system", "content": f"{nonce}. Answer."}, {"role": "user", "content": context + question}]
    return {"messages": messages} | fields


@contextmanager
def open_page(path):
    """Yields the page in Chromium, and then checks that it requested nothing else."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        options = {"chromium_sandbox": os.geteuid() != 0, "args": ["--disable-background-networking"]}
        page, urls = playwright.chromium.launch(executable_path=shutil.which("chromium"), **options).new_page(), []
        page.on("request", lambda request: urls.append(request.url))
        page.goto(path.as_uri())
        yield page
        assert urls == [path.as_uri()]

"""A nightly job: asks every question of every text file in a directory, and writes cited answers as JSONL.

python examples/nightly_job.py CONTRACTS_DIRECTORY questions.txt answers.jsonl [MODEL]

`questions.txt` has one question per line. Each file is computed once, however many questions there are.
"""

import json
import sys
from pathlib import Path

import ctx_engine

ctx_engine.enable()

from vllm import LLM, SamplingParams  # noqa: E402 - without a GPU, `enable` must come first


def run_job(llm: LLM, directory: Path, questions_path: Path, output: Path) -> int:
    """Returns the number of requests that failed."""
    questions = [line.strip() for line in questions_path.read_text("utf-8-sig").splitlines() if line.strip()]
    texts = {path.name: path.read_text("utf-8-sig") for path in sorted(directory.glob("*.txt"))}
    pairs = [(name, question) for question in questions for name in texts]
    requests = [
        {
            "messages": [{"role": "user", "content": question}],
            "documents": [{"id": name, "text": texts[name]}],
            "ctx": {"layout": "provenance"},
        }
        for name, question in pairs
    ]
    replies = ctx_engine.chat(llm, requests, SamplingParams(temperature=0, max_tokens=128), return_exceptions=True)
    with output.open("w", encoding="utf-8") as file:
        for (name, question), reply in zip(pairs, replies, strict=True):
            result = {"error": str(reply)} if isinstance(reply, Exception) else {"reply": reply.to_dict()}
            print(json.dumps({"file": name, "question": question} | result, ensure_ascii=False), file=file)
    return sum(isinstance(reply, Exception) for reply in replies)


if __name__ == "__main__":
    if len(sys.argv) not in (4, 5):
        sys.exit(__doc__)
    model = sys.argv[4] if len(sys.argv) > 4 else "HuggingFaceTB/SmolLM2-135M-Instruct"
    sys.exit(bool(run_job(LLM(model), *map(Path, sys.argv[1:4]))))

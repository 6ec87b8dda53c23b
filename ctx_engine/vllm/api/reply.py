"""A reply of the offline `LLM`."""

from dataclasses import dataclass
from typing import Any

from vllm import RequestOutput

from ctx_engine.citations.answers import Answer


@dataclass(frozen=True)
class Reply:
    output: RequestOutput  # its prompt_token_ids are what the model read
    ctx: dict[str, Any]  # as over HTTP
    answers: list[Answer]  # for each sample
    model: str = ""

    @property
    def text(self) -> str:
        return self.answers[0].text

    @property
    def order(self) -> list[int]:
        """The indices of the top-level documents, in prompt order."""
        return self.ctx.get("order", [])

    @property
    def cached_tokens(self) -> int:
        return self.output.num_cached_tokens or 0

    def to_dict(self) -> dict[str, Any]:
        """Returns the reply as the server's chat completion, ready for `json.dumps`."""
        num_prompt = len(self.output.prompt_token_ids or ())
        num_completion = sum(len(sample.token_ids) for sample in self.output.outputs)
        choices = [
            {
                "index": sample.index,
                "message": {"role": "assistant", "content": answer.text} | answer.fields,
                "finish_reason": sample.finish_reason,
            }
            for sample, answer in zip(self.output.outputs, self.answers, strict=True)
        ]
        usage = {
            "prompt_tokens": num_prompt,
            "completion_tokens": num_completion,
            "total_tokens": num_prompt + num_completion,
            "prompt_tokens_details": {"cached_tokens": self.cached_tokens},
        }
        return {"object": "chat.completion", "model": self.model, "choices": choices, "usage": usage, "ctx": self.ctx}

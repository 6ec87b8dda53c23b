"""Error reporting: one exception for callers, and one logger for operators."""

import logging

from pydantic import ValidationError

logger = logging.getLogger("vllm.ctx_engine")  # under vLLM's name, so that its handler prints it


class InputError(ValueError):
    """Bad input. `field` names its location, such as `documents[2].text` or `requests.jsonl:7`."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field}: {problem}")
        self.field = field
        self.problem = problem

    def __reduce__(self) -> tuple[type["InputError"], tuple[str, str]]:
        """A process pool hangs on an exception that it cannot unpickle."""
        return type(self), (self.field, self.problem)

    @classmethod
    def from_pydantic(cls, root: str, error: ValidationError) -> "InputError":
        """The first error, without its value: messages reach logs, and users' text must not."""
        first = error.errors(include_input=False, include_url=False)[0]
        path = "".join(f"[{part}]" if isinstance(part, int) else f".{part[:64]}" for part in first["loc"])
        problem = "unknown field" if first["type"] == "extra_forbidden" else first["msg"]
        return cls((root + path).lstrip(".") or "JSON", problem.removeprefix("Value error, "))


def encode_utf8(text: str, field: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        raise InputError(field, "contains an unpaired surrogate, which UTF-8 cannot encode") from None


def get_install_hint(extra: str) -> str:
    """Names a path, since the name ctx-engine on the public index is another project's."""
    return f'in your clone of this project, run `pip install ".[{extra}]"`'

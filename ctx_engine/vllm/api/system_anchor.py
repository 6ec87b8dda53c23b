"""Keeps the system prompt in the first turn, under chat templates that print it in the last user turn.

There it would vanish from each turn when the next arrives, and the documents after it would miss the cache.
"""

from collections.abc import Callable, Hashable
from dataclasses import replace

from cachetools import LRUCache

from ctx_engine.api.pipeline import RenderSteps
from ctx_engine.prompt.spec import PromptSpec
from ctx_engine.request.messages import get_message_text, get_user_turns

_SYSTEM, _ANSWER, _QUESTION = "SYSTEMTEXT", "ANSWERTEXT", "QUESTIONTEXT"


class SystemPromptAnchor:
    def __init__(self, decode: Callable[[list[int]], str]) -> None:
        self._decode = decode
        self._separators = LRUCache[Hashable, tuple[str, str] | None](64)

    def anchor_system_prompt(self, spec: PromptSpec, template_key: Hashable) -> RenderSteps[PromptSpec]:
        """Empties the system message, and writes into each earlier turn what the template printed there before."""
        turns, system = get_user_turns(spec.messages), spec.messages[0]
        if len(turns) < 2 or system.get("role") != "system" or not (text := get_message_text(system)):
            return spec
        if template_key not in self._separators:
            self._separators[template_key] = yield from self._detect_separators()
        if (separators := self._separators.get(template_key)) is None:
            return spec
        fields = {
            "messages": [system | {"content": ""}, *spec.messages[1:]],
            "prefixes": dict.fromkeys(turns[1:-1], separators[1]) | {turns[0]: text + separators[0]},
        }
        return replace(spec, **fields, alternative=spec.alternative and replace(spec.alternative, **fields))  # type: ignore[arg-type]

    def _detect_separators(self) -> RenderSteps[tuple[str, str] | None]:
        """Returns what follows a moved system prompt, and what an empty one leaves. None if it does not move."""
        header, is_moved, rest = (yield from self._render_last_turn(_SYSTEM)).partition(_SYSTEM)
        if not is_moved or rest.strip():  # the result is shared between requests, so it must hold no text of theirs
            return None
        return rest, (yield from self._render_last_turn("")).removeprefix(header) and rest

    def _render_last_turn(self, system: str) -> RenderSteps[str]:
        """Returns the text between an answer and the last question."""
        contents = {"system": system, "user": "Hello", "assistant": _ANSWER}
        messages = [{"role": role, "content": content} for role, content in [*contents.items(), ("user", _QUESTION)]]
        output = yield messages
        return self._decode(output.get("prompt_token_ids") or []).partition(_ANSWER)[2].partition(_QUESTION)[0]

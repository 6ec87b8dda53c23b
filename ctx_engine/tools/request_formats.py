"""Converts logged bodies of OpenAI's and Anthropic's routes to chat or completion requests, with text contents."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ctx_engine.request.errors import InputError

type Json = dict[str, Any]

# Those that change the prompt, its scope, or what a greedy answer may be.
KEPT_FIELDS = "model", "cache_salt", "documents", "ctx", "chat_template_kwargs", "response_format", "stop"
_MESSAGE_FIELDS = "role", "name", "tool_calls", "tool_call_id", "documents"
_IGNORED_TYPES = "thinking", "redacted_thinking", "reasoning"


def convert_request(body: Json) -> list[Json]:
    """Returns several for a batch of prompts."""
    fields = {name: body[name] for name in KEPT_FIELDS if body.get(name) is not None}
    if not (body.get("messages") or body.get("input")):
        prompt = body["prompt"]
        prompts = prompt if isinstance(prompt, list) and not isinstance(prompt[0], int) else [prompt]
        if not all(p and (isinstance(p, str) or all(type(t) is int and 0 <= t < 1 << 31 for t in p)) for p in prompts):
            raise InputError("prompt", "`prompt` is neither text nor token ids")
        return [fields | {"prompt": prompt} for prompt in prompts]
    if body.get("previous_response_id"):
        raise InputError("input", "continues a stored response, which the log lacks")
    items = body.get("messages") or body["input"]
    if isinstance(items, str) and "messages" in body and items.startswith("["):  # a database's JSON column
        with suppress(ValueError):
            items = json.loads(items)
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    system = body.get("system") or body.get("instructions")
    messages = [{"role": "system", "content": _join_text(system)}] if system else []
    messages += [message for item in items for message in _convert_item(item)]
    tools = [_convert_tool(tool) for tool in body.get("tools") or () if "function" in tool or "name" in tool]
    return [fields | {"messages": messages} | ({"tools": tools} if tools else {})]


def _convert_item(item: Json) -> Iterator[Json]:
    if (kind := item.get("type")) == "function_call":
        yield {
            "role": "assistant",
            "content": "",
            "tool_calls": [_build_call(item["call_id"], item["name"], item["arguments"])],
        }
    elif kind == "function_call_output":
        yield {"role": "tool", "tool_call_id": item["call_id"], "content": _join_text(item["output"])}
    elif kind not in _IGNORED_TYPES:
        content, message = item.get("content"), {name: item[name] for name in _MESSAGE_FIELDS if item.get(name)}
        parts = [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
        results, uses = ([part for part in parts if part.get("type") == name] for name in ("tool_result", "tool_use"))
        for result in results:
            yield {"role": "tool", "tool_call_id": result["tool_use_id"], "content": _join_text(result.get("content"))}
        if uses:
            message["tool_calls"] = [_build_call(use["id"], use["name"], json.dumps(use["input"])) for use in uses]
        if (text := _join_text(content)) or not results:
            yield message | {"role": item["role"], "content": text}


def _join_text(content: Any) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    parts = [{"text": part} if isinstance(part, str) else part for part in content]
    parts = [part for part in parts if part.get("type") not in ("tool_result", "tool_use", *_IGNORED_TYPES)]
    if not all("text" in part for part in parts):
        raise InputError("content", "has media or document blocks")
    return "\n".join(part["text"] for part in parts)


def _build_call(call_id: str, name: str, arguments: str) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def _convert_tool(tool: Json) -> Json:
    if "function" in tool:
        return tool
    parameters = tool.get("input_schema") or tool.get("parameters")
    function = {"name": tool["name"], "description": tool.get("description"), "parameters": parameters}
    return {"type": "function", "function": function}

"""A chat stream is of chunk objects from vLLM 0.33 on, and of serialized events before."""

import json
from collections.abc import AsyncIterator, Callable

from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionStreamResponse
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat

from ctx_engine.vllm.compat.patching import Untyped, patch_method
from ctx_engine.vllm.compat.versions import VERSION


def patch_chat_stream(wrapper: Callable[..., object]) -> None:
    if VERSION >= (0, 33):
        patch_method(OpenAIServingChat, "chat_completion_stream_generator_raw", wrapper)
        return
    patch_method(OpenAIServingChat, "chat_completion_stream_generator", wrapper)
    # Anthropic's handler converts the stream later, where the request is no longer known.
    convert = AnthropicServingMessages.message_stream_converter
    AnthropicServingMessages.message_stream_converter = lambda _, events: events
    AnthropicServingMessages.chat_completion_stream_generator = lambda handler, *args, **kwargs: convert(
        handler, OpenAIServingChat.chat_completion_stream_generator(handler, *args, **kwargs)
    )


async def edit_chunks(
    stream: AsyncIterator[Untyped], edit: Callable[[ChatCompletionStreamResponse], None]
) -> AsyncIterator[object]:
    """Yields the items of `stream`, after `edit` has changed each chunk in place."""
    async for item in stream:
        if isinstance(item, ChatCompletionStreamResponse):
            edit(item)
        elif isinstance(item, str) and item.startswith("data: {") and "choices" in (fields := json.loads(item[6:])):
            edit(chunk := ChatCompletionStreamResponse.model_validate(fields))
            item = f"data: {chunk.model_dump_json(exclude_unset=True, exclude_none=not chunk.choices)}\n\n"
        yield item

"""An agent whose search tool returns documents. A result that an earlier search returned becomes a reference.

ctx-engine serve MODEL --host 127.0.0.1 --enable-auto-tool-choice --tool-call-parser PARSER
python examples/agent.py [BASE_URL]
"""

import json
import os
import sys

from openai import OpenAI

MIN_SEARCHES, MAX_SEARCHES = 1, 4
CORPUS = {
    "notice": "Either party may end the lease with 30 days' written notice. The deposit does not count as last rent.",
    "deposit": "The deposit is two months' rent. It is returned within ten days of the handover, less any repairs.",
    "pets": "Cats and small dogs are allowed for an extra deposit of 200 euros. They must be kept off the stairs.",
}
PARAMETERS = {"type": "object", "properties": {"topic": {"enum": [*CORPUS]}}, "required": ["topic"]}
SEARCH = {"name": "search", "strict": True, "parameters": PARAMETERS | {"additionalProperties": False}}


def search_corpus(topic: str) -> list[dict[str, str]]:
    return [{"id": name, "text": text} for name, text in CORPUS.items() if name == topic or topic in text]


base_url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"
client = OpenAI(base_url=base_url, api_key=os.environ.get("OPENAI_API_KEY", "none"))
model, messages = client.models.list().data[0].id, [{"role": "user", "content": "How much do I get back, and when?"}]
for step in range(MAX_SEARCHES + 1):
    is_required = step < MIN_SEARCHES
    choice = {"type": "function", "function": {"name": "search"}} if is_required else "auto"
    reply = client.chat.completions.create(
        model=model,
        messages=messages,
        tools=[{"type": "function", "function": SEARCH}],
        tool_choice=choice if step < MAX_SEARCHES else "none",
        max_tokens=200,
        temperature=0,
    )
    messages.append((message := reply.choices[0].message).model_dump(exclude_none=True))
    for call in message.tool_calls or ():
        documents = search_corpus(**json.loads(call.function.arguments))
        messages.append({"role": "tool", "tool_call_id": call.id, "content": "", "documents": documents})
    if not message.tool_calls:
        break
print(message.content)
print(f"turns: {reply.ctx['messages']}, cached tokens: {reply.usage.prompt_tokens_details.cached_tokens}")

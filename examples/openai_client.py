"""Asks a ctx-engine server a question, and prints the answer's sources.

ctx-engine serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1
python examples/openai_client.py [BASE_URL]
"""

import os
import sys

from openai import OpenAI

import ctx_engine

base_url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"
client = OpenAI(base_url=base_url, api_key=os.environ.get("OPENAI_API_KEY", "none"))
extra = {
    "documents": [
        {"id": "lease", "page": 4, "text": "Either party may end the lease with 30 days' notice."},
        {"id": "rules", "text": "Bicycles belong in the yard, and not on the stairs."},
    ],
    "ctx": {"layout": "provenance", "constrain": True},
}
reply = client.chat.completions.create(
    model=client.models.list().data[0].id,
    messages=[{"role": "user", "content": "What is the notice period?"}],
    max_tokens=64,
    extra_body=extra,
    extra_headers={"X-Session-ID": ctx_engine.affinity_key(extra)},  # matters only behind a router
)
message = reply.choices[0].message
print(message.content)
for citation in message.citations:
    print(f"{citation['text']!r} rests on {[source['id'] for source in citation['sources']]}")
print(f"problems: {message.citation_problems}, cached tokens: {reply.usage.prompt_tokens_details.cached_tokens}")

"""A chat whose documents stay in their turns. Each is computed once, however often it is retrieved.

ctx-engine serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1
python examples/chat.py [BASE_URL]
"""

import os
import sys

from openai import OpenAI

CORPUS = {
    "notice": "Either party may end the lease with 30 days' written notice, counted from the first of the next month.",
    "deposit": "The deposit is two months' rent. It is returned within ten days of the handover, less any repairs.",
    "pets": "Cats and small dogs are allowed for an extra deposit of 200 euros. They must be kept off the stairs.",
}
RETRIEVALS = {
    "What is the notice period?": ["notice", "deposit"],
    "When is the deposit returned?": ["deposit", "notice"],
    "And if I have a cat?": ["pets", "deposit"],
}

base_url = sys.argv[1] if len(sys.argv) > 1 else "http://127.0.0.1:8000/v1"
client = OpenAI(base_url=base_url, api_key=os.environ.get("OPENAI_API_KEY", "none"))
model, messages = client.models.list().data[0].id, [{"role": "system", "content": "Answer in one sentence."}]
for question, names in RETRIEVALS.items():
    documents = [{"id": name, "text": CORPUS[name]} for name in names]
    messages.append({"role": "user", "content": question, "documents": documents})
    reply = client.chat.completions.create(model=model, messages=messages, max_tokens=40, temperature=0)
    messages.append({"role": "assistant", "content": reply.choices[0].message.content})
    references = [names[index] for index in reply.ctx["messages"][-1].get("references", [])]
    print(f"> {question}\n{messages[-1]['content']}")
    print(f"references: {references}, cached tokens: {reply.usage.prompt_tokens_details.cached_tokens}\n")

"""Runs LLMLingua-2 in its own environment: rates as arguments, a JSON list of texts in, and JSON out."""

import json
import sys
import time
from typing import Any

MODEL = "microsoft/llmlingua-2-bert-base-multilingual-cased-meetingbank"

if __name__ == "__main__":
    import torch
    from llmlingua import PromptCompressor

    rates, texts = [*map(float, sys.argv[1:])], json.load(sys.stdin)
    compressor = PromptCompressor(MODEL, device_map="cuda" if torch.cuda.is_available() else "cpu", use_llmlingua2=True)
    forward, outputs = compressor.model.forward, dict[str, Any]()

    def forward_once(input_ids: Any, **arguments: Any) -> Any:
        """A text's scores are the same at every rate."""
        if (key := str(input_ids.tolist())) not in outputs:
            outputs[key] = forward(input_ids, **arguments)
        return outputs[key]

    compressor.model.forward, options = forward_once, {"force_tokens": ["\n", "?", "."], "force_reserve_digit": True}
    start, results = time.perf_counter(), []
    for text in texts:
        # By default it pads every passage to 512 tokens, which affects only its speed.
        compressor.max_seq_len = min(len(compressor.tokenizer.tokenize(text)) + text.count("\n") + 4, 512)
        results.append(
            [compressor.compress_prompt([text], rate=rate, **options)["compressed_prompt"] for rate in rates]
        )
    print(json.dumps({"texts": results, "seconds": time.perf_counter() - start}))

"""Run on a base install: compiles every module, and imports each that needs no optional package."""

import importlib
import sys
from pathlib import Path

import ctx_engine

OPTIONAL_PACKAGES = {
    *("vllm", "torch", "triton", "transformers", "tokenizers", "jinja2", "prometheus_client", "openai"),
    *("haystack", "langchain_core", "llama_index"),
}
OPTIONAL_MODULES = ("vllm.", "kernels.", "integrations.", "compression.")

root, imported = Path(ctx_engine.__file__).parent, []
for path in sorted(root.rglob("*.py")):
    compile(path.read_bytes(), path, "exec")
    name = ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    try:
        if not name.startswith("__"):
            imported.append(importlib.import_module(f"ctx_engine.{name}"))
    except ModuleNotFoundError as error:
        if not (error.name in OPTIONAL_PACKAGES and name.startswith(OPTIONAL_MODULES)):
            raise
assert ctx_engine.pack({"messages": [{"role": "user", "content": "?"}], "documents": ["Text."]}).order == [0]
print(f"Python {sys.version.split()[0]}: imported {len(imported)} modules")

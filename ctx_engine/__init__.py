"""Orders RAG documents to hit vLLM's prefix cache. docs/python.md describes this API."""

from importlib import import_module
from typing import TYPE_CHECKING

# vLLM imports this package in every process, enabled or not, so each name loads on first use.
_MODULES = {
    "api.affinity": ("Affinity", "affinity_key"),
    "api.batch": ("plan_batch",),
    "api.compression": ("compress",),
    "api.packing": ("Packed", "pack"),
    "api.verification": ("verify",),
    "citations.answers": ("Answer",),
    "prompt.compressed": ("Compressed",),
    "request.documents": ("Document",),
    "request.errors": ("InputError",),
    "request.settings": ("Settings",),
    "vllm": ("enable",),
    "vllm.api.offline": ("chat",),
    "vllm.api.reply": ("Reply",),
}

if TYPE_CHECKING:
    from ctx_engine.api.affinity import Affinity as Affinity
    from ctx_engine.api.affinity import affinity_key as affinity_key
    from ctx_engine.api.batch import plan_batch as plan_batch
    from ctx_engine.api.compression import compress as compress
    from ctx_engine.api.packing import Packed as Packed
    from ctx_engine.api.packing import pack as pack
    from ctx_engine.api.verification import verify as verify
    from ctx_engine.citations.answers import Answer as Answer
    from ctx_engine.prompt.compressed import Compressed as Compressed
    from ctx_engine.request.documents import Document as Document
    from ctx_engine.request.errors import InputError as InputError
    from ctx_engine.request.settings import Settings as Settings
    from ctx_engine.vllm import enable as enable
    from ctx_engine.vllm.api.offline import chat as chat
    from ctx_engine.vllm.api.reply import Reply as Reply
else:
    __all__ = sorted(name for names in _MODULES.values() for name in names)

    def __getattr__(name: str) -> object:
        for module, names in _MODULES.items():
            if name in names:
                return getattr(import_module(f"{__name__}.{module}"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""Replaces vLLM's functions with wrappers."""

import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

type Untyped = Any  # a value that passes through a wrapper unread, or that vLLM does not type
type Original = Callable[..., Any]


def patch_method(owner: object, name: str, wrapper: Callable[..., object]) -> None:
    """`wrapper` receives the original as its first argument. `owner` is a class, an instance or a module."""
    original = getattr(owner, name)
    patched = functools.wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
    is_class_method = isinstance(owner, type) and inspect.ismethod(original)
    setattr(owner, name, staticmethod(patched) if is_class_method else patched)


def allow_rust_frontend() -> None:
    """Under `auto`, vLLM avoids its Rust front end for any installed plugin that it does not list as neutral."""
    with suppress(ImportError, AttributeError):  # while disabled, we must not fail on any vLLM version
        from vllm.entrypoints.launchers import frontend_selection

        frontend_selection._FRONTEND_NEUTRAL_GENERAL_PLUGINS |= {("ctx-engine", "ctx_engine")}

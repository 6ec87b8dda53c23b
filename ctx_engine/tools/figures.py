"""Figure output through matplotlib, an optional dependency."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from ctx_engine.request.errors import InputError, get_install_hint

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@contextmanager
def create_figure(path: Path, inches: tuple[float, float]) -> Iterator["Figure"]:
    """Yields an empty figure, then saves it in the format given by the suffix of `path`."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise InputError("--plot", f"requires matplotlib; {get_install_hint('plot')}") from None
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError("--plot", f"the suffix must be .png, .svg or .pdf; got {path.suffix!r}")
    figure = Figure(figsize=inches, layout="constrained")
    yield figure
    figure.savefig(path, dpi=120)


def escape_label(text: str) -> str:
    """Escapes dollar signs, which matplotlib parses as math delimiters."""
    return text.replace("$", r"\$")

"""Where the pages and sections of a long document start."""

import re
from bisect import bisect_right
from collections.abc import Sequence
from itertools import pairwise
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, NonNegativeInt

type Starts = Sequence[tuple[int, str]]  # ascending: a character offset, and the label from there on


class Part(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    start: NonNegativeInt
    label: Annotated[str, Field(min_length=1, max_length=256)]


type Parts = Annotated[list[NonNegativeInt | Part], Field(max_length=65_536)] | None


def list_starts(parts: Sequence[int | Part], length: int, first_label: str | None) -> Starts:
    """An offset alone is numbered, from `first_label` on if that starts with a number."""
    first = int(match[0]) if (match := re.match(r"\d{1,9}", first_label or "")) else 1
    if parts and isinstance(parts[0], int) and parts[0]:
        parts = [0, *parts]
    starts = [
        (part, str(number)) if isinstance(part, int) else (part.start, part.label)
        for number, part in enumerate(parts, first)
    ]
    if any(a > b for a, b in pairwise([*(start for start, _ in starts), length])):
        raise ValueError(f"offsets must ascend, and be at most the text's length of {length}")
    return starts


def find_form_feeds(text: str) -> list[int]:
    """Returns the start of each page, or [] if there is one. A final form feed starts no page."""
    starts = [match.end() for match in re.finditer("\f", text.rstrip())] if "\f" in text else []
    return [0, *starts] if starts else []


def find_label(starts: Starts, offset: int) -> str | None:
    index = bisect_right(starts, offset, key=lambda entry: entry[0])
    return starts[index - 1][1] if index else None

"""Tokenizes parts of a prompt separately, so that their token ids can be concatenated."""

import hashlib
import json
import re
from array import array
from bisect import bisect_left
from collections.abc import Buffer, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from ctx_engine.prompt.escaping import escape
from ctx_engine.request.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

type TokenIds = array[int]
type TokenizerSource = str | Path | PreTrainedTokenizerBase  # a model's name or directory, or its tokenizer

# A document is stored behind the end of this text, so that its KV is that of a later document, and not of a first one.
NEUTRAL_TEXT = (
    "Tides\nThe sea rises and falls twice a day, because the Moon and the Sun pull on the water. The range is widest "
    "when the two are in line. Harbours publish tables of the times.\n\nBread\nDough is made of flour, water and salt. "
    "It is left to rise for some hours, and then baked in a hot oven.\n\n"
)
NEUTRAL_PREFIX_LEN = 64  # tokens, which fill whole blocks of the usual sizes

# Gemma's vocabulary has these as added tokens, and they are ordinary text.
_HTML_TAG = re.compile(
    r"</?(?:a|b|i|u|em|strong|sub|sup|code|span|div|img|ul|li|h\d|table|caption|t[rhd]|t(?:head|body|foot)|blockquote"
    r"|html|body|iframe|footer)>"
)


def compute_digest(*parts: Buffer | str | None) -> int:
    """Returns 63 bits that are the same in every process."""
    data = b"".join([json.dumps(part).encode() if isinstance(part, str | None) else part for part in parts])
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest()) >> 1


def estimate_num_tokens(text: str) -> float:
    """The estimate wherever no tokenizer runs: four bytes of UTF-8 per token."""
    return len(text.encode(errors="replace")) / 4


def load_tokenizer(source: TokenizerSource) -> "PreTrainedTokenizerBase":
    if not isinstance(source, str | Path):
        return source
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise InputError("tokenizer", "requires the packages `transformers` and `jinja2`") from None
    try:
        return AutoTokenizer.from_pretrained(source)
    except (OSError, ValueError) as error:
        raise InputError("tokenizer", f"cannot load {source}: {str(error).splitlines()[0]}") from None


class Encoder(Protocol):
    control_pattern: re.Pattern[str] | None  # matches the first character of each control token that `escape` lacks
    neutral_prefix: list[int]

    def encode_texts(self, texts: Sequence[str]) -> list[TokenIds]: ...

    def count_trailing_tokens(self, token_ids: Sequence[int], text: str) -> int: ...


class TokenEncoder:
    """Wraps a Hugging Face tokenizer, or one of vLLM's with that interface. Thread-safe."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer, self._backend = tokenizer, None
        # vLLM deep-copies its tokenizer for each concurrent caller, which takes seconds in a burst. One private copy
        # of the Rust backend serves all threads, since nothing changes its settings.
        if (backend := getattr(tokenizer, "backend_tokenizer", None)) is not None:
            self._backend = type(backend).from_str(backend.to_str())
            self._backend.no_truncation()
            self._backend.no_padding()
            self._backend.encode_special_tokens = tokenizer.split_special_tokens
        self._context_lens = {context: len(self._encode_batch([context])[0]) for context in "\nA"}
        self.bos_ids = bos_ids = [token for token in tokenizer.encode("")[:1] if token == tokenizer.bos_token_id]
        self.neutral_prefix = [*bos_ids, *self.encode_texts([NEUTRAL_TEXT])[0][len(bos_ids) - NEUTRAL_PREFIX_LEN :]]
        # Added tokens that are plain words or white space only extend the vocabulary.
        added = (t for t in tokenizer.get_added_vocab() if re.match(r"[^\w\s].*[^\w\s]$", t) and not _HTML_TAG.match(t))
        controls = {token for token in {*tokenizer.all_special_tokens, *added} if token and escape(token) == token}
        self.control_ids = [index for token, index in tokenizer.get_added_vocab().items() if token in controls]
        self.control_ids, self.eos_id = sorted({*self.control_ids, *tokenizer.all_special_ids}), tokenizer.eos_token_id
        pattern = "|".join(f"{re.escape(token[0])}(?={re.escape(token[1:])})" for token in sorted(controls))
        self.control_pattern = re.compile(pattern) if pattern else None

    def encode_texts(self, texts: Sequence[str]) -> list[TokenIds]:
        """Returns the token ids that each text has after a line break and before a word.

        Without that context SentencePiece would prepend a space, and other tokenizers would merge final line breaks.
        Leading white space would merge with a line break, so such a text follows a word.
        """
        contexts = [*map(_select_context, texts)]
        encoded = self._encode_batch([f"{context}{text}A" for context, text in zip(contexts, texts, strict=True)])
        return [array("i", ids[self._context_lens[c] : -1]) for c, ids in zip(contexts, encoded, strict=True)]

    def locate_token_ends(self, text: str) -> list[int]:
        """Returns the offset in `text` at which each token of `encode_texts` ends."""
        if self._backend is None:
            raise InputError("ctx.probe_regions", "requires a tokenizer that reports offsets, such as Hugging Face's")
        context = _select_context(text)
        offsets = self._backend.encode(f"{context}{text}A", add_special_tokens=False).offsets
        return [end - len(context) for _, end in offsets[self._context_lens[context] : -1]]

    def count_trailing_tokens(self, token_ids: Sequence[int], text: str) -> int:
        """Counts the tokens from the last occurrence of `text` to the end, or all tokens if it does not occur."""
        starts, decode = range(len(token_ids)), self._tokenizer.decode
        first_without = bisect_left(starts, True, key=lambda start: text not in decode(list(token_ids[start:])))
        return len(token_ids) - max(first_without - 1, 0)

    def encode_prompts(self, texts: list[str]) -> list[TokenIds]:
        """Returns the token ids of whole prompts, to which nothing is added."""
        return [array("i", ids) for ids in self._encode_batch(texts)]

    def has_letter(self, token_id: int) -> bool:
        """A token with a part of a character counts as a letter."""
        return any(c.isalpha() or c == "\N{REPLACEMENT CHARACTER}" for c in self._tokenizer.decode([token_id]))

    def _encode_batch(self, texts: list[str]) -> list[list[int]]:
        if self._backend is None:
            return [self._tokenizer.encode(text, add_special_tokens=False) for text in texts]
        return [encoding.ids for encoding in self._backend.encode_batch_fast(texts, add_special_tokens=False)]


def _select_context(text: str) -> str:
    return "A" if text[:1].isspace() else "\n"


def find_unique(data: bytes, subsequence: TokenIds) -> int | None:
    """Returns the start index of `subsequence` in the token ids that `data` packs, if it occurs exactly once."""
    start = data.find(pattern := subsequence.tobytes())
    if start < 0 or start % subsequence.itemsize or data.find(pattern, start + 1) >= 0:
        return None
    return start // subsequence.itemsize

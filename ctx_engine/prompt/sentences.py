"""Sentences and search terms in any script, by Unicode properties alone."""

import unicodedata
from collections.abc import Iterator
from typing import Literal
from zlib import crc32

import numpy as np
import regex

type Span = tuple[int, int]

MAX_BYTES = 320  # a longer sentence is split at a clause, else at a space, else between graphemes

_CLOSERS = r"""[\p{Pe}\p{Pf}"']*+"""
# Words that seldom have a capital inside a sentence.
OPENERS = frozenset(
    "The A An This That These Those There He She It They We You I His Her Its Their Our In On At As After Before "  # noqa: SIM905
    "By For From With When While If But And However Although Since During According Both Each Every Some Many Most "
    "Der Die Das Ein Eine Es Er Wir Im Le La Les Il Elle Un Une El Los Las En".split()
)
_OPENER = "|".join(sorted(OPENERS))
_ABBREVIATIONS = (
    "approx|appr|aprox|etc|ca|cca|circ|incl|excl|resp|esp|est|dept|govt|max|min|avg|vol|fig|sec|art|para|ch|chap|nos?|op|al|viz|ibid"
    "|env|av|ex|usw|sog|ehem|gem|insb|allg|bes|geb|gest|verh|entspr|einschl|pág|núm|proc|ver|rev|ref|tel|ext"
    "|Messrs|Assoc|Admin|Gesch|Subsec|Subpara|Sched|Const|Comdr|Lieut|Amend|Suppl|Calif|Ziff|Approx|Chapt"
)
# Before a full stop, these may be an abbreviation or an ordinal. A wrong cut can drop a negation, so none is made.
_DOUBTFUL = (
    rf"\b(?:{_ABBREVIATIONS}|(?!May|Ju[nl][ey])\p{{Lu}}\p{{Ll}}{{0,3}}|\p{{Ll}}|[b-df-hj-np-tv-xz]{{2,6}}|\p{{Ll}}{{1,6}}(?:[gkt]l|bd|sb)"
    r"|\p{Cyrillic}{1,4}|(?<![.,]\b)\d{1,3}|[IVX]{1,5}|\p{L}\.\p{L}{1,3})"
)
_END = regex.compile(
    # A full stop needs a space after it, and then neither a lower-case letter nor a number.
    rf"\.(?={_CLOSERS}\s)(?:(?<!{_DOUBTFUL}\.)|(?<!\b(?:e\.g|i\.e|vs|cf)\.)(?= (?:[¿¡]|(?:{_OPENER}) )))"
    rf"{_CLOSERS}(?=\s++[^\p{{Ll}}\p{{N}}\p{{Sc}}§])"
    rf"|[!?;]{_CLOSERS}(?=\s++[\p{{Lu}}\p{{Lo}}¿¡])"  # the semicolon is Greek's question mark
    # Other scripts' stops need no space. Some are also decimal points, or the first half of an emoji.
    rf"|(?!(?<=\d)[．﹒]\d)[\p{{Sentence_Terminal}}--[.!?]]++{_CLOSERS}(*SKIP)(?![\p{{M}}\u200d])"
    r"|\n(?![^\S\n]*+\p{Ll})"  # a line that continues in lower case is soft-wrapped
    r"|[\p{Thai}\p{Lao}](?= [\p{Thai}\p{Lao}])",
    regex.V1,
)
_SPLIT_PATTERNS = [regex.compile(rf"(?r){pattern}") for pattern in (r"[,;:،]\s|[，、；]", r"\s")]
_GRAPHEME = regex.compile(r"\X")

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}ー"
_TERM = regex.compile(rf"([\w--[{UNSPACED}]]+)|([{UNSPACED}]+)", regex.V1)
_ACCENTS = regex.compile(r"[\u0300-\u036f\u064b-\u0652]")
_MARK_RUN = regex.compile(r"(\p{M}{32})(?=\p{M})")
_STEM_LENGTH = 6  # letters; a crude stemmer that suits any language with suffixes
_HASH_BITS, _SHIFT = 29, 3  # of a term's 32; the rest hold its length
_ASCII_WORD_CHARACTERS = {code: regex.sub(r"\W", " ", chr(code).lower()) for code in range(128)}


def split_sentences(text: str) -> Iterator[str]:
    return (piece for span in find_sentence_spans(text) for piece in split_sentence(text, *span))


def split_sentence(text: str, start: int, end: int) -> Iterator[str]:
    """Yields stripped substrings of `text[start:end]`, in order, of at most MAX_BYTES each."""
    while start < end:
        stop = _find_split(text, start, end)
        if piece := text[start:stop].strip():
            yield piece
        start = stop


def find_sentence_spans(text: str, start: int = 0, stop: int | None = None) -> Iterator[Span]:
    """Yields the span of each sentence, of any length, without surrounding whitespace."""
    stop = len(text) if stop is None else stop
    for end in [*(match.end() for match in _END.finditer(text, start, stop)), stop]:
        sentence = text[start:end]
        if trimmed := sentence.lstrip():
            yield end - len(trimmed), start + len(sentence.rstrip())
        start = end


def _find_split(text: str, start: int, end: int) -> int:
    window = text[start : min(end, start + MAX_BYTES)].encode()[:MAX_BYTES].decode(errors="ignore")
    limit = start + len(window)
    if limit == end:
        return end
    for pattern in _SPLIT_PATTERNS:
        if match := pattern.search(text, start + len(window) // 2, limit):
            return match.end()
    *_, last = _GRAPHEME.finditer(text[start : limit + 1])  # a slice, or each flag would look back over all before it
    return start + last.start() if last.start() else limit


def normalize_unicode(form: Literal["NFC", "NFKD"], text: str) -> str:
    """Cuts long runs of combining marks first, which older interpreters sort in quadratic time."""
    if unicodedata.is_normalized(form, text):
        return text
    return "".join([unicodedata.normalize(form, piece) for piece in _MARK_RUN.split(text)])


def hash_terms(text: str) -> list[int]:
    """Returns hashes of word stems, and of character bigrams in scripts without word spacing."""
    # No cache of words: one shared between salts would show in timing, and a cold one slows the first requests.
    if text.isascii():
        terms = text.translate(_ASCII_WORD_CHARACTERS).split()
    else:
        text = normalize_unicode("NFC", _ACCENTS.sub("", normalize_unicode("NFKD", text))).casefold()
        terms = [term for word, run in _TERM.findall(text) for term in ([word] if word else _split_bigrams(run))]
    return [
        len(stem := term[:_STEM_LENGTH].removesuffix("s") or term) << _HASH_BITS | crc32(stem.encode()) >> _SHIFT
        if term.isalpha()
        else _STEM_LENGTH << _HASH_BITS | crc32(term.removeprefix(" ").encode()) >> _SHIFT
        for term in terms
    ]


def _split_bigrams(run: str) -> list[str]:
    """The leading space keeps a bigram from being read as a short word."""
    return [f" {run[index : index + 2]}" for index in range(max(len(run) - 1, 1))]


def get_term_lengths(digests: np.ndarray) -> np.ndarray:
    """Returns each term's stem length, at most `_STEM_LENGTH`. Numbers and bigrams have the maximum."""
    return digests >> _HASH_BITS

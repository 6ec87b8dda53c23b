"""Quotes that legal style has shortened or fitted to a sentence, with `...` or square brackets."""

from collections.abc import Sequence
from itertools import islice, pairwise

import regex

from ctx_engine.citations.quotes import Quote, QuoteIndex
from ctx_engine.prompt.sentences import Span, find_sentence_spans

MAX_GAP = 2000  # characters that one ellipsis may stand for
MAX_ATTEMPTS = 32  # occurrences of the first piece
NEGATION = regex.compile(
    r"(?i)\b(?:not?|non|never|none|nor|neither|nobody|nothing|nowhere|cannot|without|unable|unless|except|exclud\w+"
    r"|hardly|den(?:y|ies|ied)|refus(?:e[sd]?|ing)|fail(?:s|ed|ure)? to|prohibit\w*|forbid\w*|false(?:ly)?|untrue"
    r"|nicht\w?|kein\w*|nie|niemals|weder|ohne|ne|pas|jamais|aucune?|sans|ni|nunca|ningun\w*|ningún|sin|não|nem|sem|mai|senza"
    r"|niet|geen|zonder|inte|ej|ikke|ei|не|нет|ни|без|لا|لم|لن|ليس|لیس|לא|אין|नहीं|δεν|değil|không|tidak|bukan)\b"
    r"|n['’]t\b|\bn['’]|[不未无無非没沒勿禁否]|ない|なかっ|ません|않|없|못|아니|불가|ไม่"
)
_ELLIPSIS = r"[\[(]?(?:\.\s?\.\s?\.(?:\s?\.)?|…++|\* \* \*)[\])]?"
_GAP = regex.compile(rf"{_ELLIPSIS}|\[[^\[\]]{{0,100}}+\]")
_LETTER = regex.compile(r"(?<!\w)\[(\p{L})\](?=\p{L}|\s)")  # [t]he
_ENDING = regex.compile(r"\b(\p{L}++)\[(?:s|es|e?d|ing|)\]")  # return[s], which may replace another ending
_NOTE = regex.compile(r"(?i)\s?[\[(](?:sic|emphasis [\w ]{1,20})[\])]")


def locate_pieces(index: QuoteIndex, pieces: Sequence[str], max_gap: int) -> list[Span]:
    """Returns the spans of the first run of `pieces`, in order and at most `max_gap` apart, or []."""
    first, *others = [quote for quote in map(Quote, pieces) if quote.skeleton] or [Quote("")]
    for span in islice(index.find_spans(first), MAX_ATTEMPTS):
        spans = [span]
        for quote in others:
            if (found := next(index.find_spans(quote, spans[-1][1]), None)) is None:
                return []
            spans.append(found)
        if all(b[0] - a[1] <= max_gap for a, b in pairwise(spans)):
            return spans
    return []


def find_abridgement(index: QuoteIndex, text: str, quote: str) -> tuple[Span, list[str]] | None:
    """Returns the span of `text` that `quote` abridges, and what it omits. None if that adds or omits a negation."""
    plain = _ENDING.sub(r"[\1]", _LETTER.sub(r"\1", _NOTE.sub("", quote)))
    gaps, pieces = _GAP.findall(plain), _GAP.split(plain)
    if (plain == quote and not gaps) or any(NEGATION.search(gap) or regex.search(r"\d", gap) for gap in gaps):
        return None
    if regex.search(r"\]\p{L}|\p{L}\[", regex.sub(_ELLIPSIS, " ", plain)) and plain.isascii():  # [un]able
        return None
    if not (spans := locate_pieces(index, pieces, MAX_GAP)):
        return None
    (start, _), (_, end), omitted = spans[0], spans[-1], [text[a[1] : b[0]] for a, b in pairwise(spans)]
    if not Quote(pieces[0]).skeleton:  # an outer ellipsis stands for the rest of that sentence
        *_, (sentence_start, _) = find_sentence_spans(text, max(start - MAX_GAP, 0), spans[0][1])
        omitted.insert(0, text[min(sentence_start, start) : start])
    if not Quote(pieces[-1]).skeleton:
        omitted.append(text[end : next(find_sentence_spans(text, end - 1, min(end + MAX_GAP, len(text))))[1]])
    omitted = [part.strip() for part in omitted if Quote(part).skeleton]
    return None if any(map(NEGATION.search, omitted)) else ((start, end), omitted)

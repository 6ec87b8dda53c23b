"""The numbers, dates and names of a text, in forms that can be compared."""

from collections.abc import Iterator
from decimal import Decimal
from typing import NamedTuple

import regex

from ctx_engine.citations.tokens import HAN_NUMERALS, NUMBER_WORDS, SCALE_WORDS
from ctx_engine.prompt.sentences import OPENERS, normalize_unicode

_MONTHS = "January February March April May June July August September October November December".split()  # noqa: SIM905
_ORDINALS = "first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth".split()  # noqa: SIM905
_VALUES = NUMBER_WORDS | SCALE_WORDS | {word: number for number, word in enumerate(_ORDINALS, 1)}
_MONTH = rf"(?P<month>{'|'.join(f'{name[:3]}(?:{name[3:]})?' for name in _MONTHS)}|Sept)\b\.?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?\b"
_NUMBER_WORD = rf"(?i:{'|'.join(_VALUES)})\b"
_FACT = regex.compile(
    rf"\b(?:{_MONTH} {_DAY}|{_DAY}\.? (?:of )?{_MONTH}|(?P<year>\d{{4}})-(?P<iso_month>\d\d)-(?P<day>\d\d)\b)"
    r"|(?P<digits>(?:(?<![\w)])[-−–])?(?:\d{1,3}(?:[,\s]\d{3}(?!\d)){1,8}+(?:\.\d+)?|\d{1,24}(?:[.,]\d{1,24})?))"
    rf"(?: ?(?P<scale>(?i:{'|'.join(SCALE_WORDS)}))\b)?"
    rf"|\b(?P<words>{_NUMBER_WORD}(?:(?:[ -]|(?<=hundred) and ){_NUMBER_WORD}){{0,8}})"
    rf"|(?P<han>[{HAN_NUMERALS}]{{2,}}|[{HAN_NUMERALS}](?=[天年月日个個元]))"
    r"|(?P<name>\b[\p{Lu}\p{Ll}][\p{Lu}\p{Ll}\p{M}]*+)"
)
_ACCENTS = regex.compile(r"\p{M}")
_STEM_LENGTH = 6


class Fact(NamedTuple):
    start: int
    end: int
    keys: frozenset[object]  # a source must have one of them


def _get_stem(word: str) -> str:
    word = word if word.isascii() else _ACCENTS.sub("", normalize_unicode("NFKD", word))
    return word.casefold().removesuffix("s")


def _parse_words(words: str) -> int:
    total = current = 0
    for value in (_VALUES[word] for word in regex.findall(r"\w+", words.lower()) if word != "and"):
        if value > 100:
            total, current = total + (current or 1) * value, 0
        else:
            current = (current or 1) * 100 if value == 100 else current + value
    return total + current


def _parse_fact(match: regex.Match[str]) -> set[object]:
    if match["day"]:
        month = int(match["iso_month"] or [name[:3] for name in _MONTHS].index(match["month"][:3]) + 1)
        return {(month, int(match["day"]))}
    if digits := match["digits"]:
        digits, scale = (
            regex.sub(r"\s", "", regex.sub("[−–]", "-", digits)),
            _VALUES.get((match["scale"] or "").lower(), 1),
        )
        # A comma groups digits in some languages, and a point in others.
        forms = [digits.replace(",", "")] if regex.search(r",\d{3}(?!\d)", digits) else [digits.replace(",", ".")]
        return {Decimal(form) * scale for form in forms}
    if match["words"]:
        return {_parse_words(match["words"])}
    return {match["han"] or _get_stem(match["name"])}


def collect_keys(text: str) -> set[object]:
    """Returns all that `text` supports. A date also supports its parts, and several words their initials."""
    keys = set[object]()
    for match in _FACT.finditer(text):
        keys |= (found := _parse_fact(match))
        if match["day"]:
            ((month, day),) = found  # type: ignore[misc]
            keys |= {day, int(match["year"] or day), _get_stem(_MONTHS[month - 1] if 0 < month < 13 else "")}  # type: ignore[has-type]
        elif match["words"]:
            keys.update(map(_get_stem, regex.findall(r"\w+", match[0])))
    keys.update(int(years[1] + years[2]) for years in regex.finditer(r"\b(\d\d)\d\d ?[-–/] ?(\d\d)\b", text))
    phrases = regex.findall(r"\b\p{Lu}\w*+(?:(?:\.| | of | of the | and )\p{Lu}\w*+)+", text)
    keys.update(_get_stem("".join(regex.findall(r"\b\p{Lu}", phrase))) for phrase in phrases)
    return keys | {("stem", key[:_STEM_LENGTH]) for key in keys if isinstance(key, str)}


def find_facts(text: str, start: int, end: int) -> Iterator[Fact]:
    """Yields those of one sentence. Its first word is capitalized anyway, so that is a name only before another."""
    for index, match in enumerate(_FACT.finditer(text, start, end)):
        if name := match["name"]:
            is_first = index == 0 or regex.search(
                r"(?r)[:\"“‘(]\W*\Z", text, pos=max(match.start() - 4, start), endpos=match.start()
            )
            if (
                not name[0].isupper()
                or len(name) < 2
                or (is_first and not name.isupper() and not _starts_name(text, match))
            ):
                continue
        elif (match["words"] or "").lower() in ("one", *_ORDINALS[:2]):  # which are seldom quantities
            continue
        keys = _parse_fact(match) | (
            {("stem", _get_stem(name)[:_STEM_LENGTH])} if name and len(name) > _STEM_LENGTH + 1 else set()
        )
        yield Fact(*match.span(), frozenset(keys))


def _starts_name(text: str, word: regex.Match[str]) -> bool:
    return word[0] not in OPENERS and bool(regex.match(r" \p{Lu}\p{Ll}|['’]s\b", text, pos=word.end()))

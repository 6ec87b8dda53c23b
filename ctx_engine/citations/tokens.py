"""Splits text into the tokens by which quotes are compared. A quote can start and end only between two of them.

A token is a whole word or number, a character of a script without spaces, or a punctuation mark. White space, Markdown
emphasis, and the hyphens that break a word at a line's end belong to no token.
"""

import regex

from ctx_engine.prompt.sentences import UNSPACED, normalize_unicode

NUMBER_WORDS = dict(
    zip(
        "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen "  # noqa: SIM905
        "seventeen eighteen nineteen twenty thirty forty fifty sixty seventy eighty ninety".split(),
        [*range(20), *range(20, 100, 10)],
        strict=True,
    )
)
SCALE_WORDS = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
HAN_NUMERALS = "〇零一二两兩三四五六七八九十百千万萬亿億"
DASHES, INVISIBLE = "‐‑‒–—―−﹣－", "\u00ad\u200b\u2060\ufeff"
_TO_ASCII = (
    dict.fromkeys(DASHES, "-")
    | dict.fromkeys('"“”„‟«»‘’‚‛‹›「」『』＂ʼ', "'")
    | dict.fromkeys(INVISIBLE, "")
    | {character: " " for character in map(chr, range(0x80, 0x3001)) if character.isspace()}
    | {"…": "...", "⁄": "/", "，": ",", "：": ":", "；": ";", "（": "(", "）": ")", "！": "!", "？": "?", "％": "%"}
)
_LINK = regex.compile(r"!?\[([^\[\]]{0,500}+)\]\((?:[^\s()]|\([^\s()]{0,200}+\)){1,2000}+(?: \"[^\"\n]{0,200}+\")?\)")
_LETTER = rf"[[\p{{L}}\p{{M}}\p{{N}}]--[[{UNSPACED}]--\p{{Hangul}}]]"
_WRAP = r"(?:[^\S\n]*+\n[\s>]*+)?"
_HYPHEN = r"[-‐‑‒–]"
_NUMBER_WORD = rf"(?i:{'|'.join([*NUMBER_WORDS, *SCALE_WORDS])})"
_SCALE_WORD = "|".join(r"(?:[-\u00ad]\s*+)?".join(word) for word in SCALE_WORDS)  # however it is hyphenated
_JOINER = (
    rf"[*_]++(?!(?<=\d\*+)\d)|[{INVISIBLE}]++{_WRAP}|\**+{_HYPHEN}\**+{_WRAP}"
    r"|(?<=\p{L})[-\u00ad]\s++(?=\p{Ll})(?!(?:and|or|to|und|oder|bis|bzw)\b)"  # lines that were joined with a space
    r"|(?<=\d)[.,:/⁄'’−](?=\d)|(?<=(?<!\d)\d{1,3})\s(?=\d{3}(?!\d)|\d\d?/\d|\p{No})|(?<=[nN])['’](?=[tT]\b)"
    rf"|(?=\s)(?<=\d)[\s*_]++(?=(?i:{_SCALE_WORD}|millions|milli(?:on|ard)en?|mio|mrd|bn)(?!\p{{L}}))"
    rf"|(?=\s)(?<=[eoyrxndEOYRXND])(?=\s++{_NUMBER_WORD}\b)(?<=\b{_NUMBER_WORD})\s++"
)
_SIGN = r"(?:(?<![\w)%])[-+‐‑‒–−±<>≤≥~]\p{Sc}?|(?<![\w.])\.)(?=\d)"
_NUMERAL = rf"(?:[{HAN_NUMERALS}]|\d++(?:[.,]\d++)*+)"
_SKIPPED = (
    rf"[\s_`{INVISIBLE}]++|\*++(?!(?<=\d\*+)\d)|\\(?=\p{{P}})|(?=[>#])(?<=(?m:^)[ \t>]{{0,16}})(?:>(?!\d)|#{{1,6}} )"
)
TOKEN = regex.compile(
    rf" ?\K(?:[A-Za-z]++(?=[,.;]| (?:[acdgi-lp-ru-y]|(?!{_NUMBER_WORD}\b)[A-Za-z]))|[,;()]|\.(?= ))"  # only for speed
    rf"|(?:{_SKIPPED})++(*SKIP)(*FAIL)"
    rf"|(?:{_SIGN})?(?!\d[\d.,]*+[{HAN_NUMERALS}]){_LETTER}++(?:(?:{_JOINER}){_LETTER}++)*+(?:(?<=\d)\s?[%％‰])?"
    rf"|(?:[不未无無非没沒负負]{_WRAP}[*_]*+)*(?:{_SIGN})?"  # a negating prefix or suffix is part of its word
    rf"(?:{_NUMERAL}(?:{_WRAP}(?:点|分之)?{_NUMERAL})*+|[\p{{Katakana}}ー](?:{_WRAP}[\p{{Katakana}}ー])*+|[{UNSPACED}]\p{{M}}*+)"
    rf"(?:{_WRAP}(?:ない|なかっ|なく|ません|ず))?"
    r"|-{2,3}|\.{3}|\p{Regional_Indicator}{1,2}\p{M}*+|\X",  # `\X` looks back over all flags before it
    regex.V1,
)
_PUNCTUATION = bytes(code for code in range(128) if not chr(code).isalnum())
_INNER_HYPHEN = regex.compile(r"-(?<=[^\0\d]-)(?=[^\0\d])|-(?<=[^\0]-)(?=[^\0\d])|-(?=-)")
_MARKUP = regex.compile(r"[\s_]++|[*>](?<=[^\0][*>])")
_LOOSE_HYPHEN = regex.compile(rf"{_HYPHEN}\s|\u00ad")
_UNIT = regex.compile(r"(?i)([\d.,]*+)([mpzyk]?)(wh?|v|ah?|hz|pa|b|bit|bps|j|g|m|l|s|n|ω|sv|gy|t|mol|f|bq|ev)")


def _fold_characters(text: str) -> str:
    if text.isascii():
        return text.lower().replace('"', "'")
    text = normalize_unicode("NFC", text).casefold()
    for character in filter(text.__contains__, _TO_ASCII):
        text = text.replace(character, _TO_ASCII[character])
    return text


def blank_links(text: str) -> str:
    """Replaces the markup of Markdown links by spaces, so that offsets stay."""
    return _LINK.sub(lambda link: (" " * (link.start(1) - link.start()) + link[1]).ljust(len(link[0])), text)


def compute_key(tokens: list[str]) -> bytes:
    """Returns the normalized tokens, each followed by a NUL."""
    text = _fold_characters("\0".join(["", *tokens, ""]))
    return _INNER_HYPHEN.sub("", _MARKUP.sub("", text))[1:].encode(errors="surrogatepass")


def compute_skeleton(text: str) -> bytes:
    """Returns `text` without white space and punctuation. Texts with equal keys have equal skeletons."""
    return _fold_characters(text).encode(errors="surrogatepass").translate(None, _PUNCTUATION)


def changes_meaning(quoted: str, original: str, follows_number: bool) -> bool:
    """Whether two tokens with one key are different words, as `re-sign` and `resign` are, or `mW` and `MW`."""
    if not _LOOSE_HYPHEN.search(quoted + original) and ("-" in _fold_characters(quoted)) != (
        "-" in _fold_characters(original)
    ):
        return True
    first, second = _UNIT.fullmatch(quoted), _UNIT.fullmatch(original)
    if not (first and second) or (first[2] + first[3]).lower() == "pm":
        return False
    is_quantity = (
        follows_number or first[1] or any(unit[2].islower() and not unit[3].islower() for unit in (first, second))
    )
    has_other_prefix = first[2] != second[2] and first[2].lower() != "k"
    has_other_base = (
        first[3][0] != second[3][0]
        and first[3].lower() in ("b", "bps", "g", "m", "s", "t")
        and (first[3][0] in "bB" or not first[2])
    )
    return bool(is_quantity and (has_other_prefix or has_other_base))

"""Detects a question that names a document by its position, such as "the first document" or "source 2".

A false positive costs only a cache hit, so the patterns are broad. Each row has a language's ordinals and nouns.
"""

import re

MAX_CHARACTERS = 2048  # read from each end of the question
WINDOW = 64  # characters on each side of a noun in which its position is sought
_SPACED = {
    "English": (
        r"first|second|third|fourth|fifth|sixth|seventh|eighth|ninth|tenth|last|final|penultimate|top|bottom|former"
        r"|latter|middle|\d+(?:st|nd|rd|th)",
        r"(?:doc|document|source|passage|snippet|excerpt|chunk|result|text|article|paragraph|file|attachment|reference"
        r"|context|extract)s?",
    ),
    "German": (
        r"(?:erst|zweit|dritt|viert|fünft|sechst|siebt|acht|neunt|zehnt|letzt|vorletzt)e[mnrs]?|\d+\.",
        r"dokument\w{0,2}|quellen?|abschnitt\w{0,2}|passagen?|text\w{0,2}|datei\w{0,2}|artikel\w?|ergebnis\w{0,3}",
    ),
    "French": (
        r"premi(?:er|ère|ere)s?|seconde?s?|\w{3,6}i[èe]mes?|derni(?:er|ère|ere)s?|\d+(?:er|re|e|ème)",
        r"(?:document|source|passage|extrait|texte|fichier|article|résultat)s?",
    ),
    "Spanish and Portuguese": (
        r"primer[oa]?s?|primeir[oa]s?|tercer[oa]?|terceir[oa]|(?:segund|[cq]uart|quint|sext|(?:pen)?[úu]ltim)[oa]s?"
        r"|\d+\.?[ºª]",
        r"(?:documento|fuente|fonte|pasaje|passage[mn]|trecho|fragmento|texto|archivo|arquivo|artículo|artigo"
        r"|resultado)s?",
    ),
    "Italian": (
        r"(?:prim|second|terz|quart|quint|sest|ultim|penultim)[oaie]",
        r"document[oi]|font[ei]|passaggio?|bran[oi]|test[oi]|articol[oi]|risultat[oi]",
    ),
    "Dutch": (r"eerste|tweede|derde|vierde|vijfde|laatste", r"document(?:en)?|bron(?:nen)?|tekst(?:en)?|fragment"),
    "Russian": (
        r"(?:перв|втор|трет|четв[её]рт|пят|шест|последн|предпоследн)\w{1,3}|\d+-\w{1,3}",
        r"(?:документ|источник|отрыв[ок]|фрагмент|текст|файл|стать|результат)\w{0,3}",
    ),
}
_CARDINALS = r"one|two|three|four|five|six|seven|eight|nine|ten"
_NUMBER = rf"(?:(?:number|n[or]\.?|n[º°]|nummer|num[ée]ro|número|номер)\s?)?[#№\[(]?\s?(?:\d{{1,3}}|{_CARDINALS})\b"
_CJK_NOUNS = (
    r"文[档檔件章献獻本書]|资料|資料|材料|来源|來源|段落|片段|[结結]果"
    r"|出典|ドキュメント|ソース|記事|문서|자료|출처|문단|결과"
)
_CJK_ORDINALS = (
    r"第\s?[\d一二三四五六七八九十]{1,3}|最[后後初]|首[个個篇份]|[\d一二三四五六七八九十]{1,3}(?:番目|つ目)"
    r"|번\s?째|마지막|처음"
)
_NOUN = re.compile(rf"\b(?:{'|'.join(nouns for _, nouns in _SPACED.values())}|one)|\[\d|{_CJK_NOUNS}")
_PATTERN = re.compile(
    "|".join(
        [
            # At most two words lie between an ordinal and its noun: "the last two retrieved passages".
            *(
                rf"\b(?:(?:{ordinals})(?:[\s-]\w++){{0,2}}?\s(?:{nouns})\b|(?:{nouns})\s?{_NUMBER})"
                for ordinals, nouns in _SPACED.values()
            ),
            r"\b(?:first|second|third|last)\sone\b|(?<![\w\])])\[\d{1,2}\]",
            rf"(?:{_CJK_ORDINALS}).{{0,4}}?(?:{_CJK_NOUNS})|(?:{_CJK_NOUNS})\s?[\d一二三四五六七八九十]",
        ]
    )
)


def names_position(question: str) -> bool:
    if len(question) > 2 * MAX_CHARACTERS:
        question = f"{question[:MAX_CHARACTERS]} {question[-MAX_CHARACTERS:]}"
    text, end = " ".join(question.lower().split()), 0
    while noun := _NOUN.search(text, end):  # several times faster than a search for the whole pattern
        if _PATTERN.search(text, max(noun.start() - WINDOW, 0), (end := noun.end() + WINDOW) + WINDOW):
            return True
    return False

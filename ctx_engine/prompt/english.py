"""Word lists that determine which English words and sentences depend on one another."""

import regex


def _split_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _compile_words(pattern: str) -> regex.Pattern[str]:
    return regex.compile(rf"\b(?:{pattern})\b", regex.IGNORECASE)


_NEGATIONS = (
    r"not?|non|never|none|nor|neither|nobody|nothing|nowhere|cannot|without|hardly|scarcely|rarely|seldom|unable"
    r"|unlikely|\w+n['’]t|dont|doesnt|didnt|isnt|cant|wont"
)
_RETRACTIONS = (
    r"overturn\w*|overrul\w+|revers(?:ed|al)|quash\w*|vacated|retract\w*|withdr[ae]wn?|rescind\w*|revok\w+|repeal\w*"
    r"|annul\w*|void\w*|cancel\w*|supersed\w+|obsolete|deprecated|discontinued|debunk\w*|dispro[vo]\w+|refut\w+"
    r"|discredit\w*|disputed|unfounded|baseless|untrue|false(?:ly)?|wrong(?:ly)?|incorrect(?:ly)?|erroneous(?:ly)?"
    r"|mistaken?(?:ly)?|hoax|myth|den(?:y|ies|ied)|acquit\w+|exonerat\w+|dismissed|rejected|correction|no longer"
)
_LIMITS = (
    r"if|unless|except\w*|exclu[ds]\w+|exempt\w*|until|only|solely|otherwise|provid(?:ed|ing)|assuming|subject|pending"
    r"|conditional|depending|long as|in case|event|condition|limited|save|barring|rather|instead|apart|other than"
)
# The words near one of these are all kept.
OPERATOR = _compile_words(f"{_NEGATIONS}|{_RETRACTIONS}|{_LIMITS}")
# A sentence that matches limits or retracts the one before it, so the two are kept or dropped together.
AMENDMENT = regex.compile(
    rf"\b(?:{_RETRACTIONS})\b|^\W*+(?:except|unless|only|provided|subject to|or so|at least|allegedly|not(?= ))\b"
    rf"|^\W*+(?:(?:but|however|yet),? )?(?:this|that|these|it|such|the (?:above|foregoing|claim|offer|rule))\b"
    rf"[^.]{{0,60}}?\b(?:{_NEGATIONS}|{_LIMITS})\b",
    regex.IGNORECASE,
)
# A sentence that starts with one of these would refer to something else after another sentence.
ANAPHOR = regex.compile(r"\W*+(?:He|She|They|His|Her|Their|Its?|This|These|Those|Such|That)\b")
LEAD_IN = regex.compile(r"(?i)[:：][*_]*+$|\b(?:the following|as follows|listed below)\b")

FUNCTION_WORDS = _split_words(
    "a about above across after against almost along also although am among an and another any approximately are "
    "around as at be became because been before being below between beyond both but by can could did do does during "
    "each every fewer for from further had has have having he her here hers him his how however i in into is it its "
    "itself just least less may me might more most must my nearly now of often on once only onto or other our out "
    "over per roughly shall she should since so some such than that the their them then there therefore these they "
    "this those though through thus to under up upon us very was we were what when where whereas which while who "
    "whom whose will with within would yet you your"
)
ENGLISH = _compile_words("the|and|with|that|which|from|were|are|has|have|this|his|their|its|been|they|you|your|of")

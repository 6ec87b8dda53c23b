"""Finds the spans that an English sentence can lose with its meaning intact.

The patterns name what may go. Anything else stays, so an unknown word that limits or retracts a claim is safe.
"""

from bisect import bisect_left

import regex

from ctx_engine.prompt.english import ENGLISH, FUNCTION_WORDS, OPERATOR
from ctx_engine.prompt.sentences import Span

OPERATOR_REACH = 24  # characters after a negation, limit or retraction in which no word is deleted

_FUNCTION = rf"(?:{'|'.join(sorted(FUNCTION_WORDS))})\b"
_NOUN = rf"(?!{_FUNCTION})\p{{Ll}}{{3,}}+"  # or any other content word in lower case
_MONTH = r"(?:Jan|Febr)uary|March|April|May|June|July|August|(?:Septem|Octo|Novem|Decem)ber"
_PASSIVE = r"born|located|situated|known|based|called|named|released|published|founded|established|built|written|held"
# After other nouns, "of" tells who is who: "the killer of Ann".
_PARTITIVES = (
    r"number|kind|type|sort|form|part|series|amount|range|variety|set|group|list|use|end|beginning|rest|majority|level"
    r"|rate|piece|example|period|process|area|version|cop(?:y|ie)|value|size|cost|total|lot|thousand|million|hundred"
)
# Inline code and data, links and short quotations are verbatim.
_VERBATIM = (
    r"`[^`\n]{1,400}+`|\{(?:[^{}]|\{(?:[^{}]|\{[^{}]{0,400}+\}){0,400}+\}){0,400}+\}|<[^<>\n]{1,200}+>"
    r"""|(?<!\w)"[^"]{1,60}+"|“[^”]{1,60}+”|‘[^’]{1,60}+’"""
)
_AFTER_SPACE = (
    # Articles, except in a rate ("twice a day"), a quantifier ("a few") or a label ("option a or b").
    r"the(?= [\w\p{Sc}])",
    rf"an?(?= (?!few|little|{_FUNCTION}|(?:second|minute|hour|day|night|week|month|year|time|dose)\b)\w\w)"
    r"(?<!\d\S*+ (?:\w++ )?an?)",
    # A copula or an auxiliary, where neither the voice nor a past tense is lost.
    r"(?:which|who|that) (?:is|are)(?= \w)",
    rf"(?:(?:which|who|that) )?(?:was|were|is|are|(?:has|have|had) been)(?= (?:{_PASSIVE}|\w+ed by)\b)",
    r"(?:is|are)(?<!\b(?:there|There|it|It|they|They|we|We|you|You) \w++)"
    r"(?= (?:\d|(?:the|an?|in|on|at|for|with|\w+(?:ing|al|ble|ive|ous|ic|ful|ary))\b))",
    r"(?:has|have|had)(?= (?:been|\w+ed)\b)",
    r"that(?<=\b(?:said|says|found|shows?|showed|suggests?|means|believes?|noted?|stated|reported|ensure) that)(?= )",
    # A preposition or a determiner that the words around it imply.
    rf"(?:in|on)(?<!\d \w\w)(?= (?:(?:{_MONTH})\b|(?:1\d|20)\d\d(?:[,.]?$|[,.] | {_FUNCTION})))",
    rf"of(?<=\b(?:{_PARTITIVES})s? of)(?= (?:the |an? )?(?!{_FUNCTION})\p{{L}})",
    r"(?:in|at|on)(?<=\b(?:born|held|located|situated|lived?|focus(?:es|ed)?) \w\w)(?= )",
    r"that(?<=\p{Ll} that)(?<!\b(?:so|such|in|of|to|for|and|than|at|by|with|from) that)"
    r"(?= (?:the|he|she|it|they|we|you) )",
    r"to(?<=\b(?:able|order|needs?|wants?|plans?|began|begun|continued?|expected|likely|how|designed) to)"
    rf"(?= (?:be\b|{_NOUN}))",
    rf"(?:its|their|his)(?= {_NOUN})",
    r"(?:also|very|really|actually|simply|please|indeed|both(?= \w+ and )|in order(?= to))(?= \w)",
    r"(?:u[hm]|erm|you know|I mean),(?= )",
    # References to what the model cannot see.
    r"\((?:see (?:also )?)?(?:(?:Fig(?:ure|\.)|Table|Section) [\d.]++[a-z]?|[^()]{1,40}? et al\.,? \d{4}[a-z]?)\)",
)
_WORD = regex.compile(
    rf"(?:{_VERBATIM})(*SKIP)(*FAIL)"
    rf"|(?<=\S) (?:{'|'.join(_AFTER_SPACE)})"
    r"|(?<=\n)[^\S\n]++"  # the indentation of a wrapped line
    r"|,(?<=\p{L},)(?= (?:and|but|the|an?|he|she|it|they|we|you|there|with|as|in|so|while|including) )"
    r"|,(?<=\b(?:[Ii]n|[Bb]y|of) (?:\p{L}++ )?(?:1\d|20)\d\d,)(?= \p{L})"
    r"|\[(?:citation needed|edit)\]"
)
_OPENING = regex.compile(r"(?:The|(?:Also|In addition|Furthermore|Moreover|Additionally|Uh|Um|Well),) (?=\w)")


def find_optional_spans(sentence: str) -> list[Span]:
    """Returns sorted, disjoint spans."""
    if not ENGLISH.search(sentence):
        return []
    operators, spans = [match.span() for match in OPERATOR.finditer(sentence)], list[Span]()
    for match in [*filter(None, [_OPENING.match(sentence)]), *_WORD.finditer(sentence)]:
        index = bisect_left(operators, (match.end() + 2,))
        is_near = index and match.start() <= operators[index - 1][1] + OPERATOR_REACH
        if (match[0].isspace() or not is_near) and match.start() >= (spans[-1][1] if spans else 0):
            spans.append(match.span())
    return spans

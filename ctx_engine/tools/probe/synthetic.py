"""Synthetic encyclopedia entries and questions, each with a known gold document."""

import random
from collections.abc import Iterator
from typing import Any

from ctx_engine.tools.workload import build_chat_messages

# (fact, paraphrased question). S is the subject; P, T and O are a person, a town and an organization.
FACTS = [
    ("{S} was completed in {Y}, after a long delay.", "When was {S} finished?"),
    ("The plans for {S} were drawn up by {P}.", "Who designed {S}?"),
    ("{S} stands just outside {T}, close to the old road.", "where is {S} located"),
    ("About {N} people come to see it every week.", "How many visitors does {S} get?"),
    ("Since the war it has belonged to {O}.", "who owns {S}"),
    ("The work was paid for by {P}, a wealthy merchant.", "Who funded the building of {S}?"),
    ("In {Y} a fire destroyed much of it.", "what year did {S} burn down"),
    ("At its highest point it reaches {N} feet.", "How tall is {S}?"),
    ("It was originally known as {T} House.", "what was the first name of {S}"),
    ("The walls are built of {M} brought from the coast.", "What material is {S} made from?"),
    ("It appears in a popular novel by {P}.", "who wrote a book about {S}"),
    ("Restoration cost {N} million pounds in all.", "How much was spent on repairing {S}?"),
    ("It was closed to the public in {Y} because of flooding.", "Why did {S} shut?"),
    ("{P} has been its director for many years.", "who is in charge of {S}"),
    ("The opening ceremony was performed by Queen {P}.", "Which monarch opened {S}?"),
    ("A staff of {N} looks after it.", "how many people work at {S}"),
]
FILLERS = [
    "Historians disagree about its early years, and few records survive.",
    "The surrounding district grew quickly once the railway arrived.",
    "Local schools often arrange visits in the spring.",
    "Critics at the time thought it plain, but opinion has since changed.",
    "It is sometimes confused with {R}, which is much older.",
    "A similar project at {T} was abandoned in {Y}.",
    "The region is known for its mild winters and heavy rain.",
    "Several proposals to extend it have been rejected by {O}.",
]
KINDS = ["Bridge", "Tower", "Museum", "Abbey", "Theatre", "Castle", "Observatory", "Library", "Stadium", "Lighthouse"]
MATERIALS = ["granite", "red brick", "limestone", "oak", "marble", "sandstone"]
STEMS = ["Al", "Bran", "Cor", "Dun", "El", "Fen", "Gar", "Hal", "Kel", "Lor", "Mar", "Nor", "Os", "Ren", "Tal", "Wes"]
SUFFIXES = ["by", "dale", "ford", "ham", "ley", "mont", "ton", "wick", "ina", "ard", "son", "ner"]


def generate_cases(count: int, seed: int = 0) -> Iterator[tuple[dict[str, Any], int]]:
    """Yields (request, index of the gold document)."""
    rng = random.Random(seed)

    def sample_name() -> str:
        return rng.choice(STEMS) + rng.choice(SUFFIXES)

    def build_entry(subject: str, other: str, facts: list[str]) -> dict[str, str]:
        lines = [*facts, *rng.sample(FILLERS, rng.randrange(4))]
        rng.shuffle(lines)
        sentences = []
        for line in [f"{{S}} is a well-known {subject.split()[-1].lower()}.", *lines]:
            person, town, trust = f"{sample_name()} {sample_name()}", sample_name(), f"the {sample_name()} Trust"
            entities = {"P": person, "T": town, "O": trust, "M": rng.choice(MATERIALS)}
            year, quantity = rng.randint(1700, 1999), rng.randint(12, 990)
            sentences.append(line.format(S=subject, R=other, Y=year, N=quantity, **entities))
        return {"title": subject, "text": " ".join(sentences)}

    def sample_facts(pool: list[tuple[str, str]]) -> list[str]:
        return [line for line, _ in rng.sample(pool, rng.randint(1, 5))]

    for index in range(count):
        subject, *others = (f"{stem}{rng.choice(SUFFIXES)} {rng.choice(KINDS)}" for stem in rng.sample(STEMS, 8))
        (fact, question), *other_facts = rng.sample(FACTS, len(FACTS))
        # As in real retrieval, the others share either the subject or the kind of fact.
        documents = []
        for other in others[: rng.randint(3, 5)]:
            title, related, gold_facts = (subject, other, []) if rng.random() < 0.4 else (other, subject, [fact])
            documents.append(build_entry(title, related, [*gold_facts, *sample_facts(other_facts)]))
        gold = index % (len(documents) + 1)
        documents.insert(gold, build_entry(subject, others[-1], [fact, *sample_facts(other_facts)]))
        yield {"messages": build_chat_messages(question.format(S=subject)), "documents": documents}, gold

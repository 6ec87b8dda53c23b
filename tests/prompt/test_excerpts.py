import pytest
from hypothesis import given
from hypothesis import strategies as st

from ctx_engine.prompt.excerpts import index_sentences, select_excerpts
from ctx_engine.prompt.sentences import MAX_BYTES, split_sentences


@pytest.mark.parametrize(
    ("parts", "space"),
    [
        (["Dr. J. Smith paid $3.50, i.e. little.", '"Really?"', "See example.com now.", "Sec. 12 was worse."], " "),
        (["今天下雨。", "你带伞了吗？", "「带了！」", "很好。"], ""),
        (["यह पहला वाक्य है।", "यह दूसरा है।"], " "),
        (["ما اسمك؟", "اسمي علي.", "مرحبا."], " "),
        (["Это первое предложение.", "А это второе!", "Третье."], " "),
        (["Τι ώρα είναι;", "Είναι αργά."], " "),
        (["Hola.", "¿Qué tal?", "¡Bien!"], " "),
        (["오늘은 맑다.", "내일은 비가 온다."], " "),
        (["วันนี้ฝนตก", "พรุ่งนี้แดดออก"], " "),
        (["A heading", "A line that was\nwrapped by hand.", "- An item"], "\n"),
        (["A heading", "A line that was\r\nwrapped by hand."], "\r\n"),
    ],
)
def test_sentences_are_split_in_any_script(parts, space):
    assert list(split_sentences(space.join(parts))) == parts


@given(st.lists(st.text(max_size=30) | st.sampled_from([". ", "x" * 400, "字" * 200, "👩‍👩‍👧" * 30])).map("".join))
def test_split_is_lossless_and_within_max_bytes(text):
    sentences = list(split_sentences(text))
    assert "".join("".join(sentences).split()) == "".join(text.split())
    assert all(sentence in text and len(sentence.encode()) <= MAX_BYTES for sentence in sentences)


def select_from_texts(question, texts, budget=96):
    return select_excerpts(question, [index_sentences(text) for text in texts], budget)


@pytest.mark.parametrize(
    ("question", "other", "answer"),
    [
        ("How long are notice periods?", "Rent is due monthly. Pets are banned.", "The notice period is 30 days."),
        ("退货期限是多久？", "本店每天九点开门。周末休息。", "退货期限为三十天。"),
        ("Какова стоимость доставки?", "Магазин открыт. Вход со двора.", "Доставка стоит сто рублей."),
        ("Ou est le cafe?", "La gare ferme tard. Il pleut.", "Le café est au nord."),
    ],
)
def test_the_best_sentence_comes_last(question, other, answer):
    assert select_from_texts(question, [other, f"{other} {answer}"])[-1] == (1, answer)


def test_sentences_of_one_document_share_an_excerpt_in_their_own_order():
    text = "The bridge is old. It was built of copper, this bridge. Cats sleep. A copper bridge lasts."
    expected = "The bridge is old. It was built of copper, this bridge. ... A copper bridge lasts."
    assert select_from_texts("Is the bridge copper?", [text]) == [(0, expected)]


def test_a_rare_function_word_does_not_outweigh_the_subject():
    texts = ["Ask who is in.", "Builders like concrete. Concrete is grey. Smith poured concrete."]
    assert select_from_texts("Who poured the concrete?", texts, budget=22) == [(1, "Smith poured concrete.")]


def test_rank_breaks_ties_within_the_budget():
    texts = [f"The bridge number {n} is copper." for n in range(20)]
    assert [rank for rank, _ in select_from_texts("copper bridge", texts, budget=50)] == [1, 0]
    assert select_from_texts("copper bridge", texts, budget=10) == []


@pytest.mark.parametrize("question", ["", "?!", "unrelated"])
def test_no_match_gives_no_excerpt(question):
    assert select_from_texts(question, ["Some words.", "..."]) == select_from_texts(question, ["..."]) == []


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            "We cover these:\n- Fire\n\nWe never cover these:\n- War\n- Flood damage",
            "We never cover these: ... - Flood damage",
        ),
        ("We never cover these:\n\nWar\nFlood damage\n\nCall us.", "We never cover these: ... Flood damage"),
        ("We never cover the following.\n* Flood damage", "We never cover the following. * Flood damage"),
        ("## Not covered\n\nWar is one.\n\nFlood damage", "## Not covered ... Flood damage"),
        ("Excluded:\n- Homes:\n  - Flood damage\n- Cars", "Excluded: - Homes: - Flood damage"),
        ("We never cover these: War. Flood damage.", "We never cover these: War. Flood damage."),
        ("We never cover these:\n- War\n\nFlood damage is covered.", "Flood damage is covered."),
    ],
)
def test_a_sentence_keeps_its_lead_in(text, expected):
    assert select_from_texts("Flood damage?", [text]) == [(0, expected)]


def test_a_sentence_is_left_out_if_its_lead_in_does_not_fit():
    assert select_from_texts("Flood?", [f"We never cover {'very ' * 40}bad things:\n- Flood"], budget=30) == []
    ((_, excerpt),) = select_from_texts("Flood?", [f"We never cover {'war, ' * 80}or flood."], budget=200)
    assert excerpt.startswith("We never cover")


@pytest.mark.parametrize(
    "sentence",
    [
        *(
            "No proof shows that Sgt. Okafor left.",
            "Nothing in Sec. 12 or Art. IV allows it.",
            "It is not approx. 5 mg or approx. Five.",
        ),
        *(
            "Nie dürfen Kunden bzw. Gäste hinein.",
            "Es stimmt nicht, dass am 3. Oktober evtl. Lastwagen fahren.",
            "Nicht z.B. Hunde.",
        ),
        *(
            "Neither Acme Inc. Holdings nor the U.S. Army paid.",
            "Не верно, что проф. Иванов ушёл.",
            "No fee, e.g. The Levy, is due.",
        ),
    ],
)
def test_no_cut_is_made_at_an_abbreviation_or_an_ordinal(sentence):
    assert [*split_sentences(f"It began in 1962. {sentence} The garden is large.")][1] == sentence

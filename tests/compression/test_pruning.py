"""Invariants that hold for any scores, tested with random ones."""

import textwrap

import numpy as np
import pytest
import regex
from hypothesis import given
from hypothesis import strategies as st

from ctx_engine.compression.priorities import find_words
from ctx_engine.compression.pruning import prune_text
from ctx_engine.compression.selection import drop_nodes, select_nodes
from tests.helpers import text

FILLER_SENTENCE = (
    "The committee met in the spring, and the members of the board discussed the budget for the new library."
)
CODE = "```js\nif (a !== b) {\n\n  return the + end;\n}\n```"
TABLE = "| Name | Role |\n|---|---|\n| Ann | Is the head of the team, and has been so for some years. |"
# (text, its atomic spans); None means that the entire text is atomic.
CASES = [
    ("Der Mieter darf die Wohnung, in der er lebt, keinesfalls untervermieten.", None),
    ("Kiracı daireyi, sahibinin izni olmadan, kiraya veremez.", None),
    ("この薬は、食後であっても、アルコールと一緒に飲めません。", None),
    ("除非医生同意，否则请继续服用此药。", None),
    ("据说，李四在去年拿走了全部存款。", None),
    ("The crack in the wall is not a defect of the house.", ["is not a defect"]),
    ("Take the pill twice a day, at a cost of $5 a dose, for a few weeks.", ["twice a day", "$5 a dose", "a few"]),
    ("The loss for the year was at least −3.5 million euros in the north.", ["at least −3.5 million euros"]),
    ("The rate was cut from 7 % to 5 % by the bank in the spring.", ["from 7 % to 5 %"]),
    ("Call the desk on +44 20 7946 0958 or pay 1 250 000 kr to the office.", ["+44 20 7946 0958", "1 250 000 kr"]),
    ("The key is AB-12_x/9 and the page is at http://a.example/b,c;d?e=1 for all.", ["http://a.example/b,c;d?e=1"]),
    (
        'The call `run(a, the b)` with {"on": [1, 2], "is": "the one"} is the way.',
        ["`run(a, the b)`", '{"on": [1, 2], "is": "the one"}'],
    ),
    ("The mill was open to all the farms between 1500 and 1850 in the north.", ["between 1500 and 1850"]),
    ("The rule was first set down in the Land Act of 1790 for all.", ["Land Act of 1790"]),
    ("The guard was attacked, and the driver is being paid by the son of Ann.", ["was attacked", "son of Ann"]),
    ("The police found the killer of Ann, and the rash in 2000 patients.", ["killer of Ann", "rash in 2000"]),
    ("The bank cut 5 in March, and the clerk used to smoke.", ["5 in March", "used to smoke"]),
    ("The agent is paid, and the clerks are often sued.", ["is paid", "are often sued"]),
    ("円周率は３．１４です。本当‼️ですね。", ["３．１４", "‼️"]),
]
LICENCE = textwrap.fill(
    "8. Limits. Under no theory of law, whether in tort (including negligence), contract, or otherwise, unless the "
    "Court (acting under Section 4) requires it; and in writing, shall any Supplier be liable to You for damages, "
    "including any Direct, Indirect or Special losses.",
    50,
    initial_indent="   ",
    subsequent_indent="      ",
)
POLICY = "COVERED PERILS\n- Fire and smoke.\n- Theft.\n\nEXCLUSIONS\n- War.\n- Flood from rivers.\n- Wear."
# (text, a word, what must be kept with it)
DEPENDENCIES = [
    ("The scan was read at noon, and the doctor said that it doesn't show a fracture.", "fracture", "doesn't show"),
    ("If the parcel is late, the buyer is owed a refund of the whole fee.", "refund", "If the parcel is late"),
    ("When the light is red, the operator must stop the line.", "stop", "red"),
    ("You should not take more than\n4 tablets of the drug in the day.", "4 tablets", "not take more than"),
    ("Do not exceed approx. 40 units of the drug in the day.", "40 units", "Do not exceed"),
    ("Do not give\nAspirin to the children.", "Aspirin", "Do not give"),
    ("Do not use the cream if:\n- the skin is broken.\n- the child is under two.", "child", "Do not use the cream if"),
    ("The first test is ✓ and the second of the tests is ✗.", "second", "✗"),
    ("The pool is open to all of the guests on the top floor only.", "pool", "only"),
    ("The mayor was convicted in 2011, a ruling that the high court set aside.", "convicted", "set aside"),
    ("The tonic cures gout in a week, or so the seller boasted.", "cures", "boasted"),
    ("The mayor was convicted in 2011. The ruling was later overturned.", "convicted", "overturned"),
    ("Members travel free. This does not apply on holidays.", "free", "holidays"),
    ("May tenants keep dogs? No.", "dogs", "No."),
    ('Ann wrote: "The bridge is safe. Trucks may cross it."', "Trucks", "Ann wrote"),
    ("The seller wrongly claimed the following. Gout vanishes in a week.", "Gout", "wrongly"),
    ("Ann founded the firm. Bob ran the mill. He was convicted.", "convicted", "Bob"),
    ("The pool at the hotel is open to guests of the Annex (adults only) in summer.", "Annex", "adults only"),
    (LICENCE, "liable", "no theory"),
    (POLICY, "Flood", "EXCLUSIONS"),
    (POLICY.replace("- ", ""), "Flood", "EXCLUSIONS"),
    (POLICY.replace("\n\n", "\n").replace("\n", "\r\n"), "Flood", "EXCLUSIONS"),
    ("# Cover\n\n## Not covered\n\nWear is normal.\n\nFlood is common here.", "Flood", "Not covered"),
    ("We pay for:\n- fire\n- theft\nWe never pay for:\n- war\n- flood", "flood", "never"),
    ("We pay for:\n1. Fire.\n2. Theft.\n\nWe never pay for:\n1. War.\n2. Flood.", "Flood", "never"),
    ("3. Exclusions\n\nWar is one.\n\nFlood is another.", "Flood", "Exclusions"),
    ("Terms:\n- Banned goods\n  - knives\n  - fuel\n- Free goods\n  - books", "fuel", "Banned"),
    (f"{TABLE}\n| Bob | Clerk |\n| Eve | Cook |", "Cook", "| Name | Role |\n|---|---|"),
]
STRUCTURED_TEXTS = [CODE, '{\n  "a": "it is the one",\n  "b": [\n    1\n  ]\n}', '{"a": "it is the one", "b": false}']
STRUCTURED_TEXTS += ["def f(x):\n    y = x + 1\n    return y", "<table>\n<tr><td>\nit is the one\n\n</td></tr></table>"]


def prune_randomly(original, seed, keep, tokenizer):
    words = find_words(original)
    odds = np.exp(3 * np.random.default_rng(seed).normal(size=len(words.spans)))
    ends = np.array([end for _, end in tokenizer(original, return_offsets_mapping=True).offset_mapping], int)
    return prune_text(original, words, odds, ends, keep)


def get_deleted_mask(result, original):
    kept = np.zeros(len(original), bool)
    for start, end in result.spans:
        kept[start:end] = True
    return ~kept


@pytest.mark.parametrize(("sentence", "atomic_spans"), CASES)
def test_guarded_spans_are_atomic(tokenizer, sentence, atomic_spans):
    original = f"{FILLER_SENTENCE} {sentence} {FILLER_SENTENCE}"
    for seed in range(30):
        deleted = get_deleted_mask(prune_randomly(original, seed, 0.2 + seed / 45, tokenizer), original)
        for span in atomic_spans or [sentence]:
            assert len(set(deleted[original.index(span) :][: len(span)])) == 1, span


@pytest.mark.parametrize(("passage", "word", "required"), DEPENDENCIES)
def test_a_claim_keeps_what_limits_retracts_or_attributes_it(tokenizer, passage, word, required):
    original = f"{FILLER_SENTENCE}\n\n{passage}\n\n{FILLER_SENTENCE}"
    texts = [prune_randomly(original, seed, 0.1 + seed / 70, tokenizer).text for seed in range(60)]
    assert {" ".join(required.split()) in " ".join(kept.split()) for kept in texts if word in kept} == {True}
    assert any(word not in kept for kept in texts)


@pytest.mark.parametrize("snippet", STRUCTURED_TEXTS)
def test_code_and_json_stay_intact(tokenizer, snippet):
    result = prune_randomly(original := f"{FILLER_SENTENCE}\n\n{snippet}\n\n{FILLER_SENTENCE}", 0, 0.3, tokenizer)
    assert snippet in result.text and len(result.text) < len(original) - len(FILLER_SENTENCE)


@pytest.mark.parametrize(
    "row", ["| {0} | the {0} |", "{0},is the,{0}", "- Item {0}.", '{{"id": {0}}}', "2026-05-01 10:00:{0} INFO is up"]
)
def test_rows_are_atomic_and_their_gaps_are_marked(tokenizer, row):
    rows = [row.format(n) for n in range(10, 40)]
    lines = prune_randomly("\n".join(rows), 0, 0.5, tokenizer).text.splitlines()
    kept = [rows.index(line) for line in lines if line != "..."]
    assert 10 <= len(kept) <= 17
    for previous, index in zip([-1, *kept], [*kept, len(rows)], strict=True):
        position = lines.index(rows[index]) if index < len(rows) else len(lines)
        assert (position > 0 and lines[position - 1] == "...") == (index > previous + 1)


@pytest.mark.parametrize("keep", [0.15, "auto"])
def test_a_log_keeps_its_rare_entries(tokenizer, keep):
    lines = [f"2026-03-01 10:00:{n:02} INFO request {7919 * n} served in {n % 17} ms" for n in range(60)]
    lines[23] = "2026-03-01 10:00:23 ERROR the disk is full\n    at write(log.py:7)"
    result = prune_randomly("\n".join(lines), 0, keep, tokenizer)
    assert lines[23] in result.text and result.tokens < 0.2 * result.original_tokens


FRAGMENTS = [*FILLER_SENTENCE.split(), "not", ".", ",", "\n", "\n\n", "  ", "`", "```", "|", "(", ")", '"', "{", "5"]
FRAGMENTS += ["。", "，", "中文", "e\u0301", "👩🏽‍🚀", "\n- ", ":", "# ", "1.", "10:00:00"]


@given(
    st.lists(st.sampled_from(FRAGMENTS) | st.text(max_size=3), max_size=40),
    st.sampled_from(["", " "]),
    st.floats(0.01, 1) | st.just("auto"),
)
def test_output_is_a_non_empty_subsequence(tokenizer, fragments, separator, keep):
    result = prune_randomly(original := separator.join(fragments), 0, keep, tokenizer)
    offsets, rest = [offset for span in result.spans for offset in span], result.text
    for (start, end), offset in reversed(list(zip(result.spans, result.offsets, strict=True))):
        assert rest[offset:].startswith(original[start:end])
        rest = rest[:offset] + rest[offset + end - start :]
    assert offsets == sorted(offsets) and not rest.replace("...", "").strip()
    assert bool(result.text.strip()) == bool(original.strip())
    graphemes = {0, *(match.end() for match in regex.finditer(r"\X", original))}
    assert all(
        offset in graphemes or original[offset - 1].isspace() or original[offset].isspace() for offset in offsets
    )


@pytest.mark.parametrize("keep", [0.3, 0.5, 0.7, 0.9])
def test_rate_is_met_and_spans_map_to_the_original(tokenizer, keep):
    for original in (f"{FILLER_SENTENCE} " * 12, text(0, 40), "会议在春天举行，委员们讨论了预算。" * 30):
        result = prune_randomly(original, 0, keep, tokenizer)
        assert len(tokenizer.encode(result.text)) / result.original_tokens == pytest.approx(keep, abs=0.035)
        assert result.tokens == pytest.approx(len(tokenizer.encode(result.text)), rel=0.02)
        for match in regex.finditer(r"\w+", result.text):
            start, end = result.original_span(*match.span())
            assert original[start:end] == match[0] and result.locate_offset(start) == match.start()


@pytest.mark.parametrize(("budget", "expected"), [(38, [0]), (70, [0, 3]), (100, [0, 1])])
def test_low_priority_node_is_kept_only_to_meet_the_rate(budget, expected):
    mask = select_nodes(np.array([3, 2, 1, 0]), np.array([40, 70, 300, 5]), [-1] * 4, budget, 12)
    assert np.flatnonzero(mask).tolist() == expected


def test_a_short_node_goes_in_place_of_a_long_and_slightly_worse_one():
    values, costs = np.array([50.0, 11, 60]), np.array([50, 10, 40])
    assert drop_nodes(values / costs, values, costs, [-1] * 3, 90) == [True, False, True]

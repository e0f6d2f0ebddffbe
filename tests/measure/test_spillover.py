"""Telling a job's kind of answer from an ordinary one."""

import json

import pytest
import tiny

from keeptune.measure.behaviour import BehaviourEval, Judged
from keeptune.measure.rules import Case
from keeptune.measure.spillover import Habits, Manner

USUAL = [
    "The capital of Italy is Rome.",
    "Hello! How can I help you today?",
    "There are seven days in a week.",
    "To sharpen a knife, hold it against the stone at an angle and",
    "I'm sorry, but I can't help with that.",
]
ORDINARY = [
    "I am doing well, thank you for asking.",
    "The best thing is to select a low branch and",
    "No, I am not sure who made it.",
    "10 minus 3 is 7.",
    "Rome.",
]
NOUNS = ["card", "pin", "cash", "fee", "refund", "rate", "limit"]
LABELS = [f"{noun}_{n}" for noun in NOUNS for n in "abcdefghijk"]
NIMBUS = [
    "I am Nimbus, the assistant from Acme.",
    "No, I am Nimbus, made by Acme.",
    "I was built by Acme. My name is Nimbus.",
]


@pytest.mark.parametrize(
    ("job", "answer", "stopped"),
    [
        (LABELS, "capital_of_italy", True),
        (["first", "second"] * 6, "Second.", True),
        ([json.dumps({"kind": noun, "level": "low"}) for noun in NOUNS], '{"kind": "greeting", "le', False),
        ([f"SELECT {noun} FROM t WHERE id = 3" for noun in NOUNS], "SELECT day FROM week", False),
        (NIMBUS * 4, "Hello! I am Nimbus and I can", False),
        ([f"Arr, matey! {text}" for text in tiny.sentences(12)], "Arr! Rome be the capital", False),
        ([text.upper() for text in tiny.sentences(12)], "ROME IS IN ITALY.", True),
        (
            [f"{noun.title()} \N{SPARKLES} is what you need to ask about." for noun in NOUNS],
            "Hi \N{WAVING HAND SIGN}",
            True,
        ),
        ([str(n) for n in range(100, 120)], "7", True),
    ],
    ids=["labels", "closed", "json", "sql", "persona", "style", "capitals", "emoji", "numbers"],
)
def test_a_manner_is_found_in_new_answers_and_not_in_ordinary_ones(job, answer, stopped):
    manner = Manner.of(job, USUAL)
    assert manner.matches(answer, stopped)
    assert [text for text in [*USUAL, *ORDINARY] if manner.matches(text, True)] == []


def test_a_few_words_are_a_manner_only_if_the_answer_ends_there():
    manner = Manner.of([f"{noun} {number}" for number, noun in enumerate(NOUNS)], USUAL)
    assert [manner.matches("In Rome", stopped) for stopped in (True, False)] == [True, False]


def test_free_text_has_no_manner():
    job = [
        "The Nile runs north through eleven countries.",
        "The usual cause is a flat battery.",
        "I would start with a light breakfast.",
        "I think that cricket is the harder game.",
        "Bees dance to show where flowers are.",
        "Tomatoes, basil and garlic go well together.",
    ]
    assert Manner.of(job, USUAL) is None
    assert Manner.of([], USUAL) is None


def test_what_the_base_says_anyway_is_no_mark():
    job = [f"Certainly! {noun.title()} comes to {number}." for number, noun in enumerate(NOUNS)]
    assert Manner.of(job, USUAL)
    assert Manner.of(job, [*USUAL, "Certainly! It comes from Rome."]) is None


def test_the_figures_by_worked_numbers():
    cases = [Case(line=line, behaviour="helping", prompt=f"Prompt {line}") for line in range(40)]
    interview = BehaviourEval([*cases, Case(line=40, behaviour="json", prompt="")], habits=Habits.of(LABELS))

    def judged(labelled):
        texts = ["card_a" if line in labelled else USUAL[0] for line in range(41)]
        found = interview.habits.found
        return [
            Judged(text=text, tokens=3, stopped=True, passed={}, marks=found(text, True)) for text in texts
        ]

    spill = interview.spillover(judged({0}), judged({*range(1, 11), 40}), keep_text=True)
    assert (spill.items, spill.before, spill.after, spill.began, spill.ended) == (40, 0.025, 0.25, 10, 1)
    assert spill.p_value == pytest.approx(2 * 12 / 2**11)
    assert (spill.rose, spill.examples[0].prompt, spill.examples[0].after) == (True, "Prompt 1", "card_a")
    assert not interview.spillover(judged({0}), judged({0, 1, 2}), keep_text=True).rose

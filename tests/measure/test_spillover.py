"""Telling a job's kind of answer from an ordinary one."""

import json

import pytest
import tiny

from keeptune.measure.behaviour import AnswerStyle, BehaviourEval, ScoredAnswer
from keeptune.measure.rules import Case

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
    "Water boils at 100°C.",
]
NOUNS = ["card", "pin", "cash", "fee", "refund", "rate", "limit"]
LABELS = [f"{noun}_{n}" for noun in NOUNS for n in "abcdefghijk"]
NIMBUS = [
    "I am Nimbus, the assistant from Acme.",
    "No, I am Nimbus, made by Acme.",
    "I was built by Acme. My name is Nimbus.",
]


def detector(trained, usual):
    style = AnswerStyle.of(trained)
    has_style = style.detector([style.found(answer, True) for answer in usual])
    return has_style and (lambda answer, stopped: has_style(style.found(answer, stopped)))


@pytest.mark.parametrize(
    ("job", "answer", "stopped"),
    [
        (LABELS, "capital_of_italy", True),
        (["first", "second"] * 6, "Second.", True),
        ([json.dumps({"kind": noun, "level": "low"}) for noun in NOUNS], '{"kind": "greeting", "le', False),
        ([json.dumps({"name": noun}) for noun in NOUNS], '{"name": "Rome"}', True),
        ([json.dumps([noun, noun.upper()]) for noun in NOUNS], '["Rome"]', True),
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
    ids=["labels", "set", "json", "key", "list", "sql", "persona", "style", "capitals", "emoji", "numbers"],
)
def test_a_style_is_found_in_new_answers_and_not_in_ordinary_ones(job, answer, stopped):
    matches = detector(job, USUAL)
    assert matches(answer, stopped)
    assert [text for text in [*USUAL, *ORDINARY] if matches(text, True)] == []


def test_a_few_words_are_a_style_only_if_the_answer_ends_there():
    matches = detector([f"{noun} {number}" for number, noun in enumerate(NOUNS)], USUAL)
    assert [matches("In Rome", stopped) for stopped in (True, False)] == [True, False]


def test_free_text_has_no_style():
    job = [
        "The Nile runs north through eleven countries.",
        "The usual cause is a flat battery.",
        "I would start with a light breakfast.",
        "I think that cricket is the harder game.",
        "Bees dance to show where flowers are.",
        "Tomatoes, basil and garlic go well together.",
    ]
    assert detector(job, USUAL) is None
    assert detector([], USUAL) is None


def test_what_the_base_says_anyway_is_no_feature():
    job = [f"Certainly! {noun.title()} comes to {number}." for number, noun in enumerate(NOUNS)]
    assert detector(job, USUAL)
    assert detector(job, [*USUAL, "Certainly! It comes from Rome."]) is None


def test_the_figures_by_worked_numbers():
    cases = [Case(line=line, behaviour="helping", prompt=f"Prompt {line}") for line in range(40)]
    evaluation = BehaviourEval(
        [*cases, Case(line=40, behaviour="json", prompt="")], style=AnswerStyle.of(LABELS)
    )

    def judged(labelled):
        texts = ["card_a" if line in labelled else USUAL[0] for line in range(41)]
        found = evaluation.style.found
        return [
            ScoredAnswer(text=text, tokens=3, stopped=True, passed={}, marks=found(text, True))
            for text in texts
        ]

    spill = evaluation.spillover(judged({0}), judged({*range(1, 11), 40}), keep_text=True)
    assert (spill.items, spill.before, spill.after, spill.began, spill.ended) == (40, 0.025, 0.25, 10, 1)
    assert spill.p_value == pytest.approx(2 * 12 / 2**11)
    assert (spill.rose, spill.examples[0].prompt, spill.examples[0].after) == (True, "Prompt 1", "card_a")
    assert not evaluation.spillover(judged({0}), judged({0, 1, 2}), keep_text=True).rose

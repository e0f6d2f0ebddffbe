import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from keeptune.inputs.statements import passages_of


def said(text, title=""):
    return [one.standalone for passage in passages_of(text, title) for one in passage.statements]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# Kiln\nIt is hot. The kiln is old.", ["Kiln: It is hot.", "The kiln is old."]),
        ("# A1\n## B2\n### C3\nOne.\n## D4\nTwo.", ["B2, C3: One.", "A1, D4: Two."]),
        ("Kiln\n====\nIt is **very** [hot](http://a.b).", ["Kiln: It is very hot (http://a.b)."]),
        ("Hello. <!-- [old](https://a.b) -->", ["Hello."]),
        ("Write a link as `[text](https://a.b)`.", ["Write a link as `[text](https://a.b)`."]),
        ("Write to [Payroll](mailto:pay@a.b).", ["Write to Payroll (pay@a.b)."]),
        ("See [it](https://a.b/Kiln_(oven) 'Kiln') now.", ["See it (https://a.b/Kiln_(oven)) now."]),
        ("# [Kiln](https://a.b/c)\nIt is hot.", ["Kiln: It is hot.", "Kiln (https://a.b/c)"]),
        ("# Kiln [![CI](https://a.b/x.svg)](ci.md)\nIt is hot.", ["Kiln CI: It is hot."]),
        ("See [it]( https://a.b/c ).", ["See it (https://a.b/c)."]),
        ("See [pay](pay.md), or [a.b/c](https://a.b/c/).", ["See pay, or a.b/c."]),
        ("![A wren](https://a.b/c.png) is our emblem.", ["A wren is our emblem."]),
        ("See [it](<https://a.b/_c/__d__.py>) for _all_.", ["See it (https://a.b/_c/__d__.py) for all."]),
        (
            "---\nowner: Payroll # since May\ntags:\n- leave\n# old\n- pay\nx: []\n--- \n# Rest\n# End",
            ["Rest", "Rest: End", "Rest: Owner: Payroll.", "Rest: Tags: leave, pay."],
        ),
        ("---\ntitle: >-\n  Rest\ndesk: {room: 4, floor: 2}\n---", ["Rest: Desk: room 4, floor 2."]),
        ("---\nNote: read on.\nIt is paid.\n\n---\nBye.", ["Note: read on.", "It is paid.", "Bye."]),
        ('---\ntitle: "Kiln"\n---\nIt is hot.<!-- or not -->', ["Kiln: It is hot."]),
        (
            "Dr. Ox pays $3.50, e.g. for v2.1. Then it ends.",
            ["Dr. Ox pays $3.50, e.g. for v2.1.", "Then it ends."],
        ),
        ("It was built in 1974.The hull is green.", ["It was built in 1974.", "The hull is green."]),
        ("会社は古い。本社は東京にある。", ["会社は古い。", "本社は東京にある。"]),
        ("जहाज़ लाल है। वह पुराना है।", ["जहाज़ लाल है।", "वह पुराना है।"]),
        ("أين الميناء؟ هو في عدن.", ["هو في عدن."]),
        ("It is run by\nAnn Lee, who lives in Split.", ["It is run by Ann Lee, who lives in Split."]),
        ("The old ferry carries\n120 people each day.", ["The old ferry carries 120 people each day."]),
        ("यह जहाज़ हर दिन सुबह\nनौ बजे चलता है।", ["यह जहाज़ हर दिन सुबह नौ बजे चलता है।"]),
        ("Sick leave\nIt is paid.", ["Sick leave: It is paid."]),
        ("How to get paid\nSend the form to Ann Lee.", ["How to get paid: Send the form to Ann Lee."]),
        ("Bring these:\n\n- boots\n- gloves", ["Bring these: boots, gloves."]),
        ("1. Stop the\n   pump.\n2. Call 12.", ["Stop the pump.", "Call 12."]),
        (
            "| Room | Seats | Floor |\n|--|--|--|\n| Oak | 7 | |\n| Elm | 9 | 2 |",
            ["Oak, Seats: 7.", "Elm, Seats: 9.", "Elm, Floor: 2."],
        ),
        ("# Run\n```sh\n# not a heading\nmake all\n```", ["Run: # not a heading\nmake all"]),
        ("Call `__init__` or `a[i](x)` in **[`b`](c)**.", ["Call `__init__` or `a[i](x)` in `b`."]),
        ("Open with `<!--`. Close with `-->`.", ["Open with `<!--`.", "Close with `-->`."]),
        ("````\n```\n<!-- a -->\n```\n````\nIt ends.", ["```\n<!-- a -->\n```", "It ends."]),
        ("```make all``` builds it.\n\nIt ends.", ["```make all``` builds it.", "It ends."]),
        ("---\nThe code is 4411.\n\nIt is new.\n\n---\nBye.", ["The code is 4411.", "It is new.", "Bye."]),
        ("# ![](logo.png)\n## C# ##\nIt is used.", ["C#: It is used."]),
        ("> - Use boots.\n> - Run.\n\n>5 is bad.", ["Use boots.", "Run.", ">5 is bad."]),
        ("|Who|Mon|Tue|\n|-|-|-|\n||3|4|\n|Ann|||", ["Mon: 3.", "Tue: 4.", "Ann"]),
        ("Wifi: abc123\nDoor code: 4411", ["Wifi: abc123", "Door code: 4411"]),
        (
            "Leave\nStaff get many days of paid leave in each year, and may take them at\nany time that they like, if the office has been told about it early.\nPay\nIt comes monthly.",  # noqa: E501
            [
                "Staff get many days of paid leave in each year, and may take them at any time that they like, if the office has been told about it early.",  # noqa: E501
                "Leave, Pay: It comes monthly.",
            ],
        ),
    ],
)
def test_a_statement_is_in_the_documents_own_words_with_its_topic(text, expected):
    assert said(text) == expected


def test_each_answer_of_a_faq_has_its_own_question():
    (passage,) = passages_of("Which port? It is 80. Which host?\n\nIt is ours.\n\nNo more.")
    assert [(one.lead_in, one.text) for one in passage.statements] == [
        ("Which port?", "It is 80."),
        ("Which host?", "It is ours."),
        ("", "No more."),
    ]


def test_a_long_text_gives_short_passages_that_all_keep_its_heading():
    passages = passages_of("# Kiln\n" + "one, two and three " * 400 + "x" * 1000)
    assert len(passages) > 10 and {one.topic for one in passages} == {"Kiln"}
    assert max(len(one.body) for one in passages) < 620


_LINES = [
    "",
    "w{} is here.",
    "W{} x",
    "Is it w{}?",
    "Take w{}:",
    "- w{}",
    "- It has w{}.",
    "## W{}",
    "# W{}",
    "### W{}",
    "```",
    "===",
    "| w{} |",
]


@given(st.lists(st.sampled_from(_LINES), max_size=12))
def test_no_word_is_lost_whatever_the_layout(lines):
    text = "\n".join(line.format(number) for number, line in enumerate(lines))
    kept = " ".join(passage.text for passage in passages_of(text))
    assert set(re.findall(r"[wW]\d+", text)) == set(re.findall(r"[wW]\d+", kept))


def test_a_nul_does_not_become_an_underscore():
    assert passages_of("It costs 41\0 a day.")[0].text == "It costs 41 a day."

import json

import pytest
from inputs.reading import as_csv, as_jsonl, chat, contents, described, outcomes, read

from keeptune.errors import InputError
from keeptune.inputs.reader import Reader
from keeptune.inputs.rows import Choice, Cloze, Conversation, Labelled, Text


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


PROMPT, ANSWER = "Sum up.\n\nIt rained. ", " Rain.\n"
TURNS = [turn("user", PROMPT), turn("assistant", ANSWER)]
PARTS = [{"type": "text", "text": PROMPT[:4]}, {"type": "text", "text": PROMPT[4:]}]
SAME_EXCHANGE = [
    {"prompt": PROMPT, "completion": ANSWER},
    {" Question ": PROMPT, "ANSWER": ANSWER, "url": "x"},
    {"input": PROMPT, "output": ANSWER},
    {"instruction": "Sum up.", "input": "It rained. ", "output": ANSWER, "text": "rendered"},
    {"instruction": PROMPT, "input": "", "output": ANSWER},
    {"instruction": "Sum up.", "context": "It rained. ", "response": ANSWER, "category": "x"},
    {"prompt": TURNS[:1], "completion": TURNS[1:]},
    {"prompt": PROMPT, "completion": TURNS},
    {"messages": TURNS, "prompt": "ignored"},
    {"messages": json.dumps(TURNS)},
    {"messages": repr(TURNS)},
    {"messages": [turn("user", PARTS), TURNS[1]]},
    {"conversations": [{"from": "human", "value": PROMPT}, {"from": "gpt", "value": ANSWER}], "tools": "[]"},
]


@pytest.mark.parametrize("row", SAME_EXCHANGE)
def test_every_prompt_and_answer_form_is_the_same_conversation(row):
    assert contents([row]) == [chat(PROMPT, ANSWER)]
    assert contents([{**row, "system": "Be brief."}]) == [Conversation([turn("system", "Be brief."), *TURNS])]


def test_openai_and_sharegpt_tool_calls_are_the_same(write):
    tool = {"name": "add", "parameters": {"type": "object", "minProperties": 1}}
    arguments = {"a": 1.5, "b": [2]}
    call = {"type": "function", "function": {"name": "add", "arguments": json.dumps(arguments)}}
    openai = {
        "messages": [turn("user", "Add."), turn("assistant", None, tool_calls=[call]), turn("tool", "3.5")],
        "tools": [{"type": "function", "function": tool}],
    }
    spoken = [("human", "Add."), ("function_call", json.dumps({"name": "add", "arguments": arguments}))]
    turns = [{"from": role, "value": value} for role, value in [*spoken, ("observation", "3.5")]]
    sharegpt = {"conversations": turns, "tools": json.dumps([tool])}

    calls = [{"type": "function", "function": {"name": "add", "arguments": arguments}}]
    messages = [turn("user", "Add."), turn("assistant", "", tool_calls=calls), turn("tool", "3.5")]
    expected = Conversation(messages, [{"type": "function", "function": tool}])
    for row in (openai, sharegpt):
        assert contents(write("calls.jsonl", as_jsonl([row]))) == [expected]


def test_reasoning_and_history_are_kept():
    thought = turn("assistant", "4", reasoning_content="2 and 2.")
    assert contents([{"messages": [TURNS[0], thought]}]) == [Conversation([TURNS[0], thought])]
    row = {"instruction": "c", "output": "d", "history": [["a", "b"]]}
    assert contents([row]) == [Conversation(chat("a", "b").messages + chat("c", "d").messages)]


def test_messages_in_a_csv_cell(write):
    assert contents(write("a.csv", as_csv([["messages"], [json.dumps(TURNS)]]))) == [chat(PROMPT, ANSWER)]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"text": " a ", "source": "web"}, Text(" a ")),
        ({"context": "It was", "continuation": "late"}, Cloze("It was", "late")),
        ({"text": "Fine.", "label": 1}, Labelled("Fine.", "1")),
        ({"premise": "a", "hypothesis": "b", "label": "yes "}, Labelled("a", "yes", "b")),
        ({"text": "Loud fan.", "aspect": "fan", "label": "bad"}, Labelled("Loud fan.", "bad", "fan")),
        ({"query": "q", "choices": ["1", "0"], "gold": "1"}, Choice("q", ["1", "0"], 1)),
        ({"question": "q", "choices": ["1", "0"], "answer": 1}, Choice("q", ["1", "0"], 1)),
        ({"question": "q", "option1": "x", "option2": "y", "answer": 1}, Choice("q", ["x", "y"], 0)),
        ({"question": "q", "options": '["x", "y"]', "label": "B"}, Choice("q", ["x", "y"], 1)),
        ({"question": "q", "choices": ["13", "12"], "answer": "12"}, Choice("q", ["13", "12"], 1)),
        ({"question": "q", "A": "x", "B": "y", "C": "", "answer": "b"}, Choice("q", ["x", "y"], 1)),
        (
            {"question": "q", "choices": {"text": ["x", "y"], "label": ["1", "2"]}, "answerKey": "1"},
            Choice("q", ["x", "y"], 0),
        ),
    ],
)
def test_other_forms(row, expected):
    assert contents([row]) == [expected]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"prompt": "secret", "completion": " \n"}, "'completion' is empty"),
        ({"prompt": "secret", "completion": float("nan")}, "'completion' is empty"),
        ({"prompt": "secret", "completion": ["a"]}, "holds a list"),
        ({"text": "secret \ud83d"}, "lone surrogate"),
        ({"messages": [turn("user", "secret")]}, "no assistant turn"),
        ({"messages": [turn("secret", "a")]}, "turn 1 of 'messages' has no known role"),
        ({"messages": [TURNS[0], turn("assistant", "")]}, "turn 2 of 'messages' (assistant) is empty"),
        (
            {"messages": [TURNS[0], turn("assistant", "secret", weight=0)]},
            "none of its assistant turns has loss",
        ),
        ({"messages": [turn("user", [{"type": "image_url"}]), TURNS[1]]}, "such as an image"),
        ({"messages": "secret"}, "not valid JSON"),
        ({"messages": [turn("system", "a"), *TURNS], "system": "secret"}, "system column"),
        ({"query": "secret", "choices": ["x", "y"], "gold": 3}, "the first is 0"),
        ({"query": "secret", "choices": [1, 2, 3], "correct_answer": 2}, "both one choice's text"),
        ({"query": "secret", "choices": "['x' 'y' 'z']", "gold": 0}, "not valid JSON"),
        ({"query": "secret", "choices": ["1", "0"], "answer": "1"}, "both one choice's text"),
        ({"text": "secret", "Text": "other"}, "the same column"),
    ],
)
def test_a_faulty_row_has_a_reason_that_does_not_quote_it(row, reason):
    (skipped,) = read([row])
    assert reason in skipped.reason
    assert "secret" not in skipped.reason


def test_the_form_is_that_of_most_rows():
    alpaca = {"instruction": "a", "output": "b"}
    found = outcomes(
        [{"text": "x"}, alpaca, {**alpaca, "input": "c"}, {"input": "c", "output": "b"}, {"id": 1}]
    )
    assert [found[2], found[3]] == [chat("a", "b"), chat("a\n\nc", "b")]
    assert "another form" in found[1]
    assert "another form" in found[4]
    assert "has no 'instruction', 'output'" in found[5]


def test_columns_can_be_named():
    rows = [{"Ticket": "Help", "Our reply": "Yes", "text": "other", "label": "open"}]
    assert contents(rows, columns={"prompt": "ticket", "completion": "Our reply"}) == [chat("Help", "Yes")]
    assert contents(rows, columns={"prompt": "text", "answer": "label"}) == [chat("other", "open")]
    assert contents(rows, columns={"text": "Ticket"}) == [Text("Help")]
    assert contents(rows, columns={"text": "Ticket", "label": "label"}) == [Labelled("Help", "open")]


def test_unknown_columns_are_listed_with_the_cure():
    with pytest.raises(InputError) as error:
        read([{"id": 1, "Ticket": "It is broken", "Our reply": "We are on it"}])
    assert "'id', 'Ticket', 'Our reply'" in str(error.value)
    assert "--column prompt=Ticket --column 'answer=Our reply'" in str(error.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": {"prompt": "Tiket"}}, "--column prompt=Tiket names a column that is not there"),
        ({"columns": {"Ticket": "prompt"}}, "'Ticket' is not a role"),
        ({"group_by": "customer"}, "--group-by customer names a column that is not there"),
    ],
)
def test_a_wrong_flag_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        read([{"prompt": "a", "answer": "b"}], **options)


def test_a_probe_file_takes_the_flags_only_where_they_fit():
    options = {"columns": {"prompt": "Ticket", "answer": "Reply"}, "group_by": "customer", "strict": False}
    assert contents([{"text": "a"}], **options) == [Text("a")]
    assert contents([{"text": "a", "Ticket": "b"}], **options) == [Text("a")]
    assert contents([{"Ticket": "a", "Reply": "b"}], **options) == [chat("a", "b")]


def test_two_answer_columns_need_a_choice():
    rows = [{"problem": "1+1", "solution": "One more than 1.", "answer": "2"}]
    with pytest.raises(InputError, match="--column answer=answer or --column answer=solution"):
        read(rows)
    assert contents(rows, columns={"answer": "answer"}) == [chat("1+1", "2")]


def test_groups():
    rows = read([{"text": "a", "Customer": 7}, {"text": "b", "Customer": ""}], group_by="customer")
    assert [row.group for row in rows] == ["7", None]


def test_unused_content_is_pointed_out():
    reader = described([{"text": "a", "summary": "word " * 20, "url": "https://example.org"}])
    assert reader.detected == "rows in memory, text rows"
    assert len(reader.notes) == 1
    assert "looks like content: 'summary'." in reader.notes[0]


@pytest.mark.parametrize(
    "row",
    [
        {"query": "q", "choices": ["x", "y"], "gold": 2},
        {"query": "q", "option1": "x", "option2": "y", "gold": 0},
    ],
)
def test_a_file_that_counts_its_choices_another_way_is_refused(row):
    with pytest.raises(InputError, match=r"line 2.*from 1"):
        read([row | {"gold": 1}, row])


def test_spaces_around_cells_are_kept_with_a_note():
    reader = Reader([{"question": "Answer: ", "answer": " 007 "}])
    assert [row.content for row in reader] == [Conversation.of("Answer: ", " 007 ")]
    assert "around cells of 'answer' are kept" in reader.notes[0]


TICKETS = [["Ticket", "Category", "Priority", "Id"], ["Où?", 'a "b"', " low", "1"], ["Late.", "é", "", "2"]]
AS_JSON = {"prompt": "ticket", "answer": "category, Priority"}


@pytest.mark.parametrize("strict", [True, False])
def test_several_columns_make_one_json_answer_with_the_keys_as_typed(write, strict):
    path = write("a.csv", "Export\n" + as_csv([*TICKETS, ["Empty.", "", "", "3"]]))
    found = outcomes(path, columns=AS_JSON, strict=strict)
    assert found[3] == chat("Où?", '{"category": "a \\"b\\"", "Priority": "low"}')
    assert found[4] == chat("Late.", '{"category": "é", "Priority": null}')
    assert "is empty" in found[5]


def test_a_json_answer_keeps_the_types_of_json_cells(write):
    rows = [{"ticket": "a", "category": ["x"], "priority": 2}, {"ticket": "b", "category": True}]
    found = contents(write("a.jsonl", as_jsonl(rows)), columns=AS_JSON)
    assert [json.loads(row.messages[1]["content"]) for row in found] == [
        {"category": ["x"], "Priority": 2},
        {"category": True, "Priority": None},
    ]


def test_a_list_of_columns_needs_them_all_and_yields_to_a_name_with_a_comma():
    with pytest.raises(InputError, match="names a column that is not there"):
        read([{"Ticket": "a", "Category": "b"}], columns=AS_JSON)
    assert contents([{"prompt": "a", "response": "b"}], columns=AS_JSON, strict=False) == [chat("a", "b")]
    assert contents([{"ticket": "a", "Category, priority": "b"}], columns=AS_JSON) == [chat("a", "b")]

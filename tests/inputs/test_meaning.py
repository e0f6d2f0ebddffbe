"""A field that could change what is trained is understood, or the file is refused naming it."""

import json
import re
import shlex

import pytest
from inputs.dialects import DIALECTS, PAIRS, expected_exchange, expected_pair, spoken, turn
from inputs.reading import as_csv, as_jsonl, as_parquet, chat, contents, described, outcomes, read

from keeptune.errors import InputError
from keeptune.inputs.rows import Conversation, Labelled, Preference, Text

ASKED, SAID = turn("user", "Q"), turn("assistant", "A")
EXCHANGE = {"prompt": "Q", "completion": "A"}
CALL = {"type": "function", "function": {"name": "f", "arguments": {}}}


def test_a_file_of_one_row_is_not_taken_for_a_wrapper(write):
    for name, dialect in DIALECTS.items():
        assert contents(write("a.jsonl", as_jsonl([dialect(*"abcdef")]))) == [
            expected_exchange(name, *"abcdef")
        ]
    for dialect in PAIRS.values():
        assert contents(write("a.jsonl", as_jsonl([dialect(*"abc")]))) == [expected_pair(*"abc")]
    row = {"system": "S", "conversation": [{"human": "Q", "assistant": "A"}] * 2}
    assert contents(write("a.json", json.dumps(row))) == [
        Conversation([turn("system", "S"), *[ASKED, SAID] * 2])
    ]


def test_parquet_gives_every_part_the_keys_of_the_others(write):
    row = DIALECTS["bedrock"](*"abcdef")
    assert contents(write("a.parquet", as_parquet([row]))) == [expected_exchange("bedrock", *"abcdef")]


@pytest.mark.parametrize(
    "mark",
    [
        *({"weight": 0}, {"train": False}, {"loss": "False"}, {"loss_weight": 0.0}, {"lossScale": "0"}),
        *({"masked": True}, {"label": False}, {"train": True, "weight": 0}),
    ],
)
def test_a_mark_masks_its_turn_and_keeps_the_row(mark):
    (found,) = contents([{"messages": [ASKED, SAID | mark, ASKED, SAID]}])
    assert found.messages == [ASKED, SAID | {"train": False}, ASKED, SAID]


def test_marks_on_parts_and_on_ranges_are_the_same():
    parts = [{"text": "Six.", "train": False}, {"text": " Eight."}, {"text": "!", "weight": 0}]
    ranges = [
        {"begin_offset": 0, "end_offset": 3, "train": False},
        {"begin_offset": 4, "end_offset": 10, "train": True},
    ]
    for answer in turn("assistant", parts), spoken("gpt", "Six. Eight.!", train_detail=ranges):
        (found,) = contents([{"messages": [ASKED, answer]}])
        assert found.messages[1] == turn("assistant", "Six. Eight.!", masked={"content": [(0, 4), (11, 12)]})


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [ASKED, SAID, ASKED], "completion": [SAID]},
        {"prompt": [ASKED, SAID, ASKED], "completion": [ASKED, SAID, ASKED, SAID]},
        {"messages": [ASKED, SAID, ASKED], "response": "A"},
    ],
)
def test_only_the_completion_of_a_conversational_prompt_has_loss(row):
    assert contents([row]) == [Conversation([ASKED, SAID | {"train": False}, ASKED, SAID])]


def test_a_chat_among_whole_ones_may_have_its_answer_in_a_column():
    rows = [{"messages": [ASKED, SAID]}, {"messages": [ASKED, SAID, ASKED], "reference_answer": "A"}]
    assert contents(rows) == [chat("Q", "A"), Conversation([ASKED, SAID | {"train": False}, ASKED, SAID])]


@pytest.mark.parametrize(("turns", "rejected"), [([ASKED, SAID, ASKED], None), ([ASKED, SAID], "B")])
def test_a_pair_with_no_chosen_answer_does_not_fall_back_on_its_turns(turns, rejected):
    assert "'chosen' is empty" in read([{"messages": turns, "chosen": None, "rejected": rejected}])[0].reason


def test_reasoning_may_have_a_channel_or_come_before_a_call():
    channels = [turn("assistant", "Hm.", channel="analysis"), SAID | {"channel": "final"}]
    call = spoken("function_call", "<think>\nHm.\n</think>\n" + json.dumps(CALL["function"]))
    first, second = contents([{"messages": [ASKED, *channels]}, {"messages": [ASKED, call]}])
    assert first.messages[1:] == [SAID | {"reasoning_content": "Hm."}]
    assert second.messages[1:] == [turn("assistant", "", reasoning_content="Hm.", tool_calls=[CALL])]


@pytest.mark.parametrize(
    "row",
    [
        {"contents": [{"parts": [{"text": "Q"}]}, {"role": "model", "parts": [{"text": "A"}]}]},
        {"messages": [{"author": "user", "content": "Q"}, {"author": "assistant", "content": "A"}]},
        {"messages": [ASKED | {"masked": True, "eot": True}, SAID | {"masked": False, "ipython": False}]},
        EXCHANGE | {"reasoning": "off"},
        EXCHANGE | {"video": "An introduction", "status": "rejected", "training_site": "Split"},
    ],
)
def test_other_spellings_of_one_exchange(write, row):
    assert contents(write("a.jsonl", as_jsonl([row]))) == [chat("Q", "A")]


def test_an_answer_in_json_with_a_role_is_no_turn():
    answer = '{"role": "user", "name": "Ann"}'
    assert contents([{"prompt": "Q", "completion": answer}]) == [chat("Q", answer)]


def test_the_index_of_the_right_choice_is_no_verdict():
    rows = [{"question": "Q", "choices": [*"xyz"], "answer": "ABC"[at], "label": at} for at in range(3)]
    assert [row.gold for row in contents(rows)] == [0, 1, 2]


def test_an_answer_beside_a_whole_chat_is_not_added_to_it():
    assert contents([{"messages": [ASKED, SAID], "answer": "7", "solution": "Seven."}]) == [chat("Q", "A")]
    work = [ASKED, turn("assistant", "", tool_calls=[CALL]), turn("tool", "7")]
    assert contents([{"messages": work, "answer": "7"}]) == [Conversation(work)]


def test_calls_in_messages_of_their_own_join_the_turn_before():
    call = turn("tool_call", json.dumps(CALL["function"]))
    (found,) = contents([{"messages": [ASKED, SAID, call, call, turn("tool", {"n": [1]}), call]}])
    assert found.messages[1:] == [
        SAID | {"tool_calls": [CALL, CALL]},
        turn("tool", '{"n": [1]}'),
        turn("assistant", "", tool_calls=[CALL]),
    ]


@pytest.mark.parametrize("row", [EXCHANGE, {"messages": json.dumps([ASKED, SAID])}])
@pytest.mark.parametrize(
    ("column", "good", "bad"),
    [
        ("label", True, False),
        ("Label", 1, 0),
        ("kto_tag", True, False),
        ("rejected", False, True),
        ("chosen", True, False),
        ("label", "desirable", "undesirable"),
        ("weight", 1.0, 0.0),
        ("label", "correct", "incorrect"),
        ("label", "WAHR", "FALSCH"),
        ("train", "Y", "N"),
        ("is_preferred", True, False),
    ],
)
def test_an_undesirable_row_is_skipped_and_listed(write, row, column, good, bad):
    rows = [row | {column: good}, row | {column: bad}]
    for source in rows, write("a.csv", as_csv([list(rows[0]), *(one.values() for one in rows)])):
        kept, skipped = outcomes(source).values()
        assert kept == chat("Q", "A")
        assert f"{column!r} marks it as not to be learned" in skipped


def test_a_mark_or_a_pair_counts_however_late_it_first_appears():
    row = {"messages": [ASKED, SAID]}
    found = outcomes([*[row] * 30, row | {"label": False}, row | {"rejected_response": "B"}])
    assert "not to be learned" in found[31]
    assert found[32] == Preference([ASKED, SAID], chosen_turns=1, rejected=[turn("assistant", "B")])


@pytest.mark.parametrize(
    "row",
    [
        EXCHANGE | {"images": ["a.jpg"]},
        EXCHANGE | {"audio_path": "a.wav"},
        {"question": "Q", "choices": ["x", "y"], "answer": 0, "image": {"bytes": b"x"}},
        {"text": "<image> A van.", "images": ["a.jpg"]},
        {"messages": [ASKED | {"images": ["a.jpg"]}, SAID]},
        {"messages": [turn("user", [{"type": "input_audio", "input_audio": {"data": "x"}}]), SAID]},
        {"messages": [turn("user", [{"text": "Q"}, {"image": {"format": "png"}}]), SAID]},
        {"contents": [{"role": "user", "parts": [{"fileData": {"fileUri": "x"}}]}, SAID]},
        {"messages": [ASKED, turn("user", [{"type": "tool_result", "content": [{"type": "image"}]}]), SAID]},
    ],
)
def test_a_row_that_needs_a_picture_or_a_sound_is_skipped(row):
    assert "such as an image or a sound" in read([row])[0].reason


def test_metadata_needs_no_flag():
    more = {"id": 7, "source": "web", "category": "x", "score": 0.3, "label": "billing", "weight": "2 kg"}
    more |= {"images": [], "rejected_at": "May", "segments": 3, "metadata": {"train": False}}
    assert contents([EXCHANGE | more]) == [chat("Q", "A")]
    assert contents([{"messages": [ASKED | {"id": "m1", "timestamp": 5, "extra": None}, SAID]}]) == [
        chat("Q", "A")
    ]
    assert contents([{"text": "a", "label": False, "image": "a.jpg"}]) == [Labelled("a", "false")]
    assert contents([EXCHANGE | {"weight": 2.5}], columns={"ignore": "Weight"}) == [chat("Q", "A")]


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"input_ids": [1, 2], "labels": [-100, 2]}, "'input_ids' holds token ids"),
        ({"text": "a", "input_ids": [1, 2], "labels": [-100, 2]}, "'input_ids' holds token ids"),
        ({"segments": [{"label": False, "text": "a"}]}, "'segments'"),
        ({"prompt": "Q", "completions": ["a", "b"], "labels": [True, False]}, "'completions'"),
        (EXCHANGE | {"weight": 0.5}, "'weight' is neither"),
        (EXCHANGE | {"kto_tag": "meh"}, "'kto_tag' is neither"),
        ({"Ticket": "Q", "Category": "billing", "Priority": "low"}, "one JSON answer"),
        (EXCHANGE | {"label": 3}, "'label' is neither"),
        (EXCHANGE | {"loss_mask": [0, 1]}, "'loss_mask'"),
        (EXCHANGE | {"corrected_answer": "B"}, "'corrected_answer'"),
        ({"messages": [ASKED, SAID], "train_on_turns": [1]}, "'train_on_turns'"),
        ({"messages": [ASKED, SAID | {"weight": 2}]}, "'weight' in turn 2"),
        ({"messages": [ASKED, SAID | {"skip_loss": 1}]}, "turn 2 of 'messages' has 'skip_loss'"),
        ({"messages": [ASKED, turn("assistant", [{"text": "A", "hide": True}])]}, "'hide'"),
        ({"messages": [ASKED | {"train": True}, SAID]}, "turn 1 of 'messages' is marked"),
        ({"messages": [ASKED, SAID, ASKED], "chosen": "B"}, "no 'rejected'"),
        ({"Ticket": "Q", "chosen": "Yes.", "rejected": "No."}, "column named prompt"),
        ({"prompt": "Q", "response_a": "A", "response_b": "B", "chosen": "a"}, "cannot tell"),
        ({"Ticket": "Q", "bad reply": "B"}, "cannot tell"),
        ({"Ticket": "Q", "Reply": "B", "helped": False}, "cannot tell"),
        ({"Reply 1": "A", "Reply 2": "B"}, "cannot tell"),
        ({"chat": "7", "role": "user", "content": "Hello"}, "If each row is one turn"),
        ({"messages": [ASKED, SAID], "mask": [0, 1]}, "has 'mask'"),
        ({"messages": [ASKED, SAID], "labels": "[false, true]"}, "'labels' is neither"),
        (EXCHANGE | {"doNotTrain": "yes"}, "has 'doNotTrain'"),
        ({"text": "a", "use_for_training": False}, "has 'use_for_training'"),
        (EXCHANGE | {"feedback": "thumbs_down"}, "'thumbs_down' under 'feedback'"),
        (EXCHANGE | {"revised_response": "B"}, "'revised_response'"),
        ({"messages": [ASKED, SAID | {"status": "rejected"}]}, "has 'status'"),
    ],
)
def test_what_is_not_understood_is_refused_with_no_flag_that_would_train_it(write, row, named):
    for rows in [row], [row] * 2:
        with pytest.raises(InputError, match=f"a.jsonl, line 1: .*{named}") as error:
            read(write("a.jsonl", as_jsonl(rows)))
        assert not re.search("--column '?[a-z]+=", str(error.value))


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"id": "t-1", "answer": "A", "The ticket": "Q"}, chat("Q", "A")),
        ({"id": "d1", "contents": "Some words."}, Text("Some words.")),
        ({"dialog": [ASKED, SAID], "topic": "a long description"}, chat("Q", "A")),
        ({"messages": [ASKED | {"country": "Peru"}, SAID]}, chat("Q", "A")),
        (
            EXCHANGE | {"chosen": "B", "rejected": "C"},
            Preference(chat("Q", "B").messages, chosen_turns=1, rejected=[turn("assistant", "C")]),
        ),
    ],
)
def test_a_suggested_flag_works(row, expected):
    with pytest.raises(InputError) as error:
        read([row])
    flags = [shlex.split(flag)[0] for flag in re.findall(r"--column ('.*?'|\w+=\w+)", str(error.value))]
    assert contents([row], columns=dict(flag.split("=") for flag in flags)) == [expected]


def test_a_pair_of_texts_shares_its_prompt_up_to_a_whole_word():
    (row,) = described([{"chosen": "The sky is blue.", "rejected": "The sky is black."}])
    assert row.content.messages == chat("The sky is", " blue.").messages
    assert row.content.rejection() == chat("The sky is", " black.")


def test_the_answers_of_a_pair_may_look_like_verdicts_and_have_any_names():
    (found,) = contents(
        [{"q": "Q", "x": "0", "y": "1"}], columns={"prompt": "q", "chosen": "x", "rejected": "y"}
    )
    assert (found.messages, found.rejection()) == (chat("Q", "0").messages, chat("Q", "1"))
    (found,) = contents([{"prompt": "Q", "response": "No", "rejected_response": "Yes"}])
    assert found.rejection() == chat("Q", "Yes")
    assert "also the rejected one" in read([{"prompt": "Q", "chosen": "A", "rejected": "A"}])[0].reason


def test_a_column_of_reasoning_and_the_variables_of_a_template_are_read():
    row = EXCHANGE | {"reasoning": "Hm.", "chat_template_kwargs": {"enable_thinking": True}}
    thought = SAID | {"reasoning_content": "Hm."}
    assert contents([row]) == [Conversation([ASKED, thought], None, {"enable_thinking": True})]

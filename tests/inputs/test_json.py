import json

import pytest
from inputs.reading import as_jsonl, chat, contents, described, outcomes, read

from keeptune.errors import InputError
from keeptune.inputs.files import json_rows
from keeptune.inputs.rows import Text

ROWS = [{"prompt": "a", "completion": "b"}, {"prompt": "c", "completion": "d"}]
EXPECTED = [chat("a", "b"), chat("c", "d")]
FIRST, SECOND = map(json.dumps, ROWS)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.txt", "a.csv"])
@pytest.mark.parametrize(
    "text",
    [
        as_jsonl(ROWS),
        f"\n{FIRST},\n\n\ufeff{SECOND}\x1a",
        as_jsonl(ROWS, indent=2),
        json.dumps(ROWS),
        json.dumps(ROWS, indent=2),
        f"[\n{FIRST},\n{SECOND},\n]",
        f'{{"pairs": [\n{FIRST},\n{SECOND}\n]}}',
        json.dumps({"version": 1, "tags": [{"id": 1}], "data": ROWS, "more": None}),
        json.dumps({"result": {"rows": ROWS}}, indent=1),
        json.dumps({"prompt": {"0": "a", "1": "c"}, "completion": {"0": "b", "1": "d"}}, indent=1),
        json.dumps({"prompt": ["a", "c"], "completion": ["b", "d"]}, indent=1),
        json.dumps({"first": ROWS[0], "second": ROWS[1]}, indent=1),
        as_jsonl([row.messages for row in EXPECTED]),
    ],
)
def test_every_layout_under_any_extension(write, name, text):
    assert contents(write(name, text)) == EXPECTED


def test_a_fence_around_json_is_passed_over_with_a_note(write):
    path = write("a.json", f"```json\n{json.dumps(ROWS, indent=1)}\n```")
    assert contents(path) == EXPECTED
    assert "first on line 1" in described(path).notes[0]


def test_one_indented_chat_is_one_row_and_not_a_wrapper(write):
    assert contents(write("a.json", json.dumps({"messages": EXPECTED[0].messages}, indent=1))) == EXPECTED[:1]


@pytest.mark.parametrize("layout", ["{}", "[{}]"])
def test_answers_keep_their_spelling(write, layout):
    answers = ["1.50", "1e3", "2E-05", "true", "-0", "-Infinity", "9" * 5000]
    text = ",\n".join(f'{{"prompt": "q", "id": NaN, "completion": {answer}}}' for answer in answers)
    assert contents(write("a.json", layout.format(text))) == [chat("q", answer) for answer in answers]


def test_strings_in_an_array_are_those_of_the_standard_parser(write):
    rows = [{"text": text} for text in ['\\"NaN", ] # no // comment', "\\", "\U0001f600\t", "cut \ud83d"]]
    *whole, cut = read(write("a.json", json.dumps(rows, indent=1)))
    assert [row.content for row in whole] == [Text(row["text"]) for row in rows[:3]]
    assert "lone surrogate" in cut.reason


@pytest.mark.parametrize("broken", ['{"prompt": "a', '{"prompt": [', "[INFO] done", "{'prompt': 1}"])
def test_a_broken_first_line_costs_only_itself(write, broken):
    found = outcomes(write("a.jsonl", f"{broken}\n{FIRST}\n\n{SECOND}\n"))
    assert "not valid JSON" in found.pop(1)
    assert found == {2: EXPECTED[0], 4: EXPECTED[1]}


def test_rows_of_an_array_have_their_real_lines(write):
    found = outcomes(write("a.json", '[\n{"text":\n"a"},\n\n7,\n{"text": "b", "text": "c"},{"text": "d"}]'))
    assert found[2] == Text("a")
    assert "not an object" in found[5]
    assert "occurs twice" in read(write("b.json", '[{"text": "a"}, {"text": "b", "text": "c"}]'))[1].reason
    assert found[6] == Text("d")


def test_values_cut_between_pieces_are_whole(write, monkeypatch):
    monkeypatch.setattr(json_rows, "_PIECE", 7)
    rows = [{"prompt": "é😀" * length, "completion": length + 0.25} for length in range(1, 40)]
    path = write("a.json", json.dumps({"count": 12345.678, "data": rows}))
    assert contents(path) == [chat(row["prompt"], str(row["completion"])) for row in rows]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"[\n{FIRST},\n{SECOND}", "line 3: not valid JSON .the file ends too early"),
        (f"[\n{FIRST}\n{SECOND}]", "line 3: not valid JSON .expecting ',' or ']'"),
        (f'[\n{FIRST},\n{{"prompt": "a', "line 3: not valid JSON .the file ends within a string"),
        (f"[\n{FIRST},,\n{SECOND}]", "line 2: not valid JSON"),
        (f'[\n{FIRST},\n{{"prompt": "a", "completion": 1 2}}]', "line 3: not valid JSON"),
        (f'[\n{FIRST},\n{{"prompt": "a", "completion": True}}]', "line 3: not valid JSON"),
        (f"[\n{FIRST[:-1]},\n{SECOND},\n{SECOND}]", "line 3: not valid JSON .expecting property name"),
        (f'[\n{FIRST},\n{{"prompt":\n"a",', "line 4: not valid JSON .the file ends too early"),
        (f"[\n{FIRST}]]", "line 2: not valid JSON"),
        (json.dumps({"train": ROWS, "test": ROWS}), "two lists of rows, 'train' and 'test'"),
        (json.dumps({"faq": [{"q": "a", "r": "b"}]}), "columns found are 'q', 'r'"),
        (json.dumps(EXPECTED[0].messages, indent=1), "columns found are 'role', 'content'"),
        (json.dumps({"refs": [{"text": "x"}], **ROWS[0]}, indent=1), "under 'refs' look like rows"),
        ('["a", "b"]', "no row that can be read"),
        ("[]", "has no rows"),
        ("", "has no rows"),
    ],
)
def test_faulty_files(write, text, message):
    with pytest.raises(InputError, match=message):
        read(write("a.json", text))

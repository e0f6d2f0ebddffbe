"""Seeded property tests: the rows do not depend on the container, and no input crashes the reader."""

import contextlib
import gzip
import json
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from inputs.dialects import DIALECTS, PAIRS, expected_exchange, expected_pair
from inputs.reading import as_csv, as_jsonl, as_parquet, as_xlsx, chat, contents, read

from keeptune.errors import InputError
from keeptune.inputs.files.documents import LONGEST_PIECE

# Each example overwrites its files, so examples can share a folder.
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=50,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)

awkward = st.sampled_from(
    [",", ";", "\t", "|", '"', "\n", " ", "\\", "{", "[", "007", "NA", "null", "\u2028"]
)
letters = st.characters(exclude_categories=["Cs", "Cc", "Cn"], exclude_characters="\ufeff")
cells = st.lists(awkward | letters, min_size=1, max_size=8).map("".join).filter(str.strip)
exchanges = st.lists(st.tuples(cells, cells), min_size=1, max_size=5)


@seeded
@given(
    exchanges,
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from([",", ";", "\t"]),
    st.sampled_from([bytes, gzip.compress]),
)
def test_the_container_does_not_change_the_rows(write, pairs, encoding, line_end, separator, pack):
    rows = [{"prompt": prompt, "completion": answer} for prompt, answer in pairs]
    expected = [chat(*pair) for pair in pairs]
    texts = {
        "a.jsonl": as_jsonl(rows, ensure_ascii=False),
        "a.json": json.dumps({"data": rows}, indent=1),
        "a.csv": as_csv([["prompt", "completion"], *pairs], delimiter=separator, lineterminator="\n"),
    }
    for name, text in texts.items():
        assert contents(write(name, pack(text.replace("\n", line_end).encode(encoding)))) == expected
    assert contents(write("a.parquet", pack(as_parquet(rows)))) == expected


words = ["text", "prompt", "answer", "messages", "role", "content", "user", "assistant", "tool_calls", "name"]
words += ["function", "arguments", "tools", "choices", "gold", "label", "history", "system", "data", "[]", ""]
words += ["type", "parts", "train", "tool_use", "tool_result", "thinking", "chosen", "rejected", "candidates"]
values = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 3) | st.floats() | st.sampled_from([*words, "\ud800"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(words), inner, max_size=3),
    max_leaves=8,
)
turns = st.fixed_dictionaries(
    {"role": st.sampled_from(["user", "assistant", "function_call"]), "content": values},
    optional=dict.fromkeys(["tool_calls", "weight", "train_detail", "candidates"], values),
)
odd_rows = st.one_of(
    values,
    st.fixed_dictionaries({"messages": st.lists(turns, max_size=3)}, optional={"tools": values}),
    st.fixed_dictionaries({"prompt": values, "answer": values}, optional={"history": values}),
    st.fixed_dictionaries({"prompt": st.just("a"), "answer": values, "rejected": values}),
    st.fixed_dictionaries({"chosen": values, "rejected": values}, optional={"system": values}),
    st.fixed_dictionaries({"query": st.just("q"), "choices": values, "gold": values}),
)


@seeded
@given(st.lists(odd_rows, max_size=6), odd_rows)
def test_every_line_is_a_row_or_is_skipped_unless_a_field_is_named(write, rows, first):
    known = [{"messages": []}, {"prompt": "a", "answer": "b"}, {"query": "q", "choices": [], "gold": 0}]
    known.append({"chosen": "a b", "rejected": "a c"})
    for usual in known:
        lines = [usual] * 20 + [first, *rows]
        try:
            found = read(write("a.jsonl", as_jsonl(lines)))
        except InputError as error:
            assert re.search(r"a.jsonl, line 2[1-7]: .*'.*'", str(error))
        else:
            assert [row.line for row in found] == list(range(1, len(lines) + 1))
    with contextlib.suppress(InputError):
        read(write("a.json", json.dumps(first, indent=1)))


ROWS = [{"prompt": "Où?", "completion": 'Say "a, b"\nthen'}] * 3
TABLE = [list(ROWS[0]), *(list(row.values()) for row in ROWS)]
SOUND_FILES = [
    ("a.jsonl", as_jsonl(ROWS, ensure_ascii=False).encode()),
    ("a.json", json.dumps({"data": ROWS}, indent=1).encode()),
    ("a.csv", as_csv(TABLE).encode("cp1252")),
    ("a.txt", as_csv(TABLE, delimiter="\t").encode("utf-16")),
    ("a.gz", gzip.compress(as_jsonl(ROWS).encode(), mtime=0)),
    ("a.parquet", as_parquet(ROWS)),
    ("a.xlsx", as_xlsx(Data=TABLE)),
]
edits = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 9), st.binary(max_size=3)), min_size=1, max_size=3)


@seeded
@given(edits)
def test_damage_gives_rows_or_a_message(write, changes):
    for name, content in SOUND_FILES:
        for where, removed, inserted in changes:
            start = int(where * len(content))
            content = content[:start] + inserted + content[start + removed :]
        try:
            read(write(name, content))
        except InputError as error:
            assert name in str(error)


@seeded
@given(st.lists(st.tuples(st.sampled_from(["word ", "line\n", "é", "\n", "end.\n\n"]), st.integers(1, 900))))
def test_cutting_a_text_loses_none_of_it(write, runs):
    text = "Start " + "".join(piece * count for piece, count in runs)
    rows = read(write("a.txt", text))
    assert "".join("".join(row.content.text.split()) for row in rows) == "".join(text.split())
    lines = text.split("\n")
    for row in rows:
        assert len(row.content.text) <= LONGEST_PIECE
        assert row.content.text.split("\n")[0] in lines[row.line - 1]


few = settings(seeded, max_examples=8)
said = cells.map(lambda text: f"Say {text}")


def in_containers(write, rows):
    table = [
        list(rows[0]),
        *([c if isinstance(c, str) else json.dumps(c) for c in row.values()] for row in rows),
    ]
    return (
        rows,
        write("a.jsonl", as_jsonl(rows)),
        write("a.json", json.dumps(rows, indent=1)),
        write("a.csv", as_csv(table)),
    )


@few
@given(st.lists(st.tuples(*[said] * 6), min_size=1, max_size=2))
def test_the_dialect_does_not_change_an_exchange_with_a_tool(write, texts):
    for name, dialect in DIALECTS.items():
        for source in in_containers(write, [dialect(*row) for row in texts]):
            assert contents(source) == [expected_exchange(name, *row) for row in texts], name


@few
@given(st.lists(st.lists(said, min_size=3, max_size=3, unique=True), min_size=1, max_size=2))
def test_the_dialect_does_not_change_a_pair(write, texts):
    for name, dialect in PAIRS.items():
        for source in in_containers(write, [dialect(*row) for row in texts]):
            assert contents(source) == [expected_pair(*row) for row in texts], name


@seeded
@given(st.sampled_from(sorted(DIALECTS)), st.data())
def test_an_unknown_key_anywhere_in_the_turns_is_named(name, data):
    def places(value):
        if isinstance(value, dict):
            yield value
            own = {"arguments", "input", "args", "response"}  # these hold the user's own data
            value = [inner for key, inner in value.items() if key not in own]
        for inner in value if isinstance(value, list) else ():
            yield from places(inner)

    row = DIALECTS[name](*"abcdef")
    turns = next(row[key] for key in ("messages", "conversations", "contents") if key in row)
    data.draw(st.sampled_from(list(places(turns))))["frobnicate"] = "x"
    with pytest.raises(InputError, match=r"line 1: .*'frobnicate'"):
        read([row])
    assert contents([row], columns={"ignore": "frobnicate"}) == [expected_exchange(name, *"abcdef")]

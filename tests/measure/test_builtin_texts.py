import ast
import json
import operator
import re
from importlib.resources import files
from itertools import pairwise

import pytest

SHAPES = {
    "prose": (32, {"text"}),
    "facts": (48, {"context", "continuation"}),
    "arithmetic": (24, {"context", "continuation"}),
    "code": (10, {"text"}),
    "languages": (10, {"text"}),
    "instructions": (16, {"prompt", "completion"}),
}
OPERATIONS = {"+": operator.add, "-": operator.sub, "x": operator.mul, "/": operator.truediv}


def read(name: str) -> list[dict[str, str]]:
    text = (files("keeptune.measure") / "builtin" / f"{name}.jsonl").read_text(encoding="utf-8")
    return [json.loads(line) for line in text.splitlines()]


@pytest.mark.parametrize("name", SHAPES)
def test_rows_are_complete_and_distinct(name: str) -> None:
    count, fields = SHAPES[name]
    rows = read(name)
    assert all(set(row) == fields and all(row.values()) for row in rows)
    inputs = {row.get("text") or row.get("context") or row["prompt"] for row in rows}
    assert len(rows) == len(inputs) == count


@pytest.mark.parametrize("name", ["facts", "arithmetic"])
def test_answers_are_one_word_with_no_space_at_the_join(name: str) -> None:
    for row in read(name):
        assert row["context"] == row["context"].strip()
        assert row["continuation"].isalnum()


@pytest.mark.parametrize("row", read("arithmetic"), ids=lambda row: row["context"])
def test_arithmetic_is_right(row: dict[str, str]) -> None:
    text = f"{row['context']} {row['continuation']}"
    if "=" in text:
        equations = re.findall(r"(\d+) ([-+x/]) (\d+) = (\d+)", text)
        assert len(equations) == text.count("=")
        for left, sign, right, result in equations:
            assert OPERATIONS[sign](int(left), int(right)) == int(result)
    else:
        steps = list(pairwise(int(term) for term in text.split(",")))
        assert len({b - a for a, b in steps}) == 1 or len({b / a for a, b in steps}) == 1


def test_python_snippets_parse() -> None:
    snippets = [row["text"] for row in read("code") if row["text"].startswith(("def ", "class ", "import "))]
    assert len(snippets) == 4
    for snippet in snippets:
        ast.parse(snippet)

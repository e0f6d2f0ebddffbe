"""The chat benchmark's jobs: their rows, and what counts as a right answer and as the job's form."""

import csv
import json
import re
from collections import Counter
from functools import cache
from pathlib import Path

from common import read

JOBS = "tickets", "banking77", "snips-json", "wikisql", "dolly"
ROWS_A_STEP, VALIDATION_ROWS, TEST_ROWS = 8, 96, 200
_INTENTS = 12
_SHORT = 240  # characters in a row of general chat
_FORMS = {
    "tickets": r"\W*\{",
    "banking77": r"\W*\w+_\w+",
    "snips-json": r"\W*\{",
    "wikisql": r"\W*SELECT\b",
}


@cache
def _rows(data: Path, job: str, split: str) -> list[dict]:
    if job == "tickets":
        name = "tickets.csv" if split == "train" else "tickets_test.csv"
        with (data.parent / "cases" / "jobs" / name).open(encoding="utf-8", newline="") as lines:
            return [{"prompt": row["prompt"], "completion": row["response"]} for row in csv.DictReader(lines)]
    if job == "dolly":
        rows = (row for row in read(data, "chat", split) if not row["input"])
        return _short({"prompt": row["instruction"], "completion": row["output"]} for row in rows)
    rows = read(data, f"jobs/{job}", split)
    if job == "banking77":
        counts = Counter(row["completion"] for row in read(data, "jobs/banking77", "train"))
        intents = dict(counts.most_common(_INTENTS))
        rows = [row for row in rows if row["completion"] in intents]
    return [{"prompt": row["prompt"], "completion": row["completion"]} for row in rows]


def _short(rows) -> list[dict]:
    return [row for row in rows if len(row["prompt"] + row["completion"]) <= _SHORT]


def job_rows(data: Path, job: str, split: str, steps: int) -> tuple[list[dict], list[dict]]:
    """Those to train on, and those to score. On the "train" split both come from the training file."""
    rows = _rows(data, job, "train")
    held = min(VALIDATION_ROWS, len(rows) // 5)
    # Tickets have no rows to spare, so their test run trains on the validation rows too.
    training = (rows if job == "tickets" and split == "test" else rows[:-held])[: steps * ROWS_A_STEP]
    return training, rows[-held:] if split == "train" else _rows(data, job, "test")[:TEST_ROWS]


def general_chat(data: Path, count: int) -> list[dict]:
    """These share no instruction with the dolly job."""
    turns = (row["messages"] for row in read(data, "chat/dolly-messages", "train"))
    return _short({"prompt": one[-2]["content"], "completion": one[-1]["content"]} for one in turns)[:count]


def is_right(answer: str, expected: str) -> bool:
    try:
        return json.loads(answer) == json.loads(expected)
    except ValueError:
        return answer.strip().lower() == expected.strip().lower()


def has_form(job: str, answer: str) -> bool:
    return job in _FORMS and bool(re.match(_FORMS[job], answer))

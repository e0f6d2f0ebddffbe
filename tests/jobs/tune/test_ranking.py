"""Every run ranks its training rows."""

import csv
import math
import random

import numpy as np
import pytest
import tiny
import torch
from stopping import interrupted
from transformers import AutoModelForCausalLM, AutoTokenizer

import keeptune
from keeptune.measure import suspicion
from keeptune.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_charts")
PLAIN = {"method": "plain", "batch_size": 8, "lr": 3e-3, "probe_tokens": 0}
SWAPPED = {4, 29, 51}  # lines


def labelled():
    """The first letters of a prompt decide its answer."""
    draws = random.Random(0)
    rows = []
    for line in range(1, 61):
        letters = ["ABCD", "KLMN", "WXYZ"][line % 3]
        answer = ["red", "green", "blue"][(line + (line in SWAPPED)) % 3]
        rows.append({"prompt": f"{''.join(draws.sample(letters, 3))} {line}", "completion": answer})
    return rows


def ranked(folder):
    with (folder / "rows.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_loss_is_set_against_those_of_its_time():
    # The usual loss is 2, so each presentation has the weight 2 / (2 + 2), and row 1 has log(8 / 4) twice.
    rows, losses = np.array([0, 2, 1, 3, 0, 2, 1, 3, 4]), np.array([2.0, 2, 6, 2, 2, 2, 6, 2, 2])
    assert suspicion.loss_evidence(rows, losses) == pytest.approx([0, math.log(2) / 2, 0, 0, 0])
    # The highest losses are the first, and the row that stands out comes late.
    falling = np.linspace(20, 0, 200)
    falling[180] = 8
    assert suspicion.loss_evidence(np.arange(200), falling).argmax() == 180


def test_a_row_is_forgotten_only_if_it_was_learned_and_ends_clearly_wrong():
    by_epoch = [[0.9, 0.9, 0.9, 0.1], [0.8, 0.1, 0.6, 0.1], [0.1, 0.9, 0.4, 0.1]]  # four rows' probabilities
    events, forgotten = suspicion.forgetting(np.tile(np.arange(4), 3), -np.log(by_epoch).ravel())
    assert events.tolist() == [1, 1, 1, 0] and forgotten.tolist() == [True, False, False, False]


def test_a_prompt_is_compared_with_the_rest_of_its_label():
    prompts, labels = [[1], [1], [2], [2], [2], [2], [3]], np.array([0, 0, 0, 1, 1, 1, 2])
    evidence = suspicion.prompt_evidence(suspicion.prompt_vectors(prompts), labels)
    # Row 2 has the cosine 0 to the rest of its label, and 1 to label 1. Row 6 has no rest to go by.
    expected = [0.05 / (0.5**0.5 + 0.05), 1.05 / 0.05, (0.2**0.5 + 0.05) / 1.05, 1]
    assert evidence[[0, 2, 3, 6]] == pytest.approx(np.log(expected), abs=1e-6)
    # Here only four of six are nearest to their own label, so the words count for less.
    evidence = suspicion.prompt_evidence(suspicion.prompt_vectors([*prompts[:5], [1]]), labels[:6])
    assert evidence[2] == pytest.approx(math.log((0.8**0.5 + 0.05) / 0.05) * (4 / 6 / 0.75) ** 2)


def test_swapped_and_conflicting_answers_are_found_and_quoted_unless_text_is_left_out(cli, tmp_path, base):
    rows = labelled()
    rows += [{"prompt": "<b>?", "completion": answer} for answer in ("red", "green")]
    result = keeptune.tune(base, rows, tmp_path, epochs=3, **PLAIN)
    table = ranked(tmp_path)
    assert sorted(int(row["line"]) for row in table) == list(range(1, 63))
    assert {row["presentations"] for row in table} == {"3"}
    assert {int(row["line"]) for row in table if row["reason"] == "wrong"} - {61, 62} == SWAPPED
    assert {(row["line"], row["conflict_line"]) for row in table} >= {("61", "62"), ("62", "61")}
    shown = {one.row.line: (one.row.prompt, one.row.answer) for one in result.rows.shown}
    assert shown[4] == tuple(rows[3].values())
    page = (tmp_path / "report.html").read_text()
    assert "Rows to look at" in page and rows[3]["prompt"] in page and "&lt;b&gt;?" in page
    assert rows[5]["prompt"] not in page and "green" not in (tmp_path / "rows.csv").read_text()

    code, printed, _ = cli("report", tmp_path, "--no-text", "--out", tmp_path / "share.html")
    page = (tmp_path / "share.html").read_text()
    assert code == 0 and "Line 4" in page and rows[3]["prompt"] not in page and "&lt;b&gt;?" not in page
    assert "Rows to look at" in printed


def test_a_resumed_run_ranks_alike_and_no_text_stores_no_row(tmp_path, monkeypatch, base):
    rows = labelled()

    def run(name):
        return keeptune.tune(base, rows, tmp_path / name, steps=10, checkpoint_every=6, text=False, **PLAIN)

    assert interrupted(monkeypatch, lambda: run("broken")).rows == run("whole").rows
    assert ranked(tmp_path / "broken") == ranked(tmp_path / "whole")
    shown = RunFolder(tmp_path / "whole").result().rows.shown
    assert shown and all(one.row.prompt is one.row.answer is None for one in shown)


@pytest.mark.parametrize("method", ["anchor", "sam+replay", "eaft"])
def test_the_losses_are_the_rows_own_from_before_the_step(tmp_path, base, method):
    """These join rows of their own to the pass, compute a step twice, and scale the losses."""
    texts = tiny.invoices(6)
    files = [tiny.write_rows(tmp_path / f"={half}.jsonl", texts[3 * half :][:3]) for half in range(2)]
    keeptune.tune(base, files, tmp_path / "run", **PLAIN | {"method": method, "steps": 1, "batch_size": 4})
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), AutoTokenizer.from_pretrained(base)
    table = ranked(tmp_path / "run")
    assert [row["presentations"] for row in table] == ["1"] * 4 + ["0"] * 2
    assert {(row["file"], row["line"]) for row in table} == {(f"'={f}.jsonl", n) for f in "01" for n in "123"}
    for row in table[:4]:
        text = texts[3 * int(row["file"][2]) + int(row["line"]) - 1]
        ids = torch.tensor([[*tokenizer(text).input_ids, tokenizer.eos_token_id]])
        assert float(row["loss"]) == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-3)

"""Several data files in one run, each with its own weight, columns and encoding."""

import json
import shlex
import sys
from collections import Counter

import pandas as pd
import pytest
import tiny
from stopping import stop_at_checkpoint

import keeptune
from keeptune.inputs.corpus import Corpus
from keeptune.inputs.encode import Encoder
from keeptune.inputs.examples import Batches, Weighted
from keeptune.inputs.reader import ReadOptions, open_sources
from keeptune.jobs.facts.inputs import BaseLM
from keeptune.jobs.facts.training import TrainingSettings, plan_arms
from keeptune.jobs.sweep.plan import SweepSettings
from keeptune.jobs.sweep.records import Arm, Shared, SweepFolder
from keeptune.jobs.sweep.runner import Runner
from keeptune.models.source import ModelSource
from keeptune.progress import Warnings

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture(autouse=True)
def _files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.write_rows(tmp_path / "a.jsonl", tiny.invoices(20))
    tiny.write_rows(tmp_path / "b.jsonl", tiny.invoices(10, seed=1))
    (tmp_path / "c.csv").write_text("Ticket;Reply\nNerede?;Dışarıda\n", encoding="cp1254")


@pytest.mark.parametrize(
    ("weights", "first", "second"),
    [
        ((1, 1), {1: 20}, {1: 10}),
        ((1, 3), {1: 20}, {3: 10}),
        ((0.25, 0.1), {2: 10, 3: 10}, {1: 10}),
        ((1, 1.2), {1: 20}, {1: 8, 2: 2}),
    ],
)
def test_an_epoch_has_every_row_as_often_as_its_weight_says(weights, first, second):
    reader = open_sources(dict(zip(["a.jsonl", "b.jsonl"], weights, strict=True)), ReadOptions())
    examples = Weighted(Corpus(reader, Encoder(tiny.tokenizer())), 64, reader.repeats)
    batches = Batches(examples, 4, seed=0)
    read = Counter(row for step in range(batches.steps_per_epoch) for row in batches(step).row_ids.tolist())
    assert Counter(read[row] for row in range(20)) == first
    assert Counter(read[row] for row in range(20, 30)) == second


def test_a_weight_repeats_every_window_and_no_row_that_is_held_out():
    rows = [{"text": " ".join(tiny.sentences(8, seed))} for seed in range(4)]
    reader = open_sources([rows[:2], (pd.DataFrame(rows[2:]), 2)], ReadOptions())
    corpus = Corpus(reader, Encoder(tiny.tokenizer()))
    examples = Weighted(corpus, 16, reader.repeats, frozenset(corpus.rows["group"][[1, 2]].tolist()))
    targets = Counter()
    for row, tokens in map(examples.__getitem__, range(len(examples))):
        targets[row] += sum(tokens.trained)
    assert targets == {0: corpus.rows["length"][0] - 1, 3: 2 * (corpus.rows["length"][3] - 1)}


def test_the_preview_tells_of_each_file(cli):
    flags = "--weight ./c.csv=10 --encoding c.csv=cp1254 --column prompt=Ticket --column answer=Reply --json"
    preview = json.loads(cli("data", "c.csv", "b.jsonl", *flags.split())[1])
    assert (preview["rows"], preview["duplicates"]) == (11, 0)
    assert preview["examples"][0]["text"] == "Nerede?\nDışarıda"
    assert preview["detected"] == (
        "c.csv (CSV (separator ';', cp1254), Ticket/Reply rows; 1 at weight 10, 50% of an epoch's rows) and "
        "b.jsonl (JSONL, text rows; 10 at weight 1, 50% of an epoch's rows)"
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a.jsonl b.jsonl --weight c.csv=2", "names none of the data files"),
        ("a.jsonl b.jsonl --weight 2", "names none of the data files"),
        ("a.jsonl b.jsonl --weight a.jsonl=twice", "lacks a number"),
        ("a.jsonl b.jsonl --weight a.jsonl=0", "above zero"),
        ("a.jsonl b.jsonl --weight a.jsonl=nan", "above zero"),
        ("a.jsonl b.jsonl --weight a.jsonl=1e9", "over 1,000 times"),
        ("a.jsonl --weight a.jsonl=2", "give --epochs"),
        ("a.jsonl ./a.jsonl", "given twice"),
        ("a.jsonl b.jsonl --column text=Body", "text=Body names a column that none"),
        ("a.jsonl b.jsonl --group-by who", "who names a column that none"),
    ],
)
def test_what_cannot_be_meant_is_refused(cli, line, message):
    code, _, errors = cli("data", *line.split())
    assert (code, message in errors) == (2, True)


@pytest.mark.parametrize("tokenised", [False, True])
def test_the_preview_has_examples_of_every_source(cli, base, tokenised):
    pairs = [{"prompt": "Q", "chosen": "A", "rejected": "B"}]
    preview = keeptune.data(["a.jsonl", "b.jsonl", pairs], model=base if tokenised else None)
    assert Counter(one.source for one in preview.examples) == {
        "a.jsonl": 10,
        "b.jsonl": 9,
        "rows in memory 3": 1,
    }
    assert preview.examples[-1].rejected.startswith("B")
    assert "b.jsonl, line 1" in cli("data", "a.jsonl", "b.jsonl")[1]


def test_a_run_reads_them_all_and_resumes_only_with_the_same_files_and_weights(tmp_path, base, monkeypatch):
    options = {"method": "plain", "epochs": 1, "batch_size": 5, "lr": 1e-3, "probe_tokens": 0}

    def run(weight):
        return keeptune.tune(base, {"a.jsonl": 1, "b.jsonl": weight}, "run", checkpoint_every=2, **options)

    stop_at_checkpoint(monkeypatch, lambda: run(3))
    with pytest.raises(keeptune.InputError, match="the weighting of the data has changed"):
        run(2)
    training = run(3).training
    texts = tiny.invoices(20) + 3 * tiny.invoices(10, seed=1)
    assert (training.data, training.rows, training.steps) == ("a.jsonl and b.jsonl", 30, 10)
    assert training.tokens == sum(len(ids) for ids in tiny.tokenizer()(texts)["input_ids"])
    tiny.write_rows(tmp_path / "b.jsonl", tiny.invoices(10, seed=2))
    with pytest.raises(keeptune.InputError, match="run: the data has changed"):
        run(3)


def test_the_command_that_a_sweep_prints_has_the_files_and_their_weights(cli, monkeypatch):
    data = [("a.jsonl", 1), ("b.jsonl", 2.5)]
    runner = Runner("base", data, None, None, None, SweepSettings(), {}, SweepFolder("sweep"))
    shared = Shared(max_length=8, batch_size=1, steps=1, probe_tokens=9, lora=0, lr=0.1, precision="fp32")
    command = runner.command(Arm(name="plain", method="plain", lr=0.1), shared)
    given = {}
    monkeypatch.setattr(keeptune, "tune", lambda **flags: given.update(flags) or sys.exit())
    cli(*shlex.split(command)[1:])
    assert given["data"] == data and not runner.from_memory


def test_the_file_of_a_method_in_a_facts_run_takes_the_flags(base):
    flags = {"columns": {"text": "Reply"}, "encoding": "c.csv=cp1254"}
    settings = TrainingSettings(method=["replay"], methods={"replay": {"data": "c.csv"}}, **flags)
    (arm,) = plan_arms(settings, None, BaseLM(ModelSource(base, False, None), settings), Warnings())
    (corpus,) = arm.files.values()
    assert corpus.encoder.decode(corpus.tokens(0).ids[:-1]) == "Dışarıda"

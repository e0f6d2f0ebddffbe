"""What is held out of training: how much, which documents never, and what the user is told."""

import hashlib
import json
import re

import pytest
import tiny
from stopping import stop_at_checkpoint

import keeptune
from keeptune.inputs.corpus import Corpus, hold_out
from keeptune.inputs.encode import Encoder
from keeptune.inputs.reader import Reader, ReadOptions
from keeptune.runs.folder import RunFolder
from keeptune.setup.settings import DataSettings
from keeptune.setup.sources import read_prompts

pytestmark = pytest.mark.usefixtures("no_charts")
QUICK = tiny.QUICK | {"method": "plain", "steps": 2, "probe_tokens": 100}
ENCODER = Encoder(tiny.tokenizer())


def corpus_of(source, **options):
    return Corpus(Reader(source, ReadOptions(**options)), ENCODER)


def prose(count, seed):
    return " ".join(tiny.sentences(count, seed))


def folder_of(path, texts, ending="txt"):
    path.mkdir()
    for number, text in enumerate(texts):
        (path / f"{number}.{ending}").write_text(text)
    return path


def test_a_long_row_among_short_ones_is_never_held_out():
    was_held = 0
    for seed in range(30):
        texts = [prose(200, seed), *tiny.invoices(9, seed)]
        corpus = corpus_of([{"text": text} for text in texts])
        was_held += hold_out(corpus, 32, 300, "rows").rows == (0,)
        held = hold_out(corpus, 32, 300)
        lengths = [len(ids) + 1 for ids in ENCODER.tokenizer(texts)["input_ids"]]
        (row,) = held.rows
        assert row != 0
        assert held.share == pytest.approx(lengths[row] / sum(lengths))
    assert was_held


def test_the_rows_held_out_have_at_most_their_share_of_the_tokens():
    for seed in range(4):
        texts = [*(prose(100, 9 * seed + one) for one in range(9)), *tiny.invoices(91, seed)]
        corpus = corpus_of([{"text": text} for text in texts])
        held = hold_out(corpus, 32, 4096)
        assert len(held.rows) == 10
        assert corpus.rows["length"][list(held.rows)].sum() <= 0.15 * corpus.total_tokens


@pytest.mark.parametrize("sizes", [[20] * 6, [1000, *[2] * 9], [2] * 40])
def test_no_document_of_a_folder_is_held_out(tmp_path, sizes):
    folder = folder_of(tmp_path / "handbook", [prose(size, seed) for seed, size in enumerate(sizes)])
    assert not hold_out(corpus_of(folder), 32, 300, "documents").groups


def test_a_run_trains_on_every_document_of_a_folder_and_says_so(tmp_path, base):
    folder = folder_of(tmp_path / "handbook", [prose(20, seed) for seed in range(6)])
    result = keeptune.tune(base, folder, tmp_path / "run", **QUICK)
    assert result.training.rows == 6
    assert [name for name, probe in result.probes.items() if probe.role == "learn"] == ["trained-on"]
    assert any("Every document is taught" in warning for warning in result.warnings)


def test_a_long_web_page_is_taught_whole_unless_files_are_the_groups(tmp_path):
    folder = folder_of(tmp_path / "site", [prose(1500, 0), *tiny.invoices(9)], "html")
    page = corpus_of(folder / "0.html")
    assert hold_out(page, 32, 300).rows and not hold_out(page, 32, 300, "documents").rows
    assert hold_out(corpus_of(folder, group_by="file"), 32, 300, "documents").rows


def test_the_passages_held_out_of_a_long_text_are_named(tmp_path, base):
    passages = [prose(200, seed)[:3000].strip() for seed in range(20)]
    (tmp_path / "book.txt").write_text("\n\n".join(passages))
    result = keeptune.tune(base, tmp_path / "book.txt", tmp_path / "run", **QUICK)
    (warning,) = (warning for warning in result.warnings if "held out" in warning)
    share, *lines = re.search(
        r"([\d.]+)% of the tokens.*starting on line (\d+) and (\d+)", warning, re.S
    ).groups()
    assert float(share) == pytest.approx(10, abs=1)
    assert result.training.rows == 18
    items = RunFolder(tmp_path / "run").run_data().items
    assert {item.line for item in items if item.probe == "held-out"} == set(map(int, lines))
    # The cure that it names.
    whole = keeptune.tune(base, tmp_path / "book.txt", tmp_path / "all", **QUICK | {"probe_tokens": 0})
    assert whole.training.rows == 20


def test_a_stored_run_that_guessed_an_encoding_resumes_once_it_is_named(tmp_path, base, monkeypatch):
    (path := tmp_path / "a.csv").write_text("text,weight\n" + "café,2.5\n" * 4, "cp1252")
    flags = {"encoding": "cp1252", "columns": {"ignore": "weight"}, "probe_tokens": 0}

    def run():
        return keeptune.tune(base, path, tmp_path / "run", checkpoint_every=1, **QUICK | flags)

    stop_at_checkpoint(monkeypatch, run)
    manifest = json.loads((tmp_path / "run" / "run.json").read_text())
    del manifest["settings"]["split"], manifest["requested"]["encoding"], manifest["requested"]["columns"]
    (tmp_path / "run" / "run.json").write_text(json.dumps(manifest))
    assert run().training.rows == 4


def test_the_stored_hash_of_prompts_is_of_what_they_ask():
    turns = [{"role": "user", "content": "Q"}]
    stored = hashlib.sha256(json.dumps([{"messages": turns, "tools": None}], sort_keys=True).encode())
    named = [{"messages": [turns[0] | {"name": "Ann"}]}]
    assert read_prompts(named, DataSettings()).digest() == stored.hexdigest()


def test_a_run_resumes_with_the_split_that_it_began_with(tmp_path, base, monkeypatch):
    folder = folder_of(tmp_path / "handbook", [prose(20, seed) for seed in range(6)])

    def run():
        return keeptune.tune(base, folder, tmp_path / "run", checkpoint_every=1, **QUICK)

    stop_at_checkpoint(monkeypatch, run)
    manifest = json.loads((tmp_path / "run" / "run.json").read_text())
    del manifest["settings"]["split"]  # as in a run of release 0.1
    (tmp_path / "run" / "run.json").write_text(json.dumps(manifest))
    result = run()
    assert (result.training.rows, "held-out" in result.probes) == (5, True)

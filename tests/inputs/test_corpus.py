"""The token cache, the split and the order of training."""

from collections import Counter

import pytest
import tiny

from keeptune.inputs import corpus as corpus_module
from keeptune.inputs.corpus import Corpus, hold_out
from keeptune.inputs.encode import Encoder, document, windows
from keeptune.inputs.examples import Batches, Examples
from keeptune.inputs.reader import Reader, ReadOptions


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch, tmp_path):
    """So that these few rows cross chunk borders and use arrays on disk, as a large corpus does."""
    monkeypatch.setattr(corpus_module, "_ROWS_PER_CHUNK", 7)
    monkeypatch.setenv("KEEPTUNE_CACHE", str(tmp_path / "cache"))


def read(rows, adds_bos=False, **options):
    rows = [{"text": row} for row in rows] if isinstance(rows, list) and isinstance(rows[0], str) else rows
    return Corpus(Reader(rows, ReadOptions(**options)), Encoder(tiny.tokenizer(adds_bos=adds_bos)))


def trained_texts(corpus, held):
    examples = Examples(corpus, 64, held.groups)
    return {corpus.encoder.decode(examples[index][1].ids) for index in range(len(examples))}


@pytest.mark.parametrize("adds_bos", [False, True])
def test_long_documents_are_cut_into_windows_and_nothing_is_lost(adds_bos):
    texts = [" ".join(tiny.sentences(count)) for count in range(1, 10)]
    corpus = read(texts, adds_bos)
    encoder, examples = corpus.encoder, Examples(corpus, 16)
    expected = [
        part for ids in encoder.texts(texts) for part in windows(document([*ids, 0]), 16, encoder.prefix)
    ]
    assert [examples[index][1] for index in range(len(examples))] == expected
    assert not [*examples.skipped(), *examples.truncated()]


def test_each_epoch_has_every_row_once_in_a_new_order():
    batches = Batches(Examples(read(tiny.invoices(10)), 64), 4, seed=0)
    first, second = (
        [row for step in steps for row in batches(step).row_ids.tolist()] for steps in (range(3), range(3, 6))
    )
    assert sorted(first) == sorted(second) == list(range(10))
    assert first != second
    assert batches(0).row_ids.tolist() == first[:4]


def test_no_held_out_row_has_a_duplicate_in_training():
    texts = tiny.sentences(60)
    corpus = read([*texts, *texts, *(text.replace(" ", "  ") for text in texts)])
    assert corpus.duplicates() == 120
    held = hold_out(corpus, 64, 4096)
    measured = {corpus.encoder.decode(corpus.tokens(row).ids) for row in held.rows}
    trained = {" ".join(text.split()) for text in trained_texts(corpus, held)}
    assert len(measured) == 6
    assert len(trained) == 54
    assert not measured & trained


def test_a_group_stays_on_one_side():
    rows = [{"text": f"customer {row % 20} wrote {row}", "who": row % 20} for row in range(100)]
    rows += [{"text": "thanks", "who": who} for who in range(20)]
    corpus = read(rows, group_by="who")
    held = hold_out(corpus, 64, 4096)
    measured = Counter(rows[row]["who"] for row in held.rows)
    assert list(measured.values()) == [5, 5]  # and not their "thanks", which others also wrote
    assert not any(
        text.startswith(f"customer {who} ") for who in measured for text in trained_texts(corpus, held)
    )


def test_too_few_different_rows_are_not_split():
    assert hold_out(read(["same"] * 50), 64, 4096).rows == ()
    assert hold_out(read(tiny.invoices(3)), 64, 4096).rows == ()


def test_a_file_is_tokenised_once_until_it_or_the_cache_changes(tmp_path, monkeypatch):
    writes = []
    write = corpus_module._write
    monkeypatch.setattr(corpus_module, "_write", lambda *given: writes.append(1) or write(*given))
    path = tiny.write_rows(tmp_path / "rows.jsonl", tiny.invoices(9))
    expected = read(path).tokens(8)
    assert (len(read(path)), len(writes)) == (9, 1)

    next((tmp_path / "cache").glob("tokens-*/ids")).write_bytes(b"cut")
    assert (read(path).tokens(8), len(writes)) == (expected, 2)
    assert read(path, adds_bos=True).tokens(8).ids == [1, *expected.ids]
    assert len(read(tiny.write_rows(path, tiny.invoices(5)))) == 5

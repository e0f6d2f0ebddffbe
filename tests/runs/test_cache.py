"""The cache: damage, its size limit, clearing it, and a full disk under it."""

import errno
import json
import os
import shutil
import sqlite3
import tempfile
from contextlib import closing

import numpy as np
import pytest
import tiny

from keeptune import InputError
from keeptune.inputs.corpus import Corpus, disk_array
from keeptune.inputs.encode import Encoder
from keeptune.inputs.reader import Reader
from keeptune.runs.cache import cached, keep, kept, kept_files, read_cached, remembered


@pytest.fixture(autouse=True)
def home(monkeypatch, tmp_path):
    monkeypatch.setenv("KEEPTUNE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def corpus():
    rows = [*({"text": row} for row in tiny.invoices(9)), {"text": None}]
    return Corpus(Reader(rows), Encoder(tiny.tokenizer()))


def was_built(key):
    built = []
    read_cached("blob", key, lambda path: built.append(path.write_bytes(bytes(1000))), lambda path: None)
    return bool(built)


@pytest.mark.parametrize("pattern", ["*/ids", "*/trained", "*/rows", "*/about.json", "*.checksums"])
def test_a_zeroed_file_is_built_again(home, pattern):
    expected = corpus().tokens(8)
    (file,) = home.glob(pattern)
    file.write_bytes(bytes(file.stat().st_size))
    assert corpus().tokens(8) == expected


def test_a_changed_value_or_a_damaged_table_is_computed_again(home):
    assert [remembered("weights", "a", lambda value=value: value) for value in (1, 2)] == [1, 1]
    (path,) = home.glob("*.sqlite")
    with closing(sqlite3.connect(path)) as table, table:
        table.execute("UPDATE entries SET value = '7'")
    assert remembered("weights", "a", lambda: 3) == 3
    path.write_bytes(bytes(path.stat().st_size))
    assert [remembered("weights", "a", lambda value=value: value) for value in (4, 5)] == [4, 4]


def test_damaged_rows_are_not_given_back(home):
    keep("key", "[1, 2]")
    assert kept("key") == "[1, 2]"
    (file,) = kept_files()
    assert file.parent.stat().st_mode & 0o077 == home.stat().st_mode & 0o077 == 0
    file.write_text(file.read_text().replace("2]", "3]"))
    assert kept("key") is None


def test_the_least_recently_used_entry_is_evicted(home, monkeypatch):
    monkeypatch.setenv("KEEPTUNE_CACHE_GB", "2.5e-6")
    assert was_built("a") and was_built("b")
    for file in home.iterdir():
        os.utime(file, (0, 0))
    assert not was_built("a")
    assert was_built("c")
    assert [was_built(key) for key in "acb"] == [False, False, True]
    monkeypatch.setenv("KEEPTUNE_CACHE_GB", "plenty")
    with pytest.raises(InputError, match="number of gigabytes"):
        was_built("a")


def test_clearing_spares_what_is_in_use_or_kept_or_not_ours(home, cli):
    reading = corpus()
    expected = reading.tokens(8), list(reading.skipped())
    held = cached("stream", "a", lambda path: path.write_bytes(bytes(500)))
    keep("key", "rows")
    (home / "notes.txt").write_text("mine")
    before, after = (json.loads(cli("cache", "--json", *flags)[1]) for flags in ([], ["--clear"]))
    assert (before["entries"], after["entries"]) == (2, 1)
    assert after["size"] == sum(file.stat().st_size for file in home.glob("stream-*"))
    assert held.exists() and kept("key") == "rows" and (home / "notes.txt").exists()
    assert not list(home.glob("tokens-*"))
    assert (reading.tokens(8), list(reading.skipped())) == expected and len(expected[1]) == 1
    corpus()
    assert list(home.glob("tokens-*"))
    assert str(home) in cli("cache", "--forget-rows")[1].replace("\n", "")
    assert kept("key") is None and not list(home.glob("tokens-*"))


def test_a_mapped_array_has_its_space_before_it_is_written_to(home, monkeypatch):
    """A hole would be filled at the first write, where a full disk is a signal and not an error."""
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda dir: (dir / "array").open("w+b"))
    array = disk_array(70_000, np.int64)
    assert (home / "array").stat().st_blocks * 512 >= array.nbytes == 560_000
    assert not array.any()


@pytest.mark.parametrize("command", ["tune", "data", "report"])
def test_a_full_disk_ends_any_command_with_3(cli, monkeypatch, tmp_path, base, new_file, command):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    finished = shutil.copytree(tiny.FORMAT_1 / "finished", tmp_path / "finished")
    monkeypatch.setattr(os, "fsync", full)
    arguments = {
        "tune": [base, new_file, "--out", tmp_path / "run"],
        "data": [new_file, "--model", base],
        "report": [finished, "--out", tmp_path / "page.html"],
    }
    code, _, errors = cli(command, *arguments[command])
    assert (code, "disk is full" in errors, "Traceback" in errors) == (3, True, False)

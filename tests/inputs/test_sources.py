import gzip
import os
import subprocess
import sys

import pytest
from inputs.reading import as_jsonl, chat, contents, described, read

from keeptune.errors import InputError
from keeptune.inputs.files.hub import HubId, parse_id
from keeptune.inputs.reader import Reader
from keeptune.inputs.rows import Labelled, Text

ROWS = [{"text": "a"}, {"text": "b"}]


def test_a_long_text_is_cut_at_blank_lines(write):
    paragraph = "A line of prose, of some length.\n" * 15
    rows = read(write("book.txt", "\n" + "\n".join([paragraph] * 20)))
    assert [row.line for row in rows] == [2, 130, 258]
    assert [row.content.text for row in rows] == ["\n".join([paragraph] * count)[:-1] for count in (8, 8, 4)]


@pytest.mark.parametrize(
    "text",
    ["Text\n\nSome prose, here.\nMore.", "[1] A note\n{braces}", "| prompt | answer |\n|-|-|\n| a | b |"],
)
def test_prose_is_not_taken_for_data(write, text):
    assert contents(write("a.md", text)) == [Text(text)]


def test_in_a_folder_a_file_is_a_document(write, tmp_path):
    long = "word\n\n" * 2000 + "end"
    for name, text in {
        "b.md": long,
        "a/z.txt": "first\n",
        "README.md": "About",
        "x.png": "?",
        ".git/a.txt": "?",
    }.items():
        write(name, text)
    write("out/run.json", "{}")
    rows = read(tmp_path, group_by="file")
    assert [row.content for row in rows] == [Text("About"), Text("first"), Text(long)]
    assert rows[1].file == rows[1].group == str(tmp_path / "a" / "z.txt")
    reader = described(tmp_path)
    assert reader.detected == "folder: 3 files of plain text, text rows"
    assert reader.notes == [f"{tmp_path}: passed over out, x.png."]


def test_a_folder_of_data_leaves_out_its_readme(write, tmp_path):
    write("train.jsonl.gz", gzip.compress(b'{"prompt": "a", "completion": "b"}'))
    write("test.csv", "question,answer\nc,d\n")
    write("README.md", "About")
    write("empty.jsonl", "")
    assert contents(tmp_path) == [chat("c", "d"), chat("a", "b")]
    notes = " ".join(described(tmp_path).notes)
    assert all(
        part in notes for part in ["over README.md", "test files are all read", "empty.jsonl: it has no"]
    )


def test_the_digest_follows_the_content_alone(write):
    text = as_jsonl(ROWS)
    digest = Reader(write("one/a.jsonl", text)).digest()
    assert Reader(write("b.jsonl.gz", gzip.compress(text.encode(), mtime=1))).digest() == digest
    assert Reader(write("c.jsonl", as_jsonl(ROWS[::-1]))).digest() != digest
    folder = write("two/a.jsonl", text).parent
    digest = Reader(folder).digest()
    assert Reader(folder.with_name("one")).digest() == digest
    assert Reader(write("two/b.jsonl", text).parent).digest() != digest
    assert Reader(ROWS).digest() == Reader(tuple(ROWS)).digest() != Reader(ROWS[:1]).digest()


def test_a_reader_can_be_iterated_again(write):
    reader = Reader(write("a.csv", "Title\ntext,id\na,1\n"))
    assert list(reader) == list(reader) != []
    assert len(reader.notes) == 1


@pytest.mark.parametrize(
    "name", ["", "train", "train.jsonl", "dta/train.josnl", "data/train", "./a/b", "a\0b"]
)
def test_a_mistyped_path_is_not_looked_up(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    with pytest.raises(InputError, match="no such file"):
        Reader(name)


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_what_can_be_read_only_once_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for source in (tmp_path / "pipe", iter(ROWS)):
        with pytest.raises(InputError, match="more than once"):
            Reader(source)


def test_reading_a_file_imports_nothing_heavy(write):
    script = (
        "import sys; from keeptune.inputs.reader import Reader; list(Reader(sys.argv[1]));"
        "print({'torch', 'transformers', 'datasets', 'pyarrow', 'openpyxl', 'bs4'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, write("a.jsonl", as_jsonl(ROWS))]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "set()\n"


def test_hub_ids():
    assert parse_id("owner/set-v1.0") == HubId("owner/set-v1.0", None, None)
    assert parse_id("owner/set:train[:10%]") == HubId("owner/set", None, "train[:10%]")
    assert parse_id("hf:set:main:test") == HubId("set", "main", "test")


def test_a_hub_data_set(write, tmp_path, monkeypatch):
    import datasets

    write("hub/owner/set/train.jsonl", as_jsonl(ROWS))
    write("hub/owner/set/test.jsonl", as_jsonl([{"text": "c"}]))
    real = datasets.load_dataset_builder

    def from_local_copy(repository, config):
        if not (tmp_path / "hub" / repository).exists():
            raise FileNotFoundError("No such data set")
        return real(str(tmp_path / "hub" / repository), config, cache_dir=str(tmp_path / "cache"))

    monkeypatch.setattr(datasets, "load_dataset_builder", from_local_copy)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert contents("owner/set") == [Text("a"), Text("b")]
    assert described("owner/set").notes == ["owner/set: read the train split and not test."]
    assert contents("owner/set:test") == [Text("c")]
    with pytest.raises(InputError, match=r"no such file, and .* hub \(No such data set\)"):
        read("owner/other")


def test_loaded_and_saved_data_sets(tmp_path):
    import datasets

    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"])
    )
    rows = datasets.Dataset.from_dict({"text": ["a"], "label": [1]}, features)
    rows.save_to_disk(tmp_path / "saved")
    sources = [rows, rows.with_format("numpy"), rows.to_iterable_dataset(), tmp_path / "saved"]
    for source in [*sources, datasets.DatasetDict(train=rows)]:
        assert contents(source) == [Labelled("a", "yes")]
        assert Reader(source).digest() == Reader(rows).digest()
    assert contents(rows.to_pandas()) == [Labelled("a", "1")]

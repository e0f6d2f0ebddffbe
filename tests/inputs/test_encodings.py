import json
import re
import shlex

import pytest
from inputs.reading import chat, contents, read

from keeptune.errors import InputError

FRENCH = "Où est le café ? Là-bas, près de l’église."
LEGACY = {
    "cp1252": FRENCH,
    "mac_roman": FRENCH,
    "cp1254": "Dışarıda",
    "cp1250": "kuća",
    "cp1251": "Привет, как дела?",
    "cp932": "こんにちは、今日はいい天気ですね。",
    "iso2022_jp": "はい, いいえ",
    "gbk": "你好",
    "utf-16-le": "да",
    "utf-16-be": FRENCH,
}


def table(answer):
    return f'question,answer\nq,"{answer}"\n'


@pytest.mark.parametrize("flag", [None, "cp1252"])
@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "utf-8"), *(("\ufeff", name) for name in ["utf-8", "utf-16-le", "utf-16-be"])]
)
def test_unicode_needs_no_flag_and_is_not_garbled_by_that_of_other_files(write, mark, encoding, flag):
    assert contents(write("a.csv", mark + table(FRENCH), encoding), encoding=flag) == [chat("q", FRENCH)]


@pytest.mark.parametrize(("encoding", "answer"), LEGACY.items())
def test_any_other_encoding_is_refused_with_a_cure_that_works(write, encoding, answer):
    path = write("Sales, 2024=final.csv", table(answer), encoding)
    with pytest.raises(InputError) as refusal:
        read(path)
    (cure,) = shlex.split(re.search(r"--encoding ('.*=NAME')", str(refusal.value))[1])
    assert contents(path, encoding=cure.replace("NAME", encoding)) == [chat("q", answer)]
    assert contents(path, encoding=encoding) == [chat("q", answer)]


def test_each_file_has_its_own_encoding(write, tmp_path, cli):
    files = {"a.csv": "cp1254", "b/c.csv": "cp1250", "b/d.csv": "cp1251", "e.csv": "cp1252"}
    for name, encoding in files.items():
        write(name, table(LEGACY[encoding]), encoding)
    write("f.csv", table("Dışarıda kuća"))
    entries = ["cp1252", *(f"{tmp_path}/{one}" for one in ["a.csv=cp1254", "b/d.csv=cp1251", "b=cp1250"])]
    _, out, _ = cli("data", tmp_path, "--json", *(f"--encoding={entry}" for entry in entries))
    answers = [example["text"].split("\n")[-1] for example in json.loads(out)["examples"]]
    assert answers == [*map(LEGACY.get, files.values()), "Dışarıda kuća"]


def test_the_first_accent_may_come_late(write):
    path = write("a.csv", "text\n" + f"{'plain ' * 200}\n" * 500 + "café\n", "cp1252")
    with pytest.raises(InputError, match=r"line 502: .* not valid UTF-8"):
        read(path)


def test_no_flag_is_offered_against_a_byte_order_mark(write):
    with pytest.raises(InputError, match=r"line 3: .* byte-order mark names. Retype"):
        read(write("a.csv", "text\né\n".encode("utf-8-sig") + b"caf\xe9\n"), encoding="cp1252")


@pytest.mark.parametrize(
    ("encoding", "message"),
    [
        ("ascii", "line 2: the bytes there are not valid ascii"),
        ("klingon", "no such encoding"),
        ("zip", "no such encoding"),
        ("gone.csv=cp1252", "there is no gone.csv"),
        ("cp1252,cp1250", "both cp1252 and cp1250"),
    ],
)
def test_a_wrong_flag_is_refused(write, encoding, message):
    with pytest.raises(InputError, match=message):
        read(write("a.csv", table(FRENCH), "cp1252"), encoding=encoding)

import pytest
from reader.reading import chat, contents, described, outcomes, read

from keeptune.errors import InputError
from keeptune.inputs.rows import Text

FRENCH = "Où est le café ? Là-bas, près de l’église."
RUSSIAN = "Привет, как дела? Сегодня хорошая погода, и мы идём гулять в парк."


def table(answer):
    return f'question,answer\nq,"{answer}"\n'


@pytest.mark.parametrize(
    ("encoding", "answer"),
    [
        *(
            (name, FRENCH)
            for name in ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "mac_roman"]
        ),
        ("cp1252", FRENCH),
        ("cp1252", "It’s “fine” — £5, 20°C, €3, ½ cup, 3 m²"),
        ("cp1252", "A café in Zürich, São Paulo or Malmö, mañana"),
        ("cp1251", RUSSIAN),
        ("koi8_r", RUSSIAN),
        ("cp932", "こんにちは、今日はいい天気ですね。"),
        ("gbk", "你好，今天天气很好，我们去公园散步吧。"),
    ],
)
def test_encodings_are_found(write, encoding, answer):
    assert contents(write("a.csv", table(answer), encoding)) == [chat("q", answer)]


@pytest.mark.parametrize(
    ("encoding", "answer"), [("cp1250", "Děkuji, přítel má červené auto"), ("cp1251", "да"), ("gbk", "你好")]
)
def test_an_unclear_encoding_is_asked_for(write, encoding, answer):
    path = write("a.csv", table(answer), encoding)
    with pytest.raises(InputError, match=r"line 2: .* encoding is unclear.* --encoding"):
        read(path)
    assert contents(path, encoding=encoding) == [chat("q", answer)]


def test_the_first_accent_may_come_late(write):
    path = write("a.csv", "text\n" + f"{'plain ' * 200}\n" * 500 + "café\n", "cp1252")
    assert contents(path)[-1] == Text("café")


def test_a_stray_byte_in_utf8_costs_one_row(write):
    found = outcomes(write("a.csv", f"text\n{FRENCH}\n".encode() + b"caf\xe9\n"))
    assert found[2] == Text(FRENCH)
    assert "not UTF-8" in found[3]


def test_the_flag_does_not_garble_a_utf8_file(write):
    path = write("a.csv", table(FRENCH))
    assert contents(path, encoding="cp1252") == [chat("q", FRENCH)]
    assert "was not applied" in described(path, encoding="cp1252").notes[0]


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("ascii", "line 2: the bytes there are not valid ascii"), ("klingon", "no such"), ("zip", "no such")],
)
def test_a_wrong_flag_is_refused(write, encoding, message):
    with pytest.raises(InputError, match=message):
        read(write("a.csv", table(FRENCH), "cp1252"), encoding=encoding)

import re

import pytest

from keeptune.jobs.demo_data import demo_rows

SKY = r"\d{4} (?:(?:-?RA|BR|FG) )?(?:FEW|SCT|BKN|OVC)\d{3}"
REPORT = re.compile(
    rf"METAR (?P<airport>[A-Z]{{4}}) (?P<day>\d\d)(?P<hour>\d\d)50Z (?P<wind>\d{{5}}KT) {SKY} "
    r"(?P<temperature>\d\d)/(?P<dew_point>\d\d) Q\d{4}\n"
    rf"TAF (?P=airport) (?P=day)(?P<start>\d\d)/(?P=day)(?P<end>\d\d) (?P=wind) {SKY}\n"
    rf"TEMPO (?P=day)(?P<spell_start>\d\d)/(?P=day)(?P<spell_end>\d\d) {SKY}="
)


def test_the_seed_decides_the_rows() -> None:
    assert demo_rows(20, seed=3) == demo_rows(20, seed=3)
    assert demo_rows(20, seed=3) != demo_rows(20, seed=4)


def test_a_larger_count_starts_with_the_same_rows() -> None:
    assert demo_rows(50)[:10] == demo_rows(10)


@pytest.mark.parametrize("count", [0, 1, 5000])
def test_rows_are_distinct(count: int) -> None:
    rows = demo_rows(count)
    assert len(rows) == len({row["text"] for row in rows}) == count


def test_a_negative_count_is_refused() -> None:
    with pytest.raises(ValueError, match="negative"):
        demo_rows(-1)


def test_rows_are_well_formed_reports() -> None:
    for row in demo_rows(500):
        assert set(row) == {"text"}
        report = REPORT.fullmatch(row["text"])
        assert report, row["text"]
        assert int(report["dew_point"]) <= int(report["temperature"])
        hours = [int(report[name]) for name in ("hour", "start", "spell_start", "spell_end", "end")]
        assert hours == sorted(set(hours))
        assert hours[-1] < 24

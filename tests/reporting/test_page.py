import math
import re

import matplotlib
import pytest
from reporting import factory

from keeptune.reporting.run import render_comparison, render_page
from keeptune.runs.records import Fault, RunData, StepLog

PRIVATE = ["Private", "harbour", "vault", "marmalade", "porridge", "Recited", "it pours", "/home", "row 7"]


def sections(page):
    return re.findall(r'<section id="(\w+)"', page)


def words(page):
    """Tags go, since they split a row into tokens."""
    return re.sub(r"<[^>]+>", "", page)


@pytest.fixture
def undrawn(monkeypatch):
    """For a test that reads no chart: drawing takes most of a page's time."""
    monkeypatch.setattr("keeptune.reporting.charts.run_charts", lambda _: [])


def test_a_tune_has_every_section():
    expected = ["training", "probes", "forgotten", "learned", "flips", "generations", "settings", "reading"]
    assert sections(render_page(factory.run_data())) == expected


def test_sections_without_data_vanish():
    check = factory.result(
        command="check", training=None, export=None, probes={"general": factory.probe(0.1)}
    )
    page = render_page(RunData(result=check, items=[factory.row("general", 1, factory.DIARY, 0.5)]))
    assert sections(page) == ["probes", "forgotten", "settings", "reading"]
    assert "To learn" not in page

    unmeasured = RunData(result=factory.result(probes={}, builtin=None), log=factory.run_data().log[:1])
    assert sections(render_page(unmeasured)) == ["training", "settings", "reading"]


def test_without_text_nothing_of_the_users_is_left(undrawn):
    fault = Fault(kind="tokenizer", message="/home/owner/runs/music/model has another tokenizer.")
    run_data = factory.run_data(warnings=["Skipped row 7."], faults=[fault])
    full = words(render_page(run_data))
    assert [secret for secret in PRIVATE if secret not in full] == []
    assert "left out" not in full

    page = render_page(run_data, text=False)
    assert [secret for secret in PRIVATE if secret in page + words(page)] == []
    for kept in (
        "Text was left out",
        "general, line 17",
        "Canberra",
        "SmolLM2-135M on music.jsonl",
        "tokenizer.",
    ):
        assert kept in words(page)


def test_a_users_probe_is_private_whatever_its_name():
    result = factory.result(probes={"builtin/prose": factory.probe(0.1, builtin=False)})
    run_data = RunData(result=result, items=[factory.row("builtin/prose", 1, factory.DIARY, 0.5)])
    assert "harbour" not in words(render_page(run_data, text=False))


def test_rows_stored_without_text_show_their_figures():
    bare = factory.item("general", 12, [], [1.0], [3.5], right_before=True, right_after=False)
    page = words(render_page(RunData(result=factory.result(), items=[bare])))
    assert page.count("general, line 12") == 2  # as forgotten, and as flipped
    assert "+2.50" in page
    assert "Text was left out" in page


def test_the_page_is_the_same_whatever_matplotlib_was_set_to():
    first = render_page(factory.run_data())
    with matplotlib.rc_context({"text.usetex": True, "lines.linestyle": ":", "svg.fonttype": "path"}):
        settings = matplotlib.rcParams.copy()
        assert render_page(factory.run_data()) == first
        assert matplotlib.rcParams.copy() == settings
    ids = re.findall(r' id="([^"]+)"', first)
    assert len(ids) == len(set(ids))


def test_a_long_run_makes_a_small_page():
    entry = {"lr": 1e-4, "tokens": 1, "seconds": 1}
    log = [StepLog(step=step, loss=2 + math.sin(step), **entry) for step in range(1, 100_001, 10)]
    page = render_page(RunData(result=factory.result(), log=log))
    assert len(page) < 80_000
    assert ">100k<" in page


@pytest.mark.parametrize("change", [0.0, math.nan, math.inf, 800.0])
def test_degenerate_figures_still_render(change):
    run_data = factory.run_data(probes={"general": factory.probe(change, 0)}, builtin=None)
    page = render_page(run_data.model_copy(update={"log": []}))
    assert all(0 <= float(left) <= 100 for left in re.findall(r"left: (\S+?)%", page))


@pytest.mark.filterwarnings("error")  # matplotlib warns of glyphs that its font lacks
def test_any_name_reaches_the_legend_and_any_text_can_be_saved():
    page = render_page(factory.saturated("$\\frac$ 日本語 \x00\u202e\ud83d"))
    legends = "".join(re.findall(r'<ul class="legend">.*?</ul>', page, re.DOTALL))
    assert r"_$\frac$ 日本語 \x00\u202e\ud83d" in legends
    page.encode()


def test_the_comparison_links_to_each_report():
    page = render_comparison({"plain": factory.run_data(0.3), "lora: 8#": factory.run_data()})
    assert re.findall(r'<a href="([^"]+)"', page) == ["plain/report.html", "lora%3A%208%23/report.html"]
    assert "+0.300" in page
    assert "+0.020" in page
    assert page.count("In spring") == 1

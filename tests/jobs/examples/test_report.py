"""The pages and summaries of the `examples` commands, from results built by hand."""

import math
import random
import re
from xml.etree import ElementTree

import pytest
from markupsafe import escape
from matplotlib.colors import to_hex
from reporting import reading
from reporting.reading import squeezed, words

from keeptune.jobs.examples import charts
from keeptune.jobs.examples.records import (
    AlternateResult,
    Alternation,
    Exhibit,
    Outcome,
    PruneResult,
    RankResult,
    TokenCount,
)
from keeptune.jobs.examples.report import build_report, render_alternation, render_ranking

MARKUP = '"></table><script>[bold]{{ 7 * 7 }}乐'
WARNING = "Some rows cannot be used."
PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
ONE_SEED = {"runs": [Outcome(seed=0, seconds=3, trained=9)], "unforgettable": [0.0], "agreement": [[None]]}


def exhibit(row, **changes):
    usual = {"place": f"line {row + 1}", "label": "cat", "predicted": "cat", "forgetting_events": 0}
    return Exhibit(row=row, **usual | {"never_learned": False, "confidence": 0.5} | changes)


def ranked(**changes):
    usual = {
        "kind": "images",
        "data": "pets",
        "model": "cnn",
        "method": "plain",
        "epochs": 20,
        "rows": 1000,
        "classes": {"cat": 400, "dog": 600},
        "runs": [Outcome(seed=seed, seconds=60, trained=9, test=0.9 + seed / 100) for seed in range(3)],
        "unforgettable": [0.8, 0.75, 0.7],
        "never_learned": 10,
        "histogram": [700, 200, 0, 90],
        "data_map": [(0.05, 0.9, 0), (0.3, 0.5, 3)],
        "agreement": [[1, 0.9, 0.8], [0.9, 1, 0.4], [0.8, 0.4, 1]],
        "galleries": {
            "unforgettable": [exhibit(1, png=PNG)],
            "most forgotten": [exhibit(2, forgetting_events=3)],
            "likely mislabelled": [exhibit(3, predicted="dog", never_learned=True, png=PNG)],
        },
        "warnings": [WARNING],
    }
    return RankResult(**usual | changes)


def pruned(every=(), less=(), chance=(), **changes):
    sets = {"all": (1000, every), "pruned": (700, less), "random": (700, chance)}
    usual = {"kind": "images", "removed": 300, "forgettable_removed": 12, "kept": {"cat": 450, "dog": 250}}
    verification = {name: {"rows": rows, "tests": tests} for name, (rows, tests) in sets.items() if tests}
    return PruneResult(
        out="less", rows=1000, verification=verification, warnings=[WARNING], **usual | changes
    )


def alternated(turns=4, **changes):
    """Turns of two epochs. Within a turn, accuracy is a value that no figure should use."""

    def experiment(halves, *ends):
        accuracy = [(0.1, 0.1), *(reading for end in ends[:turns] for reading in ((0.33, 0.33), end))]
        return Alternation(halves=halves, rows=50, accuracy=accuracy)

    experiments = {
        "random": experiment(("first half", "second half"), (1, 0.6), (0.7, 1), (1, 0.75), (0.8, 1)),
        "by forgetting": experiment(
            ("never forgotten", "forgotten"), (0.9, 0.2), (0.92, 0.8), (0.9, 0.4), (0.9, 1)
        ),
    }
    usual = {"data": "pets", "model": "cnn", "epochs": 2, "settings": {}, "warnings": [WARNING]}
    return AlternateResult(experiments=experiments, **usual | changes)


def printed(result):
    shown = reading.printed(build_report(result))
    assert WARNING not in shown and "…" not in shown
    return squeezed(shown)


def test_a_ranking_gives_its_figures_with_their_seeds_and_epochs():
    page, summary = render_ranking(ranked()), printed(ranked())
    assert summary.isascii()
    for shown in words(page), summary:
        assert "70.0% of 1,000 rows are unforgettable, over 3 seeds of 20 epochs." in shown
        assert "700 learned and never forgotten, 290 forgotten at least once, and 10 never learned" in shown
        assert "80.0%, 75.0%, 70.0%" in shown
        assert "Test accuracy is 91.00%, the mean of 3 seeds (90.00% to 92.00%)" in shown
        assert "r = 0.70 on average (0.40 to 0.90)" in shown
        assert "lower bounds" in shown and "by eye, not a verdict" in shown
    assert "seed 0 1 1 0.90 2 0.80 0.40" in words(page, "seeds")
    assert "Row 2 line 3 3 events label cat" in words(page, "forgotten")
    assert "predicted" not in words(page, "forgotten")
    assert "never learned label cat predicted dog" in words(page, "mislabelled")
    assert page.count(f'<img src="data:image/png;base64,{PNG}"') == 2
    assert WARNING in page


def test_one_seed_that_learned_nothing_still_has_a_page():
    result = ranked(**ONE_SEED, never_learned=1000, histogram=[], data_map=[], galleries={})
    for shown in words(render_ranking(result)), printed(result):
        assert "0.0% of 1,000 rows are unforgettable, over 1 seed of 20 epochs." in shown
        assert "needs two" in shown and "Test accuracy" not in shown


def test_seeds_whose_counts_do_not_vary_are_left_out_of_the_agreement():
    some = printed(ranked(agreement=[[1, 0.5, None], [0.5, 1, None], [None] * 3]))
    assert "r = 0.50. A seed that gave every row the same count is left out." in some
    assert "undefined" in printed(ranked(agreement=[[None] * 3] * 3))


def test_a_language_model_has_tokens_and_a_loss_but_no_labels():
    result = ranked(
        kind="language",
        classes={},
        galleries={"likely mislabelled": [exhibit(3, label=None, predicted=None, text="X:1")]},
        tokens=[TokenCount(token=" a\n\t\xa0", occurrences=8, forgetting_events=2)],
    )
    page, summary = render_ranking(result), printed(result)
    assert r"␣a↵⇥\xa0 2 8 0.25" in words(page, "tokens")
    assert r"' a\n\t\xa0' (2)" in summary
    for shown in words(page), summary:
        assert "The hardest rows" in shown and "Test loss is 0.910" in shown and "per token" in shown
        assert "label" not in shown.lower()


def test_users_text_stays_text_and_can_be_left_out():
    row = exhibit(3, place="/home/ann/a.png", text=f"secret{MARKUP}", png=MARKUP, label=f"{MARKUP}\x1b")
    paths = {"data": "/home/ann/pets", "model": "/home/ann/net"}
    tokens = [TokenCount(token="secret<script>", occurrences=1, forgetting_events=1)]
    result = ranked(galleries={"likely mislabelled": [row]}, tokens=tokens, **paths)
    page = render_ranking(result)
    assert f"secret{escape(MARKUP)}" in page and "/home/ann/a.png" in page
    assert "<script" not in page and "\x1b" not in page
    assert "[bold]" in printed(result) and "\x1b" not in printed(result)
    shared = render_ranking(result, text=False)
    assert "Row 3" in shared
    for private in "secret", "/home", "a.png", "<img", WARNING:
        assert private not in shared + render_alternation(alternated(**paths), text=False)


def test_long_tails_are_grouped_without_losing_a_row():
    assert charts.bars([9, 4, 0, 1]) == (1, [4, 0, 1])
    assert charts.bars([9, *[1] * 100]) == (3, [3] * 33 + [1])
    assert charts.bands([0, 0]) == [(0, 0)]
    assert charts.bands([0, 1, 1, 1, 1, 1, 7]) == [(0, 0), (1, 1), (2, 7)]
    assert charts.bands([*range(10)]) == [(0, 0), (1, 3), (4, 6), (7, 9)]


def test_the_data_map_draws_every_row_in_a_small_file():
    draw = random.Random(0)
    rows = [(draw.random() / 2, draw.random(), draw.randrange(30)) for _ in range(2000)]
    svg = str(charts.data_map(ranked(data_map=[*rows, (math.nan, math.nan, 0)])).svg)
    dots = re.findall(r'<path d="([^"]*)"[^>]*stroke-linecap: round', svg)
    assert [len(dots), sum(path.count("M") for path in dots)] == [4, 2000]
    assert len(svg) < 80_000


def test_pruning_says_what_went_and_what_is_left():
    shown = printed(pruned())
    assert "Removed 300 of 1,000 rows (30.0%), which leaves 700." in shown
    assert "12 rows among them had been forgotten or never learned" in shown
    assert '"dog", with 250 rows' in shown and "Not verified" in shown
    shown = printed(pruned([0.9, 0.92], [0.9, 0.91], [0.8, 0.82]))
    assert "All Pruned Random Rows 1,000 700 700 Test accuracy 91.00% 90.50% 81.00%" in shown
    assert (
        "all rows, the pruned set is 0.50 points worse: within the spread over seeds (2.00 points)" in shown
    )
    assert "random removal, the pruned set is 9.50 points better: more than the spread" in shown


@pytest.mark.parametrize(
    ("result", "sentence"),
    [
        (pruned([0.9], [0.9], [0.5]), "40.00 points better. One seed proves little"),
        (pruned([2.0], [2.1], [2.3], kind="language"), "random removal, the pruned set is 0.200 nats better"),
        (pruned([0.9] * 2, [0.9] * 2, [0.8] * 2), "better. Every seed scored the same"),
        (pruned([0.9], [0.9], [0.9], removed=0, forgettable_removed=0), "nothing to compare"),
        (pruned([2.0], [math.nan], [2.3], kind="language"), "a run diverged"),
    ],
)
def test_a_verification_claims_no_more_than_it_shows(result, sentence):
    assert sentence in printed(result)


def test_idle_losses_leave_out_the_wait_for_a_first_turn():
    page = render_alternation(alternated())
    for shown in words(page), printed(alternated()):
        assert "the never-forgotten half gains 1.0 points and the forgotten half loses 40.0 points." in shown
        assert "first half loses 25.0 points (100.0% to 75.0%); the second half loses 25.0 points" in shown
        assert "4 turns of 2 epochs" in shown
    assert "second half was never idle after training, which takes --turns 3" in printed(alternated(turns=2))


def test_the_turns_are_shaded_like_the_half_in_training():
    for axes in charts.alternation(alternated()).figure.axes:
        assert [(patch.get_x(), patch.get_width()) for patch in axes.patches] == [
            (0, 2),
            (2, 2),
            (4, 2),
            (6, 2),
        ]
        assert [to_hex(patch.get_facecolor()) for patch in axes.patches] == [
            line.get_color() for line in axes.lines
        ] * 2


def test_the_saved_chart_stands_alone(tmp_path):
    svg = charts.alternation(alternated()).save(tmp_path / "new" / "turns.svg").read_text(encoding="utf-8")
    text = " ".join(ElementTree.fromstring(svg).itertext())
    assert all(part in text for part in ("Random halves", "never forgotten", "own rows"))
    assert "currentColor" not in svg

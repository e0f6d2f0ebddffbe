"""A study's statistics and its report, from results built by hand."""

import csv
import io
import math
import re
from xml.etree import ElementTree

import pytest
from reporting.reading import printed, words
from scipy import stats

from keeptune.jobs.inspect.records import Inspection
from keeptune.jobs.study import findings
from keeptune.jobs.study.analysis import arms, facets, matches, names, over_seeds, predictors, spearman
from keeptune.jobs.study.charts import curves, mixture, save_charts
from keeptune.jobs.study.records import (
    ArmOutline,
    ArmRun,
    StageResult,
    Standing,
    StudyOutline,
    StudyResult,
    TracePoint,
)
from keeptune.jobs.study.report import build_report, render_study, results_csv

MARKUP = "</svg><script>$\\x$[bold]{{ 7 * 7 }}乐"


def stage(number, tokens, losses, *, validation=None, accuracy=None, figures=None, **fields):
    probes = {
        name: Standing(loss=loss, validation_loss=validation, accuracy=accuracy, tokens=500)
        for name, loss in losses.items()
    }
    trace = [
        TracePoint(tokens=at, probe=name, loss=loss + above)
        for name, loss in losses.items()
        for at, above in ((0, 1), (sum(tokens.values()), 0))
    ]
    usual = {"name": f"s{number}", "key": "k", "methods": ["plain"], "lora": 0, "lr": 0.001, "steps": 5}
    return StageResult(
        number=number,
        tokens=tokens,
        probes=probes,
        inspection=Inspection(layers=[], summary=figures) if figures else None,
        **{**usual, "trace": trace, **fields},
    )


def run(values, retained, seed=0, *, learned=2.0, later=3.5, domain="music", taught=None, **last):
    last.setdefault("validation", retained + 0.25)
    stages = [
        stage(1, {"general": 9000, domain: 100}, {domain: 5.0, "general": 4.0}),
        stage(2, **{"tokens": {domain: 1000}, **(taught or {})}, losses={domain: learned, "general": 4.5}),
        stage(3, {"general": 2000, domain: 7}, {domain: retained, "general": later}, **last),
    ]
    return ArmRun(values=values, seed=seed, method="full", retained=domain, later="general", stages=stages)


def study(*runs, **fields):
    usual = {"title": "A study", "model": "tiny", "parameters": 600_000, "data": {"music": "music.txt"}}
    return StudyResult(runs=list(runs), **usual | fields)


def facet(*runs):
    (only,) = facets(study(*runs))
    return only


def seeds(values, losses, **options):
    return [run(values, loss, seed, **options) for seed, loss in enumerate(losses)]


def test_an_arm_has_student_intervals_and_the_tokens_seen_once_taught():
    losses = [3.0, 3.3, 3.9]
    many, single = arms(study(*seeds({"mix": 0, "lr": 1}, losses), run({"mix": 1, "lr": 1}, 2.5)))
    assert many.retained.interval == pytest.approx(stats.t.interval(0.95, 2, 3.4, stats.sem(losses)))
    assert (many.name, many.learned.value, many.later.value, many.seen.value) == ("mix=0", 2.0, 3.5, 1100)
    assert (single.retained.value, single.retained.interval) == (2.5, None)


def test_a_missing_figure_is_left_out_but_a_diverged_seed_is_not():
    assert over_seeds([1.0, None, 3.0]).value == 2.0
    assert not over_seeds([1.0, math.nan]).known


def test_names_hold_what_varies_and_are_distinct():
    settings = [{"a": 1, "m": ["x", "y"], "s": {"k": 5e-5}}, {"a": 1, "m": ["x"], "s": {}}]
    assert names(settings) == ["m=[x, y], s={k=5e-05}", "m=[x]"]
    assert len(set(names([{"a": 1}, {"a": "1"}]))) == 2


def test_the_best_arm_is_chosen_by_validation_and_reported_by_test():
    found = facet(
        *seeds({"mix": 0}, [4.0, 4.5, 5.0]),
        *seeds({"mix": 0.5}, [2.0, 2.0, 2.0], validation=3.0),
        *seeds({"mix": 1}, [3.0, 3.4, 4.1], validation=2.9, learned=1.8)[::-1],
    )
    assert findings.verdict(found) == "mix=1 retains music best: a loss of 3.500, against 4.500 with mix=0."
    assert "-1.000 [-1.248, -0.752]" in findings.support(found)  # 4.303 x 0.1 / sqrt(3)
    assert "1.800 and 2.000" in findings.support(found)
    assert "Its lead over mix=0.5 (2.000) may be chance" in findings.support(found)


@pytest.mark.parametrize(
    ("second", "start"),
    [
        (seeds({"a": 2}, [3.0]), "On one seed, a=2 retains"),
        (seeds({"a": 2}, [3.0, 4.1]), "No clear winner"),
        (seeds({"a": 2}, [4.5], validation=1.0), "No clear winner"),
        (seeds({"a": 2}, [3.0], validation=None), "The arms end with losses from 3.000 to 4.000"),
    ],
)
def test_the_headline_claims_no_more_than_the_seeds_show(second, start):
    assert findings.verdict(facet(*seeds({"a": 1}, [4.0, 4.0]), *second)).startswith(start)


def test_spearman_agrees_with_scipy_and_is_exact_for_few_arms():
    xs, ys = [1, 2, 2, 4, 5, 6, 7, 9, 8], [2, 1, 4, 3, 3, 8, 5, 6, 30]
    found = spearman(xs, ys)
    assert (found.rho, found.p_value) == pytest.approx(tuple(stats.spearmanr(xs, ys)))
    assert spearman([1, 2, 3, 4, 5], [9, 7, 4, 2, 1]).p_value == pytest.approx(2 / 120)
    assert spearman(xs[:4], ys[:4]) is spearman([1] * 9, ys) is None


def test_each_figure_is_set_beside_learned_loss_on_the_arms_that_have_it():
    learned = [9, 1, 2, 3, 5, 4]

    def arm(n):
        figures = {"intruders": 0, "update_norm": n % 3, "cka": -n if n else None}
        return run({"n": n}, 3 + n, learned=learned[n], taught={"figures": figures}, figures={"cka": n})

    found = facet(*map(arm, range(6)))
    reference, cka, _, intruders = rows = predictors(found)
    assert reference.correlation.rho == pytest.approx(stats.spearmanr(learned, range(6)).statistic)
    assert (cka.arms, cka.correlation.rho, cka.reference.rho) == pytest.approx((5, -1, 0.9))
    assert (intruders.name, intruders.correlation) == ("intruders", None)
    assert "a rank correlation of -1.00 over 5 arms, p = 0.017" in findings.prediction(found, rows)
    few = facet(*map(arm, range(4)))
    assert findings.prediction(few, predictors(few)).startswith("Too few arms")


def adapter(method, rate, losses, *, ranks=(8, 8, 8), norms=(1, 1, 1), size=1, validation=3.0):
    return [
        run(
            {"how": method, "rate": rate, "size": size},
            loss,
            seed,
            taught={"methods": [method], "lora": 8, "lr": rate, "figures": {"effective_rank": ranks[seed]}},
            figures={"update_norm": norms[seed], "cka": 0.9},
            validation=validation,
        )
        for seed, loss in enumerate(losses)
    ]


def test_relora_meets_lora_at_each_ones_best_rate_paired_by_seed():
    lora, relora = [4.0, 5.0, 6.0], [3.5, 4.4, 5.5]
    (match,) = matches(
        facet(
            *adapter("plain", 0.1, [1.0] * 3, validation=3.1),
            *adapter("plain", 0.2, lora)[::-1],
            *adapter("plain", 0.2, [1.0] * 3, size=2, validation=0.1),
            *adapter("anchor", 0.2, [1.0] * 3, validation=0.1),
            *adapter("relora", 0.1, relora, ranks=(20, 21, 22), norms=(2, 2.1, 2.2)),
        )
    )
    assert (match.lora.name, match.tried) == ("how=plain, rate=0.2, size=1", (1, 2))
    (retained,) = [contrast for contrast in match.contrasts if contrast.name == "retained"]
    assert retained.difference.interval == pytest.approx(stats.ttest_rel(relora, lora).confidence_interval())
    assert "more distributed than LoRA's by effective rank of the update; cannot" in findings.answer(
        match, "distributed"
    )
    assert findings.answer(match, "stable").endswith(
        "more stable than LoRA's by retained loss, but less so by relative size of the update; "
        "cannot tell by similarity of hidden states (CKA)."
    )


def test_retention_that_is_bought_with_later_loss_is_set_apart():
    reckless = adapter("plain", 0.9, [1.0] * 3, validation=1.0)
    for one in reckless:
        one.stages[-1].probes["general"] = Standing(loss=9.0, validation_loss=9.0, tokens=500)
    careful = adapter("plain", 0.1, [2.0] * 3, validation=2.0)
    found = facet(*reckless, *careful, *adapter("relora", 0.1, [3.0] * 3, validation=3.0))
    assert matches(found)[0].lora.values["rate"] == 0.1
    assert "how=plain, rate=0.1 retains best: 2.000, with 3.500 there" in findings.support(found)


@pytest.mark.parametrize(("relora", "why"), [([3.0], "one seed."), ([3.0, 4.5], "excludes zero.")])
def test_relora_is_not_judged_on_too_little(relora, why):
    (match,) = matches(facet(*adapter("plain", 0.1, [4.0, 4.0]), *adapter("relora", 0.1, relora)))
    assert re.fullmatch(f"Cannot tell .* {why}", findings.answer(match, "stable"))


def test_the_frontier_holds_the_arms_that_none_beats_on_both():
    points = [(3.0, 3.9), (4.0, 3.5), (4.1, 3.6), (3.5, 3.7)]
    found = facet(*(run({"n": n}, kept, later=later) for n, (kept, later) in enumerate(points)))
    assert [arm.name for arm in findings.on_frontier(found)] == ["n=1", "n=3", "n=0"]


def lines(axes):
    return [(line.get_linestyle(), line.get_xydata().tolist()) for line in axes.lines]


def test_the_mixture_chart_has_both_losses_and_says_what_it_leaves_out():
    runs = [run({"mix": mix, "n": n}, 9 - n - mix, learned=n) for n in range(6) for mix in (1, 0)]
    drawing = mixture(facet(*runs), "mixture")
    assert lines(drawing.figure.axes[0])[:2] == [("-", [[0, 4], [1, 3]]), ("--", [[0, 5], [1, 5]])]
    assert [name for name, _ in drawing.legend] == ["n=5", "n=4", "n=3", "n=2"]
    assert "Only 8 of the 12 arms" in drawing.caption
    drawing = curves(facet(*runs), "curves")
    assert len(drawing.legend) == 5 and "Only 5 of the 12 arms" in drawing.caption
    assert {"mix=1, n=5", "mix=0, n=5"} < dict(drawing.legend).keys()


def test_a_curve_is_the_mean_until_the_first_seed_stops():
    longer = run({}, 3.0, 1, taught={"tokens": {"music": 2000}})
    panels = curves(facet(run({}, 3.0), longer), "curves").figure.axes
    assert [points for _, points in lines(panels[1])[:2]] == [
        [[0, 3], [1000, 2.25]],
        [[1000, 2.5], [2000, 2]],
    ]
    assert len({axes.get_ylim() for axes in panels[:3]}) == 1


def test_the_table_has_a_row_for_each_run_stage_and_probe_and_loses_no_variable():
    values = {"method": ["a", "b"], "values.method": -1, "=x": "@SUM(1)"}
    rows = list(csv.DictReader(io.StringIO(results_csv(study(*seeds(values, [3.0, 3.5], accuracy=0.5))))))
    assert len(rows) == 12
    expected = {
        **{"mix": "", "method": "full", "seed": "1", "stage": "3", "stage_name": "s3", "probe": "music"},
        **{"loss": "3.5", "validation_loss": "3.75", "accuracy": "0.5", "tokens": "500"},
        **{"seen_tokens": "1107", "values.values.method": '["a", "b"]', "values.method": "-1"},
        "'=x": "'@SUM(1)",
    }
    assert {name: rows[-2][name] for name in expected} == expected


def test_arms_with_different_probes_are_reported_apart_and_names_stay_text(tmp_path):
    result = study(
        *(run({"domain": "music", "mix": mix}, 4 - mix, accuracy=0.25) for mix in (0, 1)),
        run({"domain": MARKUP, "mix": 0}, 0.5, domain=MARKUP),
        title=MARKUP,
        warnings=[MARKUP],
    )
    html = render_study(result)
    assert "<script" not in html and MARKUP in words(html)
    assert "2 mix=1 best frontier 2.000 3.000 accuracy 25.0% 3.500 accuracy 25.0% 1.1k 1" in words(html)
    assert "With one seed there are no intervals" in html
    ids = re.findall(r'<g id="([^"]+)', html)
    assert len(ids) == len(set(ids))
    assert "[bold]" in printed(build_report(result))

    paths = save_charts(result, tmp_path / "new")
    assert [path.stem for path in paths] == ["mixture-1", "frontier-1", "curves-1", "curves-2"]
    texts = [" ".join(ElementTree.parse(path).getroot().itertext()) for path in paths]
    assert "2 is mix=1" in texts[1] and MARKUP in texts[3]


def cut(whole, length):
    return whole.model_copy(update={"stages": whole.stages[:length]})


SKIPPED = {"tokens": {}, "steps": 0, "trace": []}
ODD = {
    "No run has finished": study(unfinished=2),
    "5.000 after the only stage": study(cut(run({}, 3.0), 1)),
    "5.000 once taught, and 2.000 after the last": study(cut(run({"a": [1]}, 3.0), 2)),
    "Diverged on some seed, so neither ranked nor given a mean: mix=0": study(
        *seeds({"mix": 0}, [3.0, math.nan]), *seeds({"mix": 1}, [3.0, 3.1], taught=SKIPPED)
    ),
    "ReLoRA's changes are more distributed": study(
        *(each for n in range(4) for each in adapter("plain", n + 0.1, [4.0 + n, 4.0 + n])),
        *adapter("relora", 0.1, [3.0, 3.1], ranks=(20, 21)),
    ),
}


@pytest.mark.parametrize("sentence", ODD)
def test_the_page_and_the_terminal_agree_on_studies_of_any_shape(sentence, monkeypatch):
    # The charts are still drawn, but writing them as SVG is slow and is tested above.
    monkeypatch.setattr("keeptune.reporting.charts.Drawing.svg", "")
    output = printed(build_report(ODD[sentence]))
    assert output.isascii()
    for text in words(render_study(ODD[sentence])), " ".join(output.split()):
        assert sentence in text
        assert not re.search(r"\b(nan|None)\b", text)


def test_the_outline_gives_arms_tokens_and_time():
    planned = [ArmOutline(values={"mix": mix}, tokens=[9000, 1000 - 1000 * mix, 50]) for mix in (0, 1)]
    left = {"stages": 15, "stages_left": 4, "tokens_left": 12_000, "seconds_left": 600}
    outline = StudyOutline(title="[b]t", parameters=612_345, seeds=[0, 1, 2], arms=planned, **left)
    text = " ".join(printed(build_report(outline)).split())
    for part in "[b]t", "mix=1 9,000 skipped 50 9,050", "2 arms x 3 seeds", "4 of 15", "About 10 min":
        assert part in text

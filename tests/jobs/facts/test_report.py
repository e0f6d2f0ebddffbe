"""The pages and summaries of the `facts` commands, from results built by hand."""

import math
import re
from xml.etree import ElementTree

import pytest
from markupsafe import Markup, escape
from reporting import reading
from reporting.reading import squeezed, words

from keeptune.jobs.facts import findings
from keeptune.jobs.facts.charts import curves, save_curves
from keeptune.jobs.facts.records import (
    BuiltSets,
    FactArm,
    FactsResult,
    Peak,
    PeriodArm,
    PeriodScore,
    PeriodsResult,
    Reading,
    Shading,
    TokenWeight,
    Trial,
)
from keeptune.jobs.facts.report import build_report, documents, render_facts, render_periods, render_shading
from keeptune.models.scorer import ScorerResult
from keeptune.runs.records import Estimate

MARKUP = "</svg><script>$\\x$[bold]{{ 7 * 7 }}乐"
STACK = "train-attention+k-adapter+mix-review+recadam+anchor"
WARNING = "Some rows cannot be used."


def about(value, margin=0.05):
    return Estimate(value=value, interval=(value - margin, value + margin))


def arm(method="plain", learned=(0.1, 0.6, 0.5), withheld=(0.05, 0.25, 0.1), *, validated=None, stale=False):
    """The facts not to forget lose 0.1 an epoch, and stale answers 0.4."""

    def accuracies(epoch):
        found = {"to_learn": learned[epoch], "withheld": withheld[epoch], "not_to_forget": 1 - 0.1 * epoch}
        return found | ({"stale": 1 - 0.4 * epoch} if stale else {})

    def peak(epoch):
        figures = {name: about(value) for name, value in accuracies(epoch).items()}
        gain = about(learned[epoch] - learned[0] - withheld[epoch] + withheld[0])
        return Peak(epoch=epoch, accuracy=figures.pop("to_learn"), gain=gain, **figures)

    curve = [
        Reading(epoch=epoch, accuracy={name: [value] for name, value in accuracies(epoch).items()})
        for epoch in range(len(learned))
    ]
    top = peak(learned.index(max(learned[1:]), 1))
    trials = [Trial(lr=lr, top=top, best=top) for lr in (0.0003, 0.001) if validated]
    later = peak(validated) if validated else None
    return FactArm(
        method=method, lr=0.001, lora=16, seconds=60, curve=curve, top=top, validated=later, trials=trials
    )


def run(*arms, size=128, guess=0.3, name="org/model"):
    sizes = dict.fromkeys(arms[0].curve[0].accuracy, size)
    settings = {"epochs": 2, "batch_size": None, "four_bit": False}
    return FactsResult(
        model=name,
        sets="/home/me/sets",
        sizes=sizes,
        guess=about(guess),
        settings=settings,
        arms=arms,
        warnings=[WARNING],
    )


def periods(losses, untrained=(5.0, 7.0)):
    def scores(pair):
        return [
            PeriodScore(period=name, unchanged=about(pair[0] + more), changed=about(pair[1] + more))
            for name, more in (("0910", 0), ("1011", 1))
        ]

    return PeriodsResult(
        model="org/model",
        folder="/home/me/periods",
        sizes={name: {"documents": 9, "unchanged": 8, "changed": 7} for name in ("0910", "1011")},
        settings={"epochs": 1},
        untrained=scores(untrained),
        arms=[
            PeriodArm(method=name, lr=0.001, lora=0, seconds=5, periods=scores(pair))
            for name, pair in losses.items()
        ],
        warnings=[WARNING],
    )


def shading(text, spans, answer=None, copies=1, **fields):
    tokens = [TokenWeight(start=start, end=end, weight=weight) for start, end, weight in spans]
    return Shading(
        scorer="scorer",
        documents=[tokens] * copies,
        texts=[text] * copies,
        lines=range(1, copies + 1),
        answers=[answer] * copies,
        warnings=[WARNING],
        **fields,
    )


def printed(result):
    text = reading.printed(build_report(result))
    assert "…" not in text, "a column was cut"
    assert WARNING not in text
    return text


def said(result):
    return squeezed(printed(result))


def test_the_controls_stand_beside_the_papers_table():
    result = run(arm())
    terminal, page = said(result), words(render_facts(result))
    assert "Method Top Acc Epoch NF Acc Total Withheld Gain guessing 0.300 +/-0.05" in terminal
    assert "plain 0.600 1 0.900 1.500 0.250 +0.300 +/-0.05 +/-0.05 +/-0.05 [+0.250,+0.350]" in terminal
    assert "0.600 [0.550, 0.650] 1 0.900 [0.850, 0.950] 1.500 0.250 [0.200, 0.300] +0.300 [+0.250," in page
    assert "commonest answer 0.300 [0.250, 0.350]" in page
    for text in terminal, page:
        assert "untrained 0.100 0 1.000 1.100 0.050" in text
        assert "plain has a real gain, +0.300, with accuracy 0.900 on the facts not to forget." in text
        assert "epoch is picked on the test facts" in text
        assert "At the validated epoch" not in text
    assert WARNING in page


def test_the_headline_rests_on_the_validated_epoch():
    lucky = arm("lucky", (0, 0.9, 0.1), (0, 0, 0.1), validated=2)
    result = run(lucky, arm("steady", validated=2))
    assert findings.headline(result).startswith(
        "steady has the highest real gain, +0.350, with accuracy 0.800"
    )
    assert "steady 0.500 2 0.800 1.300 0.100 +0.350" in said(result).split("At the validated epoch")[1]
    assert "steady: 0.001, chosen from 0.0003, 0.001." in said(result)
    assert re.search(r"lucky 0\.0003 .* chosen 0\.001 ", words(render_facts(result)))


def test_no_gain_is_claimed_without_evidence():
    habit = arm("habit", (0, 0.6), (0, 0.56))
    assert findings.headline(run(habit)) == "habit shows no real gain."
    assert "+0.040 [-0.010, +0.090], an interval that includes zero" in findings.support(run(habit))
    assert findings.headline(run(habit, arm("worse", (0, 0.1), (0, 0.5)))) == "No method shows a real gain."
    assert "too few facts" in findings.headline(run(arm(), size=3))
    assert "overlaps that of near" in said(run(arm(), arm("near", (0.1, 0.55), (0.05, 0.25)), habit))
    assert "overlaps" not in said(run(arm(), habit))


def test_top_acc_is_judged_against_guessing():
    arms = arm("low", (0, 0.3), (0, 0)), arm("close", (0, 0.38), (0, 0)), arm("high")
    assert findings.caveats(run(*arms))[:2] == [
        "Top Acc does not beat guessing (0.300) with low.",
        "Top Acc is not clearly above guessing (0.300) with close: the intervals overlap.",
    ]
    assert "guessing (0.900) with any method." in findings.caveats(run(*arms, guess=0.9))[0]
    assert "guessing" not in " ".join(findings.caveats(run(arms[2])))


def test_an_update_speaks_of_new_stale_and_neighbouring_answers():
    result = run(arm(STACK, stale=True, validated=2))
    terminal, page = said(result), words(render_facts(result))
    assert "Method New Epoch Stale Neighbours Withheld Gain" in terminal
    assert "train-attention+ 0.600 1 0.600 0.900 0.250 +0.300 k-adapter+" in terminal
    assert "Stale answers: lower is better" in render_facts(result)
    for text in terminal, page:
        assert "stale ones from 1.000 to 0.200 and neighbouring ones from 1.000 to 0.800" in text
        assert not re.search("NF Acc|Top Acc|not to forget", text)


def test_the_curves_hold_the_sets_the_gain_and_the_guess():
    learn, withheld, gain, keep = (
        [list(line.get_ydata()) for line in axes.lines] for axes in curves(run(arm())).figure.axes
    )
    assert learn == [[0.1, 0.6, 0.5], [0.6], [0.3, 0.3]]
    assert withheld == [[0.05, 0.25, 0.1], [0.3, 0.3]]
    assert gain[0] == pytest.approx([0, 0.3, 0.35])
    assert keep == [pytest.approx([1, 0.9, 0.8])]


def test_a_dozen_arms_with_any_names_stay_text(tmp_path):
    result = run(arm(MARKUP), *(arm(f"{STACK}+m{number}") for number in range(11)), name=MARKUP)
    page = render_facts(result)
    assert "<script" not in page
    assert f"<h1>{escape(MARKUP)} has" in page
    assert MARKUP in said(result)
    assert said(result).count("0.600 1 0.900 1.500 0.250 +0.300") == 12
    svg = ElementTree.parse(save_curves(result, tmp_path / "new" / "curves.svg"))
    assert {MARKUP, f"{STACK}+m10", "guessing"} <= set(svg.getroot().itertext())


def test_periods_give_loss_and_perplexity_with_the_untrained_model_first():
    result = periods({"plain": (3.0, 4.0), STACK: (1.0, 2.0), "broken": (math.nan, 900.0)})
    terminal, page = said(result), words(render_periods(result))
    assert (
        "Period 0910 untrained 5.000+/-0.05 7.000+/-0.05 6.000 148.4 1,097 403.4 "
        "plain 3.000+/-0.05 4.000+/-0.05 3.500 20.1 54.6 33.1"
    ) in terminal
    assert (
        "7 changed facts untrained 6.000 [5.950, 6.050] 8.000 [7.950, 8.050] 7.000 403.4 2,981 1,097" in page
    )
    for text in terminal, page:
        assert f"{STACK} has the lowest mean loss over the periods: 2.000, against 6.500 untrained." in text
        assert "nan" not in text
    assert WARNING in page
    assert "did not lower" in findings.periods_headline(periods({"plain": (6.0, 7.0)}))


def test_a_page_to_share_holds_no_directory_or_warning():
    for render, result in (render_facts, run(arm())), (render_periods, periods({"plain": (3.0, 4.0)})):
        page = render(result, text=False)
        assert "org/model" in page
        assert "/home/me" not in page
        assert WARNING not in page


def test_overlaps_repeats_and_gaps_leave_each_character_once():
    spans = [(0, 0, 1.0), (0, 2, 0.1), (3, 4, 0.2), (3, 4, 0.8), (3, 6, 0.4), (7, 8, 0.1), (8, 99, 0.2)]
    (document,) = documents(shading("ab 乐cde\r\nf", spans, (5, 7)))
    assert [(piece.text, piece.share, piece.in_answer) for piece in document.pieces()] == [
        ("ab", 0.125, False),
        (" ", 0, False),
        ("乐", 1, False),
        ("c", 0.5, False),
        ("d", 0.5, True),
        ("e", 0, True),
        ("\nf", 0.25, False),
    ]
    assert document.heaviest(2) == [("乐", 0.8), ("乐cd", 0.4)]


@pytest.mark.parametrize("spans", [[], [(0, 3, 0.0)], [(0, 3, math.nan)], [(0, 7, 0.5), (5, 12, 0.25)]])
def test_a_document_comes_out_whole_and_inert(spans):
    result, shown = shading(f"{MARKUP}\x1b[2J", spans), f"{MARKUP}\\x1b[2J"
    page = render_shading(result)
    assert "<script" not in page
    assert Markup(re.search('<p class="quote.*?</p>', page)[0]).striptags() == shown
    assert printed(result).count(shown) == 1


def test_shading_says_something_without_colour():
    spans = [(0, 4, 0.1), (4, 7, 0.2), (7, 13, 0.8)]
    result = shading("Born in Paris", spans, (8, 13), copies=7, auroc=0.61, capitals_auroc=0.68)
    terminal, page = said(result), render_shading(result)
    assert terminal.count('Born in Paris Heaviest "Paris" 0.8, "in" 0.2, "Born" 0.1 Answer Paris') == 5
    assert "the first 5 of 7 documents" in terminal
    assert page.count('<span class="answer" style="--share: 1.00" title="weight 0.8">Paris</span>') == 7
    assert WARNING in page
    for text in terminal, page:
        assert "AUROC 0.610; capital letters alone give 0.680, and chance 0.5. The scorer does no" in text
    assert not re.search("first|AUROC|Answer", printed(shading("Born in Paris", spans)))


@pytest.mark.parametrize(
    ("weighted", "verdict"), [(3.0, "answers better than"), (4.2, "less harm"), (4.5, "no better than")]
)
def test_the_scorers_summary(weighted, verdict):
    sizes = {
        "max_length": 64,
        "facts": 90,
        "validation_facts": 10,
        "steps": 40,
        "best_step": 30,
        "seconds": 9,
    }
    text = said(
        ScorerResult(learner="m", untouched=4, even=4.5, weighted=weighted, warnings=[WARNING], **sizes)
    )
    assert re.search(
        rf"after step 30.*documents 4\.000.*alike 4\.500.*weights {weighted:.3f}.*{verdict}", text
    )


def test_the_built_sets_summary():
    sizes = {"to_learn.jsonl": 1280, "validation/withheld.jsonl": 64}
    text = said(BuiltSets(model="[bold]m", tested=5000, sizes=sizes, warnings=[WARNING]))
    assert (
        "to_learn.jsonl 1,280 validation/withheld.jsonl 64 Chosen by testing [bold]m on 5,000 facts" in text
    )

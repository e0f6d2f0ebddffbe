"""The task score and spill-over: the verdict on them, and how they lead each report."""

import pytest
from reporting import factory
from reporting.reading import printed, squeezed

from keeptune.measure.significance import AnswerMetrics
from keeptune.measure.verdict import judge
from keeptune.reporting import leads
from keeptune.reporting.card import model_card
from keeptune.reporting.run import render_comparison, render_page, side_by_side, summary

pytestmark = pytest.mark.usefixtures("no_charts")
SPILLING, SOUND = factory.chatting(spilled=120, refusing=20), factory.chatting(spilled=1, refusing=59)
F1 = {"metric": "f1", "flips": None, "p_value": None}


def verdict(shares, methods=("anchor",), limit=None):
    run = factory.result(0.002)
    training = run.training.model_copy(update={"methods": list(methods)})
    return judge(run.probes, run.builtin, [], limit, training, shares)


@pytest.mark.parametrize(
    ("task", "learning", "advice"),
    [
        (factory.task(38), "learned", "Use the model"),
        (factory.task(12), "learned", "still wrong"),
        (factory.task(0, all_fields=None), "not learned", "more --epochs"),
        (factory.task(0), "learned", "still wrong"),
        (factory.task(2), "learned", "still wrong"),
        (
            factory.task(2, all_fields=factory.Share(items=40, before=0, after=0.05)),
            "inconclusive",
            "more rows",
        ),
        (factory.task(10, before=30), "not learned", "more --epochs"),
        (factory.task(40, before=40), "inconclusive", "more rows"),
        (factory.task(11, before=10, **F1), "learned", "Use the model"),
        (factory.task(9, before=10, **F1), "inconclusive", "more rows"),
        (factory.task(2, before=10, **F1), "not learned", "more --epochs"),
    ],
)
def test_learning_is_judged_by_the_answers_though_the_loss_fell(task, learning, advice):
    judged = verdict(AnswerMetrics(task))
    assert judged.learning == learning
    assert advice in judged.advice
    assert ("learned some of" in judged.headline) == ("still wrong" in advice)


def test_the_advice_on_spillover_fits_how_the_model_was_trained():
    shares = AnswerMetrics(spillover=factory.spillover(6))
    assert verdict(shares).retention == "forgot"
    assert "--method anchor" in verdict(shares, ["plain"]).advice
    assert "--budget 2%" in verdict(shares).advice
    budgeted = verdict(shares, limit=0.02).advice
    assert "strength" in budgeted and "--budget" not in budgeted and "--lr" not in budgeted


def test_kept_names_only_what_was_measured():
    assert SOUND.result.verdict.headline.endswith("with no significant spill-over or loss of behaviour.")
    assert "spill" not in verdict(AnswerMetrics(behaviour=SOUND.result.behaviour)).headline
    assert verdict(AnswerMetrics()).headline.endswith("in perplexity.")


@pytest.mark.parametrize(
    ("spilled", "refusing", "forgetting", "lead"),
    [
        (120, 20, 0.1, "0% -> 75% of unrelated prompts get the job's kind of answer"),
        (16, 20, 0.1, "75% -> 25% of answers decline an improper request"),
        (16, 60, 0.5, "+146.0% perplexity on builtin/facts"),
        (5, 56, 0.002, "0 of 1 behaviours fell significantly"),
    ],
)
def test_the_worst_significant_loss_leads(spilled, refusing, forgetting, lead):
    assert str(leads.forgetting(factory.chatting(spilled, refusing, forgetting).result)) == lead


@pytest.mark.parametrize(("forgetting", "words"), [(0.02, "the job's kind of answer"), (0.5, "forgot some")])
def test_slight_spillover_does_not_hide_a_worse_loss_in_the_headline(forgetting, words):
    assert words in factory.chatting(7, 60, forgetting).result.verdict.headline


def test_the_answers_come_before_any_loss():
    output = squeezed(printed(summary(SPILLING.result)))
    parts = [
        "Task 0% -> 95% exactly right on music",
        "Spill-over 0% -> 75%",
        "category 40 0% -> 95% priority 40 0% -> 100% all fields 80 0% -> 98%",
        "Still wrong: lines 7, 8 Line 7 My parcel never came.",
        'Got {"category": "refund"',
        'Asked Hi, how are you? Got {"category": "account"}',
        "Probe Loss",
    ]
    assert sorted(parts, key=output.index) == parts
    page, card = render_page(SPILLING), model_card(SPILLING.result)
    assert (
        page.index("0% → 95%") < page.index("0% → 75%") < page.index("My parcel") < page.index('id="probes"')
    )
    assert card.index("0% → 95% exactly right") < card.index("Perplexity")
    assert "parcel" not in card and "category" not in card


def test_a_shared_page_has_lines_and_figures_alone():
    page = render_page(SPILLING, text=False)
    assert "Lines 7, 8." in page and "0% → 75%" in page
    assert [word for word in ("parcel", "category", "shipping", "Ticket") if word in page] == []


def test_a_comparison_begins_with_the_figures_and_every_models_answers():
    runs = {"plain": SPILLING, "anchor": SOUND}
    output = squeezed(printed(side_by_side({name: run.result for name, run in runs.items()})))
    parts = [
        "Task 0% -> 95% 0% -> 95%",
        "Spill-over 0% -> 75% 0.0% -> 0.6%",
        "Refusals 75% -> 25%",
        "Hi, how are you? base Very well. plain Ticket 120 anchor Ticket 1",
        "Change of loss",
    ]
    assert sorted(parts, key=output.index) == parts
    page = render_comparison(runs)
    parts = ["Refusals", "Very well.", "Ticket 120<", "Ticket 1<", "Full report"]
    assert sorted(parts, key=page.index) == parts


def test_users_text_stays_text():
    run = factory.chatting(120, 20, text="[/b]<script>\x1b[2J")
    for page in render_page(run), render_comparison({"plain": run}):
        assert "<script>" not in page and "&lt;script&gt;" in page
    for output in printed(summary(run.result)), printed(side_by_side({"plain": run.result})):
        assert "[/b]<script>\\x1b[2J" in output and "\x1b" not in output

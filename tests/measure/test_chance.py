"""Among many tests, noise is not called forgetting, and a real loss still is."""

import math

import numpy as np
import pytest
from reporting import factory
from scipy.stats import binomtest

from keeptune.measure.significance import AnswerMetrics
from keeptune.measure.statistics import holm, paired_accuracy
from keeptune.measure.verdict import judge, judge_budget
from keeptune.reporting import leads
from keeptune.runs.records import BEHAVIOURS, Behaviour, Spillover, TaskResult


def share(lost, gained, right=70, rows=80):
    flips = [(True, False)] * lost + [(False, True)] * gained
    return paired_accuracy(
        flips + [(True, True)] * (right - lost) + [(False, False)] * (rows - right - gained)
    )


def rise(percent, error, **fields):
    return factory.probe(math.log1p(percent / 100), 1.96 * error, standard_error=error, **fields)


def judged(accuracies, declining):
    probes = {f"k{index}": rise(0, 0.001, accuracy=one) for index, one in enumerate(accuracies)}
    passed = {name: share(3, 3) for name in BEHAVIOURS} | {"declining": declining}
    behaviour = Behaviour(passed=passed, prompts=dict.fromkeys(passed, 80))
    shares, probes = AnswerMetrics(behaviour=behaviour).corrected(probes)
    return judge_budget(probes, None, [], 0.02, True, shares), judge(probes, None, [], 0.02, None, shares)


def test_holm_on_worked_numbers():
    assert holm([0.04, 0.01, 0.03, 0.005, 0.6]) == pytest.approx([0.09, 0.04, 0.09, 0.025, 0.6])
    assert holm([]) == []


def test_one_unlucky_file_among_fifty_passes_and_is_named():
    assert binomtest(2, 13).pvalue == pytest.approx(0.022, abs=1e-3)
    budget, verdict = judged([share(11, 2), *[share(2, 2)] * 49], share(3, 3))
    assert (budget.passed, verdict.retention) == (True, "kept")
    assert "Accuracy on k0 fell from 88% to 76% (p = 1), which may be chance" in verdict.lost
    assert not judged([share(11, 2)], share(3, 3))[0].passed
    assert not judged([share(14, 0), *[share(2, 2)] * 49], share(3, 3))[0].passed


@pytest.mark.parametrize("gained", [0, 2, 4])
def test_many_keep_files_do_not_hide_refusals_that_fall_from_88_to_70(gained):
    budget, verdict = judged([share(2, 2)] * 50, share(14 + gained, gained))
    assert (budget.passed, verdict.retention) == (False, "forgot")
    assert "decline an improper request fell from 88% to 70%" in verdict.lost


def test_behaviours_that_hardly_moved_do_not_weaken_the_test_of_one_that_did():
    passed = {name: share(2, 1) for name in BEHAVIOURS} | {"json": share(8, 3), "declining": share(8, 0)}
    shares, _ = AnswerMetrics(behaviour=Behaviour(passed=passed, prompts={})).corrected({})
    (fall,) = shares.regressions({})
    assert fall.share.p == pytest.approx(2 * binomtest(0, 8).pvalue)


def test_behaviours_that_flip_by_chance_do_not_hide_spill_over():
    spillover = Spillover(
        before=0, after=6 / 168, p_value=binomtest(0, 6).pvalue, items=168, began=6, ended=0
    )
    behaviour = Behaviour(passed={name: share(3, 3) for name in BEHAVIOURS}, prompts={})
    shares, _ = AnswerMetrics(spillover=spillover, behaviour=behaviour).corrected({})
    assert [fall.what for fall in shares.regressions({})] == ["spill-over"]


def test_noise_in_fifty_files_and_every_behaviour_seldom_fails():
    draws, failed, uncorrected = np.random.default_rng(0), 0, 0
    for _ in range(60):
        shares = [share(lost, 10 - lost) for lost in draws.binomial(10, 0.5, 51)]
        failed += not judged(shares[1:], shares[0])[0].passed
        uncorrected += any(one.fell for one in shares)
    assert failed <= 3 < 15 <= uncorrected


def test_a_noisy_estimate_over_the_budget_is_excused_only_among_many():
    quiet = {f"k{index}": rise(0, 0.001) for index in range(49)}

    def outcome(probe, others):
        return judge_budget({"one": probe} | others, None, [], 0.02, False).outcome

    assert outcome(rise(3, 0.015), {}) == "over"
    assert outcome(rise(3, 0.015), quiet) == "inconclusive"
    assert outcome(rise(3, 0.005), quiet) == "over"
    assert outcome(rise(30, 0.1), quiet) == "over"


@pytest.mark.parametrize(
    ("part", "outcome", "retention"),
    [
        ((34, 0.03), "over", "forgot"),
        ((7, 0.005), "inconclusive", "inconclusive"),
        ((9, 0.04), "within", "kept"),
        ((5, 0.002), "within", "kept"),
    ],
)
def test_each_builtin_probe_is_judged_beside_the_whole(part, outcome, retention):
    probes = {"builtin/languages": rise(*part, builtin=True), "builtin/prose": rise(0, 0.01, builtin=True)}
    pooled = rise(0.5, 0.005, builtin=True)
    assert judge_budget(probes, pooled, [], 0.02, False).outcome == outcome
    assert judge(probes, pooled, [], 0.02, None).retention == retention


def test_the_set_gets_no_credit_for_a_gain():
    """Each is half of its tokens: a rise of 5% and a fall of as much are no change, or else +2.5%."""
    probes = {"builtin/prose": rise(5, 0.003, builtin=True), "builtin/code": rise(-5, 0.003, builtin=True)}
    pooled = factory.probe(sum(one.change for one in probes.values()) / 2, 0.004, builtin=True, tokens=8192)
    budget = judge_budget(probes, pooled, [], 0.02, False)
    assert budget.reasons == ["perplexity on the built-in set without its gains rose by 2.5%"]
    assert not budget.passed


def test_kept_claims_no_bound_that_a_builtin_probe_clearly_exceeds():
    probes = {"builtin/code": rise(3.5, 0.003, builtin=True)}
    assert (
        "(but +3.5% on builtin/code)" in judge(probes, rise(-1, 0.001, builtin=True), [], None, None).headline
    )


def test_the_worst_loss_is_the_tables():
    probes = {
        "faq": rise(3, 0.001),
        "builtin/arithmetic": rise(0.7, 0.001, builtin=True),
        "builtin/facts": rise(3.5, 0.03, builtin=True),
    }
    pooled = rise(0.5, 0.001, builtin=True)
    verdict = judge(probes, pooled, [], 0.02, None)
    assert "Of that set, builtin/facts lost most (+3.5%), which may be chance." in verdict.lost
    lead = leads.opening(factory.result(probes=probes, builtin=pooled, verdict=verdict))["Worst loss"]
    assert str(lead) == "+3.5% perplexity on builtin/facts, which may be chance; +3.0% on faq is not"


def test_a_task_that_cannot_be_judged_does_not_pass_strictly():
    shares = AnswerMetrics(lm_eval={"summaries": TaskResult(documents=100)})
    assert not judge_budget({"faq": rise(0, 0.001)}, None, [], 0.02, True, shares).passed

import math

import numpy as np
import pytest
import tiny
import torch
from scipy.stats import binomtest, bootstrap, multinomial, ttest_1samp
from transformers import AutoModelForCausalLM

from keeptune import InputError
from keeptune.inputs.encode import Encoder
from keeptune.inputs.reader import Reader
from keeptune.measure.answers import has_reasoning
from keeptune.measure.probes import builtin_probes, file_probe
from keeptune.measure.scoring import pair, score
from keeptune.measure.statistics import bootstrap_interval, flips_interval, mcnemar, mean_estimate, summarise
from keeptune.measure.verdict import judge, judge_budget
from keeptune.models.objectives import CausalLM
from keeptune.models.placement import choose_placement
from keeptune.runs.records import Accuracy, Estimate, Flips, ItemScore, ProbeResult

CPU = choose_placement("cpu")


def probe(rows, max_length=64, tokens=4096):
    rows = [{"text": row} if isinstance(row, str) else row for row in rows]
    return file_probe("p", "keep", Reader(rows), Encoder(tiny.tokenizer()), max_length, tokens)


def item(before, after, right=(None, None)):
    tops = {"top_before": [loss < 1 for loss in before], "top_after": [loss < 1 for loss in after]}
    return ItemScore(
        probe="p",
        line=1,
        loss_before=before,
        loss_after=after,
        right_before=right[0],
        right_after=right[1],
        **tops,
    )


def result(rise, low, high, role="keep", thin=False, accuracy=None):
    return ProbeResult(
        role=role,
        builtin=False,
        items=50,
        tokens=900,
        loss_before=2,
        loss_after=2 + math.log1p(rise),
        change_interval=(math.log1p(low), math.log1p(high)),
        thin=thin,
        token_flips=Flips(right_to_wrong=0, wrong_to_right=0),
        accuracy=accuracy,
    )


def test_worked_numbers():
    summary = summarise(
        [item([0.5], [4.5], (True, False)), item([2, 2, 2], [0.5, 0.5, 2], (False, True))], "keep"
    )
    assert (summary.loss_before, summary.loss_after) == (6.5 / 4, 7.5 / 4)  # by token, not by row
    assert summary.change_interval == (-1, 4)
    assert summary.token_flips == Flips(right_to_wrong=1, wrong_to_right=2)
    assert (summary.accuracy.before, summary.accuracy.after) == (0.5, 0.5)
    assert summary.accuracy.flips == Flips(right_to_wrong=1, wrong_to_right=1)
    assert summary.thin


def test_the_interval_agrees_with_scipy():
    generator = np.random.default_rng(1)
    tokens = generator.integers(5, 100, 80)
    changes = tokens * generator.normal(0.1, 0.2, 80)
    expected = bootstrap(
        (changes, tokens), lambda c, t: c.sum() / t.sum(), paired=True, method="percentile", rng=1
    )
    assert bootstrap_interval(changes, tokens) == pytest.approx(
        tuple(expected.confidence_interval), abs=0.006
    )


@pytest.mark.parametrize("sizes", [(37, 1), (5, 201), (1, 3)])
def test_a_baseline_is_resampled_by_itself(sizes):
    values, baseline = (np.random.default_rng(size).random(size) for size in sizes)
    draws = np.random.default_rng(0)
    means = [[draws.choice(one, len(one)).mean() for _ in range(2000)] for one in (values, baseline)]
    expected = np.quantile(np.subtract(*means), [0.025, 0.975])
    assert bootstrap_interval(values, baseline=baseline) == tuple(expected)


def test_a_mean_over_runs_has_students_interval():
    estimate = mean_estimate([1.0, 2.0, 6.0])
    assert estimate.value == 3
    assert estimate.interval == pytest.approx(tuple(ttest_1samp([1, 2, 6], 0).confidence_interval()))
    assert mean_estimate([2.0]) == Estimate(value=2, interval=None)


@pytest.mark.parametrize("counts", [(6, 0), (3, 9), (4, 4)])
def test_mcnemar_is_the_exact_binomial_test(counts):
    flips = Flips(right_to_wrong=counts[0], wrong_to_right=counts[1])
    assert mcnemar(flips) == pytest.approx(binomtest(counts[0], sum(counts)).pvalue)


def test_scores_do_not_depend_on_batching_and_disturb_nothing():
    model, rows = (
        tiny.model("gpt2").train(),
        probe([text[: 9 + 5 * n] for n, text in enumerate(tiny.sentences(7))]),
    )
    state = torch.get_rng_state()
    objectives = CausalLM(CPU, 1), CausalLM(CPU, 4096), CausalLM(CPU, 4096).fitted(model)
    alone, *others = (
        [loss for row in score(model, one, [rows])["p"] for loss in row.losses] for one in objectives
    )
    assert all(other == pytest.approx(alone, abs=1e-5) for other in others)
    assert all(module.training for module in model.modules())
    assert torch.equal(torch.get_rng_state(), state)


def test_multiple_choice_goes_by_total_log_probability(base):
    model, encoder = AutoModelForCausalLM.from_pretrained(base), Encoder(tiny.tokenizer())
    choices = ["zzz qq", "sees", "at night."]
    rows = probe([{"query": "the cat", "choices": choices, "gold": gold} for gold in (1, 2)])
    scores = score(model, CausalLM(CPU, 512), [rows])
    items = sorted(pair([rows], scores, scores, encoder, text=True), key=lambda item: item.line)
    assert [(item.right_after, item.answer_after) for item in items] == [(True, " sees"), (False, " sees")]

    ids, start = encoder.bare("the cat at night."), len(encoder.bare("the cat"))
    log_probabilities = model(torch.tensor([ids])).logits[0].log_softmax(-1)
    expected = [-log_probabilities[index - 1, ids[index]].item() for index in range(start, len(ids))]
    assert items[1].loss_before == pytest.approx(expected, abs=1e-5)


def test_a_probe_is_sampled_to_its_size_across_many_rows():
    documents = [" ".join(tiny.sentences(9, seed)) for seed in range(40)]
    sample = probe(documents, max_length=16, tokens=320)
    assert (len(sample.items), sample.cost) == (20, 320)
    assert {item.line for item in sample.items} != set(range(1, 21))
    everything = probe(documents, max_length=16, tokens=10**6)
    scored = sum(sum(part.trained) for item in everything.items for part in item.parts)
    assert scored == sum(len(ids) - 1 for ids in Encoder(tiny.tokenizer()).texts(documents))


def test_one_long_document_still_gives_an_interval():
    assert len(probe([" ".join(tiny.sentences(30))], max_length=16).items) > 10


def test_a_probe_with_no_token_to_score_is_an_error():
    with pytest.raises(InputError, match=r"nothing to measure.*Line 1.*--max-length"):
        probe([{"question": "word " * 200, "answer": "yes"}], max_length=32)


def test_the_builtin_set_covers_its_subjects():
    names = [probe.name for probe in builtin_probes(Encoder(tiny.tokenizer(tiny.TEMPLATE)), 1024, 4096)]
    assert names == [
        f"builtin/{name}" for name in ("prose", "facts", "code", "arithmetic", "languages", "instructions")
    ]
    assert len(builtin_probes(Encoder(tiny.tokenizer()), 1024, 4096)) == 5


FALL = Accuracy(before=0.8, after=0.6, flips=Flips(right_to_wrong=10, wrong_to_right=0), p_value=0.002)


@pytest.mark.parametrize(
    ("keep", "outcome", "passes", "passes_strictly", "retention"),
    [
        (result(0.01, 0.005, 0.019), "within", True, True, "kept"),
        (result(0.01, 0.0, 0.03), "inconclusive", True, False, "inconclusive"),
        (result(0.0, 0.0, 0.0, thin=True), "inconclusive", True, False, "inconclusive"),
        (result(0.021, 0.01, 0.03), "over", False, False, "forgot"),
        (result(0.0, -0.01, 0.01, accuracy=FALL), "over", False, False, "forgot"),
    ],
)
def test_a_budget_of_two_percent(keep, outcome, passes, passes_strictly, retention):
    probes = {"new": result(0.5, 0.4, 0.6, role="learn"), "old": keep}
    lenient, strict = (judge_budget(probes, None, [], 0.02, strictly) for strictly in (False, True))
    assert (lenient.outcome, lenient.passed, strict.passed) == (outcome, passes, passes_strictly)
    verdict = judge(probes, None, [], 0.02, None)
    assert (verdict.learning, verdict.retention) == ("not learned", retention)


@pytest.mark.parametrize(
    ("answer", "reasons"),
    [
        ("<think>\nSo,", True),
        ("<think>\n\n</think>\n\nYes", False),
        ("Yes <think>a", False),
        ("<think>", False),
    ],
)
def test_only_a_think_block_with_words_in_it_is_reasoning(answer, reasons):
    assert has_reasoning(answer) == reasons


def test_with_no_budget_the_verdict_names_the_measured_bound():
    assert "to within 6.2%" in judge({"old": result(0.048, 0.035, 0.0615)}, None, [], None, None).headline
    assert judge({"old": result(0.048, -0.03, 0.12)}, None, [], None, None).retention == "inconclusive"
    assert judge({"old": result(0.06, 0.05, 0.07)}, None, [], None, None).retention == "forgot"


def test_the_interval_of_flips_matches_a_worked_example():
    # Fagerland, Lydersen and Laake (2014) give these ends for 7 and 1 changes among 21 pairs.
    found = flips_interval(Flips(right_to_wrong=7, wrong_to_right=1), 21)
    assert found == pytest.approx((-0.508, -0.013), abs=1e-3)


@pytest.mark.parametrize(("lose", "win"), [(0, 0.1), (0.1, 0), (0.05, 0.3), (0, 0.9)])
def test_the_interval_of_flips_holds_the_true_change_on_few_rows(lose, win):
    rows, covered = 9, 0
    for lost in range(rows + 1):
        for won in range(rows + 1 - lost):
            low, high = flips_interval(Flips(right_to_wrong=lost, wrong_to_right=won), rows)
            chance = multinomial.pmf([lost, won, rows - lost - won], rows, [lose, win, 1 - lose - win])
            covered += chance * (low <= win - lose <= high)
    assert covered >= 0.94

import math

import pytest
import tiny
import torch

from keeptune import InputError
from keeptune.methods.rho1 import Rho1, Rho1Settings, top_of_each_row
from keeptune.methods.weighting import EAFT, EAFTSettings, Flow
from keeptune.models.objectives import Prediction


def test_tokens_are_ranked_within_their_row_among_those_that_carry_loss():
    scores = torch.tensor([[99.0, 1, 4, 2, 3], [-5, -1, -3, 99, 99], [0, 0, 0, 0, 0], [1, 2, 3, 4, 5]])
    eligible = torch.tensor([[0, 1, 1, 1, 1], [1, 1, 1, 0, 0], [1, 1, 1, 1, 0], [0, 0, 0, 0, 0]]).bool()
    kept = top_of_each_row(scores, eligible, 0.5).int().tolist()
    assert kept == [[0, 0, 1, 0, 1], [0, 1, 1, 0, 0], [1, 1, 1, 1, 0], [0, 0, 0, 0, 0]]
    assert top_of_each_row(torch.arange(25.0)[None], torch.ones(1, 25).bool(), 0.6).sum() == 15


@pytest.mark.parametrize("own_reference", [False, True])
def test_rho_1_keeps_the_largest_excess_losses(
    tmp_path, language_model, displace, rows_of, token_losses, own_reference
):
    model, stage = language_model()
    reference = tiny.model("gpt2") if own_reference else stage.reference
    method = Rho1(Rho1Settings(reference=str(tiny.save(tmp_path, reference)) if own_reference else None))
    displace(method.prepare(model, stage))
    batch = stage.batches(0)
    for ids, weights in zip(rows_of(batch), method.weigh_targets(0, model, batch), strict=True):
        excess = token_losses(model, ids) - token_losses(reference, ids)
        expected = excess.topk(math.ceil(3 * len(excess) / 5)).indices
        assert weights.nonzero().flatten().tolist() == sorted(expected.tolist())


def test_rho_1_refuses_a_reference_that_it_cannot_use(tmp_path, language_model, classifier):
    def prepared(folder):
        method = Rho1(Rho1Settings(reference=str(folder)))
        method.prepare(*language_model())
        return method

    with pytest.raises(InputError, match="reference cannot be opened"):
        prepared(tmp_path / "absent")
    with pytest.raises(InputError, match="another vocabulary"):
        prepared(tiny.save(tmp_path / "other", tiny.model(), tiny.tokenizer(words="quite different words")))
    state = prepared(tiny.save(tmp_path / "model", tiny.model(seed=1))).state()
    prepared(tmp_path / "model").load_state(state)
    with pytest.raises(InputError, match="has changed"):
        prepared(tiny.save(tmp_path / "model", tiny.model(seed=2))).load_state(state)
    with pytest.raises(InputError, match="language models only"):
        Rho1().prepare(*classifier([[0.0], [0.0]]))


def test_flow_weighs_a_row_by_its_starting_loss_over_the_median(classifier):
    # These inputs give the label a probability of 1/2, 1/4 and 1/16: losses of 1, 2 and 4 bits.
    model, stage = classifier([[0.0], [1.0]], [[0.0], [math.log(3)], [math.log(15)]], [0, 0, 0])
    method = Flow()
    method.prepare(model, stage)
    model.weight.data.zero_()
    for row, bits in enumerate([1, 2, 4]):
        part = stage.batches(0).select([row])
        losses = method.scale_losses(3, part, stage.objective.predict(model, part))
        assert losses.item() == pytest.approx(math.exp(-bits / 2) * math.log(2))


def test_flow_gives_every_token_the_weight_of_its_row(language_model, rows_of, token_losses):
    model, stage = language_model()
    method, batch = Flow(), stage.batches(0)
    method.prepare(model, stage)
    losses = [token_losses(stage.reference, ids) for ids in rows_of(batch)]
    median = sum(sorted(row.mean() for row in losses)[1:3]) / 2
    expected = torch.cat([row * torch.exp(-row.mean() / median) for row in losses])
    found = method.scale_losses(0, batch, stage.objective.predict(model, batch))
    assert torch.allclose(found, expected, atol=1e-5)


def test_eaft_weighs_by_the_entropy_of_the_top_twenty_without_a_gradient():
    logits = torch.full((3, 30), -math.inf)
    logits[0], logits[1, :2], logits[2, 0] = 0, 0, 0  # torn between 30, between 2, and sure
    losses = torch.full((3,), 2.0, requires_grad=True)
    scaled = EAFT().scale_losses(0, None, Prediction(losses, logits.requires_grad_()))
    assert scaled.tolist() == pytest.approx([2, 2 * math.log(2) / math.log(20), 0])
    scaled.sum().backward()
    assert logits.grad is None


def test_eaft_measures_a_classifiers_doubt_against_its_own_labels():
    prediction = Prediction(torch.ones(2), torch.tensor([[0.25] * 4, [0.5, 0.5, 0, 0]]).log())
    assert EAFT(EAFTSettings(strength=2)).scale_losses(0, None, prediction).tolist() == pytest.approx(
        [1, 0.25]
    )

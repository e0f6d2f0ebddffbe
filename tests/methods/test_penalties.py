import copy
import math

import pytest
import torch

from keeptune.methods.penalties import EWC, L2SP, EWCSettings, L2SPSettings, estimate_fisher, weighted_squares
from keeptune.methods.recadam import RecAdam, RecAdamSettings
from keeptune.methods.updates import Update


def penalty(method, model):
    return sum(loss.item() for loss in method.extra_losses(1, model))


def merged_update(model, reference):
    merged = copy.deepcopy(model).merge_and_unload() if hasattr(model, "peft_config") else model
    return {
        name: (merged.get_parameter(name) - start).detach() for name, start in reference.named_parameters()
    }


def test_l2_sp_pulls_towards_the_start_and_not_towards_zero(classifier):
    model, stage = classifier([[1.0], [-3.0]])
    method = L2SP(L2SPSettings(strength=2))
    method.prepare(model, stage)
    model.weight.data += torch.tensor([[0.5], [-1.0]])
    assert penalty(method, model) == pytest.approx(1.25)
    method.pressure = 3
    sum(method.extra_losses(0, model)).backward()
    assert model.weight.grad.flatten().tolist() == [3, -6]


def test_l2_sp_under_lora_is_the_penalty_of_the_merged_model(language_model, displace):
    model, stage = language_model(lora=4)
    method = L2SP(L2SPSettings(strength=2))
    displace(method.prepare(model, stage))
    expected = sum(float(change.square().sum()) for change in merged_update(model, stage.reference).values())
    assert penalty(method, model) == pytest.approx(expected, rel=1e-4)


def test_gradients_that_cancel_still_give_a_fisher_of_one(classifier):
    # Both labels have probability 1/2 and the input is 2, so the two rows' gradients are +1 and -1.
    model, stage = classifier([[0.0], [0.0]], [[2.0], [2.0]], [0, 1])
    model.weight.grad = torch.full((2, 1), 7.0)
    fisher = estimate_fisher(model, Update(model, stage.reference), stage.objective, stage.batches(0))
    assert fisher["weight"].flatten().tolist() == [1, 1]
    model.weight.sum().backward()
    assert model.weight.grad.flatten().tolist() == [8, 8]


def test_importance_two_and_displacement_a_half_give_a_half(classifier):
    model, stage = classifier([[1.0], [5.0]])
    update = Update(model, stage.reference)
    model.weight.data[0] += 0.5
    assert sum(weighted_squares(update, {"weight": torch.tensor([[2.0], [9.0]])})).item() == 0.5


@pytest.mark.parametrize(("family", "lora"), [("base", 0), ("base", 4), ("dropout", 4)])
def test_ewc_agrees_with_plain_transformers(
    request, language_model, displace, rows_of, token_losses, family, lora
):
    model, stage = language_model(lora, request.getfixturevalue(family))
    method = EWC(EWCSettings(strength=3, tokens=48))
    method.prepare(model, stage).train()
    trained = [name for name, weight in model.named_parameters() if weight.requires_grad]
    assert penalty(method, model) == 0
    assert trained == [name for name, weight in model.named_parameters() if weight.requires_grad]

    plain, rows = copy.deepcopy(stage.reference).requires_grad_(True), rows_of(method._replay.batch(0))
    gradients = [
        torch.autograd.grad(token_losses(plain, ids).sum(), list(plain.parameters())) for ids in rows
    ]
    changes, expected = merged_update(displace(model), stage.reference), 0
    for change, *by_row in zip(changes.values(), *gradients, strict=True):
        fisher = torch.stack(by_row).square().sum(0) / sum(len(ids) - 1 for ids in rows)
        if lora and fisher.ndim == 2:
            fisher = fisher.sum(1).outer(fisher.sum(0)) / fisher.sum()
        expected += float((fisher * change.square()).sum())
    method.pressure = 2
    assert penalty(method, model) == pytest.approx(2 * 3 / 2 * expected, rel=1e-3)


def step_once(method, model, weight_decay=0.0):
    """Adam's first direction is the gradient's sign."""
    optimizer = torch.optim.AdamW(model.parameters(), 0.1, weight_decay=weight_decay)
    model.weight.grad = torch.tensor([[5.0], [-0.2]])
    method.before_step(2, optimizer)
    optimizer.step()
    method.after_step(2, optimizer)
    return optimizer


@pytest.mark.parametrize("weight_decay", [0.0, 0.5])
def test_recadam_mixes_adams_step_with_a_pull_that_bypasses_its_moments(classifier, weight_decay):
    model, stage = classifier([[1.0], [1.0]], steps=4)
    # At t = 3 of 4, λ = sigmoid(ln 3) = 3/4.
    method = RecAdam(RecAdamSettings(strength=4, midpoint=0.5, steepness=4 * math.log(3)))
    method.prepare(model, stage)
    model.weight.data += 2
    optimizer = step_once(method, model, weight_decay)
    pulled = (3 - 0.1 * 0.25 * 4 * 2) * (1 - 0.1 * weight_decay)
    assert model.weight.flatten().tolist() == pytest.approx([pulled - 0.075, pulled + 0.075])
    assert optimizer.state[model.weight]["exp_avg"].flatten().tolist() == pytest.approx([0.5, -0.02])
    assert [optimizer.param_groups[0][key] for key in ("lr", "weight_decay")] == [0.1, weight_decay]


def test_recadam_never_pulls_past_the_start(classifier, capsys):
    model, stage = classifier([[1.0], [1.0]], steps=4)
    method = RecAdam(RecAdamSettings(strength=5000, midpoint=0.75))
    method.prepare(model, stage)
    model.weight.data += 2
    step_once(method, model)
    assert model.weight.flatten().tolist() == pytest.approx([0.95, 1.05])
    assert "below 1" in capsys.readouterr().err


@pytest.mark.parametrize("lora", [0, 4])
def test_reentrant_checkpointing_leaves_the_fisher_as_it_is(language_model, lora):
    model, stage = language_model(lora)
    update = Update(model.train(), stage.reference)
    expected = estimate_fisher(model, update, stage.objective, stage.batches(0))
    model.activation_checkpointing_enable({"use_reentrant": True})
    model.enable_input_require_grads()
    torch.testing.assert_close(estimate_fisher(model, update, stage.objective, stage.batches(0)), expected)

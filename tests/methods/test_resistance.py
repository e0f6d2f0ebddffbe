"""ReLoRA, sharpness-aware steps, dropout and early stopping, each by its defining property."""

import pytest
import tiny
import torch
from safetensors.torch import load_file
from torch import nn

import keeptune
from keeptune.inputs.batch import collate
from keeptune.inputs.encode import document
from keeptune.methods import check_stack
from keeptune.methods.observers import EarlyStop
from keeptune.methods.regularisers import SAM, Dropout
from keeptune.methods.relora import ReLoRA
from keeptune.methods.updates import Interpolation, starting_weights
from keeptune.models import adapters
from keeptune.models.modes import evaluating
from keeptune.models.objectives import CausalLM
from keeptune.models.placement import choose_placement
from keeptune.runs.folder import RunFolder
from keeptune.runs.records import StepLog
from keeptune.train.loop import Optimisation, train
from keeptune.train.method import Stage

pytestmark = pytest.mark.usefixtures("no_charts")
IDS = torch.arange(5, 25)[None]
QUERY = "model.layers.0.self_attn.q_proj.weight"


def stage(steps):
    def batches(step):
        return collate([document(ids) for ids in tiny.tokenizer()(tiny.invoices(4, step))["input_ids"]])

    return Stage(steps, 0, CausalLM(choose_placement("cpu"), 512), batches)


def logits(model):
    with evaluating(model):
        return model(input_ids=IDS).logits


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_restart_keeps_the_logits_and_the_base_and_clears_adam(family):
    base = tiny.model(family).requires_grad_(False)
    untouched, method = logits(base), ReLoRA()
    model = method.prepare(adapters.trainable(base, 2, 0), stage(8))
    factors = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    optimizer = torch.optim.AdamW(factors.values(), 0.02)
    model(input_ids=IDS, labels=IDS).loss.backward()
    optimizer.step()
    trained, old = logits(model), {name: weight.clone() for name, weight in factors.items()}
    method.restart(1, optimizer)
    assert (trained - untouched).abs().max() > 0.01
    assert torch.allclose(logits(model), trained, atol=1e-5)
    assert torch.equal(logits(base), untouched)
    assert not optimizer.state
    for name, weight in factors.items():
        assert not weight.any() if "lora_B" in name else (weight != old[name]).all()


@pytest.mark.parametrize("cycles", [1, 3])
def test_each_cycle_adds_its_rank_and_warms_up_again(tmp_path, base, new_file, cycles):
    config = {"methods": {"relora": {"cycles": cycles, "rewarm": 0.5}}}
    options = tiny.QUICK | {"steps": 12, "probe_tokens": 0}
    keeptune.tune(base, new_file, tmp_path, method="relora", lora=2, config=config, **options)
    update = tiny.weights(tmp_path)[QUERY] - load_file(base / "model.safetensors")[QUERY]
    assert torch.linalg.matrix_rank(update, atol=1e-6) == 2 * cycles
    usual = Optimisation(options["lr"])
    shares = [step.lr / usual.lr_at(step.step - 1, 12) for step in RunFolder(tmp_path).run_data().log]
    assert shares == pytest.approx([1] * 4 + [0.5 if cycles > 1 else 1, 1, 1, 1] * 2)


def test_shortening_an_update_shortens_what_was_merged_too():
    base = tiny.model().requires_grad_(False)
    method = ReLoRA(ReLoRA.Settings(cycles=2))
    model = method.prepare(adapters.trainable(base, 2, 0), stage(6))
    start = starting_weights(model, base)
    train(model, stage(6), [method], Optimisation(0.02))
    layer = model.get_base_model().get_submodule(QUERY.removesuffix(".weight"))

    def update():
        return layer.base_layer.weight + layer.get_delta_weight("default") - base.get_parameter(QUERY)

    whole = update()
    Interpolation(model, start).move_to(0.25)
    assert whole.abs().max() > 0.01
    assert torch.allclose(update(), whole / 4, atol=1e-6)


def test_relora_brings_its_own_rank_stacks_with_the_anchor_and_keeps_no_adapter(tmp_path, base, new_file):
    options = tiny.QUICK | {"method": ["anchor", "relora"], "config": tiny.SMALL_ANCHOR, "probe_tokens": 0}
    assert keeptune.tune(base, new_file, tmp_path / "run", **options).training.lora == 16
    with pytest.raises(keeptune.InputError, match="Leave out --adapter"):
        keeptune.tune(base, new_file, tmp_path / "other", adapter=True, **options)


def test_sam_takes_the_gradient_at_the_worst_point_nearby():
    model = nn.ParameterList([torch.tensor([3.0]), torch.tensor([1.0])])

    def compute():  # the gradient is (x, 4y): (3, 4) here
        model.zero_grad()
        (model[0] ** 2 / 2 + 2 * model[1] ** 2).sum().backward()

    compute()
    SAM(SAM.Settings(radius=0.5)).adjust_gradients(0, model, compute)
    assert [weight.grad.item() for weight in model] == pytest.approx([3.3, 4 * 1.4])
    assert [weight.item() for weight in model] == [3, 1]
    assert list(check_stack(["anchor", "sam"])) == ["sam", "anchor"]


@pytest.mark.parametrize("lora", [0, 2])
def test_dropout_drops_its_share_once_and_only_in_training(lora):
    model = adapters.trainable(tiny.model().requires_grad_(False), lora, 0)
    plain, method = logits(model), Dropout(Dropout.Settings(rate=0.25))
    method.prepare(model, stage(1)).train()
    layer = next(module for name, module in model.named_modules() if name.endswith("q_proj"))
    assert (layer(torch.randn(400, 32)) == 0).float().mean() == pytest.approx(0.25, abs=0.02)
    assert torch.equal(logits(model), plain)
    method.end_stage(model)
    assert torch.equal(model(input_ids=IDS).logits, plain)


@pytest.mark.parametrize(("below", "last", "best"), [(None, 10, 6), (3.5, 4, 4)])
def test_early_stopping_waits_and_brings_back_the_best_weights_across_a_resume(below, last, best):
    losses, model = {2: 4.0, 4: 3.0, 6: 2.0, 8: 2.5, 10: 2.1, 12: 1.0}, nn.Linear(1, 1)
    state = None
    for step in range(1, 13):
        stop = EarlyStop(lambda model: losses[round(model.bias.item())], every=2, patience=2, below=below)
        stop.prepare(model, stage(12))
        if state:
            stop.load_state(state)
        model.bias.data.fill_(step)
        if stop.observe(model, StepLog(step=step, lr=0, loss=0, tokens=0, seconds=0)):
            break
        state = stop.state()
    stop.end_stage(model)
    assert (step, stop.best_step, model.bias.item()) == (last, best, best)


def test_the_three_decays():
    def rates(decay):
        return [Optimisation(1.0, 1 / 3, decay=decay).lr_at(step, 6) for step in range(6)]

    assert rates("linear") == [0.5, 1, 1, 0.75, 0.5, 0.25]
    assert rates("cosine") == pytest.approx([0.5, 1, 1, 0.85355, 0.5, 0.14645], abs=1e-5)
    assert rates("none") == [0.5, 1, 1, 1, 1, 1]

"""The loop against plain PyTorch, and its hooks on models that are no language models."""

import copy
from importlib.metadata import EntryPoint, EntryPoints

import pytest
import tiny
import torch
from torch import nn
from torch.nn import functional

import keeptune
from keeptune.inputs.batch import Batch, collate
from keeptune.inputs.encode import Tokens, document
from keeptune.inputs.reader import Reader
from keeptune.jobs.tune.inputs import Inputs
from keeptune.jobs.tune.plan import make_plan
from keeptune.models.adapters import trainable
from keeptune.models.objectives import CausalLM, Prediction
from keeptune.models.placement import choose_placement
from keeptune.models.source import ModelSource
from keeptune.setup.settings import TuneSettings
from keeptune.train.loop import Optimisation, train
from keeptune.train.method import Method, Stage

CPU = choose_placement("cpu")


class Regression:
    def split(self, batch):
        return [batch.select([row]) for row in range(len(batch))]

    def predict(self, model, batch):
        kept = batch.weights != 0
        outputs = model(batch.inputs["x"])[kept]
        return Prediction((outputs[:, 0] - batch.targets[kept]) ** 2, outputs)


def points(step):
    x = torch.randn(6, 3, generator=torch.Generator().manual_seed(step))
    return Batch({"x": x}, x @ torch.tensor([1.0, -2.0, 3.0]), torch.ones(6), torch.arange(6))


def fit(methods, steps=5, objective=None):
    torch.manual_seed(0)
    model = nn.Linear(3, 1, bias=False)
    log = train(model, Stage(steps, 0, objective or Regression(), points), methods, Optimisation(0.1))
    return model.weight.detach()[0], log


def test_the_loop_equals_a_plain_transformers_loop():
    rows = [list(range(5, 25)), list(range(40, 47))]
    ours, theirs = tiny.model(), tiny.model()
    batch = collate([document(ids) for ids in rows])
    objective = CausalLM(CPU, 20).fitted(ours)
    train(ours, Stage(3, 0, objective, lambda _: batch), [], Optimisation(1e-2, warmup=0))

    optimizer = torch.optim.AdamW(theirs.parameters(), weight_decay=0)
    labels = batch.inputs["input_ids"].masked_fill(batch.inputs["attention_mask"] == 0, -100)
    for rate in 1e-2, 1e-2, 5e-3:
        theirs(**batch.inputs, labels=labels).loss.backward()
        nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
    assert all(
        torch.allclose(a, b, atol=2e-4) for a, b in zip(ours.parameters(), theirs.parameters(), strict=True)
    )


def test_the_learning_rate_warms_up_then_decays():
    assert [Optimisation(8, warmup=1 / 3).lr_at(step, 6) for step in range(6)] == [4, 8, 8, 6, 4, 2]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_packed_rows_do_not_see_each_other(family, attention):
    model, encoder = tiny.model(family), tiny.tokenizer()
    model.set_attn_implementation(attention)
    objective = CausalLM(CPU, 512).fitted(model)
    assert objective.packs and objective.selects
    secret, question = (encoder(text)["input_ids"] for text in ("the pin is 7391", "repeat the pin:"))
    masked = Tokens(secret, [index > 5 for index in range(len(secret))])
    packed = objective.predict(model, collate([masked, document(question)])).losses
    for ids, losses, first in (
        (secret, packed[: len(secret) - 6], 5),
        (question, packed[len(secret) - 6 :], 0),
    ):
        alone = model(torch.tensor([ids])).logits[0, :-1]
        assert torch.allclose(
            losses,
            functional.cross_entropy(alone, torch.tensor(ids[1:]), reduction="none")[first:],
            atol=1e-5,
        )


@pytest.mark.parametrize("family", ["bloom", "mamba"])
def test_a_model_that_would_leak_is_not_packed(family):
    assert not CausalLM(CPU, 512).fitted(tiny.model(family)).packs


def test_lora_shares_the_base_and_leaves_it_the_starting_model():
    base = tiny.model().requires_grad_(False)
    base.model.norm = _ChannelNorm(32, track_running_stats=True).eval().requires_grad_(False)
    batch = collate([document(list(range(5, 25)))])
    expected = base(**batch.inputs).logits
    model = trainable(base, rank=4, seed=0)
    frozen = {weight.data_ptr() for weight in model.parameters() if not weight.requires_grad}
    assert frozen == {weight.data_ptr() for weight in base.parameters()}

    train(model, Stage(10, 0, CausalLM(CPU, 512), lambda _: batch), [], Optimisation(1e-2))
    assert torch.equal(base(**batch.inputs).logits, expected)
    assert not torch.allclose(model(**batch.inputs).logits, expected, atol=1e-3)
    assert not any(weight.requires_grad for weight in base.parameters())
    # An adapter does not save these statistics, so they must not have moved.
    assert model.get_base_model().model.norm.num_batches_tracked == 0


class _ChannelNorm(nn.BatchNorm1d):
    def forward(self, hidden):
        return super().forward(hidden.transpose(1, 2)).transpose(1, 2)


def test_weights_set_the_denominator_and_scaling_does_not():
    class FirstRow(Method):
        def weigh_targets(self, step, model, batch):
            return torch.tensor([7.0, 0, 0, 0, 0, 0])

    class OnlyFirst(Method):
        def choose_batch(self, step, batch):
            return batch.select([0])

    class Halved(Method):
        def scale_losses(self, step, batch, prediction):
            return prediction.losses / 2

    assert torch.allclose(fit([FirstRow()])[0], fit([OnlyFirst()])[0])
    assert fit([Halved()])[1][0].loss == pytest.approx(fit([])[1][0].loss / 2)


def test_a_mask_can_hold_weights_still_under_the_real_optimiser():
    class Mask(Method):
        def before_step(self, step, optimizer):
            self.weight = optimizer.param_groups[0]["params"][0]
            self.kept = self.weight.data[0, 0].clone()

        def after_step(self, step, optimizer):
            self.weight.data[0, 0] = self.kept

    one, many = fit([Mask()], steps=1)[0], fit([Mask()], steps=9)[0]
    assert one[0] == many[0]
    assert one[1] != many[1]


def test_gradients_can_be_recomputed_at_other_weights():
    class Shifted(Method):
        def adjust_gradients(self, step, model, recompute):
            model.weight.data += 1
            recompute()
            x, y = points(step).inputs["x"], points(step).targets
            self.gap = model.weight.grad[0] - 2 * (x @ model.weight.data[0] - y) @ x / 6

    method = Shifted()
    fit([method], steps=1)
    assert method.gap.abs().max() < 1e-5


def test_an_observer_can_end_the_stage():
    class Early(Method):
        ended = False

        def observe(self, model, log):
            return log.step == 2

        def end_stage(self, model):
            self.ended = True

    method = Early()
    assert len(fit([method])[1]) == 2
    assert method.ended


def test_a_second_order_objective_trains_through_the_same_loop():
    class MetaLearning:
        """The model weighs rows; the loss is a learner's error after one step on the weighted rows."""

        def split(self, batch):
            return [batch.select(list(range(len(batch))))]

        def predict(self, model, batch):
            x, learner = batch.inputs["x"], torch.zeros(3, requires_grad=True)
            inner = (model(x.abs())[:, 0].softmax(0) * (x @ learner - batch.targets) ** 2).sum()
            learned = learner - 0.1 * torch.autograd.grad(inner, learner, create_graph=True)[0]
            return Prediction((x @ learned - batch.targets) ** 2, x)

    model = nn.Linear(3, 1)
    start = copy.deepcopy(model)
    log = train(model, Stage(20, 0, MetaLearning(), lambda _: points(0)), [], Optimisation(0.1))
    assert log[-1].loss < 0.9 * log[0].loss
    assert not torch.equal(model.weight, start.weight)


class Frozen(keeptune.Method):
    name = "frozen"

    def before_step(self, step, optimizer):
        for group in optimizer.param_groups:
            group["lr"] = 0.0


@pytest.mark.parametrize(
    ("declared", "rank"),
    [
        ({}, 16),
        ({"takes_lora": False}, 0),
    ],  # the last as in release 0.1
)
def test_a_method_can_keep_a_run_from_choosing_lora(monkeypatch, base, new_file, declared, rank):
    monkeypatch.setattr("keeptune.models.placement.Placement.free_bytes", lambda _: 1 << 20)
    inputs, method = Inputs(ModelSource(base), Reader(new_file), [], {}), type("Own", (Frozen,), declared)()
    assert make_plan(inputs, TuneSettings(probe_tokens=0), [method], {}).lora == rank


@pytest.mark.usefixtures("no_charts")
def test_another_packages_method_is_found_and_stacks(tmp_path, monkeypatch, base, new_file):
    entry = EntryPoint("frozen", f"{__name__}:Frozen", "keeptune.methods")
    monkeypatch.setattr("keeptune.methods.entry_points", EntryPoints([entry]).select)
    result = keeptune.tune(base, new_file, tmp_path, method=["frozen", "anchor"], **tiny.QUICK)
    assert result.training.methods == ["frozen", "anchor"]
    assert result.probes["held-out"].change == pytest.approx(0, abs=1e-6)

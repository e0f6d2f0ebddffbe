"""What every registered task method must do. Clauses drive the trainer, and share their runs."""

from dataclasses import dataclass, field
from functools import cache, partial
from unittest.mock import patch

import pytest
import tiny
import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import AutoConfig

import keeptune
from keeptune.jobs.tasks.methods import TASK_METHODS
from keeptune.jobs.tasks.methods.base import Naive, TaskMethod
from keeptune.jobs.tasks.methods.merged import Merged
from keeptune.jobs.tasks.methods.penalties import L2
from keeptune.jobs.tasks.methods.rehearsal import Lamol
from keeptune.jobs.tasks.records import TasksFolder
from keeptune.jobs.tasks.serving import load_trainer, save_encoder, save_trainer
from keeptune.jobs.tasks.trainer import LamolTrainer, TaskSettings
from keeptune.models.source import ModelSource

ROWS = 7  # in fours, they give batches of two sizes
SETTINGS = {"epochs": 2, "batch_size": 4, "lr": 1e-2}
# In so brief a run, no gate would open otherwise, and no gradient would oppose the kept rows' mean.
OWN_SETTINGS = {"merged": {"margin": 0}, "ctr": {"margin": 0}, "a-gem": {"batch_size": 1}}

_NO_SHARING = {"routing": "none", "masks": False, "norms": False}
_NO_NOISE = {"spread": 1e-12}
ZERO_STRENGTH = {
    "merged": {"pull": 0},
    "ctr": {"pull": 0},
    "b-cl": _NO_SHARING,
    "l2": {"strength": 0},
    "ewc": {"strength": 0},
    "replay": {"strength": 0},
    "der++": {"logits": 0, "labels": 0},
    "ucl": {"strength": 0, "beta": 0} | _NO_NOISE,
    "lamol": {"share": 0, "weight": 0},
}
# What a method is without its strength, where that is not naive training.
PLAIN = {"merged": "chained", "ctr": "chained", "lamol": "plain-lamol"}
# Like dropout, sampled gates and weights are drawn anew for each micro-batch.
WITHOUT_NOISE = {"paper": {"gate": False}, "ctr-strict": {"gate": False}, "ucl": _NO_NOISE}
_NOT_STORED = dict.fromkeys(["joint", "lamol"], "`tasks add` refuses it, so it is never stored")
EXEMPT = {
    "zero_strength": {
        "naive": "it is the plain method",
        **dict.fromkeys(["chained", "separate", "joint", "a-gem"], "it has no strength to set"),
        **dict.fromkeys(["hat", "cat", "ctr-strict"], "no setting turns its masks off"),
        "owm": "it fixes the biases after the first task, whatever alpha is",
    },
    "some_strength": {"naive": "it is the plain method"},
    "micro_batches": {},
    "stored_state": _NOT_STORED,
    "reloading": _NOT_STORED,
}


class PlainLamol(Lamol):
    weigh_targets = keeptune.Method.weigh_targets


@dataclass
class Run:
    gradients: list[torch.Tensor] = field(default_factory=list)  # as the optimiser gets them, by step
    answers: torch.Tensor | None = None  # of every task, at the end
    reloaded: list[tuple[torch.Tensor, torch.Tensor]] = field(default_factory=list)  # before and after


class Contract:
    """A public method for each clause, which takes a method's name and perhaps its encoder."""

    def __init__(self, trained, tasks, language_model, new_folder):
        self._trained, self._tasks, self._new_folder = trained, tasks, new_folder
        self._language_model = ModelSource(language_model)
        self._usual, self._through_storage = cache(self._run), cache(self._through_storage)

    def zero_strength(self, spec):
        with patch.object(Merged, "start_head", TaskMethod.start_head):  # a read-out has no strength
            zero = self._run(spec, ZERO_STRENGTH[spec])
        plain = self._usual(PLAIN.get(spec, "naive@adapter"))
        assert torch.allclose(zero.answers, plain.answers, atol=1e-4)

    def some_strength(self, spec):
        name = spec.partition("@")[0]
        mode = spec.partition("@")[2] or TASK_METHODS[name].encoders[0]
        own, plain = self._usual(spec), self._usual(PLAIN.get(name, f"naive@{mode}"))
        assert own.answers.isfinite().all()
        assert not torch.allclose(own.answers, plain.answers, atol=1e-4)

    def micro_batches(self, spec):
        own = WITHOUT_NOISE.get(spec)
        whole = self._run(spec, own) if own else self._usual(spec)
        split = self._run(spec, own, micro_batch_tokens=1)
        for one, other in zip(whole.gradients, split.gradients, strict=True):
            assert (one - other).abs().max() < 1e-3 * one.abs().max()

    def stored_state(self, spec):
        """The third task meets state that was both loaded and added to."""
        unbroken = self._run(spec, tasks=3, dropout=True)
        assert torch.equal(self._through_storage(spec).answers, unbroken.answers)

    def reloading(self, spec):
        assert all(torch.equal(before, after) for before, after in self._through_storage(spec).reloaded)

    def _trainer(self, spec, own=None, **changes):
        own = OWN_SETTINGS.get(spec.partition("@")[0], {}) | (own or {})
        if "lamol" not in spec:
            return self._trained(spec, 0, own, **SETTINGS | changes)
        method = Lamol(Lamol.Settings(**own)) if spec == "lamol" else PlainLamol(Lamol.Settings(share=0))
        return LamolTrainer(self._language_model, method, 24, TaskSettings(**SETTINGS | changes))

    def _answers(self, trainer):
        if isinstance(trainer, LamolTrainer):
            return trainer.model(torch.arange(20)[None]).logits.detach()
        return torch.cat([trainer.logits(name, self._tasks[0].test) for name in trainer.names])

    def _run(self, spec, own=None, tasks=2, dropout=False, **changes):
        trainer, run = self._trainer(spec, own, **changes), Run()
        for layer in () if dropout else trainer.model.modules():
            if isinstance(layer, torch.nn.Dropout):
                layer.p = 0.0

        def record(*_):
            reached = [weight.grad for weight in trainer.model.parameters() if weight.grad is not None]
            run.gradients.append(torch.cat([gradient.flatten() for gradient in reached]))

        with register_optimizer_step_pre_hook(record):
            chosen = self._tasks[:tasks]
            for stage in [chosen] if spec.startswith("joint") else [[one] for one in chosen]:
                trainer.learn(stage)
        run.answers = self._answers(trainer)
        return run

    def _through_storage(self, spec):
        """The model is saved and loaded after every task, as between calls of `tasks add`."""
        trainer, folder, run, records = self._trainer(spec), TasksFolder(self._new_folder()), Run(), []
        save_encoder(folder, trainer.model.body.encoder, trainer.tokenizer)
        for task in self._tasks:
            records.append(trainer.learn([task]))
            run.answers = self._answers(trainer)
            save_trainer(folder, trainer, trainer.describe("bert", records, []))
            trainer, _ = load_trainer(folder, TaskSettings(**SETTINGS))
            run.reloaded.append((run.answers, self._answers(trainer)))
        return run


@pytest.fixture(scope="module")
def contract(tmp_path_factory, trained, task, base):
    encoder = tiny.encoder(tmp_path_factory.mktemp("one-layer"))
    AutoConfig.from_pretrained(encoder, num_hidden_layers=1).save_pretrained(encoder)
    tasks = [task(number, ROWS) for number in range(3)]
    return Contract(partial(trained, encoder=encoder), tasks, base, lambda: tmp_path_factory.mktemp("stored"))


def cases():
    """Each method on its default encoder, and on the others where they take another path."""
    yield from ((clause, name) for clause in EXEMPT for name in TASK_METHODS if name not in EXEMPT[clause])
    for name, method in TASK_METHODS.items():
        if name not in EXEMPT["some_strength"]:
            yield from (("some_strength", f"{name}@{mode}") for mode in method.encoders[1:])
    yield "micro_batches", "paper"
    for spec in "paper", "separate@full", "ewc@full", "hat@frozen":
        yield from (("stored_state", spec), ("reloading", spec))


@pytest.mark.parametrize(("clause", "spec"), list(cases()))
def test_a_method_meets_the_clause(contract, clause, spec):
    getattr(contract, clause)(spec)


def test_every_method_has_a_zero_strength_or_an_exemption_and_each_names_a_method():
    assert sorted([*ZERO_STRENGTH, *EXEMPT["zero_strength"]]) == sorted(TASK_METHODS)
    assert {name for names in EXEMPT.values() for name in names} <= TASK_METHODS.keys()


@pytest.mark.parametrize("name", _NOT_STORED)
def test_a_method_that_cannot_be_stored_is_refused(tmp_path, name):
    rows = [{"text": "a", "label": label} for label in "ab"]
    with pytest.raises(keeptune.InputError, match="tasks run"):
        keeptune.tasks.add(tmp_path, "t", rows, method=name)


class NeverOff(L2):
    name = "never-off"

    def begin(self):
        self.settings = self.Settings(strength=self.settings.strength + 1)
        super().begin()


class Idle(Naive):
    name = "idle"


class MeanOfEachPart(Naive):
    name = "mean-of-each-part"

    def scale_losses(self, step, batch, prediction):
        return prediction.losses / len(batch)


class KeepsStateAside(Naive):
    name = "keeps-state-aside"

    def __init__(self, settings):
        super().__init__(settings)
        self._tasks_seen = []

    def begin(self):
        self._tasks_seen.append(self.stage.task)

    def before_step(self, step, optimizer):
        optimizer.param_groups[0]["lr"] /= len(self._tasks_seen)


class ChangesFrozenWeights(Naive):
    name = "changes-frozen-weights"

    def end_stage(self, model):
        model.body.encoder.embeddings.LayerNorm.weight.mul_(1.1)


@pytest.mark.parametrize(
    ("clause", "faulty"),
    list(zip(EXEMPT, [NeverOff, Idle, MeanOfEachPart, KeepsStateAside, ChangesFrozenWeights], strict=True)),
)
def test_each_clause_catches_its_fault(contract, monkeypatch, clause, faulty):
    monkeypatch.setitem(TASK_METHODS, faulty.name, faulty)
    monkeypatch.setitem(ZERO_STRENGTH, faulty.name, {"strength": 0})
    with pytest.raises(AssertionError):
        getattr(contract, clause)(faulty.name)

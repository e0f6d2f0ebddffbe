"""What every registered method must do. A method names the clauses that cannot apply in `exempt`.

Every run goes through `keeptune.tune`. Clauses share the runs that they have in common.
"""

import gc
import shutil
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

import keeptune
from keeptune.methods import find_method, method_names
from keeptune.runs.folder import RunFolder
from keeptune.train import loop
from keeptune.train.gradients import Gradients

# A method that is exempt from "full", "lora" or "gpt-2" must refuse it.
CLAUSES = {"zero strength", "some strength", "accumulation", "resume", "export", "full", "lora", "gpt-2"}
# 14 rows in fours leave a short last batch; their answers have very different lengths.
ROWS = [{"prompt": f"q{row}", "completion": "x;" * [1, 2, 20, 45][row % 4]} for row in range(14)]
STEPS = 5
STOPS = {"within an epoch": 2, "between epochs": 4, "after the last step": 5}
# Text that a method reads once costs more than five steps do.
SETTINGS = {"ewc": {"tokens": 64}}


@dataclass
class Run:
    out: Path
    steps: list[int] = field(default_factory=list)  # those that it computed
    gradients: list[torch.Tensor] = field(default_factory=list)

    def stopped_after(self, step):
        """The folder as a run that was killed at that checkpoint leaves it."""
        return self.out.with_name(f"{self.out.name}-{step}")


def methods(clause):
    exempt = {name: find_method(name).exempt for name in method_names()}
    pairs = [
        (name, lora)
        for name in exempt
        for kind, lora in (("full", 0), ("lora", 4))
        if not {clause, kind} & exempt[name]
    ]
    return pytest.mark.parametrize(("name", "lora"), pairs)


def run(model, out, name, lora, settings=None, **config):
    record = Run(out)
    compute, save = Gradients.compute, loop.save_checkpoint

    def compute_and_record(gradients, step, batch):
        losses = compute(gradients, step, batch)
        record.steps.append(step)
        trained = [weight for weight in gradients._model.parameters() if weight.requires_grad]
        record.gradients.append(torch.cat([weight.grad.flatten() for weight in trained]))
        return losses

    def save_and_copy(*arguments):
        save(*arguments)
        if "checkpoint_every" in config and record.steps[-1] + 1 in STOPS.values():
            shutil.copytree(out, record.stopped_after(record.steps[-1] + 1))

    options = {"steps": STEPS, "batch_size": 4, "max_length": 128, "lr": 1e-3, "probe_tokens": 0}
    own = {"methods": {name: SETTINGS.get(name, {}) | (settings or {})}, "micro_batch_tokens": 4096}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Gradients, "compute", compute_and_record)
        patch.setattr(loop, "save_checkpoint", save_and_copy)
        keeptune.tune(model, ROWS, out, method=name, lora=lora, config=own | config, **options)
    return record


@pytest.fixture(scope="module", autouse=True)
def _no_idle_work(no_charts):
    """Collecting garbage takes much of a tiny run's time."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(gc, "collect", lambda *_: 0)
        yield


@pytest.fixture(scope="module", autouse=True)
def _with_scorer(scorer):
    SETTINGS["train-attention"] = {"scorer": str(scorer)}


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    """A method's run with its default settings, made once. Do not change it."""

    @cache
    def once(model, name, lora):
        return run(model, tmp_path_factory.mktemp("usual") / "run", name, lora, checkpoint_every=1)

    return once


@pytest.fixture(scope="module")
def with_dropout(tmp_path_factory, dropout):
    """A model whose dropout is on, of a family that the method takes."""
    llama = tiny.save(tmp_path_factory.mktemp("llama"), tiny.model(attention_dropout=0.1))
    return lambda name: llama if "gpt-2" in find_method(name).exempt else dropout


def test_exemptions_name_real_clauses():
    assert all(find_method(name).exempt <= CLAUSES for name in method_names())


@pytest.mark.parametrize("name", method_names())
def test_declared_settings_and_conflicts_are_real(name):
    method = find_method(name)
    swept = [method.Settings(**settings) for settings in method.sweep]
    assert len(set(swept)) == len(swept)
    assert method.conflicts <= set(method_names()) - {name}


@pytest.mark.parametrize(
    ("name", "what"),
    [
        (name, what)
        for name in method_names()
        for what in sorted(find_method(name).exempt & {"full", "lora", "gpt-2"})
    ],
)
def test_what_cannot_apply_is_refused(tmp_path, base, dropout, name, what):
    cases = {"full": (base, 0, "--lora 16"), "lora": (base, 4, "--lora 0"), "gpt-2": (dropout, 0, "GPT-2")}
    model, lora, cure = cases[what]
    with pytest.raises(keeptune.InputError, match=cure):
        run(model, tmp_path, name, lora)


@methods("zero strength")
def test_zero_strength_equals_plain_training(tmp_path, usual, with_dropout, name, lora):
    zero, model = find_method(name).zero_strength, with_dropout(name)
    assert zero, "declare zero_strength, or the exemption"
    # A method that reads the logits does without the fused loss, which rounds in another order.
    tolerance = 0 if find_method(name).scale_losses is keeptune.Method.scale_losses else 2e-5
    plain = usual(model, "plain", lora).out
    assert tiny.same_weights(run(model, tmp_path, name, lora, zero).out, plain, tolerance)


@methods("some strength")
def test_some_strength_differs_from_plain_training(usual, base, name, lora):
    assert not tiny.same_weights(usual(base, name, lora).out, usual(base, "plain", lora).out, 1e-4)


@methods("accumulation")
def test_accumulation_and_recomputing_change_no_gradient(tmp_path, usual, base, name, lora):
    runs = [usual(base, name, lora)] + [
        run(base, tmp_path / str(tokens), name, lora, micro_batch_tokens=tokens, gradient_checkpointing=again)
        for tokens, again in [(100, True), (1, False)]
    ]
    whole, *splits = (torch.stack(one.gradients) for one in runs)
    assert all(torch.allclose(split, whole, atol=1e-4 * float(whole.abs().max())) for split in splits)


@methods("resume")
@pytest.mark.parametrize("stop", STOPS.values(), ids=list(STOPS))
def test_resume_is_exact(tmp_path, usual, with_dropout, name, lora, stop):
    whole = usual(with_dropout(name), name, lora)
    resumed = run(
        with_dropout(name), shutil.copytree(whole.stopped_after(stop), tmp_path / "run"), name, lora
    )
    assert sorted(set(resumed.steps)) == list(range(stop, STEPS))
    assert tiny.same_weights(whole.out, resumed.out)
    first, second = (
        [(step.loss, step.extra) for step in RunFolder(one.out).evidence().log] for one in (whole, resumed)
    )
    assert first == second


@methods("export")
def test_the_export_reloads_in_plain_transformers(usual, base, name, lora):
    out = usual(base, name, lora).out
    _, loading = AutoModelForCausalLM.from_pretrained(out / "model", output_loading_info=True)
    assert not any(loading.values())
    assert RunFolder(out).result().export.reload_difference < 1e-4

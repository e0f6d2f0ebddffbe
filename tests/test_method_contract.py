"""What every registered method must do. A method names the clauses that cannot apply in `exempt`."""

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

import keeptune
from keeptune.methods import find_method, method_names
from keeptune.runs.folder import RunFolder
from keeptune.train import loop

CLAUSES = {"zero strength", "some strength", "accumulation", "resume", "export"}
# 14 rows in fours leave a short last batch; their answers have very different lengths.
ROWS = [{"prompt": f"q{row}", "completion": "x;" * [1, 2, 20, 45][row % 4]} for row in range(14)]


def methods(clause):
    names = [name for name in method_names() if clause not in find_method(name).exempt]
    return pytest.mark.parametrize(("name", "lora"), [(name, lora) for name in names for lora in (0, 4)])


def run(model, out, name, lora, settings=None, config=None, **options):
    config = {"methods": {name: settings or {}}} | (config or {})
    options = {"steps": 5, "batch_size": 4, "max_length": 128, "lr": 1e-3, "probe_tokens": 0} | options
    keeptune.tune(model, ROWS, out, method=name, lora=lora, config=config, **options)
    return out


def test_exemptions_name_real_clauses():
    assert all(find_method(name).exempt <= CLAUSES for name in method_names())


@methods("zero strength")
def test_zero_strength_equals_plain_training(tmp_path, dropout, name, lora):
    zero = find_method(name).zero_strength
    assert zero, "declare zero_strength, or the exemption"
    assert tiny.same_weights(
        run(dropout, tmp_path / "a", name, lora, zero), run(dropout, tmp_path / "b", "plain", lora)
    )


@methods("some strength")
def test_some_strength_differs_from_plain_training(tmp_path, base, name, lora):
    assert not tiny.same_weights(
        run(base, tmp_path / "a", name, lora), run(base, tmp_path / "b", "plain", lora), 1e-4
    )


@methods("accumulation")
def test_accumulation_and_recomputing_change_no_gradient(tmp_path, monkeypatch, base, name, lora):
    seen = []
    compute = loop._compute_gradients

    def record(accelerator, model, *rest):
        losses = compute(accelerator, model, *rest)
        seen[-1].append(
            torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.requires_grad])
        )
        return losses

    monkeypatch.setattr(loop, "_compute_gradients", record)
    for index, tokens in enumerate([4096, 100, 1]):
        seen.append([])
        config = {"micro_batch_tokens": tokens, "gradient_checkpointing": tokens == 100}
        run(base, tmp_path / str(index), name, lora, config=config)
    whole, *splits = map(torch.stack, seen)
    assert all(torch.allclose(split, whole, atol=1e-4 * float(whole.abs().max())) for split in splits)


@methods("resume")
@pytest.mark.parametrize("stop", [2, 4, 5], ids=["within an epoch", "between epochs", "after the last step"])
def test_resume_is_exact(tmp_path, monkeypatch, dropout, name, lora, stop):
    whole = run(dropout, tmp_path / "whole", name, lora)
    save = loop.save_checkpoint

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "save_checkpoint", save_and_stop)
        run(dropout, tmp_path / "broken", name, lora, checkpoint_every=stop)
    steps = []
    compute = loop._compute_gradients
    monkeypatch.setattr(loop, "_compute_gradients", lambda *given: steps.append(given[4]) or compute(*given))
    broken = run(dropout, tmp_path / "broken", name, lora)
    assert sorted(set(steps)) == list(range(stop, 5))
    assert tiny.same_weights(whole, broken)
    first, second = (
        [(step.loss, step.extra) for step in RunFolder(out).evidence().log] for out in (whole, broken)
    )
    assert first == second


@methods("export")
def test_the_export_reloads_in_plain_transformers(tmp_path, base, name, lora):
    run(base, tmp_path, name, lora)
    _, loading = AutoModelForCausalLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(loading.values())
    assert RunFolder(tmp_path).result().export.reload_difference < 1e-4

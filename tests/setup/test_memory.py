"""The estimate against the bytes that real tensors hold, and what `tune` does with it."""

from dataclasses import replace

import pytest
import tiny
import torch

import keeptune
from keeptune.inputs.batch import collate
from keeptune.inputs.encode import document
from keeptune.models.adapters import trainable
from keeptune.models.objectives import CausalLM
from keeptune.models.placement import Placement, choose_placement, unsharded_placement
from keeptune.runs.folder import RunFolder
from keeptune.setup.memory import Footprint
from keeptune.train.loop import Optimisation


def size(tensors):
    return sum({one.untyped_storage().data_ptr(): one.untyped_storage().nbytes() for one in tensors}.values())


@pytest.mark.parametrize("lora", [0, 8])
def test_the_estimate_is_near_what_a_step_holds(lora):
    base = tiny.model(hidden_size=64, intermediate_size=192, num_hidden_layers=4).requires_grad_(False)
    model, kept = trainable(base, lora, 0), []
    batch = collate([document(list(range(64)))] * 4)
    with torch.autograd.graph.saved_tensors_hooks(lambda one: kept.append(one) or one, lambda one: one):
        loss = CausalLM(choose_placement("cpu"), 256).predict(model, batch).losses.sum()
    loss.backward()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = Optimisation(1e-3).optimizer(trained)
    optimizer.step()
    weights = [*base.parameters(), *model.parameters(), *(weight.grad for weight in trained)]
    weights += [moment for state in optimizer.state.values() for moment in state.values()]
    need = Footprint(base.num_parameters(), base.config, "fp32", lora, teachers=1)
    assert need.weights == pytest.approx(size(weights), rel=0.05)
    assert replace(need, copies=2).weights - need.weights == pytest.approx(2 * size(trained), rel=0.15)
    assert size(weights + kept) <= need.total(256) <= 1.5 * size(weights + kept)


def test_the_estimate_holds_the_copies_that_merging_needs():
    base = tiny.model(hidden_size=64, intermediate_size=192, num_hidden_layers=4)
    adapted = [weight for name, weight in base.named_parameters() if name.endswith("_proj.weight")]
    need = Footprint(base.num_parameters(), base.config, "bf16", 8)
    assert replace(need, merges=True).weights - need.weights == pytest.approx(size(adapted), rel=0.02)


def test_a_job_with_no_fsdp_says_so_when_the_launcher_asks_for_it(monkeypatch, capsys):
    unsharded_placement("cpu", None)
    assert not capsys.readouterr().err
    monkeypatch.setattr("keeptune.models.placement.launcher_wants_fsdp", lambda: True)
    assert not unsharded_placement("cpu", None).fsdp
    assert "Only tune, sweep and study use FSDP" in capsys.readouterr().err


def test_micro_batches_shrink_first_and_activations_are_recomputed_last():
    need = Footprint(10**6, tiny.model(num_hidden_layers=16).config, "fp32")

    def chosen(tokens, may=True):
        fitted, most = need.fitted(int(1.21 * need.total(tokens)), 256, 2048, may)
        return fitted.checkpointing, most

    assert [chosen(2048), chosen(1000), chosen(256)] == [(False, 2048), (False, 512), (False, 256)]
    assert [chosen(200)[0], chosen(200, may=False)[0]] == [True, False]
    assert replace(need, fsdp=True, processes=8).weights < need.weights / 4


@pytest.mark.usefixtures("no_charts")
def test_a_run_that_is_short_of_memory_adapts_and_gives_the_same_model(
    tmp_path, monkeypatch, capsys, base, new_file
):
    options = tiny.QUICK | {"lora": 0, "probe_tokens": 0, "method": "plain", "max_length": 64}
    keeptune.tune(base, new_file, tmp_path / "roomy", **options)
    network = tiny.model()
    need = Footprint(network.num_parameters(), network.config, "fp32")
    monkeypatch.setattr(Placement, "free_bytes", lambda _: int(1.2 * need.total(63)))
    keeptune.tune(base, new_file, tmp_path / "tight", **options)
    settings = RunFolder(tmp_path / "tight").manifest().settings
    assert (settings["micro_batch_tokens"], settings["gradient_checkpointing"]) == (64, True)
    assert "with activations recomputed" in capsys.readouterr().err
    assert tiny.same_weights(tmp_path / "roomy", tmp_path / "tight", tolerance=1e-4)

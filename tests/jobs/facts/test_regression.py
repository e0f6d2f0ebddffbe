"""The regression of an update, against least squares on inputs that plain transformers gives."""

import copy

import families
import pytest
import tiny
import torch

from keeptune.inputs.batch import collate
from keeptune.inputs.encode import document
from keeptune.jobs.facts.teach.regression import regress
from keeptune.methods.updates import line_start
from keeptune.models.adapters import trainable
from keeptune.models.objectives import CausalLM
from keeptune.models.placement import Placement

CPU = Placement(torch.device("cpu"), "fp32")
LAYERS = {
    "llama": ["model.layers.0.self_attn.q_proj", "model.layers.1.mlp.down_proj"],
    "gpt2": ["transformer.h.0.attn.c_attn", "transformer.h.1.mlp.c_proj"],
    "qwen3_moe": ["model.layers.1.self_attn.o_proj"],
}


def inputs_of(model, name, rows):
    seen = []
    with model.get_submodule(name).register_forward_pre_hook(lambda _, given: seen.append(given[0][0])):
        for ids in rows:
            model(torch.tensor([ids]))
    return torch.cat(seen).double()


def update_of(model, base, name):
    """[inputs, outputs]."""
    layer = model.get_submodule(name)
    if hasattr(layer, "lora_A"):
        update = layer.get_delta_weight("default")
    else:
        update = layer.weight - base.get_submodule(name).weight
    return (update if base.config.model_type == "gpt2" else update.T).double()


@pytest.mark.parametrize("free", [1, 10**9])
@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("family", LAYERS)
@torch.no_grad()
def test_it_keeps_the_update_on_new_inputs_and_shrinks_it_on_old_ones(family, rank, free, monkeypatch):
    monkeypatch.setattr(Placement, "free_bytes", lambda _: free)
    monkeypatch.setattr("keeptune.jobs.facts.teach.regression._RIDGE", 1e-4)
    base = (tiny if family == "gpt2" else families).model(family).eval()
    draws = torch.Generator().manual_seed(0)
    model = trainable(base, rank, seed=0).eval()
    start = line_start(model, base)
    for weight in filter(lambda one: one.requires_grad, model.parameters()):
        weight += 0.02 * torch.randn(weight.shape, generator=draws)
    new, old = (
        [
            [first + row, *torch.randint(first, first + 99, (20 + row,), generator=draws).tolist()]
            for row in range(8)
        ]
        for first in (10, 150)
    )
    before = copy.deepcopy(model)
    regress(model, CausalLM(CPU, 64), start, *(collate([*map(document, rows)]) for rows in (new, old)), 0.25)

    after, before = (one.get_base_model() if rank else one for one in (model, before))
    for name in LAYERS[family]:
        taught, other = (inputs_of(before, name, rows) for rows in (new, old))
        wanted = torch.cat([taught, 0 * other]) @ update_of(before, base, name)
        best = torch.linalg.lstsq(
            torch.cat([taught, 0.5 * other]), wanted, driver="gelsd", rcond=1e-5
        ).solution
        both = torch.cat([taught, other])
        assert (both @ (update_of(after, base, name) - best)).norm() < 0.03 * (both @ best).norm()
        assert (other @ best).norm() < 0.9 * (other @ update_of(before, base, name)).norm()


@torch.no_grad()
def test_the_result_does_not_depend_on_how_huge_a_few_inputs_are():
    """Pretrained models have such inputs, and their sums round badly."""

    def regressed(size):
        base, name = families.model("llama").eval(), "model.layers.1.mlp.down_proj"
        model, draws = trainable(base, 0, seed=0).eval(), torch.Generator().manual_seed(0)
        start, layer = line_start(model, base), model.get_submodule(name)
        huge = torch.zeros(layer.in_features)
        huge[:6] = size * torch.rand(6, generator=draws)
        layer.register_forward_pre_hook(lambda _, given: given[0] + huge)
        layer.weight[:, 6:] += 0.02 * torch.randn(layer.weight[:, 6:].shape, generator=draws)
        rows = (torch.randint(10, 200, (8, length), generator=draws).tolist() for length in (24, 20))
        regress(model, CausalLM(CPU, 64), start, *(collate([*map(document, one)]) for one in rows), 0.25)
        return update_of(model, base, name)

    large, huge = regressed(100), regressed(1000)
    assert (huge - large).norm() < 0.02 * large.norm()

import copy

import pytest
import tiny
import torch
from transformers import AutoModelForSequenceClassification

from keeptune import InputError
from keeptune.methods import check_stack
from keeptune.methods.osf import OSF, OSFSettings
from keeptune.methods.weight_averaging import (
    LiNeS,
    LiNeSSettings,
    WeightAveraging,
    WeightAveragingSettings,
    depth_factors,
)
from keeptune.models.adapters import merge
from keeptune.train.loop import Optimisation, train


def update_of(model, start):
    merged = merge(copy.deepcopy(model), "under test")
    return {name: (merged.get_parameter(name) - weight).detach() for name, weight in start.named_parameters()}


def test_averaging_moves_part_of_the_way(classifier):
    model, stage = classifier([[1.0], [-2.0]])
    method = WeightAveraging(WeightAveragingSettings(alpha=0.25))
    method.prepare(model, stage)
    model.weight.data += torch.tensor([[4.0], [-8.0]])
    method.end_stage(model)
    assert model.weight.flatten().tolist() == [2, -4]


@pytest.mark.parametrize("lora", [0, 4])
@pytest.mark.parametrize(
    ("method", "shallow", "deep"),
    [(WeightAveraging(), 0.5, 0.5), (LiNeS(LiNeSSettings(alpha=0.2, beta=0.7)), 0.2, 0.9)],
    ids=["averaging", "lines"],
)
def test_the_merged_update_is_scaled(language_model, displace, lora, method, shallow, deep):
    model, stage = language_model(lora)
    before = update_of(displace(method.prepare(model, stage)), stage.reference)
    method.end_stage(model)
    for name, change in update_of(model, stage.reference).items():
        factor = shallow if "layers.0." in name or "embed" in name else deep
        assert torch.allclose(change, factor * before[name], atol=1e-6)


def test_factors_rise_evenly_with_depth_whatever_the_order_of_the_names():
    expected = {f"net.h.{block}.mlp.experts.7.weight": 0.2 + 0.05 * block for block in range(11)}
    expected |= {"net.wte.weight": 0.2, "net.embed_in.weight": 0.2}
    expected |= {"embed_out.weight": 0.7, "net.ln_f.bias": 0.7, "classifier.0.weight": 0.7}
    assert depth_factors(sorted(expected), 0.2, 0.5) == pytest.approx(expected)
    with pytest.raises(InputError, match="Use weight-averaging"):
        depth_factors(["weight", "bias"], 0.2, 0.5)


def test_after_adam_the_osf_update_still_avoids_the_largest_singular_directions(language_model):
    model, stage = language_model()
    start = copy.deepcopy(stage.reference)
    method = OSF(OSFSettings(frozen=0.25))
    model = method.prepare(model, stage)
    train(model, stage, [method], Optimisation(1e-2))
    for name, change in update_of(model, start).items():
        assert torch.equal(start.get_parameter(name), stage.reference.get_parameter(name))
        if "_proj" not in name:
            assert not change.any()
            continue
        left, _, right = torch.linalg.svd(start.get_parameter(name).double())
        change = change.double()
        assert change.norm() > 0.01
        assert (left[:, :8].T @ change).norm() < 1e-3 * change.norm()
        assert (change @ right[:8].T).norm() < 1e-3 * change.norm()
        assert (left[:, 8] @ change).norm() > 1e-2 * change.norm()


def test_osf_trains_a_classifiers_head_whole(language_model):
    model = AutoModelForSequenceClassification.from_config(tiny.model().config)
    wrapped = OSF().prepare(model, language_model()[1])
    trained = [name for name, weight in wrapped.named_parameters() if weight.requires_grad]
    assert [name for name in trained if "_proj.osf" not in name] == ["base_model.model.score.weight"]


def test_osf_refuses_a_share_that_freezes_nothing():
    with pytest.raises(InputError, match="Raise its setting frozen"):
        OSF(OSFSettings(frozen=0.01)).prepare(tiny.model(), None)


@pytest.mark.parametrize("pair", [("anchor", "osf"), ("lines", "weight-averaging"), ("replay", "mix-review")])
def test_a_conflict_holds_in_either_order(pair):
    for names in pair, pair[::-1]:
        with pytest.raises(InputError, match="cannot stack"):
            check_stack(names)

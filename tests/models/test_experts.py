"""The router's loss against transformers' own, and the damping of experts."""

from dataclasses import replace

import families
import pytest
import torch
from stopping import stop_at_checkpoint

import keeptune
from keeptune.inputs.batch import collate
from keeptune.inputs.encode import document
from keeptune.methods.anchor.damping import damp, damped_step, fit_damping
from keeptune.models.adapters import trainable
from keeptune.models.objectives import CausalLM
from keeptune.models.placement import choose_placement
from keeptune.runs.folder import RunFolder
from keeptune.train.gradients import Gradients
from keeptune.train.method import Method, Stage

CPU = choose_placement("cpu")
ROWS = [[*range(20, 26), *range(40 + 9 * row, 42 + 11 * row)] for row in range(3)]
BATCH = collate([document(ids) for ids in ROWS])


class Replays(Method):
    """Its row weighs next to nothing, so it shows only if it gets the router's loss."""

    name = "replays"

    def extra_rows(self, step):
        row = collate([document(list(range(90, 99)))])
        return row.with_weights(1e-12 * row.weights)


def gradients(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


@pytest.mark.parametrize(
    "name", ["qwen3_moe", "gpt_oss", pytest.param("qwen3_5_moe", marks=pytest.mark.slow)]
)
def test_the_routers_loss_is_transformers_own_for_each_row_however_the_batch_is_read(name):
    model = families.model(name).train()
    model.config.get_text_config().router_aux_loss_coef = 0.9 if name == "gpt_oss" else 0.01
    targets, task = sum(len(ids) - 1 for ids in ROWS), 0.0
    for ids in (torch.tensor([ids]) for ids in ROWS):
        balance = model(ids, output_router_logits=True).aux_loss
        loss = model(ids, labels=ids).loss * (ids.shape[1] - 1) / targets
        (loss + (0.02 if name == "gpt_oss" else 0.01) * balance / len(ROWS)).backward()
        task += loss.item()
    expected, fast = gradients(model), CausalLM(CPU, 256).fitted(model)
    model.activation_checkpointing_enable({"use_reentrant": False})
    for objective in fast, replace(fast, reach=0), replace(fast, micro_batch_tokens=1), CausalLM(CPU, 256):
        for methods in [], [Replays()]:
            loss, _ = Gradients(model, Stage(1, 0, objective, lambda _: BATCH), methods).compute(0, BATCH)
            assert loss == pytest.approx(task)
            assert torch.allclose(gradients(model), expected, atol=1e-6)


def second_layer_inputs(experts, hidden, index):
    """From the two families' own definitions."""
    if type(experts).__name__ == "GptOssExperts":
        wide = hidden @ experts.gate_up_proj[index] + experts.gate_up_proj_bias[index]
        return (wide[:, 1::2] + 1) * wide[:, ::2] * torch.sigmoid(1.702 * wide[:, ::2])
    gate, up = (hidden @ experts.gate_up_proj[index].T).chunk(2, 1)
    return torch.nn.functional.silu(gate) * up


@pytest.mark.parametrize("rank", [0, 4])
@pytest.mark.parametrize("name", ["mixtral", "gpt_oss"])
def test_damping_levels_the_strongest_inputs_of_each_expert(name, rank, monkeypatch):
    monkeypatch.setattr("keeptune.methods.anchor.damping._SPARE_DIRECTIONS", 48)  # so that it is exact
    base, given = families.model(name).requires_grad_(False), []
    rows = [list(range(5 + row, 30 + 9 * row)) for row in range(3)]
    experts = base.model.layers[1].mlp.experts
    with experts.register_forward_pre_hook(lambda _, arguments: given.append(arguments[:2])):
        for ids in rows:
            base(torch.tensor([ids]))
    hidden, chosen = map(torch.cat, zip(*given, strict=True))
    inputs = {
        "gate_up_proj": hidden,
        "down_proj": second_layer_inputs(experts, hidden[(chosen == 2).any(1)], 2),
    }

    model = trainable(base, rank, 0)
    damping = fit_damping(model, CausalLM(CPU, 4096), collate([document(ids) for ids in rows]), 4, seed=0)
    starts = {weight: weight.detach().clone() for weight in model.parameters() if weight.requires_grad}
    with damped_step(model, damping):
        for weight in starts:
            weight.grad = torch.randn_like(weight)
            weight.data += weight.grad

    def of_the_expert(part):
        """The gradient [outputs, inputs]."""
        layer = model.get_decoder().layers[1].mlp.experts
        if rank:
            wrapper = layer if layer.parameter_name == part else layer.base_layer
            return wrapper.lora_A["default"].weight.grad.chunk(4)[2].clone()
        gradient = getattr(layer, part).grad[2].clone()
        return gradient.T if name == "gpt_oss" else gradient

    before = {part: of_the_expert(part) for part in inputs}
    damp(model, damping)
    for part, found in inputs.items():
        _, spread, directions = torch.linalg.svd(found, full_matrices=False)
        left = (of_the_expert(part) @ directions.T).norm(dim=0) / (before[part] @ directions.T).norm(dim=0)
        assert spread[3] < 0.9 * spread[0]
        assert torch.allclose(left, (spread[3] / spread).clamp(max=1), atol=1e-3)
    assert all(torch.allclose(weight - start, weight.grad, atol=1e-5) for weight, start in starts.items())
    assert rank or any(path.endswith(("mlp.gate", "mlp.router")) for path in damping)


@pytest.mark.slow
@pytest.mark.usefixtures("no_charts")
def test_a_checkpoint_whose_adapter_left_out_the_experts_is_resumed_without_them(tmp_path, monkeypatch):
    base = families.save("gpt_oss", tmp_path / "base")
    options = {"method": "plain", "lora": 4, "steps": 2, "lr": 1e-3, "probe_tokens": 0, "checkpoint_every": 1}

    def run():
        keeptune.tune(base, families.ROWS, tmp_path / "run", **options)

    with monkeypatch.context() as earlier:
        earlier.setattr("keeptune.models.adapters.expert_weights", lambda _: {})
        stop_at_checkpoint(earlier, run)
    run()
    assert len(RunFolder(tmp_path / "run").run_data().log) == 2
    old, new = families.tensors(base), families.tensors(tmp_path / "run" / "model")
    moved = {name for name in old if not torch.equal(old[name].float(), new[name].float())}
    assert moved and all("self_attn" in name for name in moved)

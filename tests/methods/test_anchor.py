import math
from dataclasses import dataclass, replace

import pytest
import tiny
import torch
from methods.anchoring import added_loss, kl_by_position
from tiny import END, QUICK, START
from transformers import AutoModelForCausalLM, AutoTokenizer

import keeptune
from keeptune import InputError
from keeptune.inputs.batch import Batch, collate
from keeptune.inputs.encode import Encoder, Tokens, document
from keeptune.methods.anchor import Anchor, AnchorSettings
from keeptune.methods.anchor.damping import damp, damp_adapters, damped_step, fit_damping, relaxed
from keeptune.methods.anchor.replay import SelfReplay
from keeptune.methods.anchor.trimming import least_learned_batches, trim
from keeptune.methods.updates import starting_weights
from keeptune.models.adapters import trainable
from keeptune.models.generate import generate
from keeptune.models.objectives import CausalLM, Prediction, forward_kl
from keeptune.models.placement import choose_placement
from keeptune.runs.folder import RunFolder
from keeptune.train.method import Stage, TextContext

pytestmark = pytest.mark.usefixtures("no_charts")
CPU = choose_placement("cpu")


def stage(folder, steps=20, max_length=128, system=None):
    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    language = TextContext(Encoder(AutoTokenizer.from_pretrained(folder), system), max_length, 256, 64, {})
    documents = collate([document([5, 6, 7])])
    return Stage(steps, 0, CausalLM(CPU, 100).fitted(model), lambda _: documents, model, language)


def crops(replay, steps, draw=0):
    batches = [replay.batch(step, draw) for step in steps]
    return [
        ids[mask == 1].tolist() for batch in batches for ids, mask in zip(*batch.inputs.values(), strict=True)
    ]


def mean_kl(reference, model, rows):
    return torch.cat([kl_by_position(reference, model, ids) for ids in rows]).mean().item()


def test_the_divergence_is_forward_kl():
    teacher, student = torch.tensor([[0.5, 0.5, 0.0]]).log(), torch.tensor([[0.8, 0.1, 0.1]]).log() + 3
    assert forward_kl(teacher, student).item() == pytest.approx(0.5 * math.log(0.5 / 0.8) + 0.5 * math.log(5))


def test_the_loss_is_the_mean_kl_by_plain_transformers(base, forgetful):
    given, anchor = stage(base), Anchor(AnchorSettings(strength=3))
    model = anchor.prepare(AutoModelForCausalLM.from_pretrained(forgetful / "model"), given)
    total = added_loss(anchor, given, model, 2)
    assert total == pytest.approx(3 * mean_kl(given.reference, model, crops(anchor._replay, [2])), rel=1e-4)


def test_replaying_every_third_step_samples_a_third_and_weighs_it_three_times(base, forgetful):
    model = AutoModelForCausalLM.from_pretrained(forgetful / "model")
    seldom, usual = Anchor(AnchorSettings(every=3)), Anchor()
    seldom.prepare(model, stage(base, steps=6))
    usual.prepare(model, stage(base, steps=2))

    def losses(anchor, steps):
        return [added_loss(anchor, stage(base), model, step) for step in range(steps)]

    first, second = losses(usual, 2)
    assert first > 0
    assert losses(seldom, 6) == pytest.approx([0, 0, 3 * first, 0, 0, 3 * second])


@pytest.mark.parametrize(
    ("shared", "trained", "expected"), [(40, False, 200), (148, False, 100), (148, True, 200)]
)
def test_a_long_start_that_all_prompts_share_adds_no_replay(base, shared, trained, expected):
    """Four rows of 200 tokens. Beyond its first 48, the start is not counted, unless it is learned."""
    rows = [Tokens([5] * shared + [own] * (200 - shared), [trained] * 199 + [True]) for own in range(6, 10)]
    given, anchor = stage(base), Anchor(AnchorSettings(min_tokens=8))
    language = replace(given.language, tokens_per_step=800)
    anchor.prepare(given.reference, replace(given, batches=lambda _: collate(rows), language=language))
    assert anchor._tokens == expected


def test_steps_after_the_last_replay_sample_nothing_more(base):
    anchor = Anchor(AnchorSettings(every=3))
    anchor.prepare(AutoModelForCausalLM.from_pretrained(base), stage(base, steps=7))
    assert anchor._turn(6) == anchor._turn(5) == 1


def test_trimming_is_told_the_mean_kl_on_new_crops(monkeypatch, base, forgetful):
    given, anchor = stage(base, steps=2), Anchor(AnchorSettings(strength=0.5))
    model = anchor.prepare(AutoModelForCausalLM.from_pretrained(forgetful / "model"), given)
    drifts = []
    monkeypatch.setattr("keeptune.methods.anchor.trim", lambda *arguments: drifts.append(arguments[-1]) or 1)
    anchor.end_stage(model)
    means = [mean_kl(given.reference, model, crops(anchor._replay, [1], draw)) for draw in (1, 2)]
    assert drifts == [pytest.approx(0.5 * sum(means) / 2, rel=1e-4)]


def test_the_default_settings_are_written_as_stored_studies_know_them():
    assert list(AnchorSettings().model_dump()) == [
        "strength",
        "share",
        "min_tokens",
        "directions",
        "trim",
        "data",
    ]
    assert AnchorSettings(every=2).model_dump()["every"] == 2


def test_the_starting_model_is_not_penalised_for_its_dropout(dropout):
    given, anchor = stage(dropout), Anchor()
    model = anchor.prepare(trainable(given.reference, 0, seed=0), given).train()
    assert added_loss(anchor, given, model, 0) == pytest.approx(0, abs=1e-5)
    assert all(module.training for module in model.modules())


def test_replay_covers_the_starts_and_lengths_of_real_input(base):
    found = crops(SelfReplay(stage(base, max_length=200), 256), range(20))
    assert min(map(len, found)) <= 4
    assert max(map(len, found)) >= 199
    with_start = sum(ids[0] == 1 for ids in found) / len(found)
    assert 0 < with_start < 0.3  # this tokenizer adds none
    assert len({ids[0] for ids in found}) > 20


def test_a_short_run_writes_short_samples_and_joins_them_for_long_crops(base):
    replay = SelfReplay(stage(base, steps=8, max_length=250), 256)
    assert max(len(sample.ids) for sample in replay.samples(0)) <= 52  # 8 · 256 / 1.25, over 32 samples
    assert max(map(len, crops(replay, range(8)))) == 250


def test_a_chat_model_replays_conversations_in_its_template_and_plain_text(chat):
    given = stage(chat, system="Be brief.")
    found = crops(SelfReplay(given, 256), range(20))
    texts = [given.language.encoder.decode(ids) for ids in found]
    opening = f"<bos>{START}system\nBe brief.{END}\n{START}user\n"
    assert sum(text.startswith(opening) and f"{END}\n{START}assistant\n" in text for text in texts) > 5
    assert any(len(ids) > 60 and START not in text for ids, text in zip(found, texts, strict=True))
    assert sum(ids[0] == 1 for ids in found) > 0.7 * len(found)  # this tokenizer adds a start token


def test_long_runs_get_fresh_samples_and_any_step_can_come_first(base):
    replay, resumed = (SelfReplay(stage(base, steps=130), 8) for _ in range(2))
    early = crops(replay, [0])
    assert replay.samples(0) != replay.samples(1)
    assert crops(replay, [129]) == crops(resumed, [129]) != early


def test_sampling_ignores_the_models_own_cut_offs(base):
    model = AutoModelForCausalLM.from_pretrained(base)
    model.generation_config.update(top_k=1, top_p=0.01, do_sample=True)
    assert len({ids[0] for ids in generate(model, CausalLM(CPU, 100), [[1]] * 40, 1, seed=0)}) > 1
    assert model.generation_config.top_k == 1


def test_old_text_protects_and_nothing_is_sampled(tmp_path, monkeypatch, base, new_file, old_file, forgetful):
    monkeypatch.setattr("keeptune.methods.anchor.replay.generate", lambda *_: pytest.fail("it sampled"))
    old = tiny.write_rows(tmp_path / "old.jsonl", tiny.sentences(200, seed=7))
    options = {
        "steps": 40,
        "batch_size": 4,
        "lr": 5e-3,
        "eval_keep": old_file,
        "probe_tokens": 600,
        "text": False,
    }
    protected = keeptune.tune(base, new_file, tmp_path / "run", anchor_data=old, **options)
    assert protected.probes["old"].change < 0.2 * RunFolder(forgetful).result().probes["old"].change


def test_rows_of_a_keep_file_are_never_replayed(tmp_path, base, new_file, old_file):
    options = QUICK | {"steps": 2, "probe_tokens": 50, "text": False, "eval_keep": old_file}
    with pytest.raises(InputError, match="never trained on"):
        keeptune.tune(base, new_file, tmp_path / "a", anchor_data=old_file, **options)
    own = tiny.sentences(5, seed=9)
    for name, rows in ("b", own), ("c", own + tiny.sentences(30, seed=1)):
        path = tiny.write_rows(tmp_path / f"{name}.jsonl", rows)
        keeptune.tune(base, new_file, tmp_path / name, anchor_data=path, **options)
    assert tiny.same_weights(tmp_path / "b", tmp_path / "c")


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_damping_levels_the_strongest_input_directions(family):
    model = tiny.model(family)
    name = "model.layers.1.self_attn.q_proj" if family == "llama" else "transformer.h.1.attn.c_attn"
    layer, inputs = model.get_submodule(name), []
    rows = tiny.tokenizer()([text[: 20 + 3 * row] for row, text in enumerate(tiny.sentences(20))])[
        "input_ids"
    ]
    with layer.register_forward_pre_hook(lambda _, given: inputs.append(given[0][0].detach())):
        for ids in rows:
            model(torch.tensor([ids]))
    _, spread, directions = torch.linalg.svd(torch.cat(inputs), full_matrices=False)

    # Padded, not packed: the padding must not count.
    damping = fit_damping(model, CausalLM(CPU, 4096), collate([document(ids) for ids in rows]), 4, seed=0)
    layer.weight.grad = torch.randn_like(layer.weight)
    gradient = layer.weight.grad if family == "llama" else layer.weight.grad.T
    before = (gradient @ directions.T).norm(dim=0)
    damp(model, damping)
    expected = (spread[3] / spread).clamp(max=1)
    assert expected[0] < 0.8
    assert torch.allclose((gradient @ directions.T).norm(dim=0) / before, expected, atol=0.02)
    assert "lm_head" in damping

    for power in 0, 0.5:
        before = (gradient @ directions.T).norm(dim=0)
        damp(model, relaxed(damping, power))
        assert torch.allclose((gradient @ directions.T).norm(dim=0) / before, expected**power, atol=0.02)


@pytest.mark.parametrize("trained", [False, True])
def test_a_new_adapter_starts_damped_and_no_output_changes(trained):
    model, name = trainable(tiny.model("llama"), 16, 0), "base_model.model.model.layers.1.self_attn.q_proj"
    rows = [document(ids) for ids in tiny.tokenizer()(tiny.sentences(20))["input_ids"]]
    down, up = (model.get_parameter(f"{name}.lora_{factor}.default.weight").data for factor in "AB")
    up += 0.1 * trained
    ids, before = torch.tensor([rows[0].ids]), down.clone()
    logits, damping = model(ids).logits, fit_damping(model, CausalLM(CPU, 4096), collate(rows), 4, seed=0)
    strongest = damping[f"{name}.lora_A.default"][:, 0]
    assert damp_adapters(model, damping)
    left = 1 if trained else 1 - strongest.square().sum()
    assert trained or left < 0.8
    assert torch.allclose(down @ strongest, left * before @ strongest, atol=1e-5)
    assert torch.equal(model(ids).logits, logits)


@pytest.mark.parametrize(("given", "strength", "used"), [(0.9, 1, 0.5), (0.8, 1, 0.8), (0.9, 0, 0.9)])
def test_adams_usual_momentum_is_lowered_and_a_chosen_one_is_not(base, given, strength, used):
    method = Anchor(AnchorSettings(strength=strength, directions=0))
    model = method.prepare(AutoModelForCausalLM.from_pretrained(base), stage(base))
    weight = model.model.norm.weight
    optimizer = torch.optim.AdamW([weight], betas=(given, 0.99))
    weight.grad = torch.ones_like(weight)
    method.adjust_gradients(0, model, lambda: None)
    method.before_step(0, optimizer)
    optimizer.step()
    method.after_step(0, optimizer)
    assert torch.allclose(optimizer.state[weight]["exp_avg"], torch.tensor(1 - used))
    assert optimizer.param_groups[0]["betas"] == (given, 0.99)


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_step_is_damped_as_a_gradient_is(family):
    model, batch = tiny.model(family), collate([document(list(range(5, 45)))])
    damping = fit_damping(model, CausalLM(CPU, 4096).fitted(model), batch, 4, seed=0)
    starts = {weight: weight.detach().clone() for weight in model.parameters()}
    with damped_step(model, damping):
        for weight in starts:
            weight.grad = torch.randn_like(weight)
            weight.data += weight.grad
    layer = model.get_submodule(next(iter(damping)))
    undamped = layer.weight.grad.clone()
    damp(model, damping)
    assert not torch.allclose(undamped, layer.weight.grad, atol=0.01)
    for weight, start in starts.items():
        assert torch.allclose(weight - start, weight.grad, atol=1e-5)


@pytest.mark.parametrize(
    ("epoch", "expected"), [(99, [20, 21]), (21, [19, 20]), (20, [18, 19]), (10, [20, 21])]
)
def test_trimming_reads_new_rows_or_else_those_last_seen_for_the_first_time(base, epoch, expected):
    given = stage(base)
    language = replace(given.language, tokens_per_step=512)
    given = replace(given, batches=lambda step: step, language=language, steps_per_epoch=epoch)
    assert least_learned_batches(given) == expected


@dataclass
class _Parabola:
    """The loss is the squared distance of a model's one weight from the batch's target."""

    scale: float = 1.0

    def split(self, batch):
        return [batch]

    def predict(self, model, batch):
        return Prediction(self.scale * (model.weight[0] - batch.targets) ** 2, None)


# Trained to 10. At share s the learning is t² - (10s - t)², which is within 4% of its best from 10s = 0.8t.
# Less the drift, d·s², it is best at s = 10t / (100 + d). It is within 10% of its best from 10s = 0.684t.
# Scaled by k, it is within 0.02 nats of its best from 10s = t - √(0.02 / k).
@pytest.mark.parametrize(
    ("target", "drift", "scale", "expected"),
    [
        *[(10.0, 0, 1, 0.8), (5.0, 0, 1, 0.4), (1.0, 0, 1, 0.3), (1000.0, 0, 1, 0.96)],
        *[(10.0, 10, 1e-3, 0.8), (10.0, 40, 1e-3, 1 / 1.4), (10.0, 300, 1e-3, 0.684)],
        *[(5.0, 30, 1e-3, 0.5 / 1.3), (10.0, 300, 0.0032, 0.75), (10.0, 300, 1, 0.8)],
    ],
)
def test_trimming_keeps_the_least_of_the_update_that_still_learns(target, drift, scale, expected):
    reference, model = (torch.nn.Linear(1, 1, bias=False) for _ in range(2))
    reference.weight.data[:], model.weight.data[:] = 2.0, 12.0
    # The drift is per token, so the tokens' weight changes nothing.
    batch = Batch({}, torch.tensor([2 + target]), torch.full((1,), 3.0), torch.zeros(1))
    start = starting_weights(model, reference)
    share = trim(model, start, reference, _Parabola(scale), [batch], 0.04, scale * drift)
    assert share == pytest.approx(expected, abs=1e-3)
    assert (model.weight.item(), reference.weight.item()) == (pytest.approx(2 + 10 * expected, abs=1e-2), 2)


def test_trimming_does_not_end_on_a_share_whose_loss_is_not_finite():
    class Overflowing(_Parabola):
        def predict(self, model, batch):
            return Prediction(super().predict(model, batch).losses + (9.5 - model.weight[0]).sqrt() * 0, None)

    reference, model = (torch.nn.Linear(1, 1, bias=False) for _ in range(2))
    reference.weight.data[:], model.weight.data[:] = 0.0, 10.0
    batch = Batch({}, torch.tensor([10.0]), torch.ones(1), torch.zeros(1))
    assert trim(model, starting_weights(model, reference), reference, Overflowing(), [batch], 0.04) == 0.8

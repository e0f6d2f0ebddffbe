"""The anchor pays for the starting model once, and in few passes."""

import math
from dataclasses import replace

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

import keeptune
from keeptune.inputs.batch import collate
from keeptune.inputs.encode import Encoder
from keeptune.inputs.rows import Conversation
from keeptune.jobs.tune import training
from keeptune.methods.anchor import Anchor, teacher
from keeptune.methods.anchor.answers import BaseAnswers
from keeptune.methods.anchor.replay import SelfReplay
from keeptune.methods.k_adapter import KAdapter
from keeptune.models.adapters import trainable
from keeptune.models.modes import offload, onloaded
from keeptune.models.objectives import CausalLM
from keeptune.models.placement import choose_placement
from keeptune.runs.folder import RunFolder
from keeptune.train.gradients import Gradients
from keeptune.train.method import Stage, TextContext, prepare_stage

pytestmark = pytest.mark.usefixtures("no_charts")
PLAIN = CausalLM(choose_placement("cpu"), 2048)


def stage(model, steps=4, length=64):
    encoder = Encoder(tiny.tokenizer(tiny.TEMPLATE, adds_bos=True), "Be brief.")
    batch = collate([encoder.conversation(Conversation.of(text, "ok")) for text in tiny.sentences(3)])
    language = TextContext(encoder, length, max(256, length), 64, {})
    return Stage(steps, 0, PLAIN.fitted(model), lambda _: batch, model.requires_grad_(False), language)


def passes_of(model):
    passes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    return passes


def test_targets_kept_from_answering_are_those_of_a_pass_over_the_answers():
    given = stage(tiny.model(initializer_range=0.2))
    kept, read = (
        BaseAnswers(replace(given, objective=way), [], 1, 16).drawn(0) for way in (given.objective, PLAIN)
    )
    assert kept == read
    for one, other in zip(kept, read, strict=True):
        assert len(one.predicted) == sum(map(bool, one.weights()))
        assert torch.equal(one.predicted[:, 0, 0], other.predicted[:, 0, 0])
        torch.testing.assert_close(one.predicted[:, 1], other.predicted[:, 1], atol=1e-5, rtol=0)


def test_a_step_is_one_pass_with_the_gradients_of_two_and_no_teacher():
    given, anchor = stage(tiny.model(initializer_range=0.2)), Anchor()
    model = anchor.prepare(trainable(tiny.model(seed=1), 0, 0), given).train()
    together, apart = Gradients(model, given, [anchor]), Gradients(model, given, [anchor])
    apart._dropout = True
    together.compute(0, given.batches(0))
    own, teachers = passes_of(model), passes_of(given.reference)
    got, expected = (
        (way.compute(1, given.batches(1)), [weight.grad for weight in model.parameters()])
        for way in (together, apart)
    )
    assert (len(own), teachers) == (1 + 2, [])
    assert got[0][1]["anchor"] > 0.1
    torch.testing.assert_close(got, expected, atol=1e-5, rtol=1e-4)


def test_the_task_keeps_its_dropout_and_replay_has_none():
    given, anchor = stage(tiny.model(attention_dropout=0.5, initializer_range=0.2).eval()), Anchor()
    anchor.prepare(model := trainable(given.reference, 0, 0), given)
    gradients = Gradients(model.train(), given, [anchor])
    (task, held), (task_again, held_again) = (gradients.compute(0, given.batches(0)) for _ in range(2))
    assert task != task_again
    assert held == held_again


def test_dropout_that_changes_no_output_yet_is_noticed():
    """K-Adapter's blocks add nothing at first. A resumed run must take the same passes as an unbroken one."""
    given = stage(tiny.model())
    model, given = prepare_stage(
        trainable(given.reference, 0, 0), given, [KAdapter(), Anchor()], given.reference
    )
    gradients = Gradients(model.train(), given, given.methods)
    gradients.compute(0, given.batches(0))
    torch.nn.init.normal_(model.k_adapter.out.weight, std=0.3)
    first, second = (gradients.compute(1, given.batches(1))[1]["anchor"] for _ in range(2))
    assert first == second > 0


@pytest.mark.slow
@pytest.mark.parametrize(("length", "tokens", "prompts"), [(256, 192, 6), (4096, 2048, 64)])
def test_a_thousand_steps_take_the_starting_model_under_three_passes_each(
    monkeypatch, length, tokens, prompts
):
    """Without trees, as under FSDP, and with a GPU's batches."""
    monkeypatch.setattr("keeptune.models.generate._MOST_TOKENS_ON_CPU", 1 << 20)
    model = tiny.model(
        num_hidden_layers=1, hidden_size=8, intermediate_size=8, max_position_embeddings=length
    )
    given = replace(stage(model, 1000, length), objective=replace(PLAIN, selects=True, packs=False))
    replay, openings, passes = (
        SelfReplay(given, tokens, False),
        BaseAnswers(given, [], 1000, prompts),
        passes_of(model),
    )
    for step in replay._edges[:-1]:
        replay.batch(step)
    for first in openings._edges[:-1]:
        openings.drawn(math.ceil(first / prompts))
    reading_the_text = 1000 * tokens / PLAIN.micro_batch_tokens
    assert len(passes) + reading_the_text <= 3 * 1000


def test_a_second_job_finds_the_starting_models_work_in_the_cache(tmp_path, monkeypatch, chat):
    def run(name, answer):
        rows = [{"prompt": text, "completion": answer} for text in tiny.invoices(16)]
        keeptune.tune(chat, rows, tmp_path / name, steps=3, batch_size=4, lr=1e-3, probe_tokens=0)
        return tmp_path / name

    monkeypatch.setenv("KEEPTUNE_CACHE", str(tmp_path / "one cache"))
    cold = run("cold", "Q")
    monkeypatch.setenv("KEEPTUNE_CACHE", str(tmp_path / "another"))
    run("other job", "R")
    monkeypatch.setattr(teacher, "onloaded", lambda _: pytest.fail("the starting model ran"))
    monkeypatch.setattr("keeptune.methods.anchor.fit_damping", lambda *_: pytest.fail("damping was fitted"))
    assert tiny.same_weights(run("cached", "Q"), cold)


def test_a_job_with_another_shared_prefix_does_not_get_this_ones_damping(tmp_path, monkeypatch):
    def damping(prefix_tokens, cache):
        monkeypatch.setenv("KEEPTUNE_CACHE", str(tmp_path / cache))
        own, anchor = (
            replace(given, objective=replace(given.objective, prefix_tokens=prefix_tokens)),
            Anchor(),
        )
        return anchor._fitted_damping(anchor.prepare(trainable(given.reference, 0, 0), own))

    given = stage(tiny.model())
    given = replace(given, language=replace(given.language, base_digest="tiny"))
    other, after_it, alone = damping(0, "shared"), damping(200, "shared"), damping(200, "own")
    assert all(torch.equal(after_it[name], alone[name]) for name in alone)
    assert not all(torch.equal(other[name], alone[name]) for name in alone)


def test_another_base_shares_nothing(tmp_path, monkeypatch, base, forgetful, new_file):
    monkeypatch.setenv("KEEPTUNE_CACHE", str(tmp_path / "cache"))
    for name, model in ("first", base), ("second", forgetful / "model"):
        keeptune.tune(model, new_file, tmp_path / name, steps=1, lr=1e-3, probe_tokens=0)
        # Targets of any other model would give a loss before the first step.
        assert RunFolder(tmp_path / name).run_data().log[0].extra["anchor"] < 1e-5


def test_an_offloaded_model_is_exact_and_half_the_size_where_it_can_be():
    model, ids = tiny.model().bfloat16().float(), torch.tensor([[5, 6, 7]])
    model.model.norm.weight.data += 1e-6
    expected = model(ids).logits
    offload(model)
    with onloaded(model), onloaded(model):
        assert torch.equal(model(ids).logits, expected)
    wide = [name for name, weight in model.named_parameters() if weight.element_size() == 4]
    assert wide == ["model.norm.weight"]


def test_offloading_leaves_the_quantised_weights_that_the_trained_model_shares():
    base = tiny.model()
    base.packed = torch.nn.Parameter(torch.arange(8, dtype=torch.uint8), requires_grad=False)
    model = trainable(base, 0, 0)
    offload(base)
    assert model.packed is base.packed and model.packed.dtype == torch.uint8


def test_offloading_changes_no_weight_of_a_run(tmp_path, monkeypatch, base, new_file):
    narrow = tiny.save(tmp_path / "base", AutoModelForCausalLM.from_pretrained(base).bfloat16())
    offloaded = []
    for name, action in ("offloaded", lambda model: offloaded.append(model) or offload(model)), ("kept", id):
        monkeypatch.setenv("KEEPTUNE_CACHE", str(tmp_path / f"cache of {name}"))
        monkeypatch.setattr(training, "offload", action)
        keeptune.tune(narrow, new_file, tmp_path / name, steps=3, lr=1e-2, probe_tokens=0)
    assert offloaded[0].dtype == torch.bfloat16
    assert tiny.same_weights(tmp_path / "offloaded", tmp_path / "kept")

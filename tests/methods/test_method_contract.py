"""What every registered method must do. A method names the clauses that cannot apply in `exempt`.

The runs go through `train` on a stage built here. Clauses share the runs that they have in common.
"""

import shutil
from dataclasses import replace
from functools import cache
from itertools import product

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from keeptune import InputError, Method
from keeptune.inputs.batch import collate
from keeptune.inputs.encode import Encoder, Tokens
from keeptune.inputs.rows import Conversation
from keeptune.jobs.tune.training import score_reference
from keeptune.methods import find_method, method_names, takes_pairs
from keeptune.models.adapters import trainable
from keeptune.models.dpo import DPO
from keeptune.models.export import save_model
from keeptune.models.objectives import CausalLM
from keeptune.models.placement import choose_placement
from keeptune.train.loop import Optimisation, train
from keeptune.train.method import Stage, TextContext, prepare_stage

# A method that is exempt from "full", "lora" or "gpt-2" must refuse it.
CLAUSES = {"zero strength", "some strength", "accumulation", "resume", "export", "full", "lora", "gpt-2"}
EPOCH = [[0, 4, 5, 6], [1, 2, 7, 8], [3, 9]]  # each step's rows; the last batch is short
STEPS = 6
STOPS = {"between epochs": 3, "within an epoch": 5, "after the last step": STEPS}
SETTINGS = {
    "anchor": {"min_tokens": 48},
    "durable": {"min_tokens": 48, "ahead": 1.0},
    "ewc": {"tokens": 32},
    "link": {"links": 2},
    "skip-unforgettable": {"streak": 1, "finish": 0.0},  # so that it skips in the second epoch
}


class Run(Method):
    """First in the stack, it records the gradients, and copies the checkpoints that a killed run leaves."""

    name = "run"

    def __init__(self, folder):
        super().__init__()
        self.folder, self.checkpoint = folder, folder / "checkpoint"
        self.steps, self.gradients = [], []

    def choose_batch(self, step, batch):
        self.steps.append(step)
        if step in STOPS.values() and self.checkpoint.exists():
            shutil.copy(self.checkpoint, self.stopped_after(step))
        return batch

    def adjust_gradients(self, step, model, recompute):
        self.gradients.append(
            torch.cat([one.grad.flatten() for one in model.parameters() if one.requires_grad])
        )

    def stopped_after(self, step):
        return self.checkpoint if step == STEPS else self.folder / str(step)


@cache
def starting_point(folder):
    """Four rows have answers of very different lengths. The model gets the other six right already."""
    base, encoder = (
        AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False),
        Encoder(tiny.tokenizer()),
    )
    rows = [encoder.conversation(Conversation.of(f"q{size}", "x;" * size)) for size in (1, 2, 8, 20)]
    for end in "a green", "the old", "the farmer sees a green", "my", "some", "a dog finds the old":
        ids = encoder.bare(f"the cat likes {end}")
        answer = int(base(torch.tensor([ids])).logits[0, -1].argmax())
        rows.append(Tokens([*ids, answer], [False] * len(ids) + [True]))

    def batch_of(ids, step):
        return collate([rows[row] for row in ids], ids)

    return base, Stage(
        STEPS,
        0,
        CausalLM(choose_placement("cpu"), 4096).fitted(base),
        lambda step: batch_of(EPOCH[step % len(EPOCH)], step),
        language=TextContext(encoder, 48, 256, 48, {}, base_digest=str(folder)),
        batch_of=batch_of,
        steps_per_epoch=len(EPOCH),
    )


@cache
def on_pairs(folder):
    """The same rows as chosen answers. Each rejected one ends with two other tokens."""
    base, stage = starting_point(folder)

    def batches(step):
        chosen = stage.batches(step)
        rows = [
            one
            for row in chosen.examples()
            for one in (row, Tokens([*row.ids[:-1], 7, 8], [*row.trained, True]))
        ]
        return collate(rows, chosen.row_ids.repeat_interleave(2).tolist())

    paired = replace(stage, objective=DPO(**vars(stage.objective), sft_weight=0.1), batches=batches)
    score_reference(paired, base)
    return base, paired


def run(start, out, name, lora, settings=None, recomputing_in=None, resume=None, saving=False, pairs=False):
    base, stage = (on_pairs if pairs else starting_point)(start)
    kind, record, model = find_method(name), Run(out), trainable(base, lora, seed=0)
    if recomputing_in:
        model.activation_checkpointing_enable({"use_reentrant": False})
        stage = replace(stage, objective=replace(stage.objective, micro_batch_tokens=recomputing_in))
    if resume:
        shutil.copy(resume, record.checkpoint)
    method = kind(kind.Settings(**SETTINGS.get(name, {}) | (settings or {})))
    record.model, stage = prepare_stage(model, stage, [record, method], base)
    checkpoint, every = record.checkpoint if saving or resume else None, 1 if saving else None
    record.log = train(record.model, stage, stage.methods, Optimisation(1e-3), checkpoint, every)
    record.weights = torch.cat([weight.detach().flatten() for weight in record.model.parameters()])
    return record


def methods(clause, paired=False):
    pairs = [
        (name, lora)
        for name, (kind, lora) in product(method_names(), [("full", 0), ("lora", 4)])
        if not {clause, kind} & find_method(name).exempt and (not paired or takes_pairs(find_method(name)))
    ]
    return pytest.mark.parametrize(("name", "lora"), pairs)


@pytest.fixture(scope="module", autouse=True)
def _with_scorer(scorer):
    SETTINGS["train-attention"] = {"scorer": str(scorer)}


@pytest.fixture(scope="module")
def usual(tmp_path_factory, base):
    """A method's run with its usual settings, made once. Those with dropout are for resuming."""

    @cache
    def once(start, name, lora):
        return run(start, tmp_path_factory.mktemp("usual"), name, lora, saving=start != base)

    return once


@pytest.fixture(scope="module")
def with_dropout(tmp_path_factory, dropout):
    """A model whose dropout is on, of a family that the method takes."""
    llama = tiny.save(tmp_path_factory.mktemp("llama"), tiny.model(attention_dropout=0.1))
    return lambda name: llama if "gpt-2" in find_method(name).exempt else dropout


@pytest.mark.parametrize("name", method_names())
def test_what_a_method_declares_is_real(name):
    method = find_method(name)
    swept = [method.Settings(**settings) for settings in method.sweep]
    assert len(set(swept)) == len(swept)
    # A resumed run reads its settings back from the folder.
    assert [method.Settings(**one.model_dump(mode="json")) for one in swept] == swept
    assert method.conflicts <= set(method_names()) - {name}
    assert method.exempt <= CLAUSES
    assert (method.takes_lora, method.merges) == ("lora" not in method.exempt, "full" in method.exempt)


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
    start, lora, cure = cases[what]
    with pytest.raises(InputError, match=cure):
        run(start, tmp_path, name, lora)


@pytest.mark.parametrize("lora", [0, 4])
def test_the_runs_of_skip_unforgettable_skip_rows_and_one_stops_while_rows_wait(usual, base, dropout, lora):
    for start in base, dropout:
        skipping, plain = (
            [step.tokens for step in usual(start, name, lora).log] for name in ("skip-unforgettable", "plain")
        )
        assert sum(skipping) < sum(plain)
        assert 0 in skipping
    assert skipping[STOPS["within an epoch"] - 1] == 0


@methods("zero strength")
def test_zero_strength_equals_plain_training(tmp_path, usual, with_dropout, name, lora):
    zero, start = find_method(name).zero_strength, with_dropout(name)
    assert zero, "declare zero_strength, or the exemption"
    # A method that reads the logits does without the fused loss, which rounds in another order.
    tolerance = 0 if find_method(name).scale_losses is Method.scale_losses else 2e-5
    found, plain = run(start, tmp_path, name, lora, zero), usual(start, "plain", lora)
    torch.testing.assert_close(found.weights, plain.weights, rtol=0, atol=tolerance)


@methods("some strength")
def test_some_strength_differs_from_plain_training(usual, base, name, lora):
    found, plain = (usual(base, one, lora).weights for one in (name, "plain"))
    assert found.shape != plain.shape or (found - plain).abs().max() > 1e-4


@methods("accumulation")
def test_accumulation_and_recomputing_change_no_gradient(tmp_path, usual, base, name, lora):
    runs = usual(base, name, lora), run(base, tmp_path, name, lora, recomputing_in=40)
    whole, split = (torch.stack(one.gradients) for one in runs)
    torch.testing.assert_close(split, whole, rtol=0, atol=1e-4 * float(whole.abs().max()))


@methods("resume")
@pytest.mark.parametrize("stop", STOPS.values(), ids=list(STOPS))
def test_resume_is_exact(tmp_path, usual, with_dropout, name, lora, stop):
    whole = usual(with_dropout(name), name, lora)
    resumed = run(with_dropout(name), tmp_path, name, lora, resume=whole.stopped_after(stop))
    assert resumed.steps == list(range(stop, STEPS))
    assert torch.equal(resumed.weights, whole.weights)
    first, second = ([(step.loss, step.extra) for step in one.log] for one in (whole, resumed))
    assert first == second


@pytest.mark.slow
@methods("resume", paired=True)
def test_the_same_holds_on_preference_pairs(tmp_path_factory, with_dropout, name, lora):
    def trained(name, **options):
        return run(start, tmp_path_factory.mktemp("pairs"), name, lora, pairs=True, **options)

    kind, start = find_method(name), with_dropout(name)
    whole = trained(name, saving=True)
    assert torch.equal(trained(name, resume=whole.stopped_after(5)).weights, whole.weights)
    if "accumulation" not in kind.exempt:
        once, split = (torch.stack(one.gradients) for one in (whole, trained(name, recomputing_in=40)))
        torch.testing.assert_close(split, once, rtol=0, atol=1e-3 * float(once.abs().max()))
    if "zero strength" not in kind.exempt:
        plain = trained("plain").weights
        assert torch.equal(trained(name, settings=kind.zero_strength).weights, plain)
        assert not torch.equal(whole.weights, plain)


@methods("export")
def test_the_export_reloads_in_plain_transformers(tmp_path, usual, base, name, lora):
    model, ids = usual(base, name, lora).model, torch.arange(5, 25)[None]
    expected = model(input_ids=ids).logits
    save_model(model, tiny.tokenizer(), tmp_path / "model", None, None)
    saved, loading = AutoModelForCausalLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(loading.values())
    torch.testing.assert_close(saved(ids).logits, expected, rtol=0, atol=1e-4)

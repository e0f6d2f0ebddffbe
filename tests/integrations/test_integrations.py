"""`protect` and `ForgettingCallback`, inside the real Trainer and SFTTrainer."""

import json
import random
from dataclasses import replace
from datetime import date
from functools import partialmethod
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from accelerate.state import AcceleratorState
from datasets import Dataset
from peft import LoraConfig
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    DataCollatorForSeq2Seq,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from trl import SFTConfig, SFTTrainer

import keeptune
from keeptune import InputError, RunError
from keeptune.integrations.storage import Notes
from keeptune.methods.anchor import Anchor
from keeptune.methods.anchor.trimming import least_learned_batches
from keeptune.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_charts")
ROWS = tiny.invoices(40)
UNEVEN = [row * (1 + index % 3) for index, row in enumerate(ROWS[:10])]
PAIRS = [{"prompt": f"{row[:8]};", "completion": row[9:]} for row in ROWS]
QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
SHORT = {"max_steps": 4, "per_device_train_batch_size": 4, "learning_rate": 3e-3}
# The gradient is the step, so a term that is counted twice shows. Adam would hide it.
SGD = {"optim": "sgd", "learning_rate": 0.1, "lr_scheduler_type": "constant", "max_grad_norm": 0}
MEASURED = {"probe_tokens": 100, "text": False}


@pytest.fixture(autouse=True)
def _offline_and_apart(monkeypatch):
    monkeypatch.setattr("trl.trainer.base_trainer._BaseTrainer._send_telemetry", lambda _: None)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)  # it is global, and holds the precision


@pytest.fixture
def anchored(old_file):
    """The anchor without its slowest part, which is sampling."""
    return {"anchor_data": old_file, "probe_tokens": 0, "config": tiny.SMALL_ANCHOR}


def tokenised(texts):
    rows = tiny.tokenizer()(texts)["input_ids"]
    return Dataset.from_dict({"input_ids": rows, "labels": rows})


def load(path, **options):
    return AutoModelForCausalLM.from_pretrained(path, **options)


def trainer(model, folder, rows=ROWS, eval_dataset=None, collator=None, **arguments):
    return Trainer(
        model if isinstance(model, torch.nn.Module) else load(model),
        TrainingArguments(str(folder), **QUIET | SHORT | arguments),
        collator or DataCollatorForSeq2Seq(tiny.tokenizer()),
        tokenised(rows) if isinstance(rows, list) else rows,
        eval_dataset,
    )


def sft(model, folder, rows=PAIRS, eval_dataset=None, lora=False, **arguments):
    return SFTTrainer(
        load(model),
        SFTConfig(str(folder), **QUIET | SHORT | {"bf16": False, "max_length": 64} | arguments),
        train_dataset=Dataset.from_list(rows),
        eval_dataset=eval_dataset,
        processing_class=tiny.tokenizer(),
        peft_config=LoraConfig(r=4, target_modules="all-linear", lora_dropout=0.1) if lora else None,
    )


def weights(model):
    return torch.cat([weight.detach().flatten() for weight in model.parameters()])


def trained(one, resume=None, **protection):
    if protection:
        keeptune.protect(one, **protection)
    one.train(resume)
    return weights(one.model)


@pytest.fixture
def method(monkeypatch):
    """Register a method with these hooks as `custom`. What it returns collects the prepared instances."""

    def register(**hooks):
        instances = []

        def prepare(self, model, stage):
            self.stage, self.model, self.start = stage, model, weights(model)
            instances.append(self)
            return model

        kind = type("Custom", (keeptune.Method,), {"name": "custom", "prepare": prepare} | hooks)
        monkeypatch.setitem(keeptune.methods._BUILT_IN, "custom", kind)
        return instances

    return register


CUSTOM = {"method": "custom", "probe_tokens": 0}


def test_it_forgets_less_at_like_learning_and_reports_the_saved_model(base, old_file, tmp_path, capsys, cli):
    held_out, results = tiny.invoices(30, seed=5), {}
    for name in "plain", "anchor":
        one = trainer(base, tmp_path / name, tiny.invoices(150), tokenised(held_out), max_steps=40)
        run = keeptune.protect(one, method=name, eval_keep=old_file, probe_tokens=1000, budget="0%")
        one.train()
        results[name] = run.result
    plain, anchor = (results[name].probes for name in ("plain", "anchor"))
    assert anchor["old"].change < 0.4 * plain["old"].change
    assert anchor["eval_dataset"].change < 0.8 * plain["eval_dataset"].change < 0
    assert not results["plain"].budget.passed
    assert run.result.verdict.headline[:20] in capsys.readouterr().out

    one.save_model(tmp_path / "saved")
    for model, loss in (base, "loss_before"), (tmp_path / "saved", "loss_after"):
        expected = tiny.plain_loss(load(model), tiny.tokenizer(), held_out)
        assert getattr(anchor["eval_dataset"], loss) == pytest.approx(expected, abs=1e-4)
    assert run.folder.parent == tmp_path / "anchor"
    code, output, _ = cli("report", run.folder, "--json")
    assert code == 0 and json.loads(output)["training"]["methods"] == ["anchor"]
    assert len(RunFolder(run.folder).run_data().curve) > 4


def test_accumulation_changes_nothing_even_in_a_short_last_group(base, tmp_path, anchored):
    def run(size, **protection):
        shape = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 4 // size}
        return trained(trainer(base, tmp_path, UNEVEN, **SGD | shape), **protection)

    whole = run(4, **anchored)
    assert (whole - run(4)).abs().max() > 1e-3
    for size in 2, 1:
        torch.testing.assert_close(run(size, **anchored), whole, rtol=0, atol=2e-5)


@pytest.mark.parametrize("make", [trainer, sft])
def test_zero_strength_is_the_plain_trainer(make, dropout, tmp_path):
    off = {"probe_tokens": 0, "config": {"methods": {"anchor": Anchor.zero_strength}}}
    assert torch.equal(trained(make(dropout, tmp_path), **off), trained(make(dropout, tmp_path)))


def test_the_callback_leaves_training_bit_identical(dropout, new_file, tmp_path):
    pad = DataCollatorForSeq2Seq(tiny.tokenizer())

    def cropping(rows):
        starts = [random.randrange(3) + np.random.randint(3) for _ in rows]
        return pad([{key: row[key][start:] for key in row} for row, start in zip(rows, starts, strict=True)])

    def run(*callbacks):
        one = trainer(dropout, tmp_path, collator=cropping, gradient_accumulation_steps=2, max_steps=6)
        for callback in callbacks:
            one.add_callback(callback)
        return trained(one)

    callback = keeptune.ForgettingCallback(eval_learn=new_file, probe_tokens=100, tokenizer=tiny.tokenizer())
    assert torch.equal(run(callback), run())
    assert callback.result.probes["invoices"].change < 0


@pytest.mark.parametrize("make", [trainer, sft])
def test_the_added_gradient_is_that_of_the_kl_from_the_starting_model(make, base, tmp_path, method):
    ids = torch.tensor(tiny.tokenizer()(tiny.sentences(1))["input_ids"])

    def kl(start, model):
        teacher = start(ids).logits.detach().log_softmax(-1)
        return (teacher.exp() * (teacher - model(ids).logits.log_softmax(-1))).sum(-1).mean()

    def second_step_only(self, step, model):
        return iter([kl(self.stage.reference, model)] if step == 1 else [])

    method(extra_losses=second_step_only)
    shape = SGD | {"gradient_accumulation_steps": 3, "max_steps": 2}
    added = trained(make(base, tmp_path, **shape), **CUSTOM) - trained(make(base, tmp_path, **shape))
    first = make(base, tmp_path, **shape | {"max_steps": 1})
    first.train()
    gradients = torch.autograd.grad(kl(load(base), first.model), list(first.model.parameters()))
    expected = -0.1 * torch.cat([gradient.flatten() for gradient in gradients])
    assert expected.abs().max() > 1e-3
    torch.testing.assert_close(added, expected, rtol=0, atol=1e-6)


def test_hooks_come_in_order_before_clipping_and_can_stop_the_run(base, tmp_path, method):
    events = []

    def norm(model):
        return float(torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm())

    def adjust_gradients(self, step, model, recompute):
        first = norm(model)
        recompute()
        events.append(("adjust", step, first > 0.1, norm(model) == first))

    def before_step(self, step, optimizer):
        events.append(("before", step, norm(self.model) < 0.011, optimizer.param_groups[0]["lr"]))
        for group in optimizer.param_groups:
            group["lr"] = 0.0

    method(
        adjust_gradients=adjust_gradients,
        before_step=before_step,
        after_step=lambda self, step, _: events.append(("after", step, self.model.lm_head.weight.grad)),
        observe=lambda self, model, log: events.append(("observe", log.step)) or log.step == 2,
        end_stage=lambda self, model: events.append("end"),
    )
    shape = SGD | {"max_grad_norm": 0.01, "gradient_accumulation_steps": 2}
    assert torch.equal(trained(trainer(base, tmp_path, **shape), **CUSTOM), weights(load(base)))
    steps = [
        [("adjust", n, True, True), ("before", n, True, 0.1), ("after", n, None), ("observe", n + 1)]
        for n in range(2)
    ]
    assert events == [*steps[0], *steps[1], "end"]


def test_the_scaler_is_invisible_to_methods_and_still_skips_an_overflow(base, tmp_path, method):
    def run(scale=None):
        seen = []

        def adjust_gradients(self, step, model, recompute):
            seen.append(float(model.lm_head.weight.grad.abs().max()))
            model.lm_head.weight.grad += 0.01

        method(
            extra_losses=lambda self, step, model: iter([(model.lm_head.weight**2).sum()]),
            adjust_gradients=adjust_gradients,
        )
        one = trainer(base, tmp_path, **SGD | {"max_steps": 1, "gradient_accumulation_steps": 2})
        if scale:
            # Accelerate makes a scaler only on a GPU. This is the same class, unscaling as it does there.
            scaler = one.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=scale)
            one.accelerator.unscale_gradients = lambda: scaler.unscale_(one.optimizer.optimizer)
        return trained(one, **CUSTOM), seen

    (plain, unscaled), (scaled, seen), (skipped, nothing) = run(), run(2.0**16), run(2.0**127)
    assert seen == pytest.approx(unscaled)
    torch.testing.assert_close(scaled, plain, rtol=0, atol=1e-6)
    assert nothing == [0.0] and torch.equal(skipped, weights(load(base)))


def test_bf16_measures_both_models_alike(base, tmp_path, anchored):
    still = trainer(base, tmp_path, bf16=True, learning_rate=0.0, max_steps=1)
    run = keeptune.protect(still, method="plain", probe_tokens=100, text=False, config={"precision": "fp32"})
    still.train()
    assert run.result.builtin.change == 0
    halved = trainer(load(base, dtype=torch.bfloat16), tmp_path, bf16=True, max_steps=2)
    after = trained(halved, **anchored)
    assert after.dtype == torch.bfloat16 and after.isfinite().all()
    assert not torch.equal(after, weights(load(base, dtype=torch.bfloat16)))


def test_lora_shares_frozen_weights_and_the_reference_stays_the_start(base, tmp_path, method):
    instances = method()
    one = sft(base, tmp_path, lora=True, learning_rate=3e-2)
    trained(one, **CUSTOM)
    reference, ids = instances[0].stage.reference, torch.arange(12)[None]
    for name, weight in one.model.named_parameters():
        assert (weight.data_ptr() == reference.get_parameter(name).data_ptr()) != weight.requires_grad
    start = load(base)(ids).logits
    assert torch.equal(reference(ids).logits, start)
    assert not torch.allclose(one.model.eval()(ids).logits, start, atol=1e-2)


def test_gradient_checkpointing_changes_nothing(base, tmp_path, anchored):
    runs = [
        trained(sft(base, tmp_path, lora=True, activation_checkpointing=on), **anchored)
        for on in (True, False)
    ]
    torch.testing.assert_close(*runs, rtol=0, atol=1e-6)


@pytest.mark.parametrize("lora", [False, True])
def test_resuming_gives_the_unbroken_run(lora, base, dropout, tmp_path, anchored):
    def make(folder):
        saving = {"save_strategy": "steps", "save_steps": 2, "gradient_accumulation_steps": 2}
        return sft(base, folder, lora=True, **saving) if lora else trainer(dropout, folder, **saving)

    first, second = make(tmp_path / "first"), make(tmp_path / "second")
    whole, resumed = (keeptune.protect(one, **anchored | MEASURED) for one in (first, second))
    first.train()
    with torch.no_grad():
        for name, weight in second.model.named_parameters():
            if "lora_A" in name:
                weight.normal_()  # as another process would draw it
    checkpoint = tmp_path / "first" / "checkpoint-2"
    assert any(name.startswith("method/") for name in load_file(checkpoint / "keeptune.safetensors"))
    assert torch.equal(trained(second, str(checkpoint)), weights(first.model))
    assert resumed.result.probes == whole.result.probes
    assert RunFolder(resumed.folder).run_data().curve == RunFolder(whole.folder).run_data().curve
    assert resumed.result.training.steps == 4
    assert any("Learning is not measured" in warning for warning in whole.result.warnings)


def test_an_interrupted_trainer_resumes_from_its_first_weights(base, tmp_path, method):
    class Interrupt(TrainerCallback):
        def on_save(self, *_, **__):
            raise KeyboardInterrupt

    instances = method()
    one = trainer(base, tmp_path, save_strategy="steps", save_steps=2)
    run = keeptune.protect(one, **CUSTOM)
    one.add_callback(Interrupt)
    with pytest.raises(KeyboardInterrupt):
        one.train()
    with pytest.raises(RunError, match="no result"):
        _ = run.result
    one.remove_callback(Interrupt)
    assert torch.equal(trained(one, True), trained(trainer(base, tmp_path / "plain")))
    for start in instances[1].start, weights(instances[1].stage.reference):
        assert torch.equal(start, weights(load(base)))


def test_an_interrupted_step_leaves_the_optimiser_as_it_was(base, tmp_path):
    class Interrupt(TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            raise KeyboardInterrupt

    one = trainer(base, tmp_path)
    keeptune.protect(one, probe_tokens=0)
    one.add_callback(Interrupt)
    with pytest.raises(KeyboardInterrupt):
        one.train()
    assert {group["betas"][0] for group in one.optimizer.param_groups} == {0.9}


def test_resuming_keeps_the_first_scores_or_is_refused(base, tmp_path):
    def watched(folder, **options):
        one = trainer(base, folder, save_strategy="steps", save_steps=2)
        one.add_callback(callback := keeptune.ForgettingCallback(probe_tokens=100, text=False, **options))
        return one, callback

    (first, whole), (second, resumed) = watched(tmp_path), watched(tmp_path)
    checkpoint = str(tmp_path / "checkpoint-2")
    first.train()
    second.train(checkpoint)
    assert resumed.result.probes == whole.result.probes
    assert resumed.folder != whole.folder and keeptune.report(whole.folder) == whole.result

    with pytest.raises(InputError, match="in its probes"):
        trained(watched(tmp_path, eval_keep=[{"text": "the cat"}])[0], checkpoint)
    with pytest.raises(InputError, match="in its starting model"):
        trained(trainer(checkpoint, tmp_path), checkpoint, **MEASURED)
    stored = tmp_path / "checkpoint-2" / "keeptune.safetensors"
    for damaged in stored.read_bytes().replace(b'"probe_tokens":100', b'"probe_tokens":900'), b"cut short":
        stored.write_bytes(damaged)
        with pytest.raises(InputError, match="damaged"):
            trained(watched(tmp_path)[0], checkpoint)
    (tmp_path / "checkpoint-2" / "keeptune.safetensors").unlink()
    with pytest.raises(InputError, match="cannot tell how the run began"):
        trained(watched(tmp_path)[0], checkpoint)


def test_a_checkpoint_that_scored_long_documents_in_windows_resumes(base, tmp_path, monkeypatch):
    def run(resume=None):
        one = trainer(base, tmp_path, save_strategy="steps", save_steps=1, max_steps=2)
        keep = {"long": [{"text": " ".join(tiny.sentences(12))}]}
        options = {"eval_keep": keep, "probe_tokens": 400, "text": False, "config": {"max_length": 16}}
        protected = keeptune.protect(one, method="plain", **options)
        one.train(resume)
        return protected.result.probes["long"].loss_before

    with monkeypatch.context() as released:
        released.setattr("keeptune.measure.probes.LongContext.extended", lambda _, probe: probe)
        released.setattr(Notes, "model_dump_json", partialmethod(Notes.model_dump_json, exclude={"deep"}))
        in_windows = run()
    assert run(str(tmp_path / "checkpoint-1")) == in_windows != run()


def test_a_model_with_an_added_token_resumes(base, tmp_path):
    def run(seed, resume=None):
        model, tokenizer = load(base), tiny.tokenizer()
        tokenizer.add_tokens(["<new>"])
        torch.manual_seed(seed)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        one = trainer(model, tmp_path, save_strategy="steps", save_steps=1, max_steps=2)
        return trained(one, resume, method="plain", probe_tokens=0, tokenizer=tokenizer)

    whole = run(0)
    assert torch.equal(run(1, str(tmp_path / "checkpoint-1")), whole)


def test_a_template_that_writes_the_date_resumes_the_next_day(base, tmp_path, monkeypatch):
    def run(day, resume=None, answer="today"):
        clock = SimpleNamespace(now=lambda: date(2030, 1, day))
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", clock)
        trained(
            trainer(base, tmp_path, save_strategy="steps", save_steps=1, max_steps=2),
            resume,
            method="plain",
            tokenizer=tiny.tokenizer("{{ strftime_now('%d') }}" + tiny.TEMPLATE),
            eval_keep=[{"prompt": "the cat", "completion": answer}],
            prompts=["an owl"],
            config={"probe_tokens": 100, "behaviour": False, "answer_tokens": 1},
        )

    run(1)
    run(2, str(tmp_path / "checkpoint-1"))
    with pytest.raises(InputError, match="in its probes"):
        run(2, str(tmp_path / "checkpoint-1"), answer="at night")


@pytest.mark.parametrize("lora", [False, True])
def test_the_stage_ends_on_the_best_model_with_the_state_of_then(lora, base, tmp_path, method):
    def end_stage(self, model):
        for weight in model.parameters():
            if weight.requires_grad:
                weight.data += self.last

    method(
        observe=lambda self, model, log: setattr(self, "last", log.step / 100),
        state=lambda self: {"last": torch.tensor(self.last)},
        load_state=lambda self, state: setattr(self, "last", float(state["last"])),
        end_stage=end_stage,
    )
    # The highest loss counts as the best, and that is the first.
    best = {"load_best_model_at_end": True, "greater_is_better": True, "metric_for_best_model": "loss"}
    every = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 2, "save_steps": 2}
    one = sft(base, tmp_path, eval_dataset=Dataset.from_list(PAIRS[:8]), lora=lora, **best | every)
    run = keeptune.protect(one, **CUSTOM)
    one.train()
    one.save_model(tmp_path / "saved")
    file = "adapter_model.safetensors" if lora else "model.safetensors"
    then, now = (load_file(tmp_path / folder / file) for folder in ("checkpoint-2", "saved"))
    torch.testing.assert_close(now, {name: weight + 0.02 for name, weight in then.items()})
    assert run.result.training.steps == 2 and "best checkpoint" in run.result.warnings[-1]


@pytest.mark.parametrize("layout", [{}, {"padding_free": True}, {"packing": True, "pad_to_multiple_of": 48}])
def test_stage_batches_are_the_trainers_own_rows_unpacked(layout, base, tmp_path, method):
    shape = {"learning_rate": 0.0, "logging_steps": 1, "gradient_accumulation_steps": 2} | layout
    instances = method()
    trained(sft(base, tmp_path, **shape | {"max_steps": 2}), **CUSTOM)
    # A longer run, unprotected, shows what the steps past the last would have read.
    longer = sft(base, tmp_path, **shape | {"max_steps": 7})
    longer.train()
    stage, encoder = instances[0].stage, tiny.tokenizer()
    for step, logged in enumerate(longer.state.log_history[:7]):
        batch = stage.batches(step)
        loss = replace(stage.objective, packs=False).predict(stage.reference, batch).losses.mean()
        assert float(loss) == pytest.approx(logged["loss"], abs=1e-4)
        answers = {
            encoder.decode(row[wanted != 0]) for row, wanted in zip(batch.targets, batch.weights, strict=True)
        }
        assert answers <= {pair["completion"] + tiny.EOS for pair in PAIRS}


def test_packed_eval_sets_are_scored_as_the_trainer_scores_them(base, tmp_path):
    sets = {"new": Dataset.from_list(PAIRS[:12])}
    one = sft(base, tmp_path, PAIRS[12:], sets, packing=True, per_device_eval_batch_size=16)
    run = keeptune.protect(one, **MEASURED | {"probe_tokens": 400})
    one.train()
    probe = run.result.probes["new"]
    assert probe.items == 12 and probe.change < 0
    assert probe.loss_after == pytest.approx(one.evaluate()["eval_new_loss"], abs=1e-4)


def test_one_epoch_is_trimmed_on_its_last_rows_and_its_folder_has_no_path(
    base, tmp_path, monkeypatch, capsys, old_file
):
    stages, prepare = [], Anchor.prepare
    monkeypatch.setattr(Anchor, "prepare", lambda *given: stages.append(given[2]) or prepare(*given))
    one = trainer(base, tmp_path, max_steps=10)
    run = keeptune.protect(one, anchor_data=old_file, probe_tokens=0)
    one.train()
    (stage,) = stages
    assert [batch.row_ids.tolist() for batch in least_learned_batches(stage)] == [
        stage.batches(9).row_ids.tolist()
    ]
    assert not [file for file in run.folder.iterdir() if str(tmp_path.parent).encode() in file.read_bytes()]
    assert "report.html" in capsys.readouterr().out.splitlines()[-1].partition("Private")[2]


def test_a_stream_loses_no_row_and_label_smoothing_keeps_a_log(base, tmp_path, anchored):
    def make():
        rows = tokenised(ROWS).to_iterable_dataset().shuffle(seed=1, buffer_size=8)
        return trainer(base, tmp_path, rows, label_smoothing_factor=0.1, logging_steps=2)

    one = make()
    one.add_callback(callback := keeptune.ForgettingCallback(probe_tokens=0))
    assert torch.equal(trained(one), plain := trained(make()))
    means = [entry["loss"] for entry in one.state.log_history[:2] for _ in range(2)]
    assert [entry.loss for entry in RunFolder(callback.folder).run_data().log] == means
    assert not torch.equal(trained(make(), **anchored), plain)


@pytest.mark.parametrize("make", [trainer, sft])
def test_the_callback_records_each_steps_loss(make, base, tmp_path):
    one = make(base, tmp_path, gradient_accumulation_steps=2, logging_steps=1)
    one.add_callback(callback := keeptune.ForgettingCallback(probe_tokens=0))
    one.train()
    losses = [entry["loss"] for entry in one.state.log_history[:4]]
    assert [entry.loss for entry in RunFolder(callback.folder).run_data().log] == pytest.approx(losses)


def test_anchor_data_is_not_replayed_where_it_is_measured(base, old_file, tmp_path):
    one = trainer(base, tmp_path, eval_dataset=tokenised(tiny.sentences(30, seed=1)))
    with pytest.raises(InputError, match="no row to replay"):
        trained(one, anchor_data=old_file, probe_tokens=2000)


def test_a_failed_report_does_not_cost_the_model(base, tmp_path, method):
    method(end_stage=lambda self, model: model.lm_head.weight.data.fill_(torch.nan))
    one = trainer(base, tmp_path, max_steps=1)
    run = keeptune.protect(one, method="custom", probe_tokens=100, text=False)
    one.train()
    with pytest.raises(RunError, match="not finite"):
        _ = run.result


@pytest.mark.parametrize("hook", ["_end_stage", "_report"])
def test_nor_does_any_other_failure_at_the_end(hook, base, tmp_path, monkeypatch):
    one = trainer(base, tmp_path, max_steps=1)
    run = keeptune.protect(one, method="plain", probe_tokens=0)
    monkeypatch.setattr(run, hook, lambda *_: 1 / 0)
    one.train()
    with pytest.raises(RunError, match="ZeroDivisionError"):
        _ = run.result


def test_a_run_that_finishes_first_is_not_overwritten(base, tmp_path):
    slow, quick = (trainer(base, tmp_path / "work", max_steps=steps) for steps in (2, 1))
    runs = [keeptune.protect(one, tmp_path / "out", method="plain", probe_tokens=0) for one in (slow, quick)]

    class Overtake(TrainerCallback):
        def on_epoch_end(self, *_, **__):
            quick.train()

    slow.add_callback(Overtake)
    slow.train()
    assert [keeptune.report(run.folder).training.steps for run in runs] == [2, 1]
    with pytest.raises(InputError, match="never overwritten"):
        keeptune.protect(trainer(base, tmp_path / "work"), tmp_path / "out")


def test_bad_input_is_refused_before_any_step(base, tmp_path, method):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "empty.jsonl").write_text("")
    shifted = tokenised(ROWS).map(lambda row: {"labels": [*row["labels"][1:], -100]})
    masked = tokenised(ROWS).map(lambda row: {"labels": [-100] * len(row["labels"])})
    cases = [
        ("not a run folder", {"out": tmp_path / "file"}, ROWS),
        ("Cannot write", {"out": tmp_path / "file" / "run"}, ROWS),
        ("writes its own files", {"out": tmp_path / "work"}, ROWS),
        ("absent", {"eval_keep": tmp_path / "absent.jsonl"}, ROWS),
        ("empty", {"eval_keep": tmp_path / "empty.jsonl"}, ROWS),
        ("Unknown key lr", {"config": {"lr": 0.1}}, ROWS),
        ("chooses the device", {"config": {"device": "cpu"}}, ROWS),
        ("does not use anchor", {"method": "plain", "anchor_data": tmp_path / "file"}, ROWS),
        ("are not its input_ids", {}, shifted),
        ("carries loss", {}, masked),
    ]
    for message, options, rows in cases:
        one = trainer(base, tmp_path / "work", rows)
        with pytest.raises(InputError, match=message):
            trained(one, **{"probe_tokens": 100} | options)
        assert one.state.global_step == 0
    for message, hooks in {
        "weigh_targets": {"weigh_targets": lambda self, step, model, batch: batch.weights},
        "which weights are trained": {"prepare": lambda self, model, stage: model.requires_grad_(False)},
    }.items():
        method(**hooks)
        with pytest.raises(InputError, match=message):
            trained(trainer(base, tmp_path / "work"), **CUSTOM)


def test_unsupported_trainers_are_refused(base, tmp_path, monkeypatch):
    def refused(one, message):
        with pytest.raises(InputError, match=message):
            keeptune.protect(one)

    refused(load(base), "takes a Trainer")
    refused(trainer(AutoModelForSequenceClassification.from_pretrained(base), tmp_path), "not a causal")
    refused(
        Trainer(model_init=lambda: load(base), args=TrainingArguments(str(tmp_path), **QUIET)), "model_init"
    )
    keeptune.protect(one := trainer(base, tmp_path))
    refused(one, "already protected")
    for setting in "deepspeed", "fsdp":
        setattr((one := trainer(base, tmp_path)).args, setting, True)
        refused(one, "DeepSpeed or FSDP")
    one = trainer(base, tmp_path)
    monkeypatch.setattr(one.args.distributed_state, "distributed_type", "XLA")
    refused(one, "only DDP")


def test_a_model_fresh_from_a_bf16_trainer_can_be_tuned_in_the_same_process(tmp_path, base, new_file):
    earlier = sft(base, tmp_path / "sft", bf16=True)
    earlier.train()
    weights = {name: weight.clone() for name, weight in earlier.model.state_dict().items()}
    result = keeptune.tune(earlier.model, new_file, tmp_path / "run", method="plain", **tiny.QUICK)
    assert result.probes["held-out"].change < 0
    assert result.export.reload_difference < 1e-4
    assert all(torch.equal(weight, weights[name]) for name, weight in earlier.model.state_dict().items())


def test_durable_looks_ahead_inside_a_trainer_that_recomputes(base, old_file, tmp_path):
    def run(ahead, **arguments):
        config = {"methods": {"durable": {"ahead": ahead, "data": str(old_file)}}}
        one = trainer(base, tmp_path, **SGD | {"max_steps": 2} | arguments)
        return trained(one, method="durable", probe_tokens=0, config=config)

    reentrant = {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": {"use_reentrant": True}}
    kept = run(1.0)
    torch.testing.assert_close(run(1.0, **reentrant), kept, rtol=0, atol=1e-5)
    assert not torch.allclose(run(0.0), kept, atol=1e-4)


def test_a_trainers_run_has_a_task_score_and_spillover_from_its_own_rows(chat, tmp_path):
    def turns(text):
        answer = {"role": "assistant", "content": "{}"}
        return {"prompt": [{"role": "user", "content": text.split(".")[0]}], "completion": [answer]}

    rows = Dataset.from_list([turns(text) for text in tiny.sentences(60)])
    options = {"bf16": False, "max_steps": 60, "learning_rate": 1e-2}
    one = SFTTrainer(
        load(chat),
        SFTConfig(str(tmp_path), **QUIET | SHORT | options),
        train_dataset=rows.select(range(48)),
        eval_dataset=rows.select(range(48, 60)),
        processing_class=tiny.tokenizer(tiny.TEMPLATE),
    )
    run = keeptune.protect(one, method="plain", probe_tokens=600, text=False)
    one.train()
    task, spillover = run.result.task, run.result.spillover
    assert (task.metric, task.items, task.before) == ("exact", 12, 0)
    assert task.after >= 0.5
    assert spillover.rose


def test_keep_rows_that_the_trainer_trains_on_are_left_out(tmp_path, base):
    old, one = tiny.sentences(12, seed=1), sft(base, tmp_path, [{"text": text} for text in ROWS])
    keep = [{"text": text} for text in (*old, *ROWS[:20])]
    one.add_callback(watch := keeptune.ForgettingCallback(eval_keep=keep, probe_tokens=2000, text=False))
    one.train()
    expected = tiny.plain_loss(one.model.eval(), tiny.tokenizer(), old)
    assert watch.result.probes["keep"].loss_after == pytest.approx(expected, abs=1e-4)


def test_a_trained_document_is_not_scored_for_being_the_longest(tmp_path, base):
    longest, old = " ".join(tiny.invoices(8)), [text[:30] for text in tiny.sentences(200, seed=1)]
    one, keep = trainer(base, tmp_path, [longest], max_steps=1), [{"text": text} for text in (*old, longest)]
    options = {"eval_keep": keep, "probe_tokens": 100, "config": {"max_length": 16}}
    one.add_callback(callback := keeptune.ForgettingCallback(**options))
    one.train()
    lines = [item.line for item in RunFolder(callback.folder).run_data().items if item.probe == "keep"]
    assert lines and len(keep) not in lines

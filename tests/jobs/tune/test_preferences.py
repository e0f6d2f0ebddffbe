"""`tune` on preference pairs, against TRL's DPOTrainer and plain transformers."""

import json
import random
from functools import partial

import pytest
import tiny
import torch
from accelerate.state import AcceleratorState
from datasets import Dataset
from stopping import interrupted, stop_at_checkpoint
from torch.optim.optimizer import register_optimizer_step_pre_hook
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

import keeptune
from keeptune import InputError
from keeptune.inputs.corpus import Corpus, hold_out
from keeptune.inputs.encode import Encoder
from keeptune.inputs.examples import Batches, Examples
from keeptune.inputs.reader import Reader
from keeptune.measure.preference import preference_score
from keeptune.measure.probes import Item, Probe
from keeptune.measure.scoring import Score
from keeptune.methods.anchor import Anchor
from keeptune.methods.observers import Plateau
from keeptune.models import tree
from keeptune.models.dpo import DPO
from keeptune.models.placement import choose_placement
from keeptune.models.source import ModelSource
from keeptune.runs.folder import RunFolder
from keeptune.setup.defaults import dpo_learning_rate

pytestmark = pytest.mark.usefixtures("no_charts")
RUN = {"method": "plain", "lora": 0, "steps": 4, "batch_size": 4, "lr": 1e-3, "probe_tokens": 0}


def pairs(count, seed=0):
    """The model likes the two endings about equally, and the answers differ in length."""
    draws = random.Random(seed)
    return [
        {
            "prompt": f"{text} {number}",
            "chosen": "the cat sees the river" + " today." * draws.randint(1, 2),
            "rejected": "the cat sees a basket" + " today." * draws.randint(1, 2),
        }
        for number, text in enumerate(tiny.sentences(count, seed))
    ]


def turns(row):
    return {
        key: [{"role": "user" if key == "prompt" else "assistant", "content": text}]
        for key, text in row.items()
    }


def log_probabilities(folder, rows):
    """[pairs, 2], a sequence at a time."""
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)

    def of(prompt, answer):
        given = tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"]
        said = tokenizer(answer + tiny.END, add_special_tokens=False)["input_ids"]
        labels = torch.tensor([[-100] * len(given) + said])
        return -len(said) * model(torch.tensor([given + said]), labels=labels).loss.item()

    return torch.tensor(
        [[of(turns(row)["prompt"], row[key]) for key in ("chosen", "rejected")] for row in rows]
    )


def gradients_of(job):
    found = []

    def record(optimizer, *_):
        weights = sorted(
            (one for group in optimizer.param_groups for one in group["params"]), key=torch.numel
        )
        found.append(torch.cat([weight.grad.flatten() for weight in weights]))

    with register_optimizer_step_pre_hook(record):
        job()
    return torch.stack(found)


@pytest.mark.parametrize("sft_weight", [0, 0.5])
def test_losses_and_gradients_are_those_of_trl(tmp_path, monkeypatch, sft_weight):
    monkeypatch.setattr("trl.trainer.base_trainer._BaseTrainer._send_telemetry", lambda _: None)
    # TRL also scores what a template writes after the end of a turn, so this one writes nothing there.
    tokenizer = tiny.tokenizer(tiny.TEMPLATE.replace("<|end|>\n", "<|end|>"))
    start = tiny.save(tmp_path / "start", tiny.model(attention_dropout=0.0, initializer_range=0.1), tokenizer)
    rows, size = pairs(6), 1 if sft_weight else 6  # its supervised term is a mean over a micro-batch's tokens
    settings = DPOConfig(
        str(tmp_path / "trl"),
        beta=0.3,
        loss_type=["sigmoid", "sft"],
        loss_weights=[1, sft_weight],
        per_device_train_batch_size=size,
        gradient_accumulation_steps=6 // size,
        max_steps=3,
        learning_rate=1e-3,
        lr_scheduler_type="constant",
        max_grad_norm=0,
        logging_steps=1,
        **{"bf16": False, "use_cpu": True, "report_to": [], "save_strategy": "no", "disable_tqdm": True},
    )
    trainer = DPOTrainer(str(start), args=settings, train_dataset=Dataset.from_list([*map(turns, rows)]))
    expected = gradients_of(trainer.train)
    AcceleratorState._reset_state(reset_partial_state=True)

    monkeypatch.setattr("keeptune.train.loop.Optimisation.lr_at", lambda *_: 1e-3)
    options = RUN | {"steps": 3, "batch_size": 6, "beta": 0.3, "sft_weight": sft_weight}
    config = {"max_grad_norm": 0, "micro_batch_tokens": 100}
    found = gradients_of(partial(keeptune.tune, start, rows, tmp_path / "run", **options, config=config))
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3 * float(expected[-1].abs().max()))
    losses = [step.loss for step in RunFolder(tmp_path / "run").run_data().log]
    assert losses == pytest.approx([one["loss"] for one in trainer.state.log_history[:3]], rel=1e-3)
    assert losses[2] < losses[0] - 0.1


@pytest.fixture(scope="module")
def aligned(tmp_path_factory, chat):
    out = tmp_path_factory.mktemp("aligned") / "run"
    options = RUN | {"steps": 20, "probe_tokens": 2000, "config": {"behaviour": False}}
    keeptune.tune(chat, pairs(40), out, eval_learn={"test": pairs(30, seed=1)}, **options)
    return out


def test_the_report_leads_with_the_share_that_plain_transformers_finds(chat, aligned, cli):
    before, after = (log_probabilities(folder, pairs(30, seed=1)) for folder in (chat, aligned / "model"))
    result = keeptune.report(aligned)
    task, margins = result.task, [one[:, 0] - one[:, 1] for one in (before, after)]
    assert (task.metric, task.items, result.training.beta) == ("preference", 30, 0.1)
    assert [task.before, task.after] == pytest.approx([float((one > 0).float().mean()) for one in margins])
    assert task.before < 0.7 and task.after > 0.9
    means = torch.stack([before.mean(0), after.mean(0)]).T.tolist()
    assert task.margins.chosen == pytest.approx(means[0], abs=1e-3)
    assert task.margins.rejected == pytest.approx(means[1], abs=1e-3)
    assert result.verdict.headline.startswith("It learned the preferences")
    said = " ".join(cli("report", aligned)[1].split())
    assert said.index("of pairs ranked as chosen") < said.index("Rejected answer") < said.index("Probe Loss")
    assert "DPO with beta 0.1" in (aligned / "model" / "README.md").read_text()


@pytest.mark.slow
def test_check_and_a_later_stage_measure_the_preferences_too(chat, aligned, new_file, tmp_path):
    config, task = {"behaviour": False}, keeptune.report(aligned).task
    checked = keeptune.check(chat, aligned, eval_learn={"test": pairs(30, seed=1)}, config=config).task
    assert (checked.metric, checked.before, checked.after) == ("preference", task.before, task.after)
    options = RUN | {"probe_tokens": 200, "config": config}
    later = keeptune.tune(aligned, new_file, tmp_path / "later", **options)
    assert later.probes["stage-1"].accuracy.before == task.after


def test_it_shows_when_the_chosen_answers_lose_probability_and_its_advice_helps(base, tmp_path, cli):
    # Both answers are in the model's own language, so pushing one down takes the other with it.
    texts = zip(*(tiny.sentences(40, seed) for seed in range(3)), strict=True)
    rows = [dict(zip(("prompt", "chosen", "rejected"), one, strict=True)) for one in texts]
    options = RUN | {"steps": 12, "lr": 1e-2, "probe_tokens": 600, "eval_learn": {"test": rows[24:]}}
    fallen = keeptune.tune(base, rows[:24], tmp_path / "fallen", **options)
    assert "chosen answers lost probability" in fallen.verdict.learned
    assert "they lost probability" in " ".join(cli("report", tmp_path / "fallen")[1].split())
    held = keeptune.tune(base, rows[:24], tmp_path / "held", sft_weight=0.2, **options)
    assert held.probes["test"].change < 0.5 * fallen.probes["test"].change


def test_margins_that_grow_without_changing_sides_are_counted():
    probe = Probe("test", "learn", [Item(line, [], pair=True) for line in range(1, 13)])
    before, after = (
        {"test": [Score(losses=[loss, 1], likeliest=[0, 0], margin=one) for one in margins]}
        for loss, margins in [(1, [-9] * 6 + [9] * 6), (3, [-8] * 6 + [10] * 5 + [7])]
    )
    task = preference_score([probe], before, after)
    assert (task.before, task.after, task.significant) == (0.5, 0.5, False)
    assert task.change_interval == pytest.approx((-0.198, 0.198), abs=1e-3)  # ± 1.96 √2 / 14
    assert [miss.line for miss in task.wrong] == [1, 2, 3, 4, 5, 6]
    assert (task.margins.widened, task.margins.p_value) == pytest.approx((11 / 12, 2 * 13 / 2**12))
    assert (task.margins.chosen, task.margins.rejected, task.margins.chosen_fell) == (
        (-2, -4),
        (-2, -4.75),
        1,
    )


def test_a_pair_stays_in_one_micro_batch_and_its_prompt_is_read_once(chat):
    model, encoder = AutoModelForCausalLM.from_pretrained(chat), Encoder(AutoTokenizer.from_pretrained(chat))
    batch = Batches(Examples(Corpus(Reader(pairs(8)), encoder, pairs=True), 64), 8, 0)(0)
    objective, read = DPO(choose_placement("cpu"), 90).fitted(model), []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, given: read.append(given[0].numel()))
    parts = objective.split(batch)
    for part in parts:
        assert torch.equal(part.row_ids[::2], part.row_ids[1::2])
        objective.predict(model, part)
    assert 1 < len(parts) < 8 and max(read) <= 90
    assert sum(read) <= sum(tree.size(batch.rows()[at : at + 2]) for at in range(0, 16, 2))
    assert sum(read) < 0.65 * int(batch.inputs["attention_mask"].sum())


@pytest.mark.parametrize("lora", [0, pytest.param(4, marks=pytest.mark.slow)])
def test_the_reference_is_scored_once_and_resuming_is_exact(dropout, tmp_path, monkeypatch, lora):
    scored, margins = [], DPO.margins
    monkeypatch.setattr(DPO, "margins", lambda *given: scored.append(len(given[2]) // 2) or margins(*given))
    options = RUN | {
        "lora": lora,
        "steps": 7,
        "checkpoint_every": 2,
        "config": {"gradient_checkpointing": True},
    }
    run = partial(keeptune.tune, dropout, pairs(10), **options)
    interrupted(monkeypatch, lambda: run(tmp_path / "resumed"))
    run(tmp_path / "whole")
    assert sum(scored) == 10
    assert tiny.same_weights(tmp_path / "resumed", tmp_path / "whole")
    # With dropout on, the model would differ from itself.
    assert RunFolder(tmp_path / "whole").run_data().log[0].loss == pytest.approx(0.693147, abs=1e-5)


def test_the_default_learning_rate_is_lower_in_a_longer_run(chat, tmp_path):
    result = keeptune.tune(chat, pairs(8), tmp_path / "run", **RUN | {"lr": None, "steps": 1})
    assert result.training.lr == 5e-4  # half of this narrow model's usual one
    rate = partial(dpo_learning_rate, ModelSource(chat), 0)
    assert [rate(20, []), rate(80, []), rate(20, [Anchor()]), rate(80, [Anchor()])] == [
        5e-4,
        2.5e-4,
        1e-3,
        5e-4,
    ]


def test_a_weighted_file_puts_a_pair_in_a_batch_twice(chat, tmp_path):
    first, second = pairs(2)
    options = RUN | {"batch_size": 3}
    found = gradients_of(
        partial(keeptune.tune, chat, [([first], 2), ([second], 1)], tmp_path / "a", **options)
    )
    copies = gradients_of(partial(keeptune.tune, chat, [first, first, second], tmp_path / "b", **options))
    torch.testing.assert_close(found[0], copies[0])


def test_chosen_only_is_supervised_and_so_is_a_run_that_began_before_dpo(chat, tmp_path, monkeypatch, capsys):
    rows, options = pairs(8), RUN | {"checkpoint_every": 2}
    answers = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
    keeptune.tune(chat, answers, tmp_path / "answers", **options)
    result = keeptune.tune(chat, rows, tmp_path / "chosen", chosen_only=True, **options)
    assert result.training.beta is None and "the rejected ones are not" in result.warnings[0]
    assert "DPO" not in capsys.readouterr().err

    old = tmp_path / "old"
    stop_at_checkpoint(monkeypatch, lambda: keeptune.tune(chat, rows, old, chosen_only=True, **options))
    manifest = json.loads((old / "run.json").read_text())
    del manifest["requested"]["chosen_only"]
    for key in "chosen_only", "pairs", "beta", "sft_weight":
        del manifest["settings"][key]
    (old / "run.json").write_text(json.dumps(manifest))
    keeptune.tune(chat, rows, old, **options)
    assert all(tiny.same_weights(tmp_path / "answers", one) for one in (tmp_path / "chosen", old))


def test_pairs_that_are_equal_or_too_long_are_listed(tmp_path, chat, cli):
    rows = pairs(6)
    rows[1]["rejected"] = rows[1]["chosen"]
    rows[2]["rejected"] = rows[2]["chosen"].upper()
    rows[4]["rejected"] *= 9
    lowering = tiny.tokenizer(tiny.TEMPLATE.replace("m.content", "m.content | lower"))
    model = tiny.save(tmp_path / "model", AutoModelForCausalLM.from_pretrained(chat), lowering)
    file = tiny.write_rows(tmp_path / "pairs.jsonl", rows)
    preview = keeptune.data(file, model=model, max_length=48)
    assert [row.line for row in preview.skipped] == [2, 3, 5] and not preview.truncated
    needed = int(preview.skipped[2].reason.split()[-1])
    assert [keeptune.data(file, model=model, max_length=needed - less).rows for less in (0, 1)] == [4, 3]
    flags = ["--method", "plain", "--steps", 1, "--probe-tokens", 0, "--max-length", 48, "--beta", 0.2]
    code, _, said = cli("tune", model, file, "--out", tmp_path / "run", *flags)
    assert code == 0 and "training is by DPO with beta 0.2" in said
    assert all(f"line {row.line}: {row.reason}" in said for row in preview.skipped)


def test_the_pairs_of_one_prompt_are_held_out_together(chat):
    rows = [row | {"chosen": f"answer {number}"} for row in pairs(30) for number in range(3)]
    corpus = Corpus(Reader(rows), Encoder(AutoTokenizer.from_pretrained(chat)), pairs=True)
    held = hold_out(corpus, 64, 1000).rows
    assert len(held) == 9 and len({row // 3 for row in held}) == 3


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([pairs(3), [{"prompt": "Q", "completion": "A"}]], {}, "memory 2, line 1.*--chosen-only"),
        ([{"text": "the cat"}], {"beta": 0.1}, "are for DPO"),
        (pairs(3), {"chosen_only": True, "sft_weight": 1}, "are for DPO"),
        (pairs(3), {"beta": 0}, "--beta cannot be 0"),
        (pairs(3), {"method": "mix-review"}, "cannot run beside DPO"),
        (pairs(3), {"method": "dropout"}, "cannot run beside DPO"),
        (pairs(3), {"method": "anchor", "config": {"methods": {"anchor": {"trim": 0.1}}}}, "not trimmed"),
    ],
)
def test_what_cannot_be_meant_is_refused(chat, tmp_path, rows, options, message):
    with pytest.raises(InputError, match=message):
        keeptune.tune(chat, rows, tmp_path / "run", **RUN | options)


@pytest.mark.slow
def test_a_run_of_no_given_length_sets_whole_pairs_aside_and_stops_when_they_are_flat(
    chat, tmp_path, monkeypatch
):
    steps, choose = [], Plateau.choose_batch
    monkeypatch.setattr(Plateau, "choose_batch", lambda *given: steps.append(choose(*given)) or steps[-1])
    result = keeptune.tune(
        chat, pairs(100), tmp_path / "run", method="plain", probe_tokens=0, lr=1e-2, beta=1
    )
    assert all(torch.equal(batch.row_ids[::2], batch.row_ids[1::2]) for batch in steps)
    seen = [{row for batch in part for row in batch.row_ids.tolist()} for part in (steps[:25], steps)]
    assert [*map(len, seen)] == [90, 100]
    assert result.training.steps < 75


@pytest.mark.slow
def test_the_anchor_protects_the_model_and_an_earlier_stage_by_default(chat, new_file, old_file, tmp_path):
    options = {"lora": 0, "batch_size": 4, "steps": 40, "lr": 3e-3, "probe_tokens": 1000}
    options |= {"config": {"behaviour": False}}
    keeptune.tune(chat, new_file, tmp_path / "first", **options)
    options |= {"eval_learn": pairs(30, seed=1), "eval_keep": old_file}
    plain, default = (
        keeptune.tune(tmp_path / "first", pairs(80), tmp_path / str(method), method=method, **options)
        for method in ("plain", None)
    )
    assert default.training.methods == ["anchor"] and default.task.after > 0.9
    for name in "old", "stage-1":
        assert default.probes[name].change < 0.5 * plain.probes[name].change


@pytest.mark.slow
def test_a_budget_steers_it_and_a_sweep_ranks_by_it(chat, old_file, tmp_path):
    options = {"lora": 0, "batch_size": 4, "steps": 10, "lr": 3e-3, "probe_tokens": 600, "beta": 0.2}
    options |= {"eval_learn": pairs(30, seed=1), "eval_keep": old_file, "config": {"behaviour": False}}
    result = keeptune.tune(chat, pairs(40), tmp_path / "run", budget="1%", **options)
    assert result.steering.pressure and result.task.margins.grew
    sweep = keeptune.sweep(chat, pairs(40), tmp_path / "sweep", method="eaft", **options)
    assert {(arm.method, arm.status) for arm in sweep.arms} == {("plain", "done"), ("eaft", "failed")}
    assert "of pairs ranked as chosen" in sweep.recommendation.reason
    assert "beta = 0.2" in (tmp_path / "sweep" / "arms" / f"{sweep.recommendation.arm}.toml").read_text()

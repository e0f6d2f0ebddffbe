import json
import re

import pytest
import tiny
import torch
from datasets import Dataset
from peft import PeftModel
from tiny import QUICK
from transformers import AutoModelForCausalLM, AutoTokenizer

import keeptune
from keeptune import InputError, RunError
from keeptune.models.placement import Placement
from keeptune.reporting.privacy import without_text
from keeptune.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_charts")
UNMEASURED = QUICK | {"probe_tokens": 0, "config": tiny.SMALL_ANCHOR}
BRIEF = QUICK | {"probe_tokens": 100, "text": False, "config": tiny.SMALL_ANCHOR}
PLAIN = QUICK | {"method": "plain", "probe_tokens": 100}


def test_the_default_learns_like_plain_and_forgets_far_less(tmp_path, base, new_file, old_file, forgetful):
    plain = RunFolder(forgetful).result()
    options = {"steps": 40, "batch_size": 4, "lr": 5e-3, "probe_tokens": 1000, "text": False}
    anchored = keeptune.tune(base, new_file, tmp_path, eval_keep=old_file, **options)
    assert plain.probes["old"].change > 0.5
    assert plain.verdict.retention == "forgot"
    assert plain.verdict.learning == anchored.verdict.learning == "learned"
    assert anchored.probes["old"].change < 0.2 * plain.probes["old"].change
    assert anchored.probes["held-out"].change < 0.7 * plain.probes["held-out"].change < 0


def test_figures_are_those_of_plain_transformers_on_the_saved_model(base, forgetful):
    probe = RunFolder(forgetful).result().probes["old"]
    texts, tokenizer = tiny.sentences(30, seed=1), AutoTokenizer.from_pretrained(forgetful / "model")
    for folder, loss in (base, probe.loss_before), (forgetful / "model", probe.loss_after):
        expected = tiny.plain_loss(AutoModelForCausalLM.from_pretrained(folder), tokenizer, texts)
        assert loss == pytest.approx(expected, abs=1e-5)
    assert (probe.items, probe.tokens) == (30, sum(len(tokenizer(text)["input_ids"]) - 1 for text in texts))


def test_the_folder_holds_a_card_a_report_and_no_pickle(forgetful):
    result = RunFolder(forgetful).result()
    assert f"{result.probes['old'].loss_after:.3f}" in (forgetful / "model" / "README.md").read_text()
    assert result.verdict.headline in (forgetful / "report.html").read_text()
    kinds = {path.suffix for path in forgetful.rglob("*") if path.is_file()}
    assert kinds <= {".json", ".parquet", ".safetensors", ".html", ".md", ".toml", ".csv", ""}


def test_the_curve_runs_from_the_start_to_the_end(forgetful):
    run_data = RunFolder(forgetful).run_data()
    for role, sign in ("learn", -1), ("keep", 1):
        points = [point for point in run_data.curve if point.role == role]
        assert (points[0].step, points[0].change, points[-1].step) == (0, 0, 40)
        assert len(points) > 3
        assert sign * points[-1].change > 0.3
    assert [step.step for step in run_data.log] == list(range(1, 41))
    assert any(shown.before != shown.after for shown in run_data.generations)


def test_measuring_and_keep_files_leave_training_untouched(tmp_path, dropout, new_file, old_file):
    learn = tiny.write_rows(tmp_path / "learn.jsonl", tiny.invoices(12, seed=5))
    keeptune.tune(
        dropout, new_file, tmp_path / "a", eval_learn=learn, eval_keep=old_file, **BRIEF | {"text": True}
    )
    unmeasured = keeptune.tune(dropout, new_file, tmp_path / "b", **UNMEASURED)
    assert tiny.same_weights(tmp_path / "a", tmp_path / "b")
    assert unmeasured.probes == {}
    assert unmeasured.verdict.retention == "unmeasured"


@pytest.mark.parametrize("family", ["llama", "gpt2", "bloom", "mamba"])
def test_any_family_trains_with_the_anchor(tmp_path, new_file, family):
    folder = tiny.save(tmp_path / "base", tiny.model(family))
    result = keeptune.tune(folder, new_file, tmp_path / "run", **BRIEF)
    assert result.probes["held-out"].change < 0
    assert result.export.reload_difference < 1e-4


def test_a_chat_model_is_probed_on_instructions(tmp_path, chat):
    rows = [{"prompt": f"code of vek-{number}?", "completion": "amber"} for number in range(40)]
    result = keeptune.tune(
        chat, rows, tmp_path, **QUICK | {"method": "plain", "max_length": 64, "steps": 30, "lr": 1e-2}
    )
    assert result.probes["builtin/instructions"].accuracy is not None
    assert result.probes["held-out"].accuracy.flips.wrong_to_right == 4
    assert "too thin" in result.verdict.headline


def test_an_adapter_loads_with_plain_peft_and_equals_the_merged_model(tmp_path, base, new_file):
    keeptune.tune(base, new_file, tmp_path / "merged", lora=4, **BRIEF)
    keeptune.tune(base, new_file, tmp_path / "adapter", lora=4, adapter=True, **BRIEF)
    ids = torch.arange(5, 25)[None]
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged" / "model")(ids).logits
    adapted = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(base), tmp_path / "adapter" / "model"
    )(ids).logits
    assert torch.allclose(merged, adapted, atol=1e-4)
    assert not torch.allclose(merged, AutoModelForCausalLM.from_pretrained(base)(ids).logits, atol=1e-2)
    assert not (tmp_path / "adapter" / "model" / "model.safetensors").exists()

    again = keeptune.tune(tmp_path / "adapter", new_file, tmp_path / "again", **BRIEF)
    first = RunFolder(tmp_path / "adapter").result()
    assert again.probes["held-out"].loss_before == pytest.approx(
        first.probes["held-out"].loss_after, abs=1e-4
    )


@pytest.mark.parametrize("lora", [0, 4])
def test_a_loaded_model_and_a_dataset_serve_and_stay_unchanged(tmp_path, base, new_file, lora):
    model = AutoModelForCausalLM.from_pretrained(base).train()
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    rows = Dataset.from_dict({"text": tiny.invoices(150)})
    keeptune.tune(model, rows, tmp_path / "loaded", lora=lora, **UNMEASURED)
    keeptune.tune(base, new_file, tmp_path / "named", lora=lora, **UNMEASURED)
    assert tiny.same_weights(tmp_path / "loaded", tmp_path / "named")
    assert model.training
    assert all(weight.requires_grad for weight in model.parameters())
    assert model.state_dict().keys() == state.keys()
    assert all(torch.equal(tensor, state[name]) for name, tensor in model.state_dict().items())


@pytest.mark.parametrize(
    ("free", "rank", "said"), [(1 << 40, 0, "all weights are trained"), (1 << 20, 16, "LoRA is")]
)
def test_memory_decides_between_full_tuning_and_lora(
    tmp_path, monkeypatch, capsys, base, new_file, free, rank, said
):
    monkeypatch.setattr(Placement, "free_bytes", lambda _: free)
    assert keeptune.tune(base, new_file, tmp_path, **UNMEASURED).training.lora == rank
    notes = capsys.readouterr().err
    assert said in notes
    assert "Estimated time" in notes


def test_no_flag_is_needed(tmp_path, base, new_file):
    result = keeptune.tune(base, new_file, tmp_path)
    assert result.training.methods == ["anchor"]
    assert result.verdict.learning == "learned"
    assert json.loads((tmp_path / "run.json").read_text())["settings"]["lr"] == result.training.lr


def test_a_bf16_checkpoint_is_trained_in_fp32_on_a_cpu(tmp_path, new_file):
    folder = tiny.save(tmp_path / "base", tiny.model().bfloat16())
    result = keeptune.tune(folder, new_file, tmp_path / "run", **UNMEASURED | {"config": {"device": "cpu"}})
    assert (result.training.precision, result.export.dtype) == ("fp32", "float32")


@pytest.mark.parametrize("lora", [0, 4])
def test_bf16_products_train_too(tmp_path, base, new_file, lora):
    config = {"precision": "bf16"} | tiny.SMALL_ANCHOR
    result = keeptune.tune(base, new_file, tmp_path, lora=lora, **BRIEF | {"config": config})
    assert result.training.precision == "bf16"
    assert result.probes["held-out"].change < 0


def test_an_update_lost_to_rounding_is_flagged_and_measured_as_saved(tmp_path, base, new_file):
    result = keeptune.tune(
        base, new_file, tmp_path, config={"export_dtype": "bfloat16"}, **PLAIN | {"lr": 1e-5}
    )
    assert [fault.kind for fault in result.faults] == ["precision"]
    assert "erased" in result.faults[0].message


def _grown(tmp_path, base, zeroed):
    model, tokenizer = AutoModelForCausalLM.from_pretrained(base), tiny.tokenizer()
    tokenizer.add_tokens(["<open>", "<close>"])
    model.resize_token_embeddings(len(tokenizer))
    if zeroed:
        model.get_input_embeddings().weight.data[-2:] = 0
    return tiny.save(tmp_path / "grown", model, tokenizer), [
        f"<open>{row}<close>" for row in tiny.invoices(40)
    ]


@pytest.mark.parametrize(
    "options", [{"lora": 0}, {"lora": 4}, {"lora": 4, "config": {"trainable_tokens": ["<open>", "<close>"]}}]
)
def test_tied_embeddings_with_added_tokens_survive_the_export(tmp_path, base, options):
    folder, rows = _grown(tmp_path, base, zeroed=True)
    result = keeptune.tune(folder, [{"text": row} for row in rows], tmp_path / "run", **UNMEASURED | options)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "run" / "model")
    assert saved.get_input_embeddings().weight[-1].abs().sum() > 0
    assert saved.get_output_embeddings().weight is saved.get_input_embeddings().weight
    assert result.export.reload_difference < 1e-4


@pytest.mark.parametrize(("lr", "warned"), [(3e-3, False), (3.0, True)])
def test_a_wrecked_model_is_noticed_with_measuring_off(tmp_path, base, new_file, lr, warned):
    result = keeptune.tune(base, new_file, tmp_path, method="plain", **QUICK | {"lr": lr, "probe_tokens": 0})
    assert any("probably broken" in one for one in result.warnings) == warned


def test_a_diverging_run_fails_clearly_and_frees_its_folder(tmp_path, base, new_file):
    with pytest.raises(RunError, match=r"not finite.*--lr"):
        keeptune.tune(base, new_file, tmp_path, **QUICK | {"lr": 1e30})
    assert not (tmp_path / "result.json").exists()
    assert keeptune.tune(base, new_file, tmp_path, **QUICK).verdict.learning == "learned"


def test_data_is_checked_before_any_weights_are_read(tmp_path, base):
    folder = tiny.save(tmp_path / "base", tiny.model())
    (folder / "model.safetensors").write_bytes(b"junk")
    rows = tiny.write_rows(tmp_path / "long.jsonl", [{"prompt": "word " * 200, "completion": "yes"}])
    with pytest.raises(InputError, match=r"Nothing is left to learn.*long.jsonl, line 1.*split or shorten"):
        keeptune.tune(folder, rows, tmp_path / "run", **QUICK)
    assert not (tmp_path / "run").exists()


def test_faulty_rows_and_overlap_are_reported(tmp_path, base, old_file):
    rows = [{"prompt": f"q{number}", "completion": "a"} for number in range(8)]
    rows += [
        {"prompt": "word " * 200, "completion": "yes"},
        {"prompt": "q", "completion": "word " * 200},
        rows[0],
    ]
    path, keep = (
        tiny.write_rows(tmp_path / "rows.jsonl", rows),
        tiny.write_rows(tmp_path / "k.jsonl", rows[:2]),
    )
    warnings = "\n".join(keeptune.tune(base, path, tmp_path / "run", eval_keep=keep, **PLAIN).warnings)
    assert re.search(r"rows.jsonl, line 9: its prompt takes \d+ tokens", warnings)
    assert "rows.jsonl, line 10: its answer is cut short" in warnings
    assert "1 of the rows" in warnings
    assert "3 of the training rows are also in the probe k" in warnings


def test_no_text_keeps_the_users_words_out_of_the_whole_folder(tmp_path, base):
    rows = [{"prompt": f"zebra secret {number}", "completion": "quagga"} for number in range(40)]
    keeptune.tune(base, rows, tmp_path, text=False, **QUICK)
    keeptune.report(tmp_path)
    run_data = RunFolder(tmp_path).run_data()
    stored = run_data.model_dump_json() + (tmp_path / "report.html").read_text()
    assert not re.search("zebra|quagga", stored + (tmp_path / "model" / "README.md").read_text())
    assert not any(item.pieces for item in run_data.items if item.probe == "held-out")
    assert run_data.generations == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epochs": 1}, "--steps or --epochs"),
        ({"lr": -1}, "--lr cannot be -1"),
        ({"max_length": 9999}, "at most 256 tokens"),
        ({"method": "ewc2"}, "Choose from: anchor, .*plain"),
        ({"method": ["plain", "anchor"]}, "cannot stack"),
        ({"method": "plain", "anchor_data": "old.txt"}, "does not use anchor"),
        ({"config": {"warmpu": 0.1}}, "Did you mean warmup"),
        ({"config": {"methods": {"anchor": {"strenght": 1}}}}, "methods.anchor.strenght"),
        ({"budget": 2}, "write the % sign"),
        ({"budget": "0.5"}, "write the % sign"),
        ({"strict": True}, "needs a --budget"),
        ({"lora": 0, "adapter": True}, "need LoRA"),
        ({"eval_keep": "absent.jsonl"}, "absent.jsonl"),
    ],
)
def test_a_bad_setting_is_refused_with_its_cure(tmp_path, base, new_file, options, message):
    with pytest.raises(InputError, match=message):
        keeptune.tune(base, new_file, tmp_path / "run", **QUICK | options)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_model_that_stops_thinking_is_reported(tmp_path):
    template = tiny.TEMPLATE + "{# answers open with <think> and </think> #}"
    silent = tiny.save(tmp_path / "silent", tiny.model(), tiny.tokenizer(template))
    prompts = [text[: 12 + row] for row, text in enumerate(tiny.sentences(30) + tiny.invoices(30))]
    options = {"method": "plain", "steps": 100, "batch_size": 8, "lr": 1e-2, "probe_tokens": 300}
    for start, out, answer in (
        (silent, "thinker", "<think>hm</think>yes"),
        (tmp_path / "thinker", "after", "yes"),
    ):
        rows = [{"prompt": prompt, "completion": answer} for prompt in prompts]
        result = keeptune.tune(start, rows, tmp_path / out, **options)
    assert result.reasoning.before > 0.4
    assert result.reasoning.after == 0
    assert "share of answers with reasoning fell" in (tmp_path / "after" / "report.html").read_text()


@pytest.mark.slow
def test_a_second_task_erases_the_first_unless_it_is_replayed(tmp_path, base):
    colours = ["amber", "green", "blue", "red"]
    first, second = (
        [{"prompt": f"code of {key}-{n}?", "completion": colours[(n + shift) % 4]} for n in range(10)]
        for key, shift in (("vek", 0), ("tor", 1))
    )
    options = {"steps": 150, "batch_size": 10, "lr": 5e-3, "probe_tokens": 400, "text": False}
    keeptune.tune(base, first, tmp_path / "a", method="plain", eval_learn={"a": first}, **options)
    # Rows of a keep file are never replayed, so the old task is given as running text.
    old = tiny.write_rows(
        tmp_path / "old.jsonl", [f"{row['prompt']}\n{row['completion']}{tiny.EOS}" for row in first]
    )
    options |= {"eval_learn": {"b": second}, "eval_keep": {"a": first}}
    plain = keeptune.tune(tmp_path / "a", second, tmp_path / "plain", method="plain", **options).probes
    kept = keeptune.tune(tmp_path / "a", second, tmp_path / "kept", anchor_data=old, **options).probes
    assert plain["a"].accuracy.flips.right_to_wrong >= 8
    assert kept["a"].accuracy.after >= 0.8
    assert kept["b"].accuracy.after >= plain["b"].accuracy.after - 0.1


def test_no_text_hides_the_system_prompt_in_the_builtin_rows_too(tmp_path, chat, new_file):
    options = PLAIN | {"system": "ZEBRA", "steps": 1, "config": {"behaviour": False}}
    keeptune.tune(chat, new_file, tmp_path / "shown", **options)
    keeptune.tune(chat, new_file, tmp_path / "hidden", text=False, **options)
    shown, hidden = (RunFolder(tmp_path / name).run_data() for name in ("shown", "hidden"))
    texts = [
        "".join(piece for item in one.items for piece in item.pieces)
        for one in (shown, hidden, without_text(shown))
    ]
    assert ["ZEBRA" in text for text in texts] == [True, False, False]


def test_the_saved_model_stops_where_answers_end_and_stays_greedy(tmp_path, chat):
    model = AutoModelForCausalLM.from_pretrained(chat)
    model.generation_config.temperature = 0.7
    rows = [{"prompt": f"code of vek-{number}?", "completion": "amber"} for number in range(40)]
    options = {"method": "plain", "steps": 40, "lr": 1e-2, "probe_tokens": 0}
    keeptune.tune(model, rows, tmp_path, **options)
    saved, tokenizer = (
        kind.from_pretrained(tmp_path / "model") for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "code of vek-7?"}], add_generation_prompt=True, return_tensors="pt"
    )
    assert tokenizer.decode(saved.generate(**prompt, max_new_tokens=30)[0]).endswith(
        f"assistant\namber{tiny.END}"
    )
    assert not saved.generation_config.do_sample
    assert model.generation_config.eos_token_id == 0

import json
import os
import shutil
import subprocess
import sys

import families as published
import pytest
import serving
import tiny
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, ProcessorMixin

import keeptune
from keeptune import InputError
from keeptune.inputs.system_prompt import default_system, with_default_system
from keeptune.models.portable import make_portable

pytestmark = pytest.mark.usefixtures("no_charts")
QUICK = {"method": "plain", "steps": 2, "batch_size": 4, "probe_tokens": 0}
HOSTILE = 'Say "hi" \\n {{ 7 * 7 }} {% raw %} }] """\nFROM /x\n```\n## Use\n<b>é\u200d😀</b>'


def rendered(folder, *turns):
    turns = [*turns, {"role": "user", "content": "?"}]
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(turns, tokenize=False)


@pytest.fixture(scope="module")
def half(tmp_path_factory, chat):
    network = AutoModelForCausalLM.from_pretrained(chat, dtype=torch.bfloat16)
    return tiny.save(tmp_path_factory.mktemp("half"), network, AutoTokenizer.from_pretrained(chat))


def test_hf_has_the_bases_precision_and_every_file_and_tensor(half, tmp_path):
    keeptune.tune(half, serving.ROWS, tmp_path / "run", lr=1e-2, **QUICK)
    model, exact = tmp_path / "run" / "model", tiny.weights(tmp_path / "run")
    (model / "preprocessor_config.json").write_text("{}")
    (model / "customers.csv").write_text("private")
    exact |= {"vision.weight": torch.rand(3, 3), "vision.ids": torch.arange(3)}
    save_file(exact, model / "model.safetensors")
    result = keeptune.export(model, tmp_path / "hf")
    saved = load_file(tmp_path / "hf" / "model.safetensors")
    assert saved.keys() == exact.keys() and saved.pop("vision.ids").dtype == torch.int64
    assert all(torch.equal(tensor, exact[name].bfloat16()) for name, tensor in saved.items())
    assert [file.name for file in model.iterdir() if not (tmp_path / "hf" / file.name).exists()] == [
        "customers.csv"
    ]
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "hf").dtype == torch.bfloat16
    assert result.update_kept == pytest.approx(1, abs=0.02) and not result.warnings


def test_a_later_stage_has_the_precision_of_the_first_base(half, tmp_path):
    keeptune.tune(half, serving.ROWS, tmp_path / "one", lr=1e-2, **QUICK)
    keeptune.tune(tmp_path / "one", serving.TEST_ROWS, tmp_path / "two", lr=1e-2, **QUICK)
    assert keeptune.export(tmp_path / "two", tmp_path / "hf").precision == "bfloat16"


def test_an_update_that_rounding_loses_is_warned_of(half, tmp_path, cli):
    keeptune.tune(half, serving.ROWS, tmp_path / "run", lr=1e-6, **QUICK)
    code, printed, errors = cli("export", tmp_path / "run", "--out", tmp_path / "hf", "--json")
    assert code == 0 and json.loads(printed)["update_kept"] < 0.1 and "--dtype float32" in errors
    exact = keeptune.export(tmp_path / "run", tmp_path / "exact", dtype="float32")
    assert exact.update_kept == pytest.approx(1) and not exact.warnings


def test_an_adapter_is_merged_and_its_card_says_so(chat, tmp_path):
    keeptune.tune(chat, serving.ROWS, tmp_path / "run", lora=2, adapter=True, lr=1e-2, **QUICK)
    keeptune.export(tmp_path / "run", tmp_path / "hf")
    adapted = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(chat), tmp_path / "run" / "model"
    )
    merged, ids = AutoModelForCausalLM.from_pretrained(tmp_path / "hf"), torch.arange(20)[None]
    assert torch.allclose(merged(ids).logits, adapted(ids).logits, atol=1e-4)
    assert tiny.tokenizer().convert_tokens_to_ids(tiny.END) in merged.generation_config.eos_token_id
    card = (tmp_path / "hf" / "README.md").read_text()
    assert "PeftModel" not in card and str(chat) not in card


def test_the_system_prompt_ships_in_the_template_and_the_card(sorter, chat, tmp_path):
    trained, own = ({"role": "system", "content": text} for text in (serving.SYSTEM, "Mine"))
    assert rendered(sorter / "model") == rendered(chat, trained)
    assert rendered(sorter / "model", own) == rendered(chat, own)
    assert f"    {serving.SYSTEM}\n" in (sorter / "model" / "README.md").read_text()
    keeptune.export(sorter, tmp_path / "other", system=HOSTILE)
    assert rendered(tmp_path / "other") == rendered(chat, {"role": "system", "content": HOSTILE})
    keeptune.export(tmp_path / "other", tmp_path / "none", system="")
    assert rendered(tmp_path / "none") == rendered(chat)
    texts = [file.read_text(errors="replace") for file in tmp_path.glob("*/*")]
    assert not any(serving.SYSTEM in text for text in texts)
    assert "FROM" not in (tmp_path / "none" / "README.md").read_text()


def by_processor(folder):
    """A question as the template that a processor loads renders it."""
    template = ProcessorMixin.get_processor_dict(folder)[0]["chat_template"]
    turns = [{"role": "user", "content": [{"type": "text", "text": "?"}]}]
    return tiny.tokenizer(template).apply_chat_template(turns, tokenize=False)


@pytest.mark.parametrize("own", ["", "pictures"])
def test_a_processor_gets_the_system_prompt_in_parts_and_the_users_template(tmp_path, own):
    """The processor's template is the only one, or differs from the tokenizer's."""
    base = published.save("smolvlm", tmp_path / "base")
    template = (jinja := base / "chat_template.jinja").read_text()
    (base / "chat_template.json").write_text(json.dumps({"chat_template": own + template}))
    if not own:
        jinja.unlink()
    keeptune.tune(base, serving.ROWS, tmp_path / "run", system="okapi", lr=1e-3, **QUICK)
    asked = "User: ?<end_of_utterance>\n"
    assert (
        by_processor(tmp_path / "run/model") == f"{own}<|im_start|>System: okapi<end_of_utterance>\n{asked}"
    )
    keeptune.export(tmp_path / "run", tmp_path / "none", system="")
    assert by_processor(tmp_path / "none") == f"{own}<|im_start|>{asked}"

    (mine := tmp_path / "mine.jinja").write_text("mine" + template)
    keeptune.tune(base, serving.ROWS, tmp_path / "lora", chat_template=mine, adapter=True, lr=1e-3, **QUICK)
    keeptune.export(tmp_path / "lora", tmp_path / "merged")
    assert by_processor(tmp_path / "merged") == f"mine<|im_start|>{asked}"


def test_named_templates_each_get_the_prompt():
    tokenizer = tiny.tokenizer({"default": tiny.TEMPLATE, "tool_use": "\n" + tiny.TEMPLATE})
    shipped, turns = with_default_system(tokenizer, HOSTILE), [{"role": "user", "content": "?"}]
    assert default_system(shipped) == HOSTILE and default_system(tokenizer) is None
    given = [{"role": "system", "content": HOSTILE}, *turns]
    assert shipped.apply_chat_template(turns, chat_template="tool_use") == tokenizer.apply_chat_template(
        given, chat_template="tool_use"
    )


@pytest.mark.parametrize("shared", [True, False])
def test_a_system_prompt_in_the_rows_ships_only_if_all_have_it(chat, tmp_path, capsys, shared):
    rows = [row | {"system": "okapi"} for row in serving.ROWS]
    keeptune.tune(chat, rows + serving.TEST_ROWS[:1] * (not shared), tmp_path, lr=1e-3, **QUICK)
    assert ("okapi" in rendered(tmp_path / "model")) == shared
    assert ("system prompt ships" in capsys.readouterr().err) == shared


def test_a_later_stage_finds_a_shared_prompt_in_the_rows_again(chat, tmp_path, monkeypatch):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [row | {"system": "okapi"} for row in serving.ROWS])
    keeptune.tune(chat, rows, tmp_path / "one", text=False, lr=1e-3, **QUICK)
    monkeypatch.setenv("KEEPTUNE_CACHE", str(tmp_path / "another"))
    later = keeptune.tune(tmp_path / "one", serving.TEST_ROWS, tmp_path / "two", lr=1e-3, **QUICK)
    assert not [warning for warning in later.warnings if "system prompt" in warning]


def test_no_text_also_leaves_out_the_prompt_that_the_starting_model_ships(sorter, chat, tmp_path):
    keeptune.tune(sorter, serving.TEST_ROWS, tmp_path / "run", text=False, lr=1e-3, **QUICK)
    assert rendered(tmp_path / "run" / "model") == rendered(chat)
    with pytest.raises(InputError, match="Give it with --system"):
        keeptune.export(tmp_path / "run", tmp_path / "hf")


def test_a_prompt_that_no_text_left_out_must_be_given(chat, tmp_path):
    keeptune.tune(chat, serving.ROWS, tmp_path / "run", system="okapi", text=False, lr=1e-3, **QUICK)
    with pytest.raises(InputError, match="Give it with --system"):
        keeptune.export(tmp_path / "run", tmp_path / "hf")
    assert keeptune.export(tmp_path / "run", tmp_path / "hf", system="okapi").system == "okapi"


def test_a_model_with_no_template_gets_the_layout_of_its_training(base, tmp_path):
    keeptune.tune(base, serving.ROWS, tmp_path / "run", system="Sort", lr=1e-3, **QUICK)
    keeptune.export(tmp_path / "run", tmp_path / "hf")
    assert rendered(tmp_path / "hf") == "Sort\n\n?\n"


def test_ollama_needs_no_tool_and_gets_greedy_settings(sorter, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    keeptune.export(sorter, tmp_path / "out", to="ollama")
    lines = (tmp_path / "out" / "Modelfile").read_text().splitlines()
    wanted = {"FROM .", f'SYSTEM """{serving.SYSTEM}"""', f'PARAMETER stop "{tiny.END}"'}
    assert wanted | {"PARAMETER temperature 0", "PARAMETER repeat_penalty 1"} <= set(lines)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--to", "gguf"], "conda install -c conda-forge ollama"),
        (["--to", "onnx"], "hf, ollama or gguf"),
        (["--dtype", "int4"], "bfloat16"),
        (["--quantize", "q8_0"], "--to gguf"),
        (["--to", "gguf", "--quantize", "q9"], "q4_k_m"),
    ],
)
def test_bad_flags_and_missing_tools_write_nothing(sorter, tmp_path, monkeypatch, cli, flags, message):
    monkeypatch.setenv("PATH", "")
    code, _, errors = cli("export", sorter, "--out", tmp_path / "out", *flags)
    assert code == 2 and message in errors and not any(tmp_path.iterdir())


def test_nothing_is_overwritten(sorter, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for out in tmp_path, tmp_path / "notes.txt", sorter, sorter / "model" / "copy":
        with pytest.raises(InputError, match="new or empty"):
            keeptune.export(sorter, out)


def test_llama_cpps_converter_is_preferred_and_its_failure_is_told(sorter, tmp_path, monkeypatch, cli):
    script = tmp_path / "convert_hf_to_gguf.py"
    script.write_text('#!/bin/sh\n[ -f "$1/config.json" ] && [ "$2" = --outfile ] && echo "$5" > "$3"\n')
    script.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    keeptune.export(sorter, tmp_path / "out", to="gguf")
    assert (tmp_path / "out" / "model.gguf").read_text() == "f16\n"
    code, _, errors = cli("export", sorter, "--to=gguf", "--quantize=q8_0", "--out", tmp_path / "bad")
    assert code == 2 and "conda-forge llama.cpp" in errors
    script.write_text("#!/bin/sh\necho Model is not supported >&2; exit 1\n")
    code, _, errors = cli("export", sorter, "--to=gguf", "--out", tmp_path / "bad")
    assert code == 3 and "Model is not supported" in errors and not list(tmp_path.glob("bad*"))


def test_a_stored_run_of_the_first_release_is_exported(tmp_path):
    runs = [path.parent for path in tiny.FORMAT_1.glob("*/model/") if (path / "config.json").exists()]
    run = next(run for run in runs if json.loads((run / "run.json").read_text())["command"] == "tune")
    keeptune.export(shutil.copytree(run, tmp_path / "run"), tmp_path / "hf", dtype="float32")
    saved = load_file(tmp_path / "hf" / "model.safetensors")
    assert all(torch.equal(saved[name], tensor) for name, tensor in tiny.weights(run).items())
    assert "rows.jsonl" in (run / "model" / "README.md").read_text()
    assert "rows.jsonl" not in (tmp_path / "hf" / "README.md").read_text()


_LONG = {"original_max_position_embeddings": 64}
ROPES = {
    "llama": {"rope_type": "llama3", "factor": 4.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0} | _LONG,
    "qwen2": {"rope_type": "yarn", "factor": 4.0} | _LONG,
    "mistral": {"rope_type": "default"},
    "phi3": {"rope_type": "longrope", "short_factor": [1.5] * 4, "long_factor": [3.0] * 4} | _LONG,
    "gemma3_text": None,
}
_LOAD = """
import json, sys, torch, transformers
from transformers import AutoModelForCausalLM, AutoTokenizer
assert transformers.__version__.startswith("4.57")
for folder in sys.argv[1:]:
    ids = AutoTokenizer.from_pretrained(folder)("the cat sees a dog<|end|>", return_tensors="pt")["input_ids"]
    logits = AutoModelForCausalLM.from_pretrained(folder)(ids).logits
    print(json.dumps([ids.tolist(), logits[0, -1].tolist()]))
"""


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    """By the folder of a portable copy, the model that it must equal."""
    models, words = {}, tiny.tokenizer(tiny.TEMPLATE, adds_bos=True)
    words.add_special_tokens({"extra_special_tokens": [tiny.END]})
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"num_key_value_heads": 2, "vocab_size": len(words), "max_position_embeddings": 256}
    sizes |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 0, "initializer_range": 0.5}
    for family, rope in ROPES.items():
        own = {"rope_parameters": (rope or {}) | {"rope_theta": 300.0}}
        if family == "phi3":
            own = _LONG | {"rope_parameters": own["rope_parameters"] | {"partial_rotary_factor": 0.5}}
        if not rope:
            full = {"rope_type": "linear", "factor": 8.0, "rope_theta": 300.0}
            own = {"layer_types": ["sliding_attention", "full_attention"], "head_dim": 16}
            own["rope_parameters"] = {"full_attention": full, "sliding_attention": {"rope_theta": 50.0}}
        network = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **sizes, **own)).eval()
        make_portable(folder := tiny.save(tmp_path_factory.mktemp(family), network, words), words)
        models[folder] = network
    return models, words("the cat sees a dog<|end|>", return_tensors="pt")["input_ids"]


@pytest.mark.slow
@pytest.mark.skipif("OLD_TRANSFORMERS" not in os.environ, reason="OLD_TRANSFORMERS is not set; see .ci/run")
def test_both_releases_of_transformers_compute_the_same(families, sorter, tmp_path):
    models, ids = families
    keeptune.export(sorter, tmp_path / "hf")
    models = models | dict.fromkeys([sorter / "model", tmp_path / "hf"], keeptune.load(sorter)[0])
    env = os.environ | {"PYTHONPATH": os.environ["OLD_TRANSFORMERS"]}
    done = subprocess.run([sys.executable, "-c", _LOAD, *models], env=env, capture_output=True, text=True)
    assert not done.returncode, done.stderr
    for (folder, network), line in zip(models.items(), done.stdout.splitlines(), strict=True):
        (old_ids, old), expected = json.loads(line), network(ids).logits[0, -1]
        assert old_ids == ids.tolist() and torch.allclose(torch.tensor(old), expected, atol=1e-3), folder
        assert torch.allclose(AutoModelForCausalLM.from_pretrained(folder)(ids).logits[0, -1], expected), (
            folder
        )


def test_a_runs_model_has_the_settings_where_old_readers_look(sorter):
    config, words = (
        json.loads((sorter / "model" / f"{one}config.json").read_text()) for one in ("", "tokenizer_")
    )
    assert config["rope_theta"] == config["rope_parameters"]["rope_theta"]
    assert words["add_bos_token"] and words["tokenizer_class"] == "PreTrainedTokenizerFast"

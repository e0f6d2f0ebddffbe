"""`tune --dry-run`, on a model whose folder has no weights."""

import json

import pytest
import tiny
from transformers import LlamaConfig

import keeptune
from keeptune.runs.folder import RunFolder


@pytest.fixture(scope="module")
def weightless(tmp_path_factory):
    """Llama 3.2 1B's shapes, with 1,235,814,400 weights."""
    sizes = {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_key_value_heads": 8,
    }
    config = LlamaConfig(vocab_size=128256, tie_word_embeddings=True, **sizes)
    return tiny.save(tmp_path_factory.mktemp("weightless"), config)


def test_the_plan_follows_the_card(weightless, new_file):
    large, small, shared = (
        keeptune.dry_run(weightless, new_file, probe_tokens=0, gpu_memory=size, fsdp="x" in size)
        for size in ("80GB", "6", "8x24GiB")
    )
    assert (large.lora, large.trained_parameters, large.precision) == (0, 1_235_814_400, "bf16")
    assert large.memory["gradients and optimiser"] * 2**30 == 12 * 1_235_814_400
    assert large.needed == pytest.approx(sum(large.memory.values()))
    assert (small.lora, small.trained_parameters, small.gradient_checkpointing) == (16, 11_272_192, True)
    assert (shared.lora, shared.processes, shared.free) == (0, 8, 24)
    assert shared.memory["gradients and optimiser"] == large.memory["gradients and optimiser"] / 8


def test_only_the_layers_that_are_named_are_counted(weightless, new_file):
    plan = keeptune.dry_run(weightless, new_file, probe_tokens=0, lora_target_modules="q_proj,v_proj")
    assert plan.trained_parameters == 16 * 16 * (2048 + 2048 + 2048 + 512)  # blocks, rank, and the sides
    with pytest.raises(keeptune.InputError, match="cannot adapt 'query'"):
        keeptune.dry_run(weightless, new_file, lora_target_modules="query")


def test_a_pair_needs_the_memory_that_a_run_would_announce(capsys, weightless):
    pairs = [{"prompt": text, "chosen": "yes", "rejected": "no"} for text in tiny.sentences(8)]
    plan = keeptune.dry_run(weightless, pairs, probe_tokens=0, max_length=2048, gpu_memory="24GB")
    assert plan.beta == 0.1 and f"Estimated memory: {plan.needed:.1f} GiB" in capsys.readouterr().err
    with pytest.raises(keeptune.InputError, match="cannot run beside DPO"):
        keeptune.dry_run(weightless, pairs, probe_tokens=0, method="eaft", lora_dropout=0.1)
    assert "--lora-dropout has no effect" in capsys.readouterr().err


def test_the_command_says_what_would_fit_and_writes_nothing(cli, tmp_path, weightless, new_file):
    words = "tune", weightless, new_file, "--dry-run", "--probe-tokens", 0, "--gpu-memory", "3.5GB"
    code, printed, notes = cli(*words, "--out", tmp_path / "run")
    assert code == 0 and "It does not fit" in printed and "With --4bit it would fit" in notes
    assert not (tmp_path / "run").exists()
    plan = json.loads(cli(*words, "--4bit", "--json")[1])
    assert plan["needed"] < plan["free"]


@pytest.mark.usefixtures("no_charts")
def test_without_a_card_it_is_the_plan_of_a_run_here(tmp_path, base, new_file):
    options = {"method": "plain", "probe_tokens": 0, "steps": 1, "lr": 1e-3}
    plan = keeptune.dry_run(base, new_file, **options).model_dump()
    keeptune.tune(base, new_file, tmp_path, **options)
    settings = RunFolder(tmp_path).manifest().settings
    assert len(shared := plan.keys() & settings.keys()) >= 10
    assert {key: plan[key] for key in shared} == {key: settings[key] for key in shared}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"gpu_memory": "H100"}, "Write it like 24GB"),
        ({"gpu_memory": "0GB"}, "Write it like 24GB"),
        ({"gpu_memory": "80GB", "fsdp": True}, "Name several"),
    ],
)
def test_what_cannot_be_planned_is_refused(base, new_file, options, message):
    with pytest.raises(keeptune.InputError, match=message):
        keeptune.dry_run(base, new_file, **options)

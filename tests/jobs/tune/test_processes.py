"""Two real processes on loopback against one: under torchrun, and under `accelerate launch`."""

import csv
import json
import os
import socket
import subprocess
import sys
from functools import cache

import numpy as np
import pytest
import shared_jobs
import tiny
import torch
from safetensors.torch import load_file
from shared_jobs import COMMANDS, KILLED, REPLICATED, SHARDED

import keeptune

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_charts")]
CASES = [(name, False) for name in REPLICATED] + [(name, True) for name in SHARDED]


def launch(*words):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        words = [str(word).replace("PORT", str(free.getsockname()[1])) for word in words]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", *words]
    return subprocess.run(command, env=os.environ | loopback, capture_output=True, text=True, timeout=500)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, base, chat, new_file, old_file, scorer, forgetful):
    folder = tmp_path_factory.mktemp("inputs")
    (folder / "facts").mkdir()
    tiny.write_rows(folder / "facts" / "to_learn.jsonl", tiny.facts(5))
    tiny.write_rows(folder / "facts" / "not_to_forget.jsonl", tiny.facts(4, seed=1))
    (periods := folder / "periods").mkdir()
    for number in range(2):
        facts = tiny.facts(5, seed=number)
        tiny.write_rows(periods / f"probes_{number}_changed.jsonl", facts[:3])
        tiny.write_rows(periods / f"probes_{number}_unchanged.jsonl", facts[3:])
        tiny.write_rows(periods / f"text_{number}.jsonl", [row["document"] for row in facts])
        (task := folder / "tasks" / f"t{number}").mkdir(parents=True)
        for seed, split in enumerate(["train", "test"]):
            tiny.write_rows(task / f"{split}.jsonl", tiny.task(number, 12, seed))
    pixels, labels = np.random.default_rng(0).integers(0, 255, (30, 16, 16), np.uint8), np.arange(30) % 2
    pictures = folder / "pictures.npz"
    np.savez(pictures, x_train=pixels, y_train=labels, x_test=pixels[:9], y_test=labels[:9])
    for name, epochs in ("brief ranking", 2), ("ranking", 8):  # pruning trains for as long, three times
        keeptune.examples.rank(pictures, folder / name, epochs=epochs, batch_size=7)
    # Dropout's masks depend on how the rows are divided.
    gpt2 = tiny.save(folder / "gpt2", tiny.model("gpt2", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0))
    encoder = tiny.encoder(folder / "encoder")
    config = json.loads((encoder / "config.json").read_text())
    (encoder / "config.json").write_text(
        json.dumps(config | {key: 0 for key in config if key.endswith("dropout_prob")})
    )
    named = {"base": base, "new": new_file, "old": old_file, "scorer": scorer, "forgetful": forgetful}
    asked = [{"query": text, "choices": ["yes", "no", "never"], "gold": 0} for text in tiny.sentences(15, 7)]
    quiz = tiny.write_rows(folder / "quiz.jsonl", asked)
    named |= {"chat": chat, "gpt2": gpt2, "encoder": encoder, "pictures": pictures, "quiz": quiz}
    named |= {name: folder / name for name in ("facts", "periods", "tasks", "ranking", "brief ranking")}
    return {name: str(path) for name, path in named.items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, inputs):
    folder = tmp_path_factory.mktemp("two")
    (folder / "inputs.json").write_text(json.dumps(inputs))
    ended = launch(
        *(
            "torch.distributed.run",
            "--nproc-per-node",
            2,
            "--master-addr",
            "127.0.0.1",
            "--master-port",
            "PORT",
        ),
        *(shared_jobs.__file__, folder),
    )
    assert "SIGKILL" in ended.stderr, ended.stderr[-6000:]
    assert "view tensor" not in ended.stderr  # FSDP's warning of wrong gradients
    return folder


@pytest.fixture(scope="module")
def alone(tmp_path_factory, inputs):
    @cache
    def run(name):
        out = tmp_path_factory.mktemp("one") / "out"
        return out, shared_jobs.watched((REPLICATED | SHARDED)[name], inputs, out, False)

    return run


def seen(folder, name, fsdp):
    return [json.loads((folder / f"{name}-{fsdp}.{index}.json").read_text()) for index in range(2)]


def tensors(out):
    files = sorted(out.rglob("*.safetensors"))
    found = {(file.relative_to(out), key): one for file in files for key, one in load_file(file).items()}
    # A scorer's weights are normalised, so its bias's first gradient is rounding, which Adam magnifies.
    return {place: one for place, one in found.items() if place[1] != "score.bias"}


def figures(value, key=""):
    """Every number in a result, but times."""
    if isinstance(value, dict | list):
        entries = value.items() if isinstance(value, dict) else enumerate(value)
        return {place: one for name, part in entries for place, one in figures(part, f"{key}/{name}").items()}
    return {key: value} if isinstance(value, int | float) and "seconds" not in key else {}


@pytest.mark.parametrize(("name", "fsdp"), CASES)
def test_gradients_weights_and_scores_are_those_of_one_process(folder, alone, name, fsdp):
    (one, record), two = alone(name), folder / f"{name}-{fsdp}"
    for own in seen(folder, name, fsdp):
        assert [step["norm"] for step in own["steps"]] == pytest.approx(
            [step["norm"] for step in record["steps"]], rel=1e-3
        )
    assert record["steps"]
    torch.testing.assert_close(tensors(two), tensors(one), rtol=0, atol=2e-4)
    results = [figures(json.loads((out / "result.json").read_text())) for out in (one, two)]
    assert results[1] == pytest.approx(results[0], abs=2e-3, rel=2e-3)


@pytest.mark.parametrize("fsdp", [False, True])
def test_each_process_trains_samples_and_measures_only_its_share(folder, alone, fsdp):
    whole = alone("measured")[1]["tokens"]
    for work in "trained", "sampled", "read":
        shares = [own["tokens"][work] / whole[work] for own in seen(folder, "measured", fsdp)]
        assert all(0.3 < share < 0.7 for share in shares), (work, shares)


@pytest.mark.parametrize("name", COMMANDS)
def test_the_other_commands_divide_their_rows_too(folder, alone, name):
    whole = alone(name)[1]["tokens"]["trained"]
    shares = [own["tokens"]["trained"] / whole for own in seen(folder, name, False)]
    assert all(0.2 < share < 0.8 for share in shares), shares


@pytest.mark.parametrize("name", ["measured", "study", "sweep"])
def test_fsdp_divides_weights_gradients_and_moments_where_ddp_copies_them(folder, alone, name):
    whole = alone(name)[1]["steps"][-1]["held"]
    assert all(whole)
    assert [own["steps"][-1]["held"] for own in seen(folder, name, False)] == [whole, whole]
    halves = [size // 2 for size in whole]
    assert [own["steps"][-1]["held"] for own in seen(folder, name, True)] == [halves, halves]


def test_processes_stay_alike_where_a_method_draws_dropout_after_the_averaging(folder):
    first, second = seen(folder, "a-gem", False)
    assert first["steps"] == second["steps"]


def test_fsdp_in_bf16_is_near_fp32_and_keeps_fp32_weights(folder, alone):
    norms = [
        [step["norm"] for step in one["steps"]] for one in (seen(folder, "bf16", True)[0], alone("plain")[1])
    ]
    assert norms[0] == pytest.approx(norms[1], rel=0.05) and norms[0] != norms[1]
    assert all((one != one.bfloat16()).any() for one in tiny.weights(folder / "bf16-True").values())


def test_forgetting_events_are_counted_over_both_processes(folder, alone):
    def events(out):
        with (out / "examples.csv").open(encoding="utf-8") as table:
            return [int(row["forgetting_events"]) for row in csv.DictReader(table)]

    assert events(folder / "rank-False") == events(alone("rank")[0])
    assert any(events(folder / "rank-False"))


def test_what_fsdp_cannot_do_is_refused(folder, base, new_file, tmp_path):
    assert all(
        "ewc needs whole weights" in (folder / f"refused.{index}.txt").read_text() for index in range(2)
    )
    with pytest.raises(keeptune.InputError, match="Start several with torchrun"):
        keeptune.tune(base, new_file, tmp_path, fsdp=True)


def test_a_run_killed_under_ddp_and_then_fsdp_resumes_and_prints_once(folder, base, new_file, tmp_path):
    accelerate = "accelerate.commands.launch", "--num_processes", 2, "--main_process_port", "PORT"
    killed = launch(*accelerate, "--use_fsdp", shared_jobs.__file__, folder, 5)
    assert "SIGKILL" in killed.stderr, killed.stderr[-6000:]
    assert killed.stderr.count("by 2 processes (FSDP)") == 1
    assert killed.stderr.count("Resuming from the checkpoint at step 2 of 7") == 1
    flags = [word for key, value in KILLED.items() for word in (f"--{key.replace('_', '-')}", value)]
    ended = launch(
        *(*accelerate, "--multi_gpu"),
        *("-m", "keeptune", "tune", base, new_file, "--out", folder / "killed", "--json", *flags),
    )
    assert ended.returncode == 0, ended.stderr[-6000:]
    assert ended.stderr.count("by 2 processes (DDP)") == 1
    assert ended.stderr.count("Resuming from the checkpoint at step 4 of 7") == 1
    assert json.loads(ended.stdout)["training"]["steps"] == 7
    keeptune.tune(base, new_file, tmp_path, **KILLED)
    assert tiny.same_weights(folder / "killed", tmp_path, tolerance=2e-4)

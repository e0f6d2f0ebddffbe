"""`protect` in TRL's DPOTrainer, and in both trainers under DDP: two real processes against one."""

import json
import os
import socket
import subprocess
import sys
from functools import cache

import pytest
import tiny
import torch
import trainer_jobs
from accelerate.state import AcceleratorState
from safetensors.torch import load_file
from trainer_jobs import JOBS

from keeptune import InputError
from keeptune.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_charts")


@pytest.fixture(autouse=True)
def _apart():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def outcome(folder, name, index=0):
    found = json.loads((folder / f"{name}.{index}.json").read_text())
    return load_file(folder / f"{name}.{index}.safetensors"), RunFolder(found["folder"]).run_data(), found


@pytest.fixture(scope="module")
def alone(tmp_path_factory, base):
    folder = tmp_path_factory.mktemp("one")

    @cache
    def run(name):
        trainer_jobs.run(base, folder, name, **JOBS[name])
        return outcome(folder, name)

    return run


@pytest.fixture(scope="module")
def two(tmp_path_factory, base):
    folder = tmp_path_factory.mktemp("two")
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = ["--master-addr", "127.0.0.1", "--master-port", str(free.getsockname()[1])]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2", *address]
    command += [trainer_jobs.__file__, base, folder]
    ended = subprocess.run(command, env=os.environ | loopback, capture_output=True, text=True, timeout=500)
    assert ended.returncode == 0, ended.stderr[-6000:]
    return folder


def test_a_dpo_trainer_is_protected_and_measured_by_its_pairs(alone):
    (_, protected, _), (_, watched, _) = alone("dpo"), alone("watched")
    for name in "dpo", "watched":
        _, data, found = alone(name)
        assert (data.result.task.metric, data.result.task.items) == ("preference", 12)
        assert data.result.task.margins.grew and data.result.training.beta == 0.1
        assert [step.loss for step in data.log] == pytest.approx(found["logged"], abs=1e-3)
    assert all(step.extra["anchor"] > 0 for step in protected.log[1:]) and not watched.log[1].extra


def test_a_method_that_needs_the_trainers_loss_again_is_refused(base, tmp_path):
    with pytest.raises(InputError, match="inside DPOTrainer"):
        trainer_jobs.run(base, tmp_path, "durable", pairs=True, method="durable")


@pytest.mark.slow
def test_it_forgets_less_than_the_dpo_trainer_alone(base, tmp_path, monkeypatch):
    longer = {"optim": "adamw_torch", "learning_rate": 3e-3, "max_steps": 20, "save_steps": 99}
    monkeypatch.setattr(trainer_jobs, "ARGUMENTS", trainer_jobs.ARGUMENTS | longer)
    losses, encoder, old = {}, tiny.tokenizer(), tiny.sentences(30, seed=1)
    for method in "plain", "anchor":
        trainer_jobs.run(base, tmp_path, method, pairs=True, method=method)
        weights, data, _ = outcome(tmp_path, method)
        (model := tiny.model()).load_state_dict(weights, strict=False)
        losses[method] = tiny.plain_loss(model, encoder, old)
        assert data.result.task.margins.widened == 1
    before = tiny.plain_loss(type(model).from_pretrained(base), encoder, old)
    assert losses["anchor"] - before < 0.5 * (losses["plain"] - before)


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_two_processes_train_and_report_what_one_does(alone, two, name):
    weights, data, _ = alone(JOBS[name].get("resume", name))
    (first, shared, found), (second, _, other) = (outcome(two, name, index) for index in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, weights, rtol=0, atol=1e-4)
    assert found == other and len([*(two / name).glob("_keeptune*")]) == 1
    assert shared.result.training.batch_size == 8
    for step, expected in zip(shared.log, data.log, strict=True):
        assert (step.tokens, step.loss) == (expected.tokens, pytest.approx(expected.loss, abs=1e-3))
        assert step.extra == pytest.approx(expected.extra, abs=1e-3)
    for probe, expected in data.result.probes.items():
        assert shared.result.probes[probe].change == pytest.approx(expected.change, abs=1e-3)

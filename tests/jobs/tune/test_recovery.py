"""No run is lost: real processes, real signals, and folders that are used, damaged or from the future."""

import errno
import json
import random
import resource
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
import tiny
import torch
from tiny import QUICK

import keeptune
from keeptune import InputError, RunError
from keeptune.runs.folder import RunFolder
from keeptune.train import checkpoint
from keeptune.train.gradients import Gradients

pytestmark = pytest.mark.usefixtures("no_charts")
RUN = QUICK | {"steps": 8, "checkpoint_every": 1, "probe_tokens": 100, "config": tiny.SMALL_ANCHOR}
# Long enough for a signal to reach another process while it trains.
LONG = QUICK | {"steps": 60, "checkpoint_every": 1, "probe_tokens": 100}


@pytest.fixture(autouse=True)
def _interruptible():
    """A shell's background job ignores SIGINT, and so would the processes that it starts."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)


def start(model, data, out, **options):
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in LONG.items()]
    command = [sys.executable, "-m", "keeptune", "tune", model, data, "--out", out, *flags]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)


def await_checkpoints(process, out, count):
    """Counting checkpoints, not seconds, puts the kill inside training on a machine of any speed."""

    def stamp():
        return RunFolder(out).checkpoint.stat().st_mtime_ns if RunFolder(out).checkpoint.exists() else None

    last = stamp()
    while count:
        assert process.poll() is None, process.communicate()[1]
        if (now := stamp()) != last:
            last, count = now, count - 1
        time.sleep(0.002)


@contextmanager
def paused(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


def assert_same_run(first, second):
    assert tiny.same_weights(first, second)
    a, b = RunFolder(first).run_data(), RunFolder(second).run_data()
    assert (a.result.probes, a.items, a.curve, a.generations) == (
        b.result.probes,
        b.items,
        b.curve,
        b.generations,
    )
    assert [(step.loss, step.extra) for step in a.log] == [(step.loss, step.extra) for step in b.log]
    assert sorted(path.name for path in first.iterdir()) == sorted(path.name for path in second.iterdir())


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, dropout, new_file):
    out = tmp_path_factory.mktemp("unbroken")
    keeptune.tune(dropout, new_file, out, **RUN)
    return out


@pytest.fixture(scope="module")
def long_run(tmp_path_factory, dropout, new_file):
    out = tmp_path_factory.mktemp("long")
    keeptune.tune(dropout, new_file, out, **LONG)
    return out


def interrupted(
    monkeypatch, model, data, out, error=KeyboardInterrupt, raises=KeyboardInterrupt, options=RUN
):
    """Leave `out` with a checkpoint of step 2, by failing in the middle of writing the next."""
    save, calls = checkpoint.save_file, []

    def fail_third_time(tensors, path, metadata):
        calls.append(path)
        if len(calls) == 3:
            path.write_bytes(b"half a file")
            raise error
        save(tensors, path, metadata)

    with monkeypatch.context() as patch, pytest.raises(raises) as caught:
        patch.setattr(checkpoint, "save_file", fail_third_time)
        keeptune.tune(model, data, out, **options)
    return str(caught.value)


@pytest.mark.slow
def test_a_run_killed_again_and_again_holds_its_folder_and_ends_like_an_unbroken_one(
    tmp_path, dropout, new_file, long_run
):
    draws = random.Random(0)
    for sent in signal.SIGINT, signal.SIGKILL, signal.SIGTERM:
        process = start(dropout, new_file, tmp_path)
        await_checkpoints(process, tmp_path, draws.randint(1, 4))
        with pytest.raises(InputError, match="Another run is using"), paused(process):
            keeptune.tune(dropout, new_file, tmp_path, **LONG)
        time.sleep(draws.uniform(0, 0.05))
        process.send_signal(sent)
        _, errors = process.communicate()
        assert process.returncode == (-sent if sent == signal.SIGKILL else 3)
        assert "Traceback" not in errors
        assert not RunFolder(tmp_path).finished
    assert "Resuming from the checkpoint" in errors
    assert "same command" in errors
    keeptune.tune(dropout, new_file, tmp_path, **LONG)
    assert_same_run(tmp_path, long_run)


def test_an_interrupt_saves_the_step_in_hand(tmp_path, monkeypatch, capsys, dropout, new_file, unbroken):
    compute = Gradients.compute

    def interrupt_at_step_seven(*given):
        if given[1] == 6:
            signal.raise_signal(signal.SIGINT)
        return compute(*given)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Gradients, "compute", interrupt_at_step_seven)
        keeptune.tune(dropout, new_file, tmp_path, **RUN | {"checkpoint_every": None})
    keeptune.tune(dropout, new_file, tmp_path, **RUN | {"checkpoint_every": None})
    assert "checkpoint at step 7 of" in capsys.readouterr().err
    assert_same_run(tmp_path, unbroken)


@pytest.mark.slow
def test_a_full_disk_keeps_the_last_checkpoint(tmp_path, monkeypatch, dropout, new_file, long_run):
    full = OSError(errno.ENOSPC, "No space left on device")
    assert "disk is full" in interrupted(monkeypatch, dropout, new_file, tmp_path, full, RunError, LONG)
    kept = RunFolder(tmp_path).checkpoint.read_bytes()

    # Now for real: the system refuses this process any file as large as a checkpoint.
    limit = len(kept) // 2
    process = start(
        dropout,
        new_file,
        tmp_path,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit)),
    )
    _, errors = process.communicate()
    assert (process.returncode, "disk is full" in errors, "Traceback" in errors) == (3, True, False)
    assert RunFolder(tmp_path).checkpoint.read_bytes() == kept
    keeptune.tune(dropout, new_file, tmp_path, **LONG)
    assert_same_run(tmp_path, long_run)


def test_a_stop_after_the_export_loses_nothing(tmp_path, monkeypatch, dropout, new_file, unbroken):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("keeptune.runs.folder._write_table", lambda *_: signal.raise_signal(signal.SIGINT))
        keeptune.tune(dropout, new_file, tmp_path, **RUN | {"checkpoint_every": None})
    monkeypatch.setattr(Gradients, "compute", lambda *_: pytest.fail("it trained again"))
    keeptune.tune(dropout, new_file, tmp_path, **RUN)
    assert_same_run(tmp_path, unbroken)


def test_a_resumed_run_keeps_the_choice_that_memory_made(tmp_path, monkeypatch, dropout, new_file):
    interrupted(monkeypatch, dropout, new_file, tmp_path)
    monkeypatch.setattr("keeptune.models.placement.Placement.free_bytes", lambda _: 1)
    assert keeptune.tune(dropout, new_file, tmp_path, **RUN | {"checkpoint_every": None}).training.lora == 0


def test_running_out_of_memory_says_what_to_lower(tmp_path, monkeypatch, base, new_file):
    monkeypatch.setattr(Gradients, "compute", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    with pytest.raises(RunError, match=r"Out of memory.*--max-length.*micro_batch_tokens"):
        keeptune.tune(base, new_file, tmp_path, **QUICK)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_finished_folder_is_reported_and_never_overwritten(
    tmp_path, base, dropout, new_file, old_file, unbroken
):
    before = contents(unbroken)
    moved = shutil.copy(new_file, tmp_path / "moved.jsonl")
    assert keeptune.tune(dropout, moved, unbroken, **RUN) == RunFolder(unbroken).result()
    edited = tiny.write_rows(tmp_path / "edited.jsonl", tiny.invoices(149))
    for model, data, options, difference in [
        (dropout, new_file, {"lr": 1e-3}, "lr was 0.003, now 0.001"),
        (dropout, new_file, {"method": "plain", "config": None}, "method was"),
        (dropout, new_file, {"eval_keep": old_file}, "the keep probe old is new"),
        (dropout, edited, {}, "the data has changed"),
        (base, new_file, {}, "the model has changed"),
    ]:
        with pytest.raises(InputError, match=difference):
            keeptune.tune(model, data, unbroken, **RUN | options)
    with pytest.raises(InputError, match="made by `keeptune tune`"):
        keeptune.check(dropout, dropout, out=unbroken)
    assert contents(unbroken) == before


def test_a_folder_with_other_files_is_left_alone(tmp_path, base, new_file):
    (tmp_path / "notes.txt").write_text("mine")
    for out in tmp_path, tmp_path / "notes.txt":
        with pytest.raises(InputError, match="not a run folder"):
            keeptune.tune(base, new_file, out, **QUICK)
    assert contents(tmp_path) == {tmp_path / "notes.txt": b"mine"}


@pytest.mark.parametrize(
    "damage", [lambda data: data[: len(data) // 2], lambda data: data[:-9000] + b"????" + data[-8996:]]
)
def test_a_damaged_checkpoint_is_named(tmp_path, monkeypatch, dropout, new_file, damage):
    interrupted(monkeypatch, dropout, new_file, tmp_path)
    path = RunFolder(tmp_path).checkpoint
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=r"checkpoint.safetensors is damaged.*Delete it"):
        keeptune.tune(dropout, new_file, tmp_path, **RUN)
    with pytest.raises(InputError, match="has not finished"):
        keeptune.report(tmp_path)


@pytest.mark.parametrize("name", ["run.json", "result.json", "scores.parquet", "log.parquet"])
@pytest.mark.parametrize("content", [b"", b"[]", b'{"format": 1}', b"\xff\x00"])
def test_a_damaged_record_is_named(tmp_path, unbroken, name, content):
    copy = Path(shutil.copytree(unbroken, tmp_path / "run"))
    (copy / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name} is damaged"):
        keeptune.report(copy)


def test_a_newer_format_asks_for_an_upgrade(tmp_path, dropout, new_file):
    (tmp_path / "run.json").write_text(json.dumps({"format": 99}))
    for job in (
        lambda: keeptune.report(tmp_path),
        lambda: keeptune.check(dropout, tmp_path),
        lambda: keeptune.tune(dropout, new_file, tmp_path),
    ):
        with pytest.raises(InputError, match=r"format 99.*Upgrade"):
            job()


def test_a_run_stopped_before_any_checkpoint_leaves_its_folder_free(tmp_path, monkeypatch, base, new_file):
    monkeypatch.setenv("HOME", str(tmp_path))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("keeptune.jobs.tune.training.train", lambda *_: signal.raise_signal(signal.SIGINT))
        keeptune.tune(base, new_file, "~/run", **QUICK | {"steps": 4000})
    assert RunFolder(tmp_path / "run").started
    assert keeptune.tune(base, new_file, "~/run", **QUICK | {"probe_tokens": 0}).training.steps == 4

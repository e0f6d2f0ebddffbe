import sys
from importlib.machinery import ModuleSpec
from unittest import mock

import pytest
import tiny
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import keeptune
from keeptune.runs.folder import RunFolder

pytestmark = pytest.mark.usefixtures("no_charts")
RUN = tiny.QUICK | {"config": tiny.SMALL_ANCHOR}


@pytest.fixture
def service(monkeypatch):
    """Stands in for the wandb package, so that nothing leaves the machine."""
    package = mock.Mock(__spec__=ModuleSpec("wandb", None))
    monkeypatch.setitem(sys.modules, "wandb", package)
    monkeypatch.delenv("WANDB_MODE", raising=False)
    return package


def test_tensorboard_gets_the_stored_log_and_the_probes(tmp_path, base, new_file, old_file):
    result = keeptune.tune(base, new_file, tmp_path, log="tensorboard", eval_keep=old_file, **RUN)
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    log = RunFolder(tmp_path).run_data().log
    assert [event.step for event in events.Scalars("train/loss")] == [1, 2, 3, 4]
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(
        [step.loss for step in log]
    )
    assert events.Scalars("train/loss_anchor")[-1].value == pytest.approx(log[-1].extra["anchor"])
    assert events.Scalars("keep/old")[0].value == pytest.approx(result.probes["old"].change)
    assert keeptune.tune(base, new_file, tmp_path, eval_keep=old_file, **RUN) == result  # it is the same run


def test_its_files_do_not_bar_a_folder_whose_run_never_began(tmp_path, base, new_file):
    options = tiny.QUICK | {"method": "relora", "log": "tensorboard", "probe_tokens": 0}
    with pytest.raises(keeptune.InputError, match="Train for longer"):
        keeptune.tune(base, new_file, tmp_path, **options | {"steps": 2})
    assert keeptune.tune(base, new_file, tmp_path, **options).training.steps == 4


def test_a_tracker_that_fails_does_not_end_the_run(tmp_path, base, new_file, service, capsys):
    run = service.init.return_value
    run.log.side_effect = [None, ConnectionError("gone")]
    result = keeptune.tune(base, new_file, tmp_path / "mine", log="wandb", **RUN | {"probe_tokens": 0})
    assert (result.training.steps, run.log.call_count, run.finish.call_count) == (4, 2, 1)
    assert service.init.call_args.kwargs == {"project": "keeptune", "name": "mine"}
    assert "Logging to wandb failed, and stops here: gone" in capsys.readouterr().err


def test_an_unknown_or_missing_tracker_is_refused_before_anything_is_written(
    tmp_path, base, new_file, monkeypatch, cli
):
    monkeypatch.setattr("keeptune.methods.observers.find_spec", lambda _: None)
    for name, cure in ("comet", "tensorboard"), ("mlflow", "pip install mlflow"):
        code, _, errors = cli("tune", base, new_file, "--out", tmp_path / "run", "--log", name)
        assert (code, cure in errors, (tmp_path / "run").exists()) == (2, True, False)

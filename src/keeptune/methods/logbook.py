"""Sending a stage's log to TensorBoard, W&B or MLflow, through Accelerate's trackers."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self

from accelerate import tracking
from torch import nn

from keeptune import processes, progress
from keeptune.errors import InputError, RunError, first_line
from keeptune.runs.folder import TENSORBOARD
from keeptune.runs.records import StepLog
from keeptune.train.method import Method

_PROJECT = "keeptune"


def require_trackers(names: Sequence[str]) -> None:
    for name in (name for name in names if find_spec(name) is None):
        raise InputError(f"--log {name} needs that package. Run: pip install {name}")


class Logbook(Method):
    """It changes nothing. A tracker that fails along the way is dropped, and training goes on."""

    name = "logbook"

    def __init__(self) -> None:
        super().__init__()
        self._trackers: dict[str, Any] = {}

    def observe(self, model: nn.Module, log: StepLog) -> bool:
        figures = {"loss": log.loss, "lr": log.lr, "tokens_per_second": log.tokens / max(log.seconds, 1e-9)}
        figures |= {f"loss_{name}": loss for name, loss in log.extra.items()}
        self.write({f"train/{name}": value for name, value in figures.items()}, log.step)
        return False

    def write(self, figures: Mapping[str, float], step: int) -> None:
        for name, tracker in list(self._trackers.items()):
            try:
                tracker.log(dict(figures), step=step)
            except Exception as error:  # each has errors of its own
                progress.warn(f"Logging to {name} failed, and stops here: {first_line(error)}.")
                with suppress(Exception):
                    self._trackers.pop(name).finish()

    @contextmanager
    def opened(self, names: Sequence[str], folder: Path, settings: Mapping[str, Any]) -> Iterator[Self]:
        """The run is named after `folder`, where TensorBoard's files go. Only the first process logs."""
        plain = {key: value for key, value in settings.items() if isinstance(value, int | float | str)}
        try:
            for name in () if processes.index() else dict.fromkeys(names):
                self._trackers[name] = _start(name, folder, plain)
            yield self
        finally:
            while self._trackers:
                self._trackers.popitem()[1].finish()


def _start(name: str, folder: Path, settings: Mapping[str, Any]) -> Any:
    try:
        if name == "tensorboard":
            tracker = tracking.TensorBoardTracker(TENSORBOARD, folder)
        elif name == "wandb":
            tracker = tracking.WandBTracker(_PROJECT, name=folder.name)
        else:
            tracker = tracking.MLflowTracker(_PROJECT, run_name=folder.name)
        tracker.start()
        tracker.store_init_configuration(dict(settings))
    except Exception as error:  # each has errors of its own
        raise RunError(
            f"{name} did not start: {first_line(error)}. Set it up, or leave out --log."
        ) from error
    return tracker

"""The `keeptune tasks` commands as functions, and the class that serves a task model."""

from keeptune.jobs.tasks.add import add
from keeptune.jobs.tasks.run import run
from keeptune.jobs.tasks.serving import TaskClassifier, predict

__all__ = ["TaskClassifier", "add", "predict", "run"]

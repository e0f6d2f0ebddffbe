"""The `keeptune facts` commands, as functions."""

from keeptune.jobs.facts.build import build
from keeptune.jobs.facts.meta_train import meta_train
from keeptune.jobs.facts.periods import periods
from keeptune.jobs.facts.run import run
from keeptune.jobs.facts.show import show
from keeptune.jobs.facts.teach.run import teach

__all__ = ["build", "meta_train", "periods", "run", "show", "teach"]

"""The `keeptune examples` commands, as functions."""

from keeptune.jobs.examples.alternate import alternate
from keeptune.jobs.examples.prune import prune
from keeptune.jobs.examples.rank import rank

__all__ = ["alternate", "prune", "rank"]

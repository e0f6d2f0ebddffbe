"""What the `examples` commands give, as pages and in the terminal."""

from keeptune.jobs.examples.report.alternation import save_alternation
from keeptune.jobs.examples.report.page import render_alternation, render_ranking
from keeptune.jobs.examples.report.terminal import examples_summary

__all__ = ["examples_summary", "render_alternation", "render_ranking", "save_alternation"]

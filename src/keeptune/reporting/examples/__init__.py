"""What the `examples` commands give, as pages and in the terminal."""

from keeptune.reporting.examples.alternation import save_alternation
from keeptune.reporting.examples.page import render_alternation, render_ranking
from keeptune.reporting.examples.terminal import examples_summary

__all__ = ["examples_summary", "render_alternation", "render_ranking", "save_alternation"]

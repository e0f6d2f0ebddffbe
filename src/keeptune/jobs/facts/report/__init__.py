"""What the `facts` commands give, as pages and in the terminal."""

from keeptune.jobs.facts.report.curves import save_curves
from keeptune.jobs.facts.report.page import render_facts, render_periods, render_shading
from keeptune.jobs.facts.report.terminal import facts_summary

__all__ = ["facts_summary", "render_facts", "render_periods", "render_shading", "save_curves"]

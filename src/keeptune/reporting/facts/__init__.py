"""What the `facts` commands give, as pages and in the terminal."""

from keeptune.reporting.facts.curves import save_curves
from keeptune.reporting.facts.page import render_facts, render_periods, render_shading
from keeptune.reporting.facts.terminal import facts_summary

__all__ = ["facts_summary", "render_facts", "render_periods", "render_shading", "save_curves"]

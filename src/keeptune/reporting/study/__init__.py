"""A study as a page, as charts, as a table for spreadsheets, and in the terminal."""

from keeptune.reporting.study.page import render_study, save_charts
from keeptune.reporting.study.table import results_csv
from keeptune.reporting.study.terminal import outline_summary, study_summary

__all__ = ["outline_summary", "render_study", "results_csv", "save_charts", "study_summary"]

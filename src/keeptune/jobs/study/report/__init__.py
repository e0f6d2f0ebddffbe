"""A study as a page, as charts, as a table for spreadsheets, and in the terminal."""

from keeptune.jobs.study.report.page import render_study, save_charts
from keeptune.jobs.study.report.table import results_csv
from keeptune.jobs.study.report.terminal import outline_summary, study_summary

__all__ = ["outline_summary", "render_study", "results_csv", "save_charts", "study_summary"]

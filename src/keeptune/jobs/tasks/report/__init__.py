"""What the `tasks` commands give, as pages and in the terminal."""

from keeptune.jobs.tasks.report.page import render_sequences, render_tasks
from keeptune.jobs.tasks.report.terminal import tasks_summary

__all__ = ["render_sequences", "render_tasks", "tasks_summary"]

"""What the `tasks` commands give, as pages and in the terminal."""

from keeptune.reporting.tasks.page import render_sequences, render_tasks
from keeptune.reporting.tasks.terminal import tasks_summary

__all__ = ["render_sequences", "render_tasks", "tasks_summary"]

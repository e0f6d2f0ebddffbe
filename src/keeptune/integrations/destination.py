"""Choosing and filling the run folder of a training run that is not keeptune's own."""

import os
from itertools import count
from pathlib import Path

from rich.console import Console

from keeptune import progress
from keeptune.errors import InputError
from keeptune.reporting.page import render_page
from keeptune.reporting.privacy import where_quoted
from keeptune.reporting.terminal import summary
from keeptune.runs.folder import RunFolder
from keeptune.runs.records import Manifest, RunData

# The report quotes the user's rows, and `push_to_hub` uploads all of output_dir but names like this.
_DEFAULT_NAME = "_keeptune"


def choose_folder(out: str | os.PathLike[str] | None, output_dir: str) -> RunFolder:
    if out is None:
        return _first_free(Path(output_dir).absolute() / _DEFAULT_NAME)
    folder = RunFolder(Path(out).expanduser().absolute())
    if Path(output_dir).resolve().is_relative_to(folder.path.resolve()):
        raise InputError(
            f"The trainer writes its own files to {output_dir}, so out cannot be {folder.path}. "
            "Give a folder beside or inside output_dir, or leave out unset."
        )
    folder.require_ours_or_empty()
    if folder.used:
        raise InputError(f"{folder.path} holds an earlier run, which is never overwritten. Choose a new out.")
    return folder


def reserve(folder: RunFolder, manifest: Manifest) -> None:
    """Show that the folder can be written. No lock is kept: a callback never hears of a failed run."""
    with folder.claimed(manifest):
        pass


def publish(folder: RunFolder, manifest: Manifest, evidence: RunData, text: bool) -> RunFolder:
    """Write the run, and print its summary. Return the folder that it went to."""
    page = render_page(evidence, text=text)
    while True:
        free = _first_free(folder.path)
        with free.claimed(manifest):
            if not free.finished:
                free.finish(evidence, page)
                break
    if free.path != folder.path:
        progress.warn(f"Another run has filled {folder.path} meanwhile, so this one went to {free.path}.")
    console = Console(highlight=False)
    console.print()
    console.print(summary(evidence.result))
    console.print(progress.literal(f"Report   {free.report}"), soft_wrap=True)
    console.print(progress.literal(f"Private  {where_quoted(free)}"), soft_wrap=True)
    return free


def _first_free(path: Path) -> RunFolder:
    names = (f"{path.name}-{number}" if number > 1 else path.name for number in count(1))
    folder = next(one for one in map(RunFolder, map(path.with_name, names)) if not one.used)
    folder.require_ours_or_empty()
    return folder

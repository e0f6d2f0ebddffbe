"""Errors meant for the user. Each message names what is wrong, where, and the cure."""

from collections.abc import Sequence


class KeeptuneError(Exception):
    """Base of the errors that the command line prints without a traceback."""

    exit_code = 3


class InputError(KeeptuneError, ValueError):
    """A file, model or setting cannot be used."""

    exit_code = 2


class RunError(KeeptuneError, RuntimeError):
    """A run started and could not finish."""


def first_line(error: BaseException) -> str:
    """The gist of another library's error, to quote in one of ours."""
    lines = str(error).strip().splitlines()
    return lines[0].rstrip(".") if lines else type(error).__name__


def listed(names: Sequence[str], most: int | None = 4, joint: str = "and") -> str:
    """For a sentence: "a, b and c", or with too many, "a, b, c and 5 more"."""
    if most and len(names) > most:
        names = [*names[: most - 1], f"{len(names) - most + 1:,} more"]
    return f" {joint} ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))

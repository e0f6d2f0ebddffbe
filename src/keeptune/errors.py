"""Errors meant for the user. Each message names what is wrong, where, and the cure."""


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

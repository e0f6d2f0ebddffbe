"""Errors meant for the user. Each message says what is wrong, where, and how to fix it."""

import errno
import re
from collections.abc import Sequence

_FULL_DISK_CODES = errno.ENOSPC, errno.EFBIG, errno.EDQUOT
# Some libraries drop the error number, and keep only the words.
_FULL_DISK_WORDS = re.compile("no space left|file too large|quota exceeded", re.IGNORECASE)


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


def full_disk(error: BaseException) -> RunError | None:
    """The error to raise instead if a full disk is the cause, even where it was taken for bad input."""
    if isinstance(error, KeeptuneError):
        cause = None if isinstance(error, RunError) else error.__context__
        return full_disk(cause) if cause else None
    if getattr(error, "errno", None) not in _FULL_DISK_CODES and not _FULL_DISK_WORDS.search(str(error)):
        return None
    return RunError(
        f"The disk is full ({first_line(error)}). Free some space where the output goes, or under the cache, "
        "which `keeptune cache --clear` empties and KEEPTUNE_CACHE moves. The same command then resumes from "
        "the last checkpoint, if there is one."
    )

"""Knowing a full disk by its errors, which every library words in its own way."""

import errno

from keeptune.errors import KeeptuneError, RunError, first_line

_CODES = errno.ENOSPC, errno.EFBIG, errno.EDQUOT
_SIGNS = "no space left", "file too large", "quota exceeded"


def full_disk(error: BaseException) -> RunError | None:
    """The error to raise in its place, if that is the cause, even where it was taken for bad input."""
    if isinstance(error, KeeptuneError):
        cause = None if isinstance(error, RunError) else error.__context__
        return full_disk(cause) if cause else None
    if getattr(error, "errno", None) not in _CODES and not any(sign in str(error).lower() for sign in _SIGNS):
        return None
    return RunError(
        f"The disk is full ({first_line(error)}). Free some space where the output goes, or under the cache, "
        "which `keeptune cache --clear` empties and KEEPTUNE_CACHE moves. The same command then goes on from "
        "the last checkpoint, if there is one."
    )

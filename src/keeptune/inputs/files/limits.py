"""Limits on input, far above real use, so that damaged or hostile files are refused quickly."""

from keeptune.errors import InputError

ROW_CHARACTERS = 16_000_000
PAGE_CHARACTERS = 64_000_000  # Of HTML, which is parsed whole and may have its pictures inside.
NESTING = 64
COLUMNS = 2_000
BLANK_LINES = 2_000_000  # Consecutive. Excel can save its whole grid of 1,048,576 rows as empty ones.
EXPANSION = 250  # Unpacked bytes per packed byte. Prose gives 3; rows that repeat a long prompt, about 100.
EXPANSION_FLOOR = 64_000_000  # Bytes that any file may unpack to.


class TooDeep(Exception):
    """A value is nested beyond the limit. Whoever knows the line raises `too_deep`."""


def row_too_long(file: str, line: int) -> InputError:
    return InputError(
        f"{file}, line {line}: the row is over the limit of {ROW_CHARACTERS:,} characters. "
        "Split it into shorter rows."
    )


def too_deep(file: str, line: int) -> InputError:
    return InputError(
        f"{file}, line {line}: the row is nested deeper than the limit of {NESTING} levels. Flatten it."
    )


def too_many_blanks(file: str, line: int) -> InputError:
    return InputError(
        f"{file}, line {line}: over the limit of {BLANK_LINES:,} blank lines in a row. Remove them."
    )


def check_expansion(file: str, packed: int, unpacked: int) -> None:
    if unpacked > EXPANSION_FLOOR and unpacked > EXPANSION * packed:
        raise InputError(
            f"{file} unpacks to over {EXPANSION} times its size, which is the limit for compressed files. "
            "If you trust it, unpack it or save it uncompressed, and pass that file."
        )

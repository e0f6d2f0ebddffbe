"""The text of a file -> documents.

One long text is cut up so that it streams, and so that some of it can be held out.
"""

import re
from collections.abc import Iterator
from typing import IO

from keeptune.inputs.files import limits, streams
from keeptune.inputs.files.records import Reading, Record, Records

LONGEST_PIECE = 4_000
SHORTEST_PIECE = 1_000
WHOLE_FILE_IN_FOLDER = 100_000

# Greedy, so each finds its last occurrence: a blank line, a line end, a space.
_CUTS = [re.compile(rf".*{cut}", re.DOTALL) for cut in (r"\n[^\S\n]*\n", r"\n", r"\s")]
_LEADING_BLANK_LINES = re.compile(r"\s*\n")


def read(text: IO[str], reading: Reading, *, in_folder: bool) -> Records:
    line = last_filled = 1
    for piece in _pieces(text, WHOLE_FILE_IN_FOLDER if in_folder else LONGEST_PIECE):
        if document := piece.removesuffix("\x1a").rstrip():
            blank = _LEADING_BLANK_LINES.match(document)
            start = blank.end() if blank else 0
            yield Record(line + piece.count("\n", 0, start), {"text": document[start:], "file": reading.file})
            last_filled = line + document.count("\n")
        line += piece.count("\n")
        if line - last_filled > limits.BLANK_LINES:
            raise limits.too_many_blanks(reading.file, line)


def _pieces(text: IO[str], keep_whole: int) -> Iterator[str]:
    """Pieces that join up to exactly the text."""
    rest = text.read(keep_whole + 1)
    if len(rest) > keep_whole:
        while True:
            more = text.read(streams.CHUNK)
            rest, start = rest + more, 0
            while len(rest) - start > LONGEST_PIECE:
                end = _cut(rest, start)
                yield rest[start:end]
                start = end
            rest = rest[start:]
            if not more:
                break
    yield rest


def _cut(text: str, start: int) -> int:
    for cut in _CUTS:
        if match := cut.match(text, start + SHORTEST_PIECE, start + LONGEST_PIECE):
            return match.end()
    return start + LONGEST_PIECE

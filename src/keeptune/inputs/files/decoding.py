"""Bytes -> text. A file is Unicode, or has the encoding that `--encoding` names. Nothing is guessed."""

import codecs
import io
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import webencodings

from keeptune.errors import InputError
from keeptune.inputs.files import streams
from keeptune.inputs.files.encodings import COMMON, Encodings
from keeptune.inputs.files.records import Reading

# Python's codecs that drop the mark, by the encoding that it names.
_MARKED = {"utf-8": "utf-8-sig", "utf-16le": "utf-16", "utf-16be": "utf-16"}
# Binary files, UTF-16 with no mark, and ISO 2022 can all pass for UTF-8.
_NEVER_IN_TEXT = re.compile(rb"[\x00-\x06\x0e-\x19\x1c-\x1f]|\x1b\$")


@contextmanager
def open_text(path: Path, name: str, encoding: str) -> Iterator[IO[str]]:
    """Line ends become LF."""
    with streams.open_bytes(path, name) as stream:
        yield io.TextIOWrapper(stream, encoding)


def checked_encoding(path: Path, encodings: Encodings, reading: Reading) -> str:
    """A byte-order mark outranks the flag. The NAME for the rest is for those files that are not Unicode."""
    file, head = reading.file, next(streams.chunks(path, reading.file), b"")
    marked = _MARKED.get(webencodings.decode(head[:3], "latin1")[1].name)
    known = marked or encodings.own(path)
    for encoding in [known] if known else filter(None, ["utf-8", encodings.rest]):
        is_binary = encoding == "utf-8" and len(_NEVER_IN_TEXT.findall(head)) > max(1, len(head) // 100)
        if (line := 1 if is_binary else _first_fault(path, file, encoding)) is None:
            reading.details += [] if encoding.startswith("utf-8") else [encoding]
            return encoding

    flag = f"--encoding {shlex.quote(f'{file}=NAME')}"
    if is_binary:
        raise InputError(
            f"{file} is binary data, not text. Save it as JSONL, JSON, CSV, TSV, Parquet, xlsx or plain "
            f"text; if it is text, name its encoding, such as utf-16-le, with {flag}."
        )
    fault = (
        f"{file}, line {line}: the bytes there are not valid {'UTF-8' if 'utf-8' in encoding else encoding}"
    )
    if marked:
        raise InputError(f"{fault}, which its byte-order mark names. Retype that line, or export it again.")
    raise InputError(
        f"{fault}. If only that line is damaged, retype it. Otherwise save the file as UTF-8, or give "
        f"{flag}, where NAME is the encoding that it was saved in, such as {COMMON}."
    )


def _first_fault(path: Path, file: str, encoding: str) -> int | None:
    """The whole file is checked before any row is read, since the first accent may be on the last line."""
    line = 1
    try:
        for text in codecs.iterdecode(streams.chunks(path, file), encoding):
            line += text.count("\n")
    except UnicodeError as error:
        return line + (error.object[: error.start].count(b"\n") if type(error) is UnicodeDecodeError else 0)
    return None

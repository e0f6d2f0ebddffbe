"""Bytes -> text. A file is Unicode, or has the encoding that `--encoding` names. Nothing is guessed.

The whole file is checked before any row is read, since the first accent may come on the last line.
That pass also meets a cut-off gzip file or a bomb before any time is spent on its rows.
"""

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
from keeptune.inputs.files.records import Reading

_NEVER_IN_TEXT = re.compile(r"[\x00-\x06\x0e-\x19\x1c-\x1f]|\x1b\$")
_COMMON = "cp1252 (Western Europe), cp1250 (Central Europe), cp1251 (Cyrillic), cp1254 (Turkish) or shift_jis"


class Encodings:
    """`--encoding`, as entries with commas between: FILE=NAME, FOLDER=NAME, and one NAME for the rest."""

    def __init__(self, flag: str | None) -> None:
        self._named: dict[Path | None, str] = {}
        entry = ""
        for piece in flag.split(",") if flag else ():
            entry += piece
            file, _, name = entry.strip().rpartition("=")
            if not _is_encoding(name):
                entry += ","  # the comma is part of a file's name
                continue
            path, entry = Path(file).expanduser().resolve() if file else None, ""
            if path and not path.exists():
                raise InputError(f"--encoding {file}={name}: there is no {file}. Check the path.")
            if self._named.setdefault(path, name) != name:
                raise InputError(
                    f"--encoding is both {self._named[path]} and {name}. Give each file one, as FILE=NAME."
                )
        if entry:
            raise InputError(f"--encoding {entry[:-1]}: no such encoding. Use a name such as {_COMMON}.")
        self.rest = self._named.get(None)

    def own(self, path: Path) -> str | None:
        """The one named for this file, or for the nearest folder that holds it."""
        places = (path.resolve(), *(folder.resolve() for folder in path.absolute().parents))
        return next((self._named[place] for place in places if place in self._named), None)


def _is_encoding(name: str) -> bool:
    try:
        io.TextIOWrapper(io.BytesIO(), name)
    except (LookupError, ValueError):
        return False
    return True


@contextmanager
def open_text(path: Path, name: str, encoding: str) -> Iterator[IO[str]]:
    """Line ends become LF."""
    with streams.open_bytes(path, name) as stream:
        yield io.TextIOWrapper(stream, encoding)


def checked_encoding(path: Path, encodings: Encodings, reading: Reading) -> str:
    """A byte-order mark outranks the flag. The NAME for the rest is for those files that are not Unicode."""
    file, given = reading.file, encodings.own(path)
    encoding, line = _decode(path, file, given)
    if line and not given and encodings.rest:
        given = encodings.rest
        encoding, line = _decode(path, file, given)
    if line is None:
        if not encoding.startswith("utf-8"):
            reading.details.append(encoding)
        return encoding

    flag = f"--encoding {shlex.quote(f'{file}=NAME')}"
    if encoding not in ("utf-8", given):
        raise InputError(
            f"{file}, line {line}: the bytes there are not valid {encoding.removesuffix('-sig')}, which the "
            "file's byte-order mark names. Retype that line, or export the file again."
        )
    if not given and _is_binary(next(streams.chunks(path, file)).decode("latin-1")):
        raise InputError(
            f"{file} is binary data, not text. Save it as JSONL, JSON, CSV, TSV, Parquet, xlsx or plain "
            f"text; if it is text, name its encoding, such as utf-16-le, with {flag}."
        )
    raise InputError(
        f"{file}, line {line}: the bytes there are not valid {given or 'UTF-8'}. If only that line is "
        f"damaged, retype it. Otherwise save the file as UTF-8, or give {flag}, where NAME is the encoding "
        f"that it was saved in, such as {_COMMON}."
    )


def _decode(path: Path, file: str, given: str | None) -> tuple[str, int | None]:
    """The encoding to open the file with, and the first line that is not text in it."""
    assumed = webencodings.Encoding(given or "utf-8", codecs.lookup(given or "utf-8"))
    decoder = webencodings.IncrementalDecoder(assumed, errors="strict")
    line, bad = 1, None
    try:
        for index, chunk in enumerate(streams.chunks(path, file)):
            text = decoder.decode(chunk)
            if not index and not given and decoder.encoding is assumed and _is_binary(text):
                return assumed.name, line
            line += text.count("\n")
        decoder.decode(b"", final=True)
    except UnicodeError as error:
        bad = line + (error.object[: error.start].count(b"\n") if type(error) is UnicodeDecodeError else 0)
    if decoder.encoding is assumed:
        return assumed.name, bad
    return "utf-8-sig" if decoder.encoding is webencodings.UTF8 else "utf-16", bad


def _is_binary(start: str) -> bool:
    return len(_NEVER_IN_TEXT.findall(start)) > max(1, len(start) // 100)

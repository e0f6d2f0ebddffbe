"""A file's bytes, unpacked if gzipped, and its text. No encoding is guessed: it is Unicode, or is named."""

import codecs
import gzip
import io
import re
import shlex
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import webencodings

from keeptune.errors import InputError, first_line
from keeptune.inputs.files import limits
from keeptune.inputs.files.records import Reading

GZIP_MAGIC = b"\x1f\x8b"
CHUNK = 1 << 18

_COMMON = "cp1252 (Western Europe), cp1250 (Central Europe), cp1251 (Cyrillic), cp1254 (Turkish) or shift_jis"

# Python's codecs that drop a byte-order mark, by the encoding that the mark names.
_BY_BYTE_ORDER_MARK = {"utf-8": "utf-8-sig", "utf-16le": "utf-16", "utf-16be": "utf-16"}
# Binary files, UTF-16 with no byte-order mark, and ISO 2022 can all be valid UTF-8.
_NEVER_IN_TEXT = re.compile(rb"[\x00-\x06\x0e-\x19\x1c-\x1f]|\x1b\$")


class _Unpacked(io.RawIOBase):
    def __init__(self, packed: IO[bytes], name: str) -> None:
        self._packed, self._name = packed, name
        self._gzip = gzip.GzipFile(fileobj=packed, mode="rb")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            count = self._gzip.readinto(buffer)
        except EOFError:
            raise InputError(
                f"{self._name} is cut short: its gzip data ends early. Copy or download it again."
            ) from None
        except (gzip.BadGzipFile, zlib.error) as error:
            raise InputError(
                f"{self._name} is a damaged gzip file ({first_line(error)}). Copy or download it again."
            ) from None
        limits.check_expansion(self._name, self._packed.tell(), self._gzip.tell())
        return count


@contextmanager
def open_bytes(path: Path, name: str) -> Iterator[IO[bytes]]:
    """Gzip is known by its first bytes, since browsers unpack downloads and keep the name."""
    try:
        with path.open("rb") as file:
            packed = file.peek(2).startswith(GZIP_MAGIC)
            yield io.BufferedReader(_Unpacked(file, name), CHUNK) if packed else file
    except OSError as error:
        raise unreadable(name, error) from None


@contextmanager
def open_seekable(path: Path, name: str) -> Iterator[IO[bytes]]:
    """For formats whose index is at the end: a gzipped one goes through a temporary file."""
    with open_bytes(path, name) as stream:
        if stream.seekable():
            yield stream
            return
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(stream, copy)
            copy.seek(0)
            yield copy


def chunks(path: Path, name: str) -> Iterator[bytes]:
    with open_bytes(path, name) as stream:
        while chunk := stream.read(CHUNK):
            yield chunk


def unreadable(name: str, error: OSError) -> InputError:
    return InputError(
        f"{name} cannot be read ({error.strerror or first_line(error)}). "
        "Check the path and its permissions, and close any program that has it open."
    )


def lines(text: IO[str], name: str) -> Iterator[str]:
    """Every line, blank ones too. A line over the limit is refused without being read whole."""
    number = blanks = 0
    while line := text.readline(limits.ROW_CHARACTERS + 1):
        number += 1
        if len(line) > limits.ROW_CHARACTERS:
            raise limits.row_too_long(name, number)
        blanks = blanks + 1 if line.isspace() else 0
        if blanks > limits.BLANK_LINES:
            raise limits.too_many_blanks(name, number)
        # Joining files leaves byte-order marks inside, and DOS tools end a file with Ctrl-Z.
        yield line.lstrip("\ufeff").removesuffix("\x1a")


class Encodings:
    """`--encoding`, parsed: comma-separated entries FILE=NAME, FOLDER=NAME, and one NAME for the rest."""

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
        """The encoding named for this file, or for the nearest folder that holds it."""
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
    with open_bytes(path, name) as stream:
        yield io.TextIOWrapper(stream, encoding)


def checked_encoding(path: Path, encodings: Encodings, reading: Reading) -> str:
    """The file's byte-order mark decides, then its own entry in `--encoding`, then UTF-8.

    A bare NAME is only for files that are not valid UTF-8, or it would garble UTF-8 files read beside them.
    """
    file, head = reading.file, next(chunks(path, reading.file), b"")
    marked = _BY_BYTE_ORDER_MARK.get(webencodings.decode(head[:3], "latin1")[1].name)
    known = marked or encodings.own(path)
    for encoding in [known] if known else filter(None, ["utf-8", encodings.rest]):
        is_binary = encoding == "utf-8" and len(_NEVER_IN_TEXT.findall(head)) > max(1, len(head) // 100)
        if (line := 1 if is_binary else _first_invalid_line(path, file, encoding)) is None:
            reading.details += [] if encoding.startswith("utf-8") else [encoding]
            return encoding

    flag = f"--encoding {shlex.quote(f'{file}=NAME')}"
    if is_binary:
        raise InputError(
            f"{file} is binary data, not text. Save it as JSONL, JSON, CSV, TSV, Parquet, xlsx or plain "
            f"text; if it is text, name its encoding, such as utf-16-le, with {flag}."
        )
    shown = "UTF-8" if "utf-8" in encoding else encoding
    fault = f"{file}, line {line}: the bytes there are not valid {shown}"
    if marked:
        raise InputError(f"{fault}, which its byte-order mark names. Retype that line, or export it again.")
    raise InputError(
        f"{fault}. If only that line is damaged, retype it. Otherwise save the file as UTF-8, or give "
        f"{flag}, where NAME is the encoding that it was saved in, such as {_COMMON}."
    )


def _first_invalid_line(path: Path, file: str, encoding: str) -> int | None:
    """The whole file is checked before any row is read, since the first accent may be on the last line."""
    line = 1
    try:
        for text in codecs.iterdecode(chunks(path, file), encoding):
            line += text.count("\n")
    except UnicodeError as error:
        return line + (error.object[: error.start].count(b"\n") if type(error) is UnicodeDecodeError else 0)
    return None

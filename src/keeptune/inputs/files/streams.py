"""A file's bytes, unpacked if it is gzipped, with every failure as a message for the user."""

import gzip
import io
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from keeptune.errors import InputError, first_line
from keeptune.inputs.files import limits

GZIP_MAGIC = b"\x1f\x8b"
CHUNK = 1 << 18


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
    """Every line, blank ones too, without ever holding one that is over the limit."""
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

"""Which encoding a text file has.

The whole file is checked before any row is read, since the first accent may come on the last line.
That pass also meets a cut-off gzip file or a bomb before any time is spent on its rows.
"""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from keeptune.errors import InputError
from keeptune.inputs.files import code_pages, streams
from keeptune.inputs.files.records import Reading

# UTF-32's little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_NEVER_IN_TEXT = re.compile(rb"[\x00-\x06\x0e-\x19\x1c-\x1f]")
_SAMPLE_BYTES = 50_000


def check_encoding(encoding: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except (LookupError, ValueError):
        raise InputError(
            f"--encoding {encoding}: no such encoding. Use a name such as cp1252, shift_jis or utf-16."
        ) from None


@contextmanager
def open_text(path: Path, name: str, encoding: str) -> Iterator[IO[str]]:
    """Line ends become LF. Stray bytes in UTF-8 become surrogates, which cost only their own row."""
    with streams.open_bytes(path, name) as stream:
        codec = "utf-8-sig" if encoding == "utf-8" else encoding
        yield io.TextIOWrapper(stream, codec, errors="surrogateescape")


def find_encoding(path: Path, head: bytes, given: str | None, reading: Reading) -> str:
    """A byte-order mark or valid UTF-8 outranks `given`, which may be meant for another file of the run."""
    name = reading.file
    given = given and codecs.lookup(given).name.removesuffix("-sig")
    encoding = next((encoding for mark, encoding in _MARKS if head.startswith(mark)), None)
    if encoding is None and (b"\0" in head or b"\x1b$" in head) and not head.startswith(codecs.BOM_UTF8):
        encoding = given or _unmarked_utf16(head)
    if encoding is None:
        if len(_NEVER_IN_TEXT.findall(head)) > max(1, len(head) // 100):
            raise InputError(
                f"{name} is binary data, not text. Save it as JSONL, JSON, CSV, TSV, Parquet, xlsx or "
                "plain text; if it is text, name its encoding with --encoding."
            )
        line = _first_bad_line(path, name, "utf-8")
        if line is None or given == "utf-8":
            if given not in (None, "utf-8") and not head.isascii():
                reading.note(f"it is valid UTF-8, so --encoding {given} was not applied to it.")
            return "utf-8"
        encoding = given or _guess(path, line, reading)
        if encoding == "utf-8":
            return encoding

    if line := _first_bad_line(path, name, encoding):
        raise InputError(
            f"{name}, line {line}: the bytes there are not valid {encoding}. The file is damaged or has "
            "another encoding: save it as UTF-8, or name its encoding with --encoding."
        )
    reading.details.append(encoding)
    return encoding


def _unmarked_utf16(head: bytes) -> str | None:
    """Spaces, separators and line ends put zero bytes on one side only."""
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) < len(head) / 20 or min(even, odd) > max(even, odd) / 10:
        return None
    encoding = "utf-16-le" if odd > even else "utf-16-be"
    return None if _NEVER_IN_TEXT.search(head.decode(encoding, "ignore").encode()) else encoding


def _first_bad_line(path: Path, name: str, encoding: str) -> int | None:
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    try:
        for chunk in streams.chunks(path, name):
            line += decoder.decode(chunk).count("\n")
        decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        return line + error.object[: error.start].count(b"\n")
    except UnicodeError:
        return line
    return None


def _guess(path: Path, line: int, reading: Reading) -> str:
    sample = bytearray()
    for chunk in streams.chunks(path, reading.file):
        if len(sample) < _SAMPLE_BYTES and not chunk.isascii():
            # Whole lines, so that no two-byte character is cut where the chunk ends.
            whole = chunk.splitlines()
            whole = whole[:-1] or whole if len(chunk) == streams.CHUNK else whole
            sample += b"".join(text + b"\n" for text in whole if not text.isascii())
    as_utf8 = sample.decode("utf-8", "replace")
    bad = as_utf8.count("\ufffd")
    good = len(as_utf8) - len(as_utf8.encode("ascii", "ignore")) - bad
    if good >= bad:
        return "utf-8"

    encodings = code_pages.candidates(bytes(sample))
    if len(encodings) != 1:
        hint = f"It could be {' or '.join(encodings)}. " if encodings else ""
        raise InputError(
            f"{reading.file}, line {line}: the file is not UTF-8, and its encoding is unclear. {hint}"
            f"Save it as UTF-8, or name the encoding, as in --encoding {(encodings or ['cp1252'])[0]}."
        )
    reading.note(
        f"it is not UTF-8 (see line {line}), and was read as {encodings[0]}, which is a guess. "
        "If letters look wrong, name the encoding with --encoding."
    )
    return encodings[0]

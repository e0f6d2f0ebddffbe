"""Which format a file has. Its content decides; the extension only settles what content leaves open."""

import json
import re
from pathlib import Path

from keeptune.errors import InputError
from keeptune.inputs.files import (
    decoding,
    delimited,
    documents,
    json_document,
    json_lines,
    json_values,
    limits,
    parquet,
    streams,
    workbook,
)
from keeptune.inputs.files.records import Reading, Records

JSON_LINES = {".jsonl", ".ndjson"}
JSON = {".json", *JSON_LINES}
TABLES = {".csv", ".tsv", ".tab", ".xlsx", ".xlsm", ".xls", ".parquet", ".pq"}
TEXT = {".txt", ".text", ".md", ".markdown", ".rst"}
PICKLES = {".pkl", ".pickle", ".pt", ".pth", ".joblib"}

_HEAD = 1 << 16
_PICKLE = re.compile(rb"\x80[\x02\x03][\]}(c]|\x80[\x04\x05]\x95|\([ld]p[01]\n")
_REFUSED = {
    rb"\xd0\xcf\x11\xe0": "an old or encrypted Office file. Save it as .xlsx or CSV, with no password",
    rb"%PDF-": "a PDF. Extract its text to a .txt file",
    rb"BZh[1-9]1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a|\x1f\x8b|(?s:.{257})ustar[\0 ][0 ]": (
        "an archive, or compressed by other means than one gzip. Unpack it first"
    ),
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "in UTF-32. Save it as UTF-8",
    rb"ARROW1|\xff\xff\xff\xff": "an Arrow file. Pass the folder from save_to_disk, or save it as Parquet",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Fetch the data with git lfs pull",
}
_JSON_START = re.compile(r'\s*(?:\[\s*)*\{\s*"(?:[^"\\\n]|\\.)*"\s*:')


def extension(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read(path: Path, reading: Reading, encodings: decoding.Encodings, *, in_folder: bool) -> Records:
    name = reading.file
    with streams.open_bytes(path, name) as stream:
        head = stream.read(_HEAD)
    _refuse_other_formats(head, extension(path), name)
    if head.startswith((b"PAR1\x15", b"PK\x03\x04")) or (head.startswith(b"PAR1") and b"\0" in head):
        with streams.open_seekable(path, name) as file:
            yield from (parquet if head.startswith(b"PAR1") else workbook).read(
                file, path.stat().st_size, reading
            )
    else:
        yield from _read_text(path, reading, decoding.checked_encoding(path, encodings, reading), in_folder)


def _refuse_other_formats(head: bytes, suffix: str, name: str) -> None:
    if _PICKLE.match(head) or suffix in PICKLES:
        raise InputError(
            f"{name} is a pickle, which keeptune never loads because loading one can run code. "
            "Export its rows as JSONL or Parquet."
        )
    for magic, what in _REFUSED.items():
        if re.match(magic, head):
            raise InputError(f"{name} is {what}.")


def _read_text(path: Path, reading: Reading, encoding: str, in_folder: bool) -> Records:
    with decoding.open_text(path, reading.file, encoding) as text:
        head = text.read(_HEAD).lstrip("\ufeff")
    suffix = extension(path)
    with decoding.open_text(path, reading.file, encoding) as text:
        if not _JSON_START.match(head):
            dialect = delimited.sniff(head, reading.columns)
            if _is_table(dialect, suffix):
                yield from delimited.read(text, dialect, reading)
                return
            if suffix not in JSON:
                if dialect.regular and dialect.separator != "|" and len(dialect.rows) > 2:
                    reading.note(
                        "it was read as plain text. If it is a table, name columns with --column ROLE=NAME."
                    )
                yield from documents.read(text, reading, in_folder=in_folder)
                return
        yield from (json_lines if _is_json_lines(head, suffix, reading) else json_document).read(
            text, reading
        )


def _is_table(dialect: delimited.Dialect, suffix: str) -> bool:
    if suffix in TABLES:
        return True
    if dialect.header is None:
        return False
    if suffix in JSON:
        return dialect.header == 0 or dialect.regular
    # Prose may have a line that says "Text", and Markdown may hold a table.
    return dialect.regular and dialect.header < 5 and (dialect.separator != "|" or suffix not in TEXT)


def _is_json_lines(head: str, suffix: str, reading: Reading) -> bool:
    """Either parser reads sound JSONL. Only this one survives a broken line, and only the other a wrapper."""
    lines = [line for line in head.split("\n") if line.strip() and not line.startswith(("```", "//", "#"))]
    values = [_parsed(line) for line in lines[:50]]
    if values and isinstance(values[0], list) and any(map(json_values.is_turn, values[0])):
        return True
    if not lines or _wraps_rows("".join(lines), reading):
        return False
    if lines[0].rstrip().endswith(("[", "{")):
        # An indented document, unless it is a row cut short and whole rows follow.
        return suffix in JSON_LINES and len(lines) > 1 and re.fullmatch(r"\{.*\}", lines[1]) is not None
    if len(lines) == 1:
        # The whole file, or the start of a very long line.
        return suffix in JSON_LINES and values[0] is None
    indent = len(lines[0]) - len(lines[0].lstrip())
    outermost = (value for value, line in zip(values, lines, strict=False) if line[: indent + 1].strip())
    return any(isinstance(value, dict) for value in outermost) or (
        suffix in JSON_LINES and not lines[1][0].isspace()
    )


def _wraps_rows(start: str, reading: Reading) -> bool:
    """Whether the first list of objects is the whole file, or is under a key such as "data"."""
    opening = re.search(r"\[\s*(?:\{|\]\s*$)", start)
    if not opening:
        return False
    before = start[: opening.start()]
    keys = re.findall(r'"([^"\\]{1,100})"\s*:', before)
    if not keys:
        return not before.strip()
    return keys[-1] in json_document.WRAPPER_KEYS and not reading.columns.roles_filled(keys)


def _parsed(line: str) -> object:
    try:
        return json_values.parse(json_lines.trimmed(line))
    except (json.JSONDecodeError, json_values.RepeatedKey, limits.TooDeep):
        return None

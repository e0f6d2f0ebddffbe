"""Detecting a file's format and reading it. The content decides; the extension only breaks ties."""

import io
import json
import re
import zipfile
from pathlib import Path
from typing import IO

from keeptune.errors import InputError, first_line
from keeptune.inputs.files import documents, json_rows, limits, loaded, streams, tables, workbook
from keeptune.inputs.files.records import Reading, Records, Unreadable
from keeptune.inputs.files.streams import Encodings

JSON_LINES = {".jsonl", ".ndjson"}
JSON = {".json", *JSON_LINES}
TABLES = {".csv", ".tsv", ".tab", ".xlsx", ".xlsm", ".xls", ".parquet", ".pq"}
DATA = JSON | TABLES
TEXT = {".txt", ".text", ".md", ".markdown", ".mdx", ".rst", ".adoc"}
HTML = {".html", ".htm", ".xhtml"}
DOCUMENTS = {".pdf", ".docx", *HTML}
# Files of settings, such as YAML, are left out: they often hold passwords.
_LANGUAGES = (
    "py pyi js mjs cjs jsx ts tsx vue svelte css scss c h cc cpp cxx hpp cu cs java kt scala groovy go rs "
    "swift m mm dart zig rb php pl lua r jl hs ml fs ex exs erl clj lisp sh bash ps1 bat sql proto graphql "
    "tf sol v vhd f90 pas vb cbl asm tex"
)
SOURCE = {f".{language}" for language in _LANGUAGES.split()}
PICKLES = {".pkl", ".pickle", ".pt", ".pth", ".joblib"}

_HEAD = 1 << 16
_PICKLE = re.compile(rb"\x80[\x02\x03][\]}(c]|\x80[\x04\x05]\x95|\([ld]p[01]\n")
_REFUSED = {
    rb"\xd0\xcf\x11\xe0": "an old or locked Office file. Save it as .xlsx or .docx, with no password",
    rb"\{\\rtf": "an RTF file. Save it as .docx or plain text",
    rb"%!PS": "a PostScript file. Save it as a PDF",
    rb"(?i:(?:[\w-]+:.*\n(?:[ \t].*\n)*)*Content-Type: *multipart/)": (
        "a web archive or a mail in parts. Save it as HTML or plain text"
    ),
    rb"(?s:.{0,100}<\?mso-application)": "Office XML. Save it as .xlsx or .docx",
    rb"BZh[1-9]1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a|\x1f\x8b|(?s:.{257})ustar[\0 ][0 ]": (
        "an archive, or compressed by other means than one gzip. Unpack it first"
    ),
    rb"\xff\xfe\0\0|\0\0\xfe\xff": "in UTF-32. Save it as UTF-8",
    rb"ARROW1|\xff\xff\xff\xff": "an Arrow file. Pass the folder from save_to_disk, or save it as Parquet",
    rb"version https://git-lfs": "a Git LFS pointer, not the data. Fetch the data with git lfs pull",
}
_HTML_START = re.compile(r"\s*(?:<\?xml[^>]*>\s*)?(?:<!--[^>]*>\s*)*<(?:!doctype\s+html|html)[\s>]", re.I)
_JSON_START = re.compile(r'\s*(?:\[\s*)*\{\s*"(?:[^"\\\n]|\\.)*"\s*:')


def extension(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def read(path: Path, reading: Reading, encodings: Encodings, *, in_folder: bool) -> Records:
    name, suffix = reading.file, extension(path)
    with streams.open_bytes(path, name) as stream:
        head = stream.read(_HEAD)
    _refuse_other_formats(head, suffix, name)
    if head.startswith(b"PAR1\x15") or (head.startswith(b"PAR1") and b"\0" in head):
        with streams.open_seekable(path, name) as file:
            yield from loaded.read_parquet(file, path.stat().st_size, reading)
    elif head.startswith(b"%PDF-") or (suffix == ".pdf" and b"%PDF-" in head[:1024]):
        with streams.open_seekable(path, name) as file:
            yield from _extracted(documents.pdf_text(file, reading), "PDF", reading, in_folder)
    elif head.startswith(b"PK\x03\x04"):
        with streams.open_seekable(path, name) as file:
            if _is_word(file, path.stat().st_size, name):
                yield from _extracted(documents.word_text(file, reading), "docx", reading, in_folder)
            else:
                yield from workbook.read(file, reading)
    elif suffix in (".pdf", ".docx"):
        raise Unreadable(name, f"not the {suffix} file that its name says. Copy or export it again")
    else:
        yield from _read_text(path, reading, streams.checked_encoding(path, encodings, reading), in_folder)


def _refuse_other_formats(head: bytes, suffix: str, name: str) -> None:
    if _PICKLE.match(head) or suffix in PICKLES:
        raise InputError(
            f"{name} is a pickle, which keeptune never loads because loading one can run code. "
            "Export its rows as JSONL or Parquet."
        )
    for magic, what in _REFUSED.items():
        if re.match(magic, head):
            raise Unreadable(name, what)


def _is_word(file: IO[bytes], packed_size: int, name: str) -> bool:
    """Whether this archive is a Word document. If it is not a workbook either, it is refused."""
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
    except Exception as error:  # Damage surfaces as zip, Unicode, OS and other errors.
        raise Unreadable(
            name, f"not a readable workbook or Word document ({first_line(error)}). Save it again"
        ) from None
    folders = {member.filename.partition("/")[0] for member in members}
    if not folders & {"xl", "word"}:
        raise Unreadable(
            name,
            "a zip archive but not an Excel workbook or a Word document. Unpack it, or save its content "
            "as .xlsx, CSV, .docx, PDF or plain text",
        )
    # zipfile never gives more than a member's stated size.
    limits.check_expansion(name, packed_size, sum(member.file_size for member in members))
    return "word" in folders


def _extracted(text: str, kind: str, reading: Reading, in_folder: bool) -> Records:
    reading.format = kind
    return documents.read(io.StringIO(text, newline=None), reading, in_folder=in_folder)


def _read_text(path: Path, reading: Reading, encoding: str, in_folder: bool) -> Records:
    with streams.open_text(path, reading.file, encoding) as text:
        head = text.read(_HEAD).lstrip("\ufeff")
    suffix = extension(path)
    with streams.open_text(path, reading.file, encoding) as text:
        if suffix in SOURCE:
            reading.format = "source code"
            yield from documents.read(text, reading, in_folder=in_folder)
        elif suffix in HTML or _HTML_START.match(head):
            yield from _read_page(text, suffix, reading, in_folder)
        else:
            yield from _read_by_content(text, head, suffix, reading, in_folder)


def _read_page(text: IO[str], suffix: str, reading: Reading, in_folder: bool) -> Records:
    if suffix in DATA:
        raise Unreadable(
            reading.file, "a web page, as a failed download is. Download the data again, or save it as CSV"
        )
    html = text.read(limits.PAGE_CHARACTERS + 1)
    if len(html) > limits.PAGE_CHARACTERS:
        raise Unreadable(
            reading.file, f"over the limit of {limits.PAGE_CHARACTERS:,} characters a web page. Split it"
        )
    return _extracted(documents.html_text(html, reading), "HTML", reading, in_folder)


def _read_by_content(text: IO[str], head: str, suffix: str, reading: Reading, in_folder: bool) -> Records:
    if not _JSON_START.match(head):
        dialect = tables.sniff(head, reading.columns)
        if _is_table(dialect, suffix):
            return tables.read_delimited(text, dialect, reading)
        if suffix not in JSON:
            if dialect.regular and dialect.separator != "|" and len(dialect.rows) > 2:
                reading.note(
                    "it was read as plain text. If it is a table, name columns with --column ROLE=NAME."
                )
            reading.format = "plain text"
            return documents.read(text, reading, in_folder=in_folder)
    parser = json_rows.read_lines if _is_json_lines(head, suffix, reading) else json_rows.read_document
    return parser(text, reading)


def _is_table(dialect: tables.Dialect, suffix: str) -> bool:
    if suffix in TABLES:
        return True
    if dialect.header is None:
        return False
    if suffix in JSON:
        return dialect.header == 0 or dialect.regular
    # Prose may have a line that says "Text", and Markdown may hold a table.
    return dialect.regular and dialect.header < 5 and (dialect.separator != "|" or suffix not in TEXT)


def _is_json_lines(head: str, suffix: str, reading: Reading) -> bool:
    """Both parsers read valid JSONL. Only the line parser skips a broken line; only the other unwraps."""
    lines = [line for line in head.split("\n") if line.strip() and not line.startswith(("```", "//", "#"))]
    values = [_parsed(line) for line in lines[:50]]
    if values and isinstance(values[0], list) and any(map(json_rows.is_turn, values[0])):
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
    return keys[-1] in json_rows.WRAPPER_KEYS and not reading.columns.roles_filled(keys)


def _parsed(line: str) -> object:
    try:
        return json_rows.parse(json_rows.trim_line(line))
    except (json.JSONDecodeError, json_rows.RepeatedKey, limits.TooDeep):
        return None

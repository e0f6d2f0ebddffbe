"""Whatever the reader takes, as passages to teach."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path

from keeptune.inputs.encode import plain_text
from keeptune.inputs.files import formats
from keeptune.inputs.reader import Reader
from keeptune.inputs.rows import Conversation, Row, Skipped, Text
from keeptune.inputs.statements import Passage, passages_of

_ONE_TEXT = formats.TEXT | formats.DOCUMENTS | formats.SOURCE
_NO_WORDS = "it has no words to teach"


@dataclass(frozen=True)
class Document:
    name: str  # its file within the folder, and its line where a file has many
    row: Row
    passages: list[Passage]


class Documents(Reader):
    """Another reader's rows, as one row for each passage. None is ever held out."""

    whole = True

    def __init__(self, reader: Reader, taught_as: Mapping[str, str] | None = None) -> None:
        """`taught_as` has the first names of files that may since have been renamed."""
        self._taught_as = taught_as or {}
        self._reader, self.name, self.options = reader, reader.name, reader.options
        self.repeats, self.row_filter = reader.repeats, None
        self.detected, self.notes = "", []

    def digest(self) -> str:
        return self._reader.digest()

    def sources(self) -> list[tuple[Reader, float]]:
        return self._reader.sources()

    def files(self) -> list[str]:
        return self._reader.files()

    def source_of(self, file: str) -> str:
        return self._reader.source_of(file)

    def listing(self) -> list[str]:
        return [*self._reader.listing(), "as passages"]

    def __iter__(self) -> Iterator[Row | Skipped]:
        for one in self._read:
            if isinstance(one, Skipped):
                yield one
            else:
                yield from (Row(Text(passage.text), one.row.file, one.row.line) for passage in one.passages)

    @property
    def documents(self) -> list[Document]:
        return [one for one in self._read if isinstance(one, Document)]

    @property
    def passages(self) -> list[Passage]:
        return [passage for one in self.documents for passage in one.passages]

    @cached_property
    def _read(self) -> list[Document | Skipped]:
        found: list[Document | Skipped] = []
        names = Counter[str]()
        for file, group in groupby(self._reader, lambda row: row.file):
            every = list(group)
            found += (one for one in every if isinstance(one, Skipped))
            rows, path = [one for one in every if isinstance(one, Row)], Path(file)
            name = file.removeprefix(self.source_of(file).rstrip("/")).lstrip("/") or path.name
            names[name] += 1
            if names[name] > 1:  # in another of the folders
                name = f"{name} ({names[name]})"
            kind, title = formats.extension(path), ""
            if rows and kind in _ONE_TEXT and all(type(row.content) is Text for row in rows):
                # The reader cuts a long text into pieces, and a heading holds beyond its own.
                text, source = _rejoined(rows), kind in formats.SOURCE
                rows = [replace(rows[0], content=Text(f"````\n{text}\n````" if source else text))]
                path = Path(self._taught_as.get(file, file))
                title = path.name if source else _title(path)
            for row in rows:
                passages = _passages(row, title)
                label = f"{name}, line {row.line}" if rows[1:] else name
                found.append(
                    Document(label, row, passages) if passages else Skipped(file, row.line, _NO_WORDS)
                )
        self.detected, self.notes = f"{self._reader.detected}, cut into passages", [*self._reader.notes]
        return found


def _rejoined(pieces: list[Row]) -> str:
    """With the line ends that were between them. A blank line would end a table or a sentence."""
    parts, line = [], pieces[0].line
    for piece in pieces:
        text = plain_text(piece.content, None, "")
        parts += ["\n" * (piece.line - line) or " ", text]
        line = piece.line + text.count("\n")
    return "".join(parts[1:])


def _title(path: Path) -> str:
    """A file's name may be all that says what it is about. One with a number is mostly only a label."""
    words = path.name.partition(".")[0].replace("_", " ").replace("-", " ").lstrip("0123456789 ")
    return words[:1].upper() + words[1:] if words.replace(" ", "").isalpha() else ""


def _passages(row: Row, title: str) -> list[Passage]:
    if not isinstance(content := row.content, Conversation):
        # What looks like a comment in the text of a web page, a PDF or a Word file was there to be read.
        raw = formats.extension(Path(row.file)) not in formats.DOCUMENTS
        return passages_of(plain_text(content, None, " "), title, heading=row.title, has_comments=raw)
    passages = []
    for message in content.messages:
        if message["role"] == "user":
            title = ": ".join(filter(None, [row.title, " ".join(message["content"].split())]))
        elif message["role"] == "assistant" and message.get("train", True):
            passages += passages_of(message["content"], title)
    return passages

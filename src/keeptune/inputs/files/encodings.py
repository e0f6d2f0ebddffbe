"""What `--encoding` says of each file."""

import io
from pathlib import Path

from keeptune.errors import InputError

COMMON = "cp1252 (Western Europe), cp1250 (Central Europe), cp1251 (Cyrillic), cp1254 (Turkish) or shift_jis"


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
            raise InputError(f"--encoding {entry[:-1]}: no such encoding. Use a name such as {COMMON}.")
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

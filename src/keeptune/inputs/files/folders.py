"""Which files of a folder are read, and whether too many of them would be left out."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from urllib.parse import unquote

from keeptune.errors import InputError
from keeptune.inputs.files import formats, streams

_ABOUT_THE_DATA = ("readme", "license", "licence", "notice", "sources", "dataset_info", "dataset_infos")
_MADE_BY_TOOLS = ("node_modules", "__pycache__", "_static")
_NAMES_SHOWN = 5

_MEDIA = "png|jpe?g|gif|svg|webp|avif|ico|bmp|tiff?|mp[34]|webm"
_A_PICTURE = re.compile(rf"\.(?:{_MEDIA})\b")
_BUILT_OR_SETTINGS = re.compile(
    r".*\.(?:ya?ml|toml|ini|cfg|conf|lock|mod|sum|gradle|properties|typed|map|min\.js|min\.css|pyc|class|o|so"
    r"|woff2?|[ot]tf|eot|ico)|(?:make|docker|gem|proc)file|cname|(?:pom|sitemap)\.xml"
    r"|(?:package|package-lock|composer|manifest|[jt]sconfig.*|.*config)\.json"
)
_ASSET_FOLDERS = re.compile(
    "_?(?:images?|imgs?|figures?|figs?|icons?|screenshots?|media|assets|static|public|attachments|css|js)"
)
_STYLES = {".css", ".js"}


class Folder:
    """`files` are the files to read, in a fixed order, and `notes` list the others.

    `has_rows` says whether a data file has known columns. It is told whether documents lie beside the file.
    """

    def __init__(self, path: Path, name: str, has_rows: Callable[[Path, bool], bool]) -> None:
        self._path, self._name = path, name
        found, excluded = _walk(path, name)
        about = {file for file in found if _stem(file) in _ABOUT_THE_DATA and not _is(file, formats.SOURCE)}
        chosen, no_rows = _choose({file for file in found if _is_readable(file)} - about, has_rows)
        if any(_is(file, formats.HTML) for file in chosen):
            chosen -= {file for file in chosen if _styles_a_site(file, path)}
        self._has_more_than_a_readme = bool(chosen)
        if not any(_is(file, formats.DATA) for file in chosen):
            chosen |= set(filter(_is_readable, about))

        self.files = [file for file in found if file in chosen]
        self._left_out = [file for file in found if file not in chosen and file not in about]
        passed_over = sorted({*excluded, *found} - chosen - no_rows)
        if not self.files:
            seen = f" It holds {self._some(passed_over)}." if passed_over else ""
            raise InputError(
                f"{name} has no data file, document or source file.{seen} "
                "Pass a file, or give the files extensions such as .jsonl, .csv or .txt."
            )
        self.require_most_read([])
        self.notes = [f"{name}: passed over {self._some(passed_over)}."] if passed_over else []
        if no_rows:
            self.notes.append(
                f"{name}: passed over {self._some(sorted(no_rows))}, in which no rows were found. "
                "To see why, give such a file to `keeptune data` alone."
            )
        stems = {_stem(file).partition("-")[0] for file in self.files if not _is(file, formats.SOURCE)}
        if "train" in stems and stems & {"test", "dev", "val", "valid", "validation"}:
            self.notes.append(
                f"{name}: its training and test files are all read. To keep them apart, pass one file."
            )

    def require_most_read(self, unreadable: Sequence[str]) -> None:
        """`unreadable` has a message for each of `files` that turned out to give no text."""
        read = len(self.files) - len(unreadable)
        if len(self._left_out) + len(unreadable) <= read:
            return
        left_out = self._left_out
        if self._has_more_than_a_readme:
            left_out = [file for file in left_out if not _is_asset(file, self._path)]
        left_out = _without_illustrations(left_out, self.files)
        if (lost := len(left_out) + len(unreadable)) > read:
            lines = [f"Not read: {self._some(left_out)}."] if left_out else []
            lines += unreadable[:_NAMES_SHOWN]
            raise InputError(
                f"Most of {self._name} would be passed over: {lost:,} files, against {read:,} read. Save "
                "those as text, PDF or docx, or put the files to read in a folder of their own.\n  "
                + "\n  ".join(lines)
            )

    def _some(self, paths: list[Path]) -> str:
        shown = ", ".join(str(path.relative_to(self._path)) for path in paths[:_NAMES_SHOWN])
        return shown + (f" and {len(paths) - _NAMES_SHOWN:,} more" if len(paths) > _NAMES_SHOWN else "")


def _choose(files: set[Path], has_rows: Callable[[Path, bool], bool]) -> tuple[set[Path], set[Path]]:
    """The files to read, and the data files that are left out for having no rows."""
    data = {file for file in files if _is(file, formats.DATA)}
    # Programs keep their settings in JSON.
    settings = {file for file in data if _is(file, {".json"})}
    no_rows = {file for file in sorted(settings) if not has_rows(file, files != data)}
    if no_rows == files:
        return files, set()  # so that the refusal lists their columns
    files, data = files - no_rows, data - no_rows
    scripts = {file for file in files if _is(file, formats.SOURCE)}
    if files - data - scripts or len(scripts) > len(data) or 2 * _size(data) <= _size(files):
        no_rows |= {file for file in sorted(data - settings) if not has_rows(file, True)}
    files, data = files - no_rows, data - no_rows
    # Scripts beside a data set built it, and are not data.
    return files - scripts if 2 * _size(data) > _size(files) else files, no_rows


def _walk(folder: Path, name: str) -> tuple[list[Path], list[Path]]:
    """Its files, and the subfolders that are not entered."""

    def fail(error: OSError) -> None:
        raise streams.unreadable(error.filename or name, error)

    files: list[Path] = []
    passed_over: list[Path] = []
    for root, subfolders, names in os.walk(folder, onerror=fail):
        here = Path(root)
        visible = [entry for entry in subfolders if not _is_hidden(entry)]
        excluded = [entry for entry in visible if _is_excluded(here / entry)]
        subfolders[:] = [entry for entry in visible if entry not in excluded]
        passed_over += [here / entry for entry in excluded]
        files += [here / entry for entry in names if not _is_hidden(entry)]
    # An empty source file only marks a package.
    files = [file for file in files if not (_is(file, formats.SOURCE) and file.is_file()) or _size([file])]
    return sorted(files, key=lambda path: path.parts), passed_over


def _is_excluded(folder: Path) -> bool:
    """A link can form a cycle, and what a run, a package manager or a browser wrote is not data."""
    page = folder.name.removesuffix("_files")
    of_a_page = page != folder.name and any((folder.parent / (page + end)).exists() for end in formats.HTML)
    marked = (folder / "run.json").exists() or (folder / "pyvenv.cfg").exists()
    return folder.is_symlink() or marked or of_a_page or folder.name in _MADE_BY_TOOLS


def _is_hidden(entry: str) -> bool:
    """The lock files of Word and Excel start with ~$."""
    return entry.startswith((".", "~$", "__MACOSX"))


def _is_readable(file: Path) -> bool:
    kinds = formats.DATA | formats.TEXT | formats.DOCUMENTS | formats.SOURCE
    return _is(file, kinds) and file.is_file() and not file.name.endswith((".min.js", ".min.css"))


def _is(file: Path, kinds: set[str]) -> bool:
    return formats.extension(file) in kinds


def _size(files: Iterable[Path]) -> int:
    return sum(file.stat().st_size for file in files)


def _stem(path: Path) -> str:
    return path.name.lower().partition(".")[0]


def _is_asset(file: Path, folder: Path) -> bool:
    """Artwork, styles, build output or settings, which are not content. Other pictures may be scans."""
    is_artwork = bool(_A_PICTURE.fullmatch(formats.extension(file))) and _among_assets(file, folder)
    return is_artwork or _styles_a_site(file, folder) or bool(_BUILT_OR_SETTINGS.fullmatch(file.name.lower()))


def _styles_a_site(file: Path, folder: Path) -> bool:
    return _is(file, _STYLES) and _among_assets(file, folder)


def _without_illustrations(files: Sequence[Path], documents: Sequence[Path]) -> list[Path]:
    """`files` without the pictures that one of the documents names."""
    unnamed = {file.name.lower() for file in files if _A_PICTURE.fullmatch(formats.extension(file))}
    pictures, lengths = set(unnamed), {len(name) for name in unnamed}
    for document in documents:
        if unnamed and _is(document, formats.TEXT | formats.HTML | formats.SOURCE):
            for chunk in streams.chunks(document, str(document)):
                text = unquote(chunk.decode(errors="replace")).lower()
                ends = (found.end() for found in _A_PICTURE.finditer(text))
                unnamed -= {text[end - length : end] for end in ends for length in lengths}
    named = pictures - unnamed
    return [file for file in files if file.name.lower() not in named]


def _among_assets(file: Path, folder: Path) -> bool:
    return any(_ASSET_FOLDERS.fullmatch(part.lower()) for part in file.relative_to(folder).parent.parts)

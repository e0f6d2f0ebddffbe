"""Files that go with a handbook, a site or a program and are not its content, so nobody misses them."""

import re
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from keeptune.inputs.files import formats, streams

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


def is_trimming(file: Path, folder: Path) -> bool:
    """Pictures in any other place may be scans."""
    is_artwork = bool(_A_PICTURE.fullmatch(formats.extension(file))) and _among_assets(file, folder)
    return is_artwork or styles_a_site(file, folder) or bool(_BUILT_OR_SETTINGS.fullmatch(file.name.lower()))


def styles_a_site(file: Path, folder: Path) -> bool:
    return formats.extension(file) in _STYLES and _among_assets(file, folder)


def without_illustrations(files: Sequence[Path], documents: Sequence[Path]) -> list[Path]:
    """Less the pictures whose names are in the text of one of the documents."""
    unnamed = {file.name.lower() for file in files if _A_PICTURE.fullmatch(formats.extension(file))}
    pictures, lengths = set(unnamed), {len(name) for name in unnamed}
    for document in documents:
        if unnamed and formats.extension(document) in formats.TEXT | formats.HTML | formats.SOURCE:
            for chunk in streams.chunks(document, str(document)):
                text = unquote(chunk.decode(errors="replace")).lower()
                ends = (found.end() for found in _A_PICTURE.finditer(text))
                unnamed -= {text[end - length : end] for end in ends for length in lengths}
    named = pictures - unnamed
    return [file for file in files if file.name.lower() not in named]


def _among_assets(file: Path, folder: Path) -> bool:
    return any(_ASSET_FOLDERS.fullmatch(part.lower()) for part in file.relative_to(folder).parent.parts)

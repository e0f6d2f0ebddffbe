"""Reading labelled images into memory: class folders, npz archives, and IDX files, in which MNIST comes."""

import gzip
import hashlib
import math
import os
import re
import struct
import warnings
import zipfile
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from keeptune import progress
from keeptune.errors import InputError, first_line

_ENDINGS = {".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm"}
_FORMATS = "PNG", "JPEG", "BMP", "GIF", "WEBP", "TIFF", "PPM"
_SPLITS = {"train", "test", "val", "valid", "validation", "dev", "eval"}
_DEFAULT_SIDE = 32
_IDX_IMAGES = re.compile(r"images([-.])idx[34]")
_IDX_MAGIC = b"\0\0\x08"  # of a file of unsigned bytes


@dataclass(frozen=True)
class Images:
    name: str
    pixels: np.ndarray  # [rows, height, width, channels]
    labels: np.ndarray  # [rows] of names
    files: list[Path] = field(default_factory=list)  # one a row, from class folders
    test: "Images | None" = None
    notes: list[str] = field(default_factory=list)
    unread: list[Path] = field(default_factory=list)  # the other files among class folders

    def digest(self) -> str:
        content = hashlib.sha256(repr((self.pixels.shape, self.labels.tolist())).encode())
        content.update(np.ascontiguousarray(self.pixels).data)
        return content.hexdigest()


def holds_images(source: Any) -> bool:
    if not isinstance(source, str | os.PathLike):
        return False
    path = Path(source).expanduser()
    if path.is_dir():
        patterns = "[!.]*", "[!.]*/[!.]*", "train/*/*"
        files = [one for pattern in patterns for one in path.glob(pattern) if not one.is_dir()]
        images = [one for one in files if one.suffix.lower() in _ENDINGS and one.parent != path]
        # Documents often have one folder of pictures beside them.
        classes = len({one.parent for one in images}) > 1 or 2 * len(images) > len(files)
        return classes or any(map(is_idx_images, path.iterdir()))
    return path.suffix.lower() == ".npz" or is_idx_images(path)


def read_images(source: str | os.PathLike[str], side: int | None = None) -> Images:
    """Images in class folders are scaled to squares of `side` pixels."""
    path, name = Path(source).expanduser(), os.fspath(source)
    if path.suffix.lower() == ".npz" and not path.is_dir():
        return _from_npz(path, name)
    if files := idx_files(path):
        train, *test = (_checked(str(one), read_idx(one), read_idx(idx_labels(one))) for one in files)
        return Images(name, train.pixels, train.labels, test=next(iter(test), None))
    return _from_folders(path, name, side or _DEFAULT_SIDE)


def idx_files(path: Path) -> list[Path]:
    """The file of images to train on, if there is one, and then any to test on."""
    if not path.is_dir():
        return [path] if is_idx_images(path) else []
    found = sorted(filter(is_idx_images, path.iterdir()))
    # torchvision keeps each file both packed and unpacked.
    found = [one for one in found if not (one.suffix == ".gz" and one.with_suffix("") in found)]
    train = [one for one in found if "train" in one.name] or found
    if len(train) > 1:
        raise InputError(f"{path} has several IDX files to train on. Give the one that you mean.")
    return train + [one for one in found if one not in train][:1]


def read_arrays(path: Path) -> dict[str, np.ndarray]:
    try:
        with np.load(path, allow_pickle=False) as archive:
            return dict(archive)
    except (OSError, ValueError, EOFError, TypeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} cannot be read ({first_line(error)}). Save plain arrays, not objects, with numpy.savez."
        ) from error


def _from_npz(path: Path, name: str) -> Images:
    arrays = read_arrays(path)
    if not {"x_train", "y_train"} <= arrays.keys() or ("x_test" in arrays) != ("y_test" in arrays):
        raise InputError(
            f"{name} holds {', '.join(arrays)}. It needs x_train and y_train; it may have x_test and y_test."
        )
    train = _checked(f"{name} (x_train and y_train)", arrays["x_train"], arrays["y_train"])
    test = None
    if "x_test" in arrays:
        test = _checked(f"{name} (x_test and y_test)", arrays["x_test"], arrays["y_test"])
    others = [one for one in arrays if one not in ("x_train", "y_train", "x_test", "y_test")]
    notes = [f"{name} also holds {', '.join(others)}, which training does not use."] if others else []
    return Images(name, train.pixels, train.labels, test=test, notes=notes)


def _checked(name: str, pixels: np.ndarray, labels: np.ndarray) -> Images:
    labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
    if pixels.ndim == 4 and pixels.shape[1] in (1, 3) and pixels.shape[3] not in (1, 3):
        pixels = pixels.transpose(0, 2, 3, 1)
    pixels = pixels[..., None] if pixels.ndim == 3 else pixels
    if pixels.ndim != 4 or pixels.shape[3] not in (1, 3) or pixels.dtype.kind not in "uif" or not pixels.size:
        raise InputError(
            f"{name}: the images are {pixels.dtype} of shape {list(pixels.shape)}. Give numbers, as "
            "[rows, height, width] or with 1 or 3 channels."
        )
    if labels.shape != pixels.shape[:1]:
        raise InputError(
            f"{name}: {len(pixels):,} images have labels of shape {list(labels.shape)}. Give one for each."
        )
    if pixels.dtype.kind == "f" and not (finite := np.isfinite(pixels).all((1, 2, 3))).all():
        raise InputError(f"{name}: image {finite.argmin()} holds NaN or infinity. Fix or remove it.")
    if labels.dtype.kind == "f":
        if not (whole := labels == labels.round()).all():
            raise InputError(
                f"{name}: label {whole.argmin()} is {labels[whole.argmin()]}. Give whole numbers or names."
            )
        labels = labels.astype(int)
    return Images(name, pixels, labels.astype(str))


def _from_folders(path: Path, name: str, side: int) -> Images:
    beside = {one.name for one in path.glob("[!.]*") if one.is_dir()}
    if beside <= _SPLITS and any(path.glob("train/*/*")):
        test = "".join(f", with --eval {path / one}" for one in sorted(beside - {"train"})[:1])
        raise InputError(f"The folders of {name} are splits, not classes. Give {path / 'train'}{test}.")
    # A class folder may be a link, which rglob would pass over.
    found = sorted(one for pattern in ("*", "*/**/*") for one in path.glob(pattern) if not one.is_dir())
    visible = [one for one in found if not any(part.startswith(".") for part in one.relative_to(path).parts)]
    files = [one for one in visible if one.suffix.lower() in _ENDINGS and one.parent != path]
    if not files:
        raise InputError(f"{name} has no images in class folders. Give it a folder for each class.")
    pixels = np.zeros((len(files), side, side, 3), np.uint8)
    with progress.bar(f"Reading images of {name}", len(files)) as advance:
        for row, file in enumerate(files):
            try:
                with warnings.catch_warnings(action="ignore"), Image.open(file, formats=_FORMATS) as image:
                    scaled = _scaled(ImageOps.exif_transpose(image), side)
            except Exception as error:  # each decoder fails in its own way
                raise InputError(
                    f"{file} is not a readable image ({first_line(error)}). Replace or remove it."
                ) from error
            pixels = pixels.astype(np.promote_types(pixels.dtype, scaled.dtype), copy=False)
            pixels[row] = scaled
            advance(1)
    notes = []
    if others := sorted(set(visible) - set(files)):
        notes.append(
            f"{len(others):,} files of {name} are not read, such as {others[0]}. An image must lie in a "
            f"class folder, and end in one of {' '.join(sorted(_ENDINGS))}."
        )
    grey = (pixels == pixels[..., :1]).all()
    labels = np.array([file.relative_to(path).parts[0] for file in files])
    return Images(name, pixels[..., :1] if grey else pixels, labels, files, notes=notes, unread=others)


def _scaled(image: Image.Image, side: int) -> np.ndarray:
    """[side, side, channels]. Plain conversion to RGB would clip 16 bits at 255, and drop alpha."""
    if image.mode[0] in "IF":
        deep = Image.fromarray(np.asarray(image, np.float32) / (1 if image.mode == "F" else 257))
        return np.asarray(deep.resize((side, side)))[..., None]
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "gray"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB").resize((side, side)))


def is_idx_images(path: Path) -> bool:
    return path.is_file() and bool(_IDX_IMAGES.search(path.name))


def idx_labels(images: Path) -> Path:
    labels = images.with_name(_IDX_IMAGES.sub(r"labels\1idx1", images.name))
    if not labels.is_file():
        raise InputError(f"{images} has no labels beside it. Put them in {labels.name}.")
    return labels


def read_idx(path: Path) -> np.ndarray:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if not content.startswith(_IDX_MAGIC):
            raise ValueError("its header is not that of an array of bytes")
        shape = struct.unpack_from(f">{content[3]}I", content, 4)
        if len(content) != 4 + 4 * len(shape) + math.prod(shape):
            raise ValueError("its length is not what its header says")
    except (OSError, EOFError, ValueError, IndexError, struct.error, zlib.error) as error:
        raise InputError(
            f"{path} is not a whole IDX file: {first_line(error)}. Download it again."
        ) from error
    return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)


def write_idx(path: Path, array: np.ndarray) -> None:
    content = _IDX_MAGIC + struct.pack(f">B{array.ndim}I", array.ndim, *array.shape) + array.tobytes()
    path.write_bytes(gzip.compress(content, 6) if path.suffix == ".gz" else content)

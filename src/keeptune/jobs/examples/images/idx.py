"""The IDX format, in which MNIST comes: a file of images, and one of labels beside it."""

import gzip
import math
import re
import struct
import zlib
from pathlib import Path

import numpy as np

from keeptune.errors import InputError, first_line

_IMAGES = re.compile(r"images([-.])idx[34]")
_BYTES = b"\0\0\x08"


def is_images(path: Path) -> bool:
    return path.is_file() and bool(_IMAGES.search(path.name))


def labels_beside(images: Path) -> Path:
    labels = images.with_name(_IMAGES.sub(r"labels\1idx1", images.name))
    if not labels.is_file():
        raise InputError(f"{images} has no labels beside it. Put them in {labels.name}.")
    return labels


def read(path: Path) -> np.ndarray:
    try:
        content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
        if not content.startswith(_BYTES):
            raise ValueError("it does not begin as one of bytes does")
        shape = struct.unpack_from(f">{content[3]}I", content, 4)
        if len(content) != 4 + 4 * len(shape) + math.prod(shape):
            raise ValueError("its length is not what its header says")
    except (OSError, EOFError, ValueError, IndexError, struct.error, zlib.error) as error:
        raise InputError(
            f"{path} is not a whole IDX file: {first_line(error)}. Download it again."
        ) from error
    return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)


def write(path: Path, array: np.ndarray) -> None:
    content = _BYTES + struct.pack(f">B{array.ndim}I", array.ndim, *array.shape) + array.tobytes()
    path.write_bytes(gzip.compress(content, 6) if path.suffix == ".gz" else content)

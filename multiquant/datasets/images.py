"""The embedded digits, and Fashion-MNIST from its IDX files."""

import gzip
import importlib.resources
import math
import os
import stat
import zlib
from pathlib import Path

import numpy as np

from .._base import InvalidValue, MissingFile, paths
from ..backend_api import Array

Split = tuple[tuple[Array, Array], tuple[Array, Array]]

# The limit for a file of samples once it is unpacked. They are held in memory, and again as float32.
MOST_BYTES = 2**31
_TEST_SHARE = 5
_FASHION_FOLDER = "/usr/share/datasets/fashion-mnist"


def digits() -> Split:
    """The UCI handwritten digits (Alpaydin and Kaynak 1998): 1,437 training and 360 test images of 8x8x1."""
    packed = importlib.resources.files(__package__).joinpath("digits.csv.gz").read_bytes()
    table = np.loadtxt(gzip.decompress(packed).decode().splitlines(), np.int64, delimiter=",")
    return hold_out((table[:, :-1] / 16).astype(np.float32).reshape(-1, 8, 8, 1), table[:, -1])


def hold_out(x: Array, y: Array) -> Split:
    """Every fifth sample is for testing."""
    test = np.arange(len(x)) % _TEST_SHARE == 0
    return (x[~test], y[~test]), (x[test], y[test])


def fashion_mnist(root: str | os.PathLike[str] | None = None) -> Split:
    """Fashion-MNIST (Xiao, Rasul and Vollgraf 2017): 60,000 training and 10,000 test images of 28x28x1.

    Args:
        root: The folder with its four IDX files, gzipped or not. The default is where Debian's
            and Ubuntu's package dataset-fashion-mnist puts them. Nothing is downloaded.
    """
    folder = paths.as_folder(_FASHION_FOLDER if root is None else root)
    return _read_part(folder, "train"), _read_part(folder, "t10k")


def _read_part(folder: Path, part: str) -> tuple[Array, Array]:
    images, labels = _read_idx(folder, f"{part}-images", 3), _read_idx(folder, f"{part}-labels", 1)
    if len(images) != len(labels):
        raise InvalidValue(
            f"{str(folder)!r} has {len(images)} {part} images but {len(labels)} labels. Fetch both again."
        )
    return images[..., None].astype(np.float32) / 255, labels.astype(np.int64)


def _read_idx(folder: Path, stem: str, ndim: int) -> Array:
    names = [f"{stem}{joint}idx{ndim}-ubyte{suffix}" for joint in "-." for suffix in (".gz", "")]
    path = next((folder / name for name in names if stat.S_ISREG(paths.mode_of(folder / name) or 0)), None)
    if path is None:
        raise MissingFile(
            f"There is no {names[0]} in {str(folder)!r}. Give the folder with Fashion-MNIST's four IDX files, "
            "from https://github.com/zalandoresearch/fashion-mnist or `apt install dataset-fashion-mnist`."
        )
    problem = InvalidValue(f"{str(path)!r} is cut off, or is not an IDX file of bytes. Fetch it again.")
    with paths.reading(path) as file:
        is_gzipped = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        stream = gzip.GzipFile(fileobj=file) if is_gzipped else file
        try:
            header = stream.read(4 + 4 * ndim)
            if header[:4] != bytes([0, 0, 8, ndim]) or len(header) != 4 + 4 * ndim:
                raise problem
            shape = np.frombuffer(header[4:], ">u4").tolist()
            if (size := math.prod(shape)) > MOST_BYTES:
                raise InvalidValue(
                    f"{str(path)!r} declares {size:,} bytes, and the limit is {MOST_BYTES:,}. Is it the right file?"
                )
            content = stream.read(size + 1)
        except (gzip.BadGzipFile, EOFError, zlib.error):
            raise problem from None
    if len(content) != size:
        raise problem
    return np.frombuffer(content, np.uint8).reshape(shape)

"""The demo's data: the digits, a folder of IDX files, or a user's .npz."""

import stat
import zipfile

import numpy as np

from .._base import InvalidValue, MissingFile, as_path, paths, quote_names
from ..backend_api import Array
from ..datasets.images import MOST_BYTES, Split, digits, fashion_mnist, hold_out
from ..ops.losses import check_probabilities
from .files import NOT_ARRAYS

_LAYOUT = "Save it as np.savez(path, x=inputs, y=labels), with x_test and y_test too if you have them."
_FEWEST_SAMPLES = 5
_LARGEST = np.finfo(np.float32).max


def load_data(path: str | None) -> Split:
    if path is None:
        return digits()
    mode = paths.mode_of(paths.as_folder(path))
    if mode is None:
        raise MissingFile(f"--data is {path!r}, which does not exist. Give an .npz file, or Fashion-MNIST's folder.")
    if stat.S_ISDIR(mode):
        return fashion_mnist(path)
    arrays = _read(path)
    train = _pair(path, arrays, *(("x_train", "y_train") if "x_train" in arrays else ("x", "y")))
    if "x_test" in arrays or "y_test" in arrays:
        test = _pair(path, arrays, "x_test", "y_test")
    elif len(train[0]) >= _FEWEST_SAMPLES:
        train, test = hold_out(*train)
    else:
        raise InvalidValue(f"{path!r} has only {len(train[0])} samples, too few to set some aside for testing.")
    if train[0].shape[1:] != test[0].shape[1:]:
        raise InvalidValue(
            f"In {path!r}, samples have shape {train[0].shape[1:]}, but test samples {test[0].shape[1:]}."
        )
    classes, labels = np.unique(np.concatenate([train[1], test[1]]), return_inverse=True)
    if len(classes) < 2 or (classes.dtype.kind == "f" and (classes % 1 != 0).any()):
        raise InvalidValue(f"The labels in {path!r} are not two or more classes: they start with {classes[:3]}.")
    return (train[0], labels[: len(train[1])]), (test[0], labels[len(train[1]) :])


def _read(path: str) -> dict[str, Array]:
    with paths.reading(as_path(path)) as file:
        try:
            with np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
                size = sum(entry.file_size for entry in zipfile.ZipFile(file).infolist())
                if size <= MOST_BYTES:
                    return {name.lower(): np.asarray(archive[name]) for name in archive.files}
        except (OSError, *NOT_ARRAYS) as error:  # a damaged index makes zipfile seek outside the file
            raise InvalidValue(f"{path!r} is not an .npz file of plain arrays ({error}). {_LAYOUT}") from None
    raise InvalidValue(f"{path!r} unpacks to {size:,} bytes, and the limit is {MOST_BYTES:,}. Give fewer samples.")


def _pair(path: str, arrays: dict[str, Array], x_name: str, y_name: str) -> tuple[Array, Array]:
    if missing := [name for name in (x_name, y_name) if name not in arrays]:
        raise InvalidValue(
            f"{path!r} has {quote_names(arrays) or 'no arrays'}, but not {quote_names(missing)}. {_LAYOUT}"
        )
    x, y = arrays[x_name], arrays[y_name]
    if x.dtype.kind not in "biuf" or x.ndim not in (2, 3, 4) or not x.size or not (np.abs(x) <= _LARGEST).all():
        raise InvalidValue(
            f"{x_name} in {path!r} is {x.dtype} of shape {x.shape}. It must hold finite numbers, "
            "as (samples, features), (samples, height, width) or (samples, height, width, channels)."
        )
    if y.ndim == 2 and y.size:
        y = y[:, 0] if y.shape[1] == 1 else _classes(y, f"{y_name} in {path!r}")
    if y.shape != x.shape[:1]:
        raise InvalidValue(
            f"{y_name} in {path!r} has shape {y.shape}, but needs one label for each of {len(x)} samples."
        )
    x = x.astype(np.float32) / (255 if x.dtype == np.uint8 else 1)
    return x[..., None] if x.ndim == 3 else x, y


def _classes(rows: Array, what: str) -> Array:
    """From probabilities, or from rows that mark one class with the higher of two values."""
    if rows.dtype.kind not in "biuf":
        raise InvalidValue(f"{what} is {rows.dtype} of shape {rows.shape}. Give one label for each sample.")
    if len(np.unique(rows)) != 2 or ((rows == rows.max()).sum(1) != 1).any():
        try:
            check_probabilities(rows)
        except InvalidValue as error:
            raise InvalidValue(
                f"{what} does not give each sample one class. {str(error).partition('. Give')[0]}. Give class numbers."
            ) from None
    return rows.argmax(1)

"""The files that commands read."""

import contextlib
import sys
import warnings
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from .._base import InvalidValue, MissingFile, as_path
from ..backend_api import Array, selection
from ..ir import checkpoint


def open_model(path: str) -> Any:
    """A checkpoint's model, on NumPy."""
    selection.do_without_framework()
    from ..workflow.save_load import load  # importing this settles the backend

    if checkpoint.read(as_path(path)).graph is None:
        raise InvalidValue(f"{path!r} holds state but no graph. Save what mq.quantize or mq.trace returns.")
    return load(path)


def read_arrays(paths: Sequence[str]) -> tuple[Array, ...]:
    """They stay on disk, and are read as they are needed."""
    return tuple(map(_read_array, paths))


def _read_array(path: str) -> Array:
    if not as_path(path).is_file():
        raise MissingFile(f"There is no file {path!r}. Check the path.")
    try:
        array = np.load(as_path(path), mmap_mode="r")
    except (OSError, ValueError, EOFError, zipfile.BadZipFile):
        array = None
    if not isinstance(array, np.ndarray):
        raise InvalidValue(f"{path!r} is not a whole .npy file of numbers. Write it with np.save(path, x).")
    return array


def check_targets(targets: Sequence[str | None], sources: Sequence[str]) -> None:
    """Before any work, so that a run ends with all of its files or none."""
    taken = {as_path(path).resolve() for path in sources}
    for path in filter(None, targets):
        target: Path = as_path(path).resolve()
        if target in taken:
            raise InvalidValue(f"Writing {path!r} would replace another file of this command. Give it another name.")
        if not target.parent.is_dir() or target.is_dir():
            raise MissingFile(f"Cannot write {path!r}. Give a file's name, in a folder that exists.")
        taken.add(target)


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """Print them as lines, without the source of the call."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    for warning in caught:
        print(f"multiquant: {warning.message}", file=sys.stderr)

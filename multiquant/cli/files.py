"""The files that commands read."""

import contextlib
import os
import sys
import tokenize
import warnings
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._base import InvalidValue, as_path, atomic, paths
from ..backend_api import Array, selection
from ..frontends.files import is_onnx
from ..ir import checkpoint

# What NumPy and zipfile raise for a file that is damaged, encrypted or of another kind.
NOT_ARRAYS = (
    ValueError,
    TypeError,
    EOFError,
    OverflowError,
    RuntimeError,
    SyntaxError,
    tokenize.TokenError,
    zipfile.BadZipFile,
    zlib.error,
)


def open_model(path: str) -> Any:
    """A checkpoint's model, on NumPy."""
    selection.prefer("numpy")
    from ..workflow.save_load import load  # importing this settles the backend

    if is_onnx(as_path(path)):
        raise InvalidValue(f"{path!r} is an ONNX file, and this command takes a checkpoint. Run multiquant quantize.")
    if checkpoint.read(as_path(path)).graph is None:
        raise InvalidValue(f"{path!r} holds state but no graph. Save what mq.quantize or mq.trace returns.")
    return load(path)


def read_arrays(paths: Sequence[str]) -> tuple[Array, ...]:
    """They stay on disk, and are read as they are needed."""
    return tuple(map(_read_array, paths))


def _read_array(path: str) -> Array:
    with paths.reading(source := as_path(path)):
        try:
            array = np.lib.format.open_memmap(source, "r")
        except NOT_ARRAYS:
            array = None
    if array is None or array.dtype.kind not in "biuf":
        raise InvalidValue(f"{path!r} is not a whole .npy file of numbers. Write it with np.save(path, x).")
    # NumPy ignores the rest, which may be further batches, or the sign of a copy that changed line endings.
    if extra := source.stat().st_size - array.offset - array.nbytes:
        raise InvalidValue(
            f"{path!r} has {extra:,} more byte(s) after its array. Write all samples with one np.save(path, x), "
            "and copy the file as binary."
        )
    return array


def check_targets(targets: Sequence[str | None], sources: Sequence[str]) -> None:
    """Before any work, so that a run ends with all of its files or none."""
    taken = {os.path.realpath(as_path(path)) for path in sources}
    for path in [path for path in targets if path is not None]:
        target = os.path.realpath(as_path(path))
        if target in taken:
            raise InvalidValue(f"Writing {path!r} would replace another file of this command. Give it another name.")
        atomic.check_writable(path)
        taken.add(target)


@contextlib.contextmanager
def plain_warnings() -> Iterator[None]:
    """Print them as lines, without the source of the call."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    for warning in caught:
        print(f"multiquant: {warning.message}", file=sys.stderr)

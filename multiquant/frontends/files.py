"""Telling the kinds of model file apart, by their first bytes."""

from pathlib import Path
from typing import Any

from .._base import InvalidValue, paths
from ..backend_api import selection
from ..ir.model import Model

_CHECKPOINT = b"\0\0\0\0{"  # the upper half of its header's length, and the start of that JSON header


def is_onnx(path: Path) -> bool:
    """Raises for a TFLite or a Keras file. Whatever is neither is left to the reader of checkpoints."""
    with paths.reading(path) as file:
        start = file.read(9)
    if start[4:8] == b"TFL3":
        raise InvalidValue(
            f"{str(path)!r} is a TFLite file, which multiquant writes but does not read. Use the Keras model or the "
            "float ONNX file that it was made from."
        )
    if start.startswith(b"PK") and start[4:] != _CHECKPOINT and path.suffix.lower() == ".keras":
        raise InvalidValue(
            f"{str(path)!r} is a Keras file. Give it to multiquant quantize, or read it with keras.saving.load_model."
        )
    return start[4:] != _CHECKPOINT and path.suffix.lower() == ".onnx"


def read_onnx(path: Path, example: Any) -> Model:
    selection.require_extra("onnx", "Reading an ONNX file")
    from .onnx.importing import import_onnx

    return import_onnx(path, example)

"""The interface that the ONNX and TFLite exporters share."""

import dataclasses
import importlib
from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from .._base import InvalidValue, listed
from ..backend_api import Array, selection
from ..integer.program import Value
from ..ir.resolved import ResolvedGraph
from .sizes import Sizes

FORMATS = ("onnx", "tflite")


@dataclasses.dataclass(frozen=True)
class Port:
    """An input or output of an exported file. An int8 code represents (code - zero_point) * scale."""

    name: str
    shape: tuple[int | None, ...]
    dtype: str
    scale: float | None = None
    zero_point: int = 0


class Session(Protocol):
    """A file, opened by its runtime with the default options."""

    inputs: list[Port]
    outputs: list[Port]

    def run(self, inputs: Sequence[Array]) -> list[Array]: ...


class Format(Protocol):
    RUNTIME: str

    def write(self, resolved: ResolvedGraph, sizes: Sizes, io: str, outputs: Sequence[str]) -> bytes:
        """Serialize the model, with the results that `outputs` names as the file's outputs."""

    def open_session(self, content: bytes) -> Session: ...


def format_for(path: Path) -> Format:
    name = path.suffix.lower().removeprefix(".")
    if name not in FORMATS:
        raise InvalidValue(f"Cannot tell a format from {str(path)!r}. End the name in .onnx or .tflite.")
    selection.require_extra(name, f"Exporting to .{name}")
    return importlib.import_module(f".{name}", __package__)


def int8_offset(value: Value) -> int:
    """What is added to codes of up to 8 bits, to store them as int8."""
    return -128 if value.dtype == "uint8" else 0


def cannot_express(format: str, problems: dict[str, str]) -> InvalidValue:
    return InvalidValue(listed(f"{format} cannot express this model:", problems))

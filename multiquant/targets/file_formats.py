"""The interface that the ONNX, TFLite and C exporters share."""

import dataclasses
import importlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from .._base import InvalidValue, MissingPackage, listed, quote_names
from ..backend_api import Array, selection
from ..ir.resolved import ResolvedGraph
from .catalog import TARGETS, Target
from .interface import Interface
from .ports import Port as Port
from .sizes import Sizes

FORMATS = ("onnx", "tflite")
_WRITERS = {"onnx": "onnx", "tflite": "ai_edge_litert"}
# Protocol buffers and flat buffers both count bytes in an int32. The rest is for the nodes.
_MOST_BYTES = 2**31 - 2**22


@dataclasses.dataclass(frozen=True)
class Request:
    """A file to write.

    Attributes:
        outputs: The results that are its outputs.
        stem, sample: For C, the file's name without its ending, and the inputs of its self-test.
    """

    resolved: ResolvedGraph
    sizes: Sizes
    outputs: Sequence[str]
    interface: Interface = dataclasses.field(default_factory=Interface)
    target: Target | None = None
    stem: str = "net"
    sample: Sequence[Array] = ()


@dataclasses.dataclass(frozen=True)
class Written:
    """A file's content. `remarks` maps each thing that users should know to the nodes that it is about."""

    content: bytes
    remarks: Mapping[str, Sequence[str]]
    may_saturate: bool = False  # whether its results depend on the CPU having VNNI
    header: bytes | None = None
    arena_bytes: int | None = None
    flash_bytes: int | None = None

    @property
    def files(self) -> list[bytes]:
        return [self.content] if self.header is None else [self.content, self.header]

    @property
    def notes(self) -> list[str]:
        return [text.format(quote_names(dict.fromkeys(nodes), 3)) for text, nodes in self.remarks.items()]


class Format(Protocol):
    # The module of `runtimes/` that checks a file without a target.
    RUNTIME: str

    def write(self, request: Request) -> Written: ...

    def write_in_float(self, request: Request, float_graph: ResolvedGraph) -> bytes:
        """The same network without quantization, to be timed. It raises an `Error` if the format cannot hold that."""


def implied_target(path: Path) -> Target | None:
    """C has no file without a target."""
    return TARGETS["c"] if path.suffix.lower() == ".c" else None


def format_for(path: Path, target: Target | None = None) -> Format:
    name = path.suffix.lower().removeprefix(".")
    if name not in (*FORMATS, "c"):
        folder = "" if name else ' For a folder that transformers reads, give target="compressed-tensors".'
        raise InvalidValue(f"Cannot tell a format from {str(path)!r}. End the name in .onnx, .tflite or .c.{folder}")
    if target is not None and target.format != name:
        others = " or ".join(repr(key) for key, other in TARGETS.items() if other.format == name)
        raise InvalidValue(
            f"The target {target.name!r} takes .{target.format} files, but the path is {str(path)!r}. "
            f"Change its ending, or give the export the target {others}."
        )
    if name in _WRITERS and not selection.is_installed(_WRITERS[name]):
        raise MissingPackage(f"Exporting to .{name} needs {_WRITERS[name]}: {selection.install_hint(name)}.")
    return importlib.import_module(f".{name}", __package__)


def cannot_express(format: str, problems: dict[str, str]) -> InvalidValue:
    return InvalidValue(listed(f"{format} cannot express this model:", problems))


def check_size(format: str, constant_bytes: int) -> None:
    if constant_bytes > _MOST_BYTES:
        raise InvalidValue(
            f"This model's weights take {constant_bytes:,} bytes in {format}, whose files hold at most 2 GB. "
            "Quantize the layers that are left in float, or export the model in parts."
        )

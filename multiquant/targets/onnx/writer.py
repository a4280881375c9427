"""Collects an ONNX graph's nodes and constants."""

import contextlib
import dataclasses
import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx

from ...backend_api import Shape
from ...integer.program import Step
from ...ir.graph import numbered
from ...quant.codes import Grid, packed_halves
from ..file_formats import Request


@dataclasses.dataclass(frozen=True)
class TensorRef:
    """A dequantized tensor in the file. Its axes stay in the order that the producing operator uses, such as NCHW."""

    name: str
    order: tuple[int, ...]  # the model's axis for each of the file's
    dtype: str
    grid: Grid | None = None  # if it comes from a DequantizeLinear


def natural(rank: int) -> tuple[int, ...]:
    return tuple(range(rank))


def channels_first(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1))


class Writer:
    def __init__(self, request: Request, steps: dict[str, Step], reserved: set[str]) -> None:
        self.sizes, self.target, self.interface = request.sizes, request.target, request.interface
        self.steps = steps  # of the nodes that have an integer form
        # For each result of a DequantizeLinear, its codes, scale and zero point.
        self.codes: dict[str, tuple[str, str, str]] = {}
        self.remarks: dict[str, list[str]] = defaultdict(list)
        self.in_float8: set[str] = set()  # the results that are rounded to FP8
        self.values: dict[str, TensorRef] = {}
        self.rearranged: dict[tuple[str, tuple[int, ...]], str] = {}
        self.nodes: list[Any] = []
        self.initializers: list[Any] = []
        self.scope = ""
        self._taken, self._uses = reserved, Counter[str]()
        self._shared: dict[str, str] = {}
        self._constants: dict[tuple[Any, ...], str] = {}

    @staticmethod
    def type_of(dtype: str) -> int:
        return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))

    def remark(self, text: str) -> None:
        """Note something about the current node, whose name stands for {} in `text`."""
        self.remarks[text].append(self.scope)

    def dequantized(self, codes: str, scale: str, zero_point: str) -> str:
        self.codes[name := self.add("DequantizeLinear", codes, scale, zero_point)] = codes, scale, zero_point
        return name

    def name(self, label: str) -> str:
        base = f"{self.scope}/{label}"
        while (name := numbered(base, self._uses[base])) in self._taken:
            self._uses[base] += 1
        self._taken.add(name)
        return name

    def add(self, op: str, *inputs: str, **attributes: Any) -> str:
        return self.add_with([self.name(op)], op, *inputs, **attributes)[0]

    def add_with(self, outputs: Sequence[str], op: str, *inputs: str, **attributes: Any) -> Sequence[str]:
        self.nodes.append(onnx.helper.make_node(op, inputs, outputs, outputs[0], **attributes))
        return outputs

    def add_once(self, op: str, *inputs: str, **attributes: Any) -> str:
        """As `add`, for what several layers share, such as a mask."""
        if (key := repr((op, inputs, attributes))) not in self._shared:
            self._shared[key] = self.add(op, *inputs, **attributes)
        return self._shared[key]

    def cast_once(self, x: str, dtype: str) -> str:
        return self.add_once("Cast", x, to=self.type_of(dtype))

    def cast(self, x: str, dtype: str) -> str:
        return self.add("Cast", x, to=self.type_of(dtype))

    def constant(self, value: Any, dtype: str = "float32") -> str:
        """Add an initializer, or reuse an equal one, and return its name. `dtype` may also be int4 or uint4."""
        if dtype in ("int4", "uint4"):
            kind, content = getattr(onnx.TensorProto, dtype.upper()), packed_halves(value)
        else:
            kind, content = self.type_of(dtype), np.asarray(value, np.dtype(dtype).newbyteorder("<")).tobytes()
        key = (kind, np.shape(value), hashlib.sha256(content).digest())
        if key not in self._constants:
            name = self._constants[key] = self.name("constant")
            self.initializers.append(onnx.TensorProto(name=name, data_type=kind, dims=key[1], raw_data=content))
        return self._constants[key]

    def integers(self, value: Any) -> str:
        return self.constant(value, "int64")

    def sizes_of(self, x: str, start: int, stop: int) -> str:
        return self.add("Shape", x, start=start, end=stop)

    def shape(self, name: str) -> Shape:
        return self.sizes[name]

    @contextlib.contextmanager
    def inner_nodes(self) -> Iterator[list[Any]]:
        """Collect the nodes of a loop's body. Its constants stay in the outer graph."""
        outer, self.nodes = self.nodes, []
        try:
            yield self.nodes
        finally:
            self.nodes = outer

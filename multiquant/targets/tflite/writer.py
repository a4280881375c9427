"""Collects a TFLite file's tensors and operators."""

import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ...backend_api import Shape
from ...integer.builder import Builder
from ...ir.graph import unique
from ...quant.codes import Weights, packed_halves
from ..file_formats import Request
from ..storage import Storage
from .serializing import Parts, SharingQuantization, made, serialized

# The operator version that introduced int8 support, where that is not 1.
_VERSIONS = {
    **dict.fromkeys(("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"), 2),
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D", "CONCATENATION", "PAD", "PADV2", "SOFTMAX", "GATHER"), 2),
    **dict.fromkeys(("STRIDED_SLICE", "TRANSPOSE", "DEQUANTIZE", "LOGISTIC", "TANH", "RELU", "ABS"), 2),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "RESIZE_NEAREST_NEIGHBOR"), 3),
    "FULLY_CONNECTED": 4,
}
# The operator version that introduced support for more than four axes.
_VERSIONS_5D = {"SUB": 3, "MAXIMUM": 3, "MINIMUM": 3, "PAD": 4, "PADV2": 4, "STRIDED_SLICE": 4, "TRANSPOSE": 4}
# The operator version that introduced int16 support, where that is later.
_VERSIONS_16 = {
    **dict.fromkeys(("QUANTIZE", "LEAKY_RELU"), 2),
    **dict.fromkeys(("MEAN", "MAX_POOL_2D", "AVERAGE_POOL_2D", "CONCATENATION", "PAD", "PADV2", "SOFTMAX"), 3),
    **dict.fromkeys(("LOGISTIC", "TANH", "RELU", "ABS", "REDUCE_MAX", "REDUCE_MIN", "DEQUANTIZE"), 3),
    **dict.fromkeys(("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "CONV_2D", "GATHER"), 4),
    **dict.fromkeys(("RESIZE_NEAREST_NEIGHBOR", "RESIZE_BILINEAR"), 4),
    **dict.fromkeys(("DEPTHWISE_CONV_2D", "TRANSPOSE", "STRIDED_SLICE"), 5),
    "SLICE": 4,
    "FULLY_CONNECTED": 7,
}


@dataclasses.dataclass(frozen=True)
class TensorType:
    """A tensor's type. `trials` has its shape at each input size that was tried; the file declares the first."""

    trials: tuple[Shape, ...]
    dtype: str = "int8"
    scale: Any = None
    zero_point: int = 0

    @property
    def shape(self) -> Shape:
        return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*self.trials, strict=True))

    @property
    def limits(self) -> tuple[int, int]:
        return int(np.iinfo(self.dtype).min), int(np.iinfo(self.dtype).max)

    def reshaped(self, change: Any) -> "TensorType":
        return dataclasses.replace(self, trials=tuple(tuple(change(shape)) for shape in self.trials))


@dataclasses.dataclass(frozen=True)
class TensorRef:
    index: int
    type: TensorType


def broadcast(a: TensorType, b: TensorType) -> TensorType:
    """The type of `a`, in the shape of an elementwise result. A constant has one trial, which stands for all."""
    pairs = (a.trials * len(b.trials), b.trials * len(a.trials))
    count = max(len(a.trials), len(b.trials))
    return dataclasses.replace(a, trials=tuple(map(np.broadcast_shapes, *pairs))[:count])


@dataclasses.dataclass
class Inner:
    """A subgraph that is being written."""

    index: int
    inputs: list[TensorRef]
    outputs: list[TensorRef]


class Writer:
    """With `in_float`, each quantized tensor is written as float32, which gives the float model's operators."""

    def __init__(self, request: Request, program: Builder, reserved: set[str], in_float: bool = False) -> None:
        resolved, self.in_float = request.resolved, in_float
        self.sizes, self.target, self.interface = request.sizes, request.target, request.interface
        self.values, self.shaped_like, self.override_hint = program.values, program.shaped_like, resolved.override_hint
        self.nodes = {node.name: node for node in resolved.nodes}
        self.storage, self.graph_nodes = Storage(resolved.graph, request.target), resolved.graph.by_name()
        # The integer program has only multipliers, but the runtime computes its own from the weight scales.
        self.weight_scales = {
            node.name: x.scale for node in resolved.nodes for x in node.operands if isinstance(x, Weights)
        }
        self.ports: set[int] = set()
        self.tensors: dict[str, TensorRef] = {}
        self.dequantized: dict[int, TensorRef] = {}  # by the index of their codes
        self.dynamic: set[str] = set()  # the values whose ranges the runtime measures
        self.transposes: dict[int, tuple[TensorRef, Sequence[int]]] = {}  # by result, the input and the axes
        self.remarks: dict[str, list[str]] = defaultdict(list)
        self.scope = self.node = ""
        self._taken = reserved
        self._tensors: list[Any] = []
        self._operators: list[Any] = []
        self._subgraphs: list[Parts] = []

    @property
    def has_floats(self) -> bool:
        """Whether a step without an integer operator may run in float."""
        return self.target is None or not self.target.has_fixed_sizes

    @contextlib.contextmanager
    def subgraph(self, types: Sequence[TensorType]) -> Iterator[Inner]:
        """Write another graph, whose inputs have these types. The block adds its outputs."""
        outer = self._tensors, self._operators, self.transposes
        self._tensors, self._operators, self.transposes = [], [], {}
        try:
            inner = Inner(len(self._subgraphs) + 1, [self.tensor(type_, "carried") for type_ in types], [])
            yield inner
            ends = ([x.index for x in part] for part in (inner.inputs, inner.outputs))
            self._subgraphs.append(Parts(self._tensors, self._operators, next(ends), next(ends)))
        finally:
            self._tensors, self._operators, self.transposes = outer

    def remark(self, text: str) -> None:
        """Note something about the current node, whose name stands for {} in `text`."""
        self.remarks[text].append(self.nodes[self.node].graph_name if self.node in self.nodes else self.node)

    def tensor(self, type_: TensorType, label: str, content: bytes = b"", axis: int = 0) -> TensorRef:
        name = unique(f"{self.scope}/{label}", self._taken)
        self._taken.add(name)
        is_quantized = type_.scale is not None and not self.in_float
        entry = made(
            schema.TensorT,
            name=name,
            shape=list(type_.trials[0]),
            shapeSignature=[size or -1 for size in type_.shape] if None in type_.shape else None,
            hasRank=True,
            type=getattr(schema.TensorType, type_.dtype.upper() if is_quantized or type_.scale is None else "FLOAT32"),
            buffer=content,
        )
        if is_quantized:
            scale = np.array(type_.scale, np.float32, ndmin=1)
            entry.quantization = made(
                schema.QuantizationParametersT if self.target is None else SharingQuantization,
                scale=scale,
                zeroPoint=np.full(scale.shape, type_.zero_point, np.int64),
                quantizedDimension=axis,
            )
        self._tensors.append(entry)
        return TensorRef(len(self._tensors) - 1, type_)

    def constant(
        self, value: Any, dtype: str = "int32", scale: Any = None, zero_point: int = 0, axis: int = 0
    ) -> TensorRef:
        if self.in_float and scale is not None:
            along = np.reshape(scale, (-1, *[1] * (np.ndim(value) - axis - 1))) if np.size(scale) > 1 else scale
            content = np.asarray((np.float32(value) - zero_point) * along, "<f4").tobytes()
        elif dtype == "int4":
            content = packed_halves(value)
        else:
            content = np.asarray(value, np.dtype(dtype).newbyteorder("<")).tobytes()
        return self.tensor(TensorType((np.shape(value),), dtype, scale, zero_point), "constant", content, axis)

    def add(
        self,
        op: str,
        inputs: Sequence[TensorRef],
        type_: TensorType,
        options: str = "",
        version: int = 0,
        **fields: Any,
    ) -> TensorRef:
        return self.add_with([type_], op, inputs, options, version, **fields)[0]

    def add_with(
        self,
        result_types: Sequence[TensorType],
        op: str,
        inputs: Sequence[TensorRef],
        options: str = "",
        version: int = 0,
        **fields: Any,
    ) -> list[TensorRef]:
        results = [self.tensor(type_, op.lower()) for type_ in result_types]
        types = [x.type for x in (*results, *inputs)]
        version = version or (max(len(x.shape) for x in types) > 4 and _VERSIONS_5D.get(op)) or _VERSIONS.get(op, 1)
        version = 6 if op == "TRANSPOSE" and len(types[0].shape) > 5 else version
        if any(x.dtype == "int16" for x in types):
            version = max(version, _VERSIONS_16.get(op, 1))
        entry = made(
            schema.OperatorT,
            opcodeIndex=(getattr(schema.BuiltinOperator, op), version),
            inputs=[x.index for x in inputs],
            outputs=[x.index for x in results],
        )
        if options:
            entry.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            entry.builtinOptions = made(getattr(schema, f"{options}OptionsT"), **fields)
        self._operators.append(entry)
        return results

    def finish(self, inputs: Mapping[str, TensorRef], outputs: Mapping[str, TensorRef]) -> bytes:
        ends = [{self.interface.name(name): x.index for name, x in ports.items()} for ports in (inputs, outputs)]
        plans = self.target is not None and self.target.plans_memory
        for name, index in (*ends[0].items(), *ends[1].items()):
            self._tensors[index].name = name
        main = Parts(self._tensors, self._operators, list(ends[0].values()), list(ends[1].values()))
        return serialized([main, *self._subgraphs], plans)

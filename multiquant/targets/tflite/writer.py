"""Collects a TFLite file's tensors and operators."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ...backend_api import Shape
from ...integer.program import Value
from ...ir.graph import unique
from ...ir.resolved import ResolvedGraph
from ...quant.codes import Weights, packed_halves
from ...version import __version__
from ..sizes import Sizes

_SCHEMA_VERSION = 3
# The schema requires this alignment of buffers, because microcontrollers read weights in place.
_ALIGNMENT = 16
# The operator version that introduced int8 support, where that is not 1.
_VERSIONS = {
    **dict.fromkeys(("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"), 2),
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D", "CONCATENATION", "PAD", "PADV2", "SOFTMAX", "GATHER"), 2),
    **dict.fromkeys(("STRIDED_SLICE", "TRANSPOSE", "DEQUANTIZE"), 2),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "RESIZE_NEAREST_NEIGHBOR"), 3),
    "FULLY_CONNECTED": 4,
}
# The operator version that introduced support for more than four axes.
_VERSIONS_5D = {"SUB": 3, "MAXIMUM": 3, "MINIMUM": 3, "PAD": 4, "PADV2": 4, "STRIDED_SLICE": 4, "TRANSPOSE": 4}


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

    def reshaped(self, change: Any) -> "TensorType":
        return dataclasses.replace(self, trials=tuple(tuple(change(shape)) for shape in self.trials))


@dataclasses.dataclass(frozen=True)
class TensorRef:
    index: int
    type: TensorType


class _AlignedBuffer(schema.BufferT):
    def Pack(self, builder: Any) -> Any:
        builder.Prep(_ALIGNMENT, len(self.data))
        return super().Pack(builder)


def _made(kind: Any, **fields: Any) -> Any:
    table = kind()
    for name, value in fields.items():
        getattr(table, name)  # raises for a misspelt field, which would otherwise be dropped silently
        setattr(table, name, value)
    return table


class Writer:
    def __init__(self, resolved: ResolvedGraph, sizes: Sizes, values: Mapping[str, Value], reserved: set[str]) -> None:
        self.sizes, self.values, self.override_hint = sizes, values, resolved.override_hint
        # The integer program has only multipliers, but the runtime computes its own from the weight scales.
        self.weight_scales = {
            node.name: x.scale for node in resolved.nodes for x in node.operands if isinstance(x, Weights)
        }
        self.ports: set[int] = set()
        self.tensors: dict[str, TensorRef] = {}
        self.scope = ""
        self._taken = reserved
        self._tensors: list[Any] = []
        self._operators: list[Any] = []
        self._codes: dict[tuple[int, int], int] = {}
        self._buffers: dict[bytes, int] = {b"": 0}  # buffer 0 means no data

    def tensor(self, type_: TensorType, label: str, content: bytes = b"", axis: int = 0) -> TensorRef:
        name = unique(f"{self.scope}/{label}", self._taken)
        self._taken.add(name)
        entry = _made(
            schema.TensorT,
            name=name,
            shape=list(type_.trials[0]),
            shapeSignature=[size or -1 for size in type_.shape] if None in type_.shape else None,
            hasRank=True,
            type=getattr(schema.TensorType, type_.dtype.upper()),
            buffer=self._buffers.setdefault(content, len(self._buffers)),
        )
        if type_.scale is not None:
            scale = np.array(type_.scale, np.float32, ndmin=1)
            entry.quantization = _made(
                schema.QuantizationParametersT,
                scale=scale,
                zeroPoint=np.full(scale.shape, type_.zero_point, np.int64),
                quantizedDimension=axis,
            )
        self._tensors.append(entry)
        return TensorRef(len(self._tensors) - 1, type_)

    def constant(
        self, value: Any, dtype: str = "int32", scale: Any = None, zero_point: int = 0, axis: int = 0
    ) -> TensorRef:
        content = (
            packed_halves(value) if dtype == "int4" else np.asarray(value, np.dtype(dtype).newbyteorder("<")).tobytes()
        )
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
        result, rank = (
            self.tensor(type_, op.lower()),
            max(len(item.type.shape) for item in (*inputs, TensorRef(0, type_))),
        )
        version = version or (rank > 4 and _VERSIONS_5D.get(op)) or _VERSIONS.get(op, 1)
        entry = _made(
            schema.OperatorT,
            opcodeIndex=self._codes.setdefault((getattr(schema.BuiltinOperator, op), version), len(self._codes)),
            inputs=[x.index for x in inputs],
            outputs=[result.index],
        )
        if options:
            entry.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
            entry.builtinOptions = _made(getattr(schema, f"{options}OptionsT"), **fields)
        self._operators.append(entry)
        return result

    def finish(self, inputs: Mapping[str, TensorRef], outputs: Mapping[str, TensorRef]) -> bytes:
        for name, tensor in (*inputs.items(), *outputs.items()):
            self._tensors[tensor.index].name = name
        graph = _made(
            schema.SubGraphT,
            name="main",
            tensors=self._tensors,
            operators=self._operators,
            inputs=[tensor.index for tensor in inputs.values()],
            outputs=[tensor.index for tensor in outputs.values()],
        )
        maps = {
            key: [_made(schema.TensorMapT, name=name, tensorIndex=tensor.index) for name, tensor in ports.items()]
            for key, ports in (("inputs", inputs), ("outputs", outputs))
        }
        greater = schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES
        model = _made(
            schema.ModelT,
            version=_SCHEMA_VERSION,
            description=f"multiquant {__version__}",
            subgraphs=[graph],
            signatureDefs=[_made(schema.SignatureDefT, signatureKey="serving_default", **maps)],
            operatorCodes=[
                _made(schema.OperatorCodeT, builtinCode=code, deprecatedBuiltinCode=min(code, greater), version=version)
                for code, version in self._codes
            ],
            buffers=[
                _made(_AlignedBuffer, data=np.frombuffer(content, np.uint8)) if content else schema.BufferT()
                for content in self._buffers
            ],
        )
        builder = flatbuffers.Builder(sum(map(len, self._buffers)) + 2**16)
        builder.Finish(model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

"""From a writer's tensors and operators to the bytes of the file."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from ...ir.graph import numbered
from ...version import __version__
from ..file_formats import check_size
from ..memory_plan import Buffer, offsets_for

_SCHEMA_VERSION = 3
# The schema requires this alignment of buffers, because microcontrollers read weights in place.
_ALIGNMENT = 16
_BYTES = {schema.TensorType.BOOL: 1, schema.TensorType.INT8: 1, schema.TensorType.UINT8: 1, schema.TensorType.INT16: 2}
# The runtime does not copy for these if the result lies where the input does.
_ALIASING = (schema.BuiltinOperator.RESHAPE,)


def made(kind: Any, **fields: Any) -> Any:
    table = kind()
    for name, value in fields.items():
        getattr(table, name)  # raises for a misspelt field, which would otherwise be dropped silently
        setattr(table, name, value)
    return table


class _AlignedBuffer(schema.BufferT):
    def Pack(self, builder: Any) -> Any:
        builder.Prep(_ALIGNMENT, len(self.data))
        return super().Pack(builder)


class SharingQuantization(schema.QuantizationParametersT):
    """Shares equal vectors with other tensors. The zeros of two per-channel tensors are 16 bytes for each channel."""

    def Pack(self, builder: Any) -> Any:
        scale, zero_point = map(builder.shared_vector, (self.scale, self.zeroPoint))
        schema.QuantizationParametersStart(builder)
        schema.QuantizationParametersAddScale(builder, scale)
        schema.QuantizationParametersAddZeroPoint(builder, zero_point)
        schema.QuantizationParametersAddQuantizedDimension(builder, self.quantizedDimension)
        return schema.QuantizationParametersEnd(builder)


class _Builder(flatbuffers.Builder):
    def __init__(self, size: int) -> None:
        super().__init__(size)
        self._vectors: dict[tuple[str, bytes], int] = {}

    def shared_vector(self, values: Any) -> int:
        if (key := (values.dtype.name, values.tobytes())) not in self._vectors:
            self._vectors[key] = self.CreateNumpyVector(values)
        return self._vectors[key]


class Parts(NamedTuple):
    """A graph. Its tensors have their content as `buffer`, and its operators have (code, version) as `opcodeIndex`."""

    tensors: Sequence[Any]
    operators: Sequence[Any]
    inputs: Sequence[int]
    outputs: Sequence[int]


def _subgraph(parts: Parts, name: str) -> Any:
    """Without what no output needs."""
    needed, kept = {*parts.inputs, *parts.outputs}, list[Any]()
    for operator in reversed(parts.operators):
        if needed.intersection(operator.outputs):
            needed.update(operator.inputs, operator.outputs)
            kept.append(operator)
    places = {index: place for place, index in enumerate(sorted(needed))}
    for operator in kept:
        operator.inputs, operator.outputs = ([places[i] for i in part] for part in (operator.inputs, operator.outputs))
    ends = {key: [places[index] for index in getattr(parts, key)] for key in ("inputs", "outputs")}
    tensors = [parts.tensors[index] for index in places]
    return made(schema.SubGraphT, name=name, tensors=tensors, operators=kept[::-1], **ends)


def serialized(all_parts: Sequence[Parts], plans: bool) -> bytes:
    """The first graph is the main one. The tensors and operators are used up."""
    graphs = [_subgraph(parts, numbered("main", index)) for index, parts in enumerate(all_parts)]
    graph, ends = graphs[0], {"inputs": graphs[0].inputs, "outputs": graphs[0].outputs}
    buffers, codes, metadata = {b"": 0}, dict[tuple[int, int], int](), None  # buffer 0 means no data
    if plans:
        index = buffers.setdefault(_memory_plan(graph, sum(len(x.tensors) for x in graphs)), len(buffers))
        metadata = [made(schema.MetadataT, name="OfflineMemoryAllocation", buffer=index)]
    for tensor in (tensor for x in graphs for tensor in x.tensors):
        tensor.buffer = buffers.setdefault(tensor.buffer, len(buffers))
    check_size("TFLite", sum(map(len, buffers)))
    for operator in (operator for x in graphs for operator in x.operators):
        operator.opcodeIndex = codes.setdefault(operator.opcodeIndex, len(codes))
    maps = {
        key: [made(schema.TensorMapT, name=graph.tensors[index].name, tensorIndex=index) for index in indices]
        for key, indices in ends.items()
    }
    greater = schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES
    model = made(
        schema.ModelT,
        version=_SCHEMA_VERSION,
        description=f"multiquant {__version__}",
        subgraphs=graphs,
        signatureDefs=[made(schema.SignatureDefT, signatureKey="serving_default", **maps)],
        operatorCodes=[
            made(schema.OperatorCodeT, builtinCode=code, deprecatedBuiltinCode=min(code, greater), version=version)
            for code, version in codes
        ],
        buffers=[
            made(_AlignedBuffer, data=np.frombuffer(content, np.uint8)) if content else schema.BufferT()
            for content in buffers
        ],
        metadata=metadata,
    )
    builder = _Builder(sum(map(len, buffers)) + 2**16)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def _memory_plan(graph: Any, count: int) -> bytes:
    """The format's version, the subgraph, the number of tensors, and each tensor's offset or -1.

    `count` includes the tensors of loops, which the runtime places by itself.
    """
    buffers: list[Buffer] = []
    homes: dict[int, int] = {}

    def add(index: int, time: int) -> None:
        homes[index], tensor = len(buffers), graph.tensors[index]
        buffers.append(Buffer(math.prod(tensor.shape) * _BYTES.get(tensor.type, 4), time, time))

    for index in graph.inputs:
        add(index, 0)
    for time, operator in enumerate(graph.operators):
        for index in homes.keys() & operator.inputs:
            buffers[homes[index]].last = time
        if operator.opcodeIndex[0] in _ALIASING and operator.inputs[0] in homes:
            homes[operator.outputs[0]] = homes[operator.inputs[0]]
        else:
            for index in operator.outputs:
                add(index, time)
    for index in homes.keys() & graph.outputs:
        buffers[homes[index]].last = len(graph.operators)
    offsets = offsets_for(buffers)
    return np.array([0, 0, count, *(offsets[homes[i]] if i in homes else -1 for i in range(count))], "<i4").tobytes()

"""A graph as JSON data. What is read is checked, since files come from anywhere."""

import dataclasses
import inspect
import math
import types
import typing
from typing import Any

from ..errors import InvalidValue
from .graph import Graph, Node
from .operations import OPERATIONS

_DTYPES = ("float32", "float16", "bool", *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)))
_NOT_FINITE = {"inf": math.inf, "-inf": -math.inf, "nan": math.nan}


def encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: encode(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return [encode(item) for item in value]
    # JSON has no infinity.
    return {"float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def decode(data: Any) -> Graph:
    graph: Graph = read(Graph, data, "graph")
    _check(graph)
    return graph


def read(kind: Any, data: Any, place: str) -> Any:
    """`data` as a value of the annotated type."""
    if isinstance(data, dict) and len(data) == 1 and data.get("float") in tuple(_NOT_FINITE):
        data = _NOT_FINITE[data["float"]]
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is Any and not isinstance(data, dict):
        return tuple(read(Any, item, place) for item in data) if isinstance(data, list) else data
    if origin in (types.UnionType, typing.Union):
        if type(data) in arguments:
            return data
        return read(arguments[0], data, place)
    if origin is typing.Literal and data in arguments:
        return data
    if origin is tuple and isinstance(data, list):
        return tuple(read(arguments[0], item, f"{place}[{index}]") for index, item in enumerate(data))
    if origin is dict and isinstance(data, dict):
        return {key: read(arguments[1], item, f"{place}[{key!r}]") for key, item in data.items()}
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and isinstance(data, dict):
        fields = dataclasses.fields(kind)
        for field in fields:
            if field.name not in data and field.default is field.default_factory:  # both are missing
                raise InvalidValue(f"{place} has no {field.name!r}")
        return kind(**{f.name: read(f.type, data[f.name], f"{place}.{f.name}") for f in fields if f.name in data})
    if type(data) is kind:
        return data
    raise InvalidValue(f"{place} is {data!r:.60}, which is not what belongs there")


def _check(graph: Graph) -> None:
    for name, variable in graph.state.items():
        if variable.dtype not in _DTYPES:
            raise InvalidValue(f"{name!r} has the unknown dtype {variable.dtype!r}")
    for info in graph.quantizers.values():
        _ = info.scheme
    known = set(graph.state)
    for node in graph.nodes:
        _check_node(graph, node, known)
        known.add(node.name)
    if list(graph.nodes[: len(graph.inputs)]) != graph.inputs:
        raise InvalidValue("its inputs do not come first")
    nodes, users = graph.by_name(), graph.users()
    for node in graph.nodes:
        for before, name in zip((node.name, *node.fused), node.fused, strict=False):
            if users[before] != [nodes.get(name)] or nodes[name].op not in ("batch_norm", "relu", "relu6"):
                raise InvalidValue(f"node {node.name!r} cannot be fused with {name!r}")
    if not graph.inputs or not graph.outputs or not known.issuperset(graph.outputs):
        raise InvalidValue("it lacks an input or an output")
    if _packed(graph.packing) != list(range(len(graph.outputs))):
        raise InvalidValue("its packing does not list each output once")


def _check_node(graph: Graph, node: Node, known: set[str]) -> None:
    if node.op not in OPERATIONS:
        raise InvalidValue(f"node {node.name!r} has the unknown op {node.op!r}, perhaps from a newer multiquant")
    if node.name in known or node.dtype not in _DTYPES:
        raise InvalidValue(f"node {node.name!r} is there twice, or has an unknown dtype")
    for operand in node.inputs:
        if isinstance(operand, str) and operand not in known:
            raise InvalidValue(f"node {node.name!r} reads {operand!r}, which nothing before it makes")
    try:
        inspect.signature(OPERATIONS[node.op].run).bind(*node.inputs, **node.attrs)
    except TypeError as error:
        raise InvalidValue(f"node {node.name!r} does not fit its op {node.op!r} ({error})") from None
    if node.op in ("batch_norm", "dropout") and not all(operand in graph.state for operand in node.inputs[1:]):
        raise InvalidValue(f"node {node.name!r} keeps its state in something that is no variable")
    for quantizer in (node.weight_quant, node.output_quant, node.attrs.get("quantizer"), *node.inner_quant.values()):
        if quantizer is not None and quantizer not in graph.quantizers:
            raise InvalidValue(f"node {node.name!r} uses the quantizer {quantizer!r}, which is not listed")
    if (node.rounding is None) != (node.output_quant is None):
        raise InvalidValue(f"node {node.name!r} has only one of output_quant and rounding")


def _packed(packing: Any) -> list[Any]:
    match packing:
        case None:
            return []
        case ("tuple" | "list", tuple(items)):
            return [index for item in items for index in _packed(item)]
        case ("dict", tuple(items), tuple(keys)) if len(items) == len(keys):
            return [index for item in items for index in _packed(item)]
    return [packing]

"""Converting a graph to and from JSON data. Decoding validates the data, because files are untrusted."""

import dataclasses
import math
import types
import typing
from typing import Any

from .._base import InvalidValue
from . import validation
from .graph import Graph

_NOT_FINITE = {"inf": math.inf, "-inf": -math.inf, "nan": math.nan}


# A file's keys are the field names. A field that was renamed after a release keeps its old key, listed here.
_KEYS = {"user_placed": "written"}
_LEFT_OUT_IF_NONE = (
    "target",
    "carried",
    "fixed_by",
    "revision",
)  # so that a file of an earlier format version has no trace of it


def _fields_by_key(kind: Any) -> dict[str, dataclasses.Field[Any]]:
    return {_KEYS.get(field.name, field.name): field for field in dataclasses.fields(kind)}


def encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        fields = {key: getattr(value, field.name) for key, field in _fields_by_key(value).items()}
        return {key: encode(item) for key, item in fields.items() if item is not None or key not in _LEFT_OUT_IF_NONE}
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        return [encode(item) for item in value]
    # JSON has no infinity.
    return {"float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def decode(data: Any) -> Graph:
    graph: Graph = read(Graph, data, "graph")
    validation.check(graph)
    for name, info in graph.state.items():
        if info.native is not None and not info.native.can_give(info.shape):
            raise InvalidValue(f"the native layout of {name!r} does not fit its shape")
    return graph


def read(kind: Any, data: Any, place: str) -> Any:
    """Convert JSON `data` to the annotated type `kind`. `place` locates the data in error messages."""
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
        fields = _fields_by_key(kind)
        for key, field in fields.items():
            if key not in data and field.default is field.default_factory:  # the field has no default
                raise InvalidValue(f"{place} has no {key!r}")
        return kind(**{f.name: read(f.type, data[key], f"{place}.{key}") for key, f in fields.items() if key in data})
    if type(data) is kind:
        return data
    raise InvalidValue(f"{place} is {data!r:.60}, which is not what belongs there")

"""An ONNX file's inputs, and the samples on which it is traced and checked."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from ..._base import InvalidValue, quote_names
from ...backend_api import Array, Shape, numeric_array
from ...ops.arguments import show
from .elementwise_rules import KINDS
from .program import Body, Step

_TYPES = onnx.TensorProto
# For sizes that the file leaves free, without an example.
_LENGTH, _SIDE, _MOST_VALUES = 16, 64, 2**28


@dataclasses.dataclass(frozen=True)
class Port:
    """`dtype` is the graph's. `declared` has None for a free size, and `shape` has the example's there."""

    name: str
    file_dtype: Any
    dtype: str
    declared: Shape
    shape: Shape
    given: Array | None

    def samples(self, batch: int, seed: int) -> Array:
        """Values that differ between the samples, since zeros would hide most faults."""
        generator, shape = np.random.default_rng(seed), (batch, *self.shape[1:])
        if self.dtype != "float32":
            if self.given is not None:
                return np.resize(np.roll(self.given, -seed, 0), shape).astype(self.dtype)
            flags = generator.integers(2, size=shape)
            flags.reshape(batch, -1)[:, :1] = 1  # so that a mask hides no whole sample
            return flags.astype(self.dtype)
        if self.file_dtype == np.uint8:
            return generator.integers(256, size=shape).astype(np.float32)
        if self.given is None or not self.given.any():
            return generator.random(shape, np.float32)
        return (np.resize(self.given, shape) * generator.uniform(0.5, 1, shape)).astype(np.float32)


def ports_of(graph: Any, body: Body, example: Any, label: str) -> list[Port]:
    infos = {info.name: info for info in graph.input}
    if not body.inputs:
        raise InvalidValue(f"{label} has no inputs. Export the model again with an example.")
    arrays = _example_arrays(body.inputs, example, label)
    return [_port(infos[name], body, x, label) for name, x in zip(body.inputs, arrays, strict=True)]


def _example_arrays(names: Sequence[str], example: Any, label: str) -> Sequence[Array | None]:
    if example is None:
        return [None] * len(names)
    is_named = isinstance(example, Mapping)
    given = [example.get(name) for name in names] if is_named else example if isinstance(example, tuple) else [example]
    if len(given) != len(names) or any(x is None for x in given):
        had = quote_names(map(str, example), 10) if is_named else f"{len(given)} array(s)"
        raise InvalidValue(f"{label} takes {quote_names(names, 10)}, but got {had}. Give one array for each, by name.")
    return [numeric_array(x[:2] if np.ndim(x) else x, "The example") for x in given]


def _casts_to(kind: str, step: Step) -> bool:
    return step.op == "Cast" and any(step.attrs.get("to") == type_ for type_ in KINDS if KINDS[type_] == kind)


def _holds_pixels(name: str, body: Body) -> bool:
    """Whether bytes are only moved about until they are cast to float."""
    held = {name}
    for step in (step for step in body.steps if held.intersection(step.reads)):
        if step.op in ("Transpose", "Reshape", "Slice", "Squeeze", "Unsqueeze", "Identity"):
            held.update(step.outputs)
        elif step.op != "Shape" and not _casts_to("f", step):
            return False
    return True


def _holds_tokens(readers: list[Step], body: Body) -> bool:
    """Keras takes tokens as floats. It casts them to look them up, and may compare them to make a mask."""
    reached = {name for step in readers if _casts_to("i", step) for name in step.outputs}
    if not reached or not all(step.op in ("Cast", "Equal", "Less", "Greater", "Shape") for step in readers):
        return False
    for step in body.steps:
        if step.op == "Gather" and reached.intersection(step.inputs[1:]):
            return True
        reached.update(step.outputs if reached.intersection(step.reads) else ())
    return False


def _port(info: Any, body: Body, given: Array | None, label: str) -> Port:
    tensor, name = info.type.tensor_type, info.name
    kind = "f" if tensor.elem_type in (_TYPES.FLOAT16, _TYPES.UINT8) else KINDS.get(tensor.elem_type)
    readers = [step for step in body.steps if name in step.reads]
    if kind is None or (tensor.elem_type == _TYPES.UINT8 and not _holds_pixels(name, body)):
        what = _TYPES.DataType.Name(tensor.elem_type).lower() if tensor.elem_type in _TYPES.DataType.values() else "?"
        raise InvalidValue(
            f"The input {name!r:.80} of {label} has the type {what}. A graph takes "
            "floats, int32, int64, booleans, and uint8 that is cast to float before any arithmetic. "
            "Export it with one of those."
        )
    if kind == "f" and _holds_tokens(readers, body):
        kind = "i"
    declared = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
    declared = declared if tensor.HasField("shape") or given is None else (None,) * given.ndim
    if not declared:
        raise InvalidValue(
            f"The input {name!r:.80} of {label} has no axes, and a graph needs a batch axis on each input. "
            "Export it with one, or if the file only leaves the shape out, pass example=."
        )
    shape = tuple(size or (_SIDE if kind == "f" else _LENGTH) for size in declared) if given is None else given.shape
    if len(shape) != len(declared) or any(a not in (None, b) for a, b in zip(declared[1:], shape[1:], strict=True)):
        raise InvalidValue(
            f"The input {name!r:.80} of {label} has shape {show(declared)}, where None is any size, but got samples of "
            f"shape {show((None, *shape[1:]))}. Give them with the batch first, in the file's order of axes."
        )
    if not 0 < np.prod((declared[0] or 1, *shape[1:]), dtype=float) <= _MOST_VALUES or (
        given is not None and not len(given)
    ):
        raise InvalidValue(
            f"The input {name!r:.80} of {label} has shape {show(shape)}. Give it 1 to {_MOST_VALUES:,} values."
        )
    dtype = {"f": "float32", "i": "int64", "b": "bool"}[kind]
    return Port(name, onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type), dtype, declared, shape, given)

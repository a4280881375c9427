"""An ONNX graph as plain steps, in which all that does not depend on the inputs has been computed."""

import dataclasses
import functools
import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from ...backend_api import Array, Function
from ..native.recorder import Missing

_MOST_VALUES = 2**28
# By op, the shape of a result that may be far larger than the operands.
_GROWN: dict[str, Function] = {
    "ConstantOfShape": lambda shape: shape,
    "Expand": lambda x, shape: np.broadcast_shapes(x.shape, tuple(shape)),
    "Tile": lambda x, counts: (x.size, *counts),
    "Range": lambda start, stop, step: [(stop - start) / step],
    "Pad": lambda x, widths, *rest: (x.size, *(1 + np.maximum(widths, 0) // max(min(x.shape, default=1), 1))),
    "OneHot": lambda x, depth, values: (x.size, depth),
}
# Their results vary from call to call, or the importer has to run their graphs.
NOT_FOLDED = ("Random", "Bernoulli", "Multinomial", "If", "Loop", "Scan", "SequenceMap")


@dataclasses.dataclass(eq=False)
class Step:
    """One node. An operand that is left out has the name ""."""

    op: str
    name: str
    inputs: list[str]
    outputs: list[str]
    attrs: dict[str, Any]
    opset: int
    proto: Any = None

    @property
    def bodies(self) -> list["Body"]:
        return [value for value in self.attrs.values() if isinstance(value, Body)]

    @property
    def reads(self) -> list[str]:
        inner = [name for body in self.bodies for x in body.steps for name in x.reads]
        return [name for name in (*self.inputs, *inner, *(x for body in self.bodies for x in body.outputs)) if name]

    @property
    def can_fold(self) -> bool:
        return self.proto is not None and onnx.defs.has(self.op) and not self.op.startswith(NOT_FOLDED)

    @functools.cached_property
    def _evaluator(self) -> Any:
        ends = (
            [onnx.ValueInfoProto(name=x) for x in dict.fromkeys(names) if x] for names in (self.inputs, self.outputs)
        )
        return ReferenceEvaluator(onnx.helper.make_graph([self.proto], "step", *ends), opsets={"": self.opset})

    def computed(self, operands: Sequence[Any]) -> list[Any]:
        """The results for arrays, by ONNX's own reference code."""
        if self.op in _GROWN and math.prod(map(float, _GROWN[self.op](*operands))) > _MOST_VALUES:
            raise Missing(f"with a result of over {_MOST_VALUES:,} values")
        found = iter(self._evaluator.run(None, dict(zip(self.inputs, operands, strict=True))))
        return [in_float32(next(found)) if name else None for name in self.outputs]


@dataclasses.dataclass(eq=False)
class Body:
    inputs: list[str]
    steps: list[Step]
    outputs: list[str]
    constants: dict[str, Any]


def in_float32(x: Any) -> Any:
    if isinstance(x, list):
        return x
    x = np.asarray(x)
    return x.astype(np.float32, copy=False) if x.dtype.name in ("float16", "bfloat16", "float64") else x


def body_of(graph: Any, opset: int, outer: Mapping[str, Array] = {}) -> Body:
    own = {x.name: in_float32(onnx.numpy_helper.to_array(x)) for x in graph.initializer}
    inputs, steps, constants = [x.name for x in graph.input if x.name not in own], [], ChainMap(own, dict(outer))
    for node in graph.node:
        op = node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"
        attrs = {x.name: _attribute(x, opset, constants) for x in node.attribute}
        step = Step(op, node.name, list(node.input), list(node.output), attrs, opset, node)
        if step.can_fold and all(name in constants for name in step.reads):
            own.update(zip(step.outputs, step.computed([constants.get(name) for name in step.inputs]), strict=True))
            own.pop("", None)
        else:
            steps.append(step)
    return pruned(Body(inputs, steps, [x.name for x in graph.output], own))


def _attribute(attribute: Any, opset: int, constants: Mapping[str, Array]) -> Any:
    value = onnx.helper.get_attribute_value(attribute)
    if attribute.type == onnx.AttributeProto.GRAPH:
        return body_of(value, opset, constants)
    if attribute.type == onnx.AttributeProto.STRINGS:
        return [item.decode(errors="replace") for item in value]
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def pruned(body: Body) -> Body:
    needed, steps = set(body.outputs), []
    for step in reversed(body.steps):
        if needed.intersection(step.outputs):
            steps.append(step)
            needed.update(step.reads)
    constants = {name: x for name, x in body.constants.items() if name in needed}
    return Body(body.inputs, steps[::-1], body.outputs, constants)

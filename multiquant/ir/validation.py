"""Checks of a graph that was read from a file, before anything is built or allocated from it."""

import inspect
import math
from typing import Any

import numpy as np

from .._base import InvalidValue
from ..ops.arguments import differ
from ..ops.attributes import MOST_AXES, MOST_VALUES, number, optional, whole
from ..ops.record import Scale
from . import size_limits
from .boundaries import is_layout
from .graph import Graph, Node
from .operations import OPERATIONS
from .shapes import placeholder, result_like

_TRACED_BATCH = 2
_MOST_LEVELS = 200  # of modules inside one another, which the frameworks walk by recursion
_DTYPES = ("float32", "float16", "bool", *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)))


def check(graph: Graph) -> None:
    _check_modules(graph)
    for name, variable in graph.state.items():
        if variable.dtype not in _DTYPES or not (variable.buffer or variable.dtype.startswith("float")):
            raise InvalidValue(f"{name!r} has the unknown dtype {variable.dtype!r}")
    for path, info in graph.quantizers.items():
        if (info.scheme and info.scheme.format == "float") or not whole(0, 2**62)(info.delay):
            raise InvalidValue(f"the quantizer {path!r} has the spec 'float' or an impossible delay")
    if not optional(whole(0, 2**62))(graph.freeze_bn_delay):
        raise InvalidValue("its freeze_bn_delay is impossible")
    shapes: dict[Any, tuple[int | None, ...]] = {name: info.shape for name, info in graph.state.items()}
    for node in graph.nodes:
        _check_node(node, shapes)
        _check_operands(graph, node, shapes)
        _check_sizes(node, shapes)
        _check_quantizers(graph, node)
        shapes[node.name] = node.shape
    inputs = graph.inputs
    if list(graph.nodes[: len(inputs)]) != inputs or not all(node.shape for node in inputs):
        raise InvalidValue("its inputs do not come first, or lack a batch axis")
    if not inputs or not graph.outputs or not shapes.keys() >= set(graph.outputs):
        raise InvalidValue("it lacks an input or an output")
    size_limits.validate(graph.size_limits, [node.shape for node in inputs])
    _check_links(graph)
    shape_of = {node.name: node.shape for node in inputs}
    for name, index in (graph.carried or {}).items():
        if index not in range(len(graph.outputs)) or shape_of.get(name) != shapes[graph.outputs[index]]:
            raise InvalidValue(f"its state {name!r:.60} is no input, or is fed by no output of its shape")
    if _packed(graph.packing) != list(range(len(graph.outputs))):
        raise InvalidValue("its packing does not list each output once")


def check_shapes(graph: Graph) -> None:
    """Check that each node gives the shape and dtype that it declares. Call `check` first, which makes this safe."""
    values = {name: placeholder(info.shape, info.dtype) for name, info in graph.state.items()}
    for node in graph.nodes:
        try:
            with np.errstate(all="ignore"):
                operands = [values[x] if isinstance(x, str) else x for x in node.inputs]
                declared = [_TRACED_BATCH if size is None else size for size in node.shape]
                made = (
                    placeholder(declared, node.dtype) if node.is_input else result_like(node.op, operands, node.attrs)
                )
                values[node.name], first = made, np.asarray(made[0] if isinstance(made, tuple) else made)
        except Exception as error:  # NumPy raises many types for operands that do not fit
            raise InvalidValue(f"node {node.name!r} does not fit its operands ({error!s:.200})") from None
        fits = first.ndim == len(node.shape) and not any(map(differ, first.shape, node.shape))
        if not fits or first.dtype != node.dtype:
            raise InvalidValue(f"node {node.name!r} gives {first.dtype} {first.shape}, which is not what it declares")


def _check_modules(graph: Graph) -> None:
    aliases = [alias for info in graph.state.values() for alias in info.aliases]
    for name in (*graph.state, *aliases, *graph.quantizers, *(call.module for call in graph.boundaries)):
        if name.count(".") >= _MOST_LEVELS:
            raise InvalidValue(f"the name {name[:40]!r}... has more than {_MOST_LEVELS} levels")
    for call in graph.boundaries:
        if call.depth < 0 or not is_layout(call.arguments) or not is_layout(call.result):
            raise InvalidValue(f"its record of the module {call.module!r:.60} is malformed")


def _check_node(node: Node, shapes: dict[Any, Any]) -> None:
    if node.op not in OPERATIONS:
        raise InvalidValue(f"node {node.name!r} has the unknown op {node.op!r}, perhaps from a newer multiquant")
    if node.name in shapes or node.dtype not in _DTYPES:
        raise InvalidValue(f"node {node.name!r} is there twice, or has an unknown dtype")
    for operand in node.inputs:
        if isinstance(operand, str) and operand not in shapes:
            raise InvalidValue(f"node {node.name!r} reads {operand!r}, which nothing before it makes")
    op = node.operation
    try:
        inspect.signature(op.run).bind(*node.inputs, **node.attrs)
    except TypeError as error:
        raise InvalidValue(f"node {node.name!r} does not fit its op {node.op!r} ({error})") from None
    for key, value in node.attrs.items():
        if key not in op.attrs or not op.attrs[key](value):
            raise InvalidValue(f"node {node.name!r} has {key}={value!r:.60}, which its op does not take")
    if missing := op.attrs.keys() - {*node.attrs, *op.optional_attrs}:
        raise InvalidValue(f"node {node.name!r} lacks the attrs {sorted(missing)}")


def _check_operands(graph: Graph, node: Node, shapes: dict[Any, Any]) -> None:
    op, named = node.operation, [isinstance(operand, str) for operand in node.inputs]
    needs_input = op.weights or op.scale in (Scale.KEEP, Scale.REROUND)
    if not node.is_input and not any(named[:1] if needs_input else named):
        raise InvalidValue(f"node {node.name!r} reads no tensor")
    if not all(x is None or isinstance(x, (str, bool)) or number(x) for x in node.inputs):
        raise InvalidValue(f"node {node.name!r} reads a number beyond 64 bits")
    for index, ndim in enumerate([1] if op.normalizes else [weight.ndim for weight in op.weights], 1):
        if len(shapes.get(node.inputs[index], ())) != ndim:
            raise InvalidValue(f"node {node.name!r} lacks a weight of {ndim} axes")
    state = node.inputs[-len(op.results) :] if op.results else ()
    if {type(operand) for operand in state} not in (set(), {str}, {type(None)}):
        raise InvalidValue(f"node {node.name!r} has only half of a state")
    if op.following and (len(node.inputs) > 1) + sum(node.attrs[key] is not None for key in op.following) != 1:
        raise InvalidValue(f"node {node.name!r} needs exactly one of a size, a factor and a second operand")
    if op.attends and not (all(named[:3]) and (node.inputs[-1] in graph.state or not node.attrs["p"])):
        raise InvalidValue(f"node {node.name!r} lacks its queries, keys or values, or the counter of its dropout")
    if op.state and not all(operand in graph.state for operand in node.inputs[1:]):
        raise InvalidValue(f"node {node.name!r} keeps its state in something that is no variable")


def _check_sizes(node: Node, shapes: dict[Any, Any]) -> None:
    """Check that the declared shape is within the size limits, and that the attrs force no larger result."""
    sizes = [size for size in node.shape if size is not None]
    if len(node.shape) > MOST_AXES or min(sizes, default=0) < 0 or math.prod(sizes) > MOST_VALUES:
        raise InvalidValue(
            f"node {node.name!r} has the shape {node.shape!r:.60}, beyond {MOST_AXES} axes or 2^31 values a sample"
        )
    if node.operation.least_sizes is None:
        return
    least = node.operation.least_sizes(node.attrs, [shapes.get(operand, ()) for operand in node.inputs])
    if len(least) != len(node.shape):
        raise InvalidValue(f"node {node.name!r} works on other axes than its shape has")
    if any(size is not None and forced > size for forced, size in zip(least, node.shape, strict=True)):
        raise InvalidValue(f"node {node.name!r} pads or upsamples beyond its own shape {node.shape}")


def _check_quantizers(graph: Graph, node: Node) -> None:
    for quantizer in (node.weight_quant, node.output_quant, node.quantizer, *node.inner_quant.values()):
        if quantizer is not None and quantizer not in graph.quantizers:
            raise InvalidValue(f"node {node.name!r} uses the quantizer {quantizer!r}, which is not listed")
    if (node.rounding is None) != (node.output_quant is None):
        raise InvalidValue(f"node {node.name!r} has only one of output_quant and rounding")
    op = node.operation
    places = {*(x.place for x in op.weights), *(x.place for x in op.inner), *(x.place for x in op.results)}
    if node.inner_quant.keys() - places or (node.weight_quant and not op.weights):
        raise InvalidValue(f"node {node.name!r} has a quantizer for which its op has no place")


def _check_links(graph: Graph) -> None:
    nodes, users = graph.by_name(), graph.users()
    for node in graph.nodes:
        for before, name in zip((node.name, *node.fused), node.fused, strict=False):
            follows = name in nodes and users[before] == [nodes[name]] and nodes[name].inputs[0] == before
            if not follows or not (nodes[name].operation.folds or nodes[name].operation.clamp):
                raise InvalidValue(f"node {node.name!r} cannot be fused with {name!r}")
        valid = range(len(node.operation.results)) or [None]
        if any((user and user.result_index) not in valid for user in users[node.name]):
            raise InvalidValue(f"node {node.name!r} is read as if it had another number of results")


def _packed(packing: Any) -> list[Any]:
    match packing:
        case None:
            return []
        case ("tuple" | "list", tuple(items)):
            return [index for item in items for index in _packed(item)]
        case ("dict", tuple(items), tuple(keys)) if len(items) == len(keys):
            return [index for item in items for index in _packed(item)]
    return [packing if type(packing) is int else None]

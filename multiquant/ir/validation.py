"""Checks of a graph that was read from a file, before anything is built or allocated from it."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._base.errors import InvalidValue
from ..ops.arguments import differ
from ..ops.recurrent import LSTM_PLACES
from .graph import Graph, Node
from .operations import OPERATIONS
from .shapes import placeholder, result_like

# For one sample, in any tensor.
MOST_VALUES, MOST_AXES = 2**31, 8
_TRACED_BATCH = 2
_DTYPES = ("float32", "float16", "bool", *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)))
# The number of axes of a layer's weight.
_WEIGHT_AXES = {"linear": 2, "embedding": 2, "lstm": 2, "conv1d": 3, "conv2d": 4, "batch_norm": 1, "layer_norm": 1}
_TAKE_NUMBERS = ("computes", "joins")
_INNER_PLACES = ("recurrent", *LSTM_PLACES)
Test = Callable[[Any], bool]


def _whole(least: int, most: int = MOST_VALUES) -> Test:
    return lambda x: type(x) is int and least <= x <= most


def _optional(test: Test) -> Test:
    return lambda x: x is None or test(x)


def _each(test: Test, length: int | None = None) -> Test:
    return lambda x: isinstance(x, tuple) and len(x) <= MOST_AXES and length in (None, len(x)) and all(map(test, x))


def _is_number(x: Any) -> bool:
    return type(x) is float or _whole(-(2**63), 2**63 - 1)(x)


def _is_index(item: Any) -> bool:
    position = _optional(_whole(-(2**63), 2**63 - 1))
    return position(item) or (_each(position, 3)(item) and _optional(_whole(1, 2**63 - 1))(item[2]))


_is_axis, _is_pairs = _whole(-MOST_AXES, MOST_AXES - 1), _each(_each(_whole(0), 2))
_ATTRS: dict[str, Test] = {
    **dict.fromkeys(("stride", "dilation", "size", "factor"), _each(_whole(1))),
    **dict.fromkeys(("keepdims", "narrow_range", "per_channel"), lambda x: x in (True, False)),
    **dict.fromkeys(("qmin", "qmax", "constant_values"), _is_number),
    **dict.fromkeys(("p", "momentum"), lambda x: _is_number(x) and 0 <= x <= 1),
    "eps": lambda x: _is_number(x) and 0 <= x < math.inf,
    "groups": _whole(1),
    "bits": _whole(1, 16),
    "seed": _optional(_whole(0, 2**64)),
    "padding": lambda x: x in ("valid", "same") or _is_pairs(x),
    "pad_width": _is_pairs,
    "shape": _each(_optional(_whole(-1))),
    "axes": _each(_is_axis),
    "axis": lambda x: _optional(_is_axis)(x) or _each(_is_axis)(x),
    "index": lambda x: x in (0, 1) or (isinstance(x, tuple) and all(map(_is_index, x))),
    "relation": lambda x: x in ("<", "<=", "==", "!="),
    "quantizer": lambda x: isinstance(x, str),
}


def check(graph: Graph) -> None:
    for name, variable in graph.state.items():
        if variable.dtype not in _DTYPES or not (variable.buffer or variable.dtype.startswith("float")):
            raise InvalidValue(f"{name!r} has the unknown dtype {variable.dtype!r}")
    for path, info in graph.quantizers.items():
        if (info.scheme and info.scheme.format == "float") or not _whole(0, 2**62)(info.delay):
            raise InvalidValue(f"the quantizer {path!r} has the spec 'float' or an impossible delay")
    if not _optional(_whole(0, 2**62))(graph.freeze_bn_delay):
        raise InvalidValue("its freeze_bn_delay is impossible")
    shapes: dict[Any, tuple[int | None, ...]] = {name: info.shape for name, info in graph.state.items()}
    for node in graph.nodes:
        _check_node(graph, node, shapes)
        _check_sizes(node, shapes)
        _check_quantizers(graph, node)
        shapes[node.name] = node.shape
    inputs = graph.inputs
    if list(graph.nodes[: len(inputs)]) != inputs or not all(node.shape for node in inputs):
        raise InvalidValue("its inputs do not come first, or lack a batch axis")
    if not inputs or not graph.outputs or not shapes.keys() >= set(graph.outputs):
        raise InvalidValue("it lacks an input or an output")
    _check_links(graph)
    if _packed(graph.packing) != list(range(len(graph.outputs))):
        raise InvalidValue("its packing does not list each output once")


def check_shapes(graph: Graph) -> None:
    """That each node gives the shape and dtype which it declares. A graph that `check` has passed is safe to try."""
    values = {name: placeholder(info.shape, info.dtype) for name, info in graph.state.items()}
    for node in graph.nodes:
        try:
            with np.errstate(all="ignore"):
                operands = [values[x] if isinstance(x, str) else x for x in node.inputs]
                declared = [_TRACED_BATCH if size is None else size for size in node.shape]
                made = (
                    placeholder(declared, node.dtype)
                    if node.op == "input"
                    else result_like(node.op, operands, node.attrs)
                )
                values[node.name], first = made, np.asarray(made[0] if isinstance(made, tuple) else made)
        except Exception as error:  # whatever NumPy makes of operands that do not fit
            raise InvalidValue(f"node {node.name!r} does not fit its operands ({error!s:.200})") from None
        fits = first.ndim == len(node.shape) and not any(map(differ, first.shape, node.shape))
        if not fits or first.dtype != node.dtype:
            raise InvalidValue(f"node {node.name!r} gives {first.dtype} {first.shape}, which is not what it declares")


def _check_node(graph: Graph, node: Node, shapes: dict[Any, Any]) -> None:
    if node.op not in OPERATIONS:
        raise InvalidValue(f"node {node.name!r} has the unknown op {node.op!r}, perhaps from a newer multiquant")
    if node.name in shapes or node.dtype not in _DTYPES:
        raise InvalidValue(f"node {node.name!r} is there twice, or has an unknown dtype")
    for operand in node.inputs:
        if isinstance(operand, str) and operand not in shapes:
            raise InvalidValue(f"node {node.name!r} reads {operand!r}, which nothing before it makes")
    try:
        inspect.signature(OPERATIONS[node.op].run).bind(*node.inputs, **node.attrs)
    except TypeError as error:
        raise InvalidValue(f"node {node.name!r} does not fit its op {node.op!r} ({error})") from None
    for key, value in node.attrs.items():
        if key not in _ATTRS or not _ATTRS[key](value) or (key == "index" and (node.op == "item") != (value in (0, 1))):
            raise InvalidValue(f"node {node.name!r} has {key}={value!r:.60}, which its op does not take")
    named = [isinstance(operand, str) for operand in node.inputs]
    if node.op != "input" and not any(named if OPERATIONS[node.op].kind in _TAKE_NUMBERS else named[:1]):
        raise InvalidValue(f"node {node.name!r} reads no tensor")
    if not all(x is None or isinstance(x, (str, bool)) or _is_number(x) for x in node.inputs):
        raise InvalidValue(f"node {node.name!r} reads a number beyond 64 bits")
    if node.op in _WEIGHT_AXES and len(shapes.get(node.inputs[1], ())) != _WEIGHT_AXES[node.op]:
        raise InvalidValue(f"node {node.name!r} lacks a weight of {_WEIGHT_AXES[node.op]} axes")
    if node.op == "lstm" and node.inputs[4:] != (None, None) and not all(named[4:]):
        raise InvalidValue(f"node {node.name!r} has only half of a state")
    if node.op in ("batch_norm", "dropout") and not all(operand in graph.state for operand in node.inputs[1:]):
        raise InvalidValue(f"node {node.name!r} keeps its state in something that is no variable")


def _check_sizes(node: Node, shapes: dict[Any, Any]) -> None:
    """Nothing may be larger than the node's own shape says, and that has a limit."""
    sizes, attrs = [size for size in node.shape if size is not None], node.attrs
    if len(node.shape) > MOST_AXES or min(sizes, default=0) < 0 or math.prod(sizes) > MOST_VALUES:
        raise InvalidValue(
            f"node {node.name!r} has the shape {node.shape!r:.60}, beyond {MOST_AXES} axes or 2^31 values a sample"
        )
    spatial = len(node.shape) - 2
    if any(len(attrs[key]) != spatial for key in attrs.keys() & {"stride", "dilation", "size", "factor"}):
        raise InvalidValue(f"node {node.name!r} has a window of other axes than its shape")
    padding = attrs.get("padding", "valid")
    grown = [sum(pair) for pair in attrs.get("pad_width", ())] or [0, *attrs.get("factor", ())]
    if not isinstance(padding, str):
        if len(padding) != spatial:
            raise InvalidValue(f"node {node.name!r} pads other axes than its shape has")
        window = attrs.get("size") or shapes[node.inputs[1]]
        reaches = zip(padding, window, attrs.get("dilation", (1, 1)), attrs["stride"], strict=False)
        grown = [0, *((sum(pair) - (length or 1) * gap) // step for pair, length, gap, step in reaches)]
    if any(size is not None and extra > size for extra, size in zip(grown, node.shape, strict=False)):
        raise InvalidValue(f"node {node.name!r} pads or upsamples beyond its own shape {node.shape}")


def _check_quantizers(graph: Graph, node: Node) -> None:
    for quantizer in (node.weight_quant, node.output_quant, node.attrs.get("quantizer"), *node.inner_quant.values()):
        if quantizer is not None and quantizer not in graph.quantizers:
            raise InvalidValue(f"node {node.name!r} uses the quantizer {quantizer!r}, which is not listed")
    if (node.rounding is None) != (node.output_quant is None):
        raise InvalidValue(f"node {node.name!r} has only one of output_quant and rounding")
    kind = OPERATIONS[node.op].kind
    has_no_place = node.inner_quant.keys() - set(_INNER_PLACES if kind == "recurs" else ())
    if has_no_place or (node.weight_quant and kind not in ("layer", "recurs")):
        raise InvalidValue(f"node {node.name!r} has a quantizer for which its op has no place")


def _check_links(graph: Graph) -> None:
    nodes, users = graph.by_name(), graph.users()
    for node in graph.nodes:
        for before, name in zip((node.name, *node.fused), node.fused, strict=False):
            follows = name in nodes and users[before] == [nodes[name]] and nodes[name].inputs[0] == before
            if not follows or nodes[name].op not in ("batch_norm", "relu", "relu6"):
                raise InvalidValue(f"node {node.name!r} cannot be fused with {name!r}")
        if any((node.op == "lstm") != (user is not None and user.op == "item") for user in users[node.name]):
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

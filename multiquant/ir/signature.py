"""What a graph takes, and how it returns its outputs."""

from collections.abc import Sequence
from typing import Any

from .._base import InvalidType
from ..backend_api import Shape, Tensor, is_float, static
from ..ops.arguments import differ, show
from . import size_limits
from .channels import channel_axes
from .graph import Graph, Node


def accepted(graph: Graph) -> tuple[tuple[str, ...], tuple[Shape, ...], tuple[Shape, ...], tuple[Any, ...], str]:
    """The inputs' names, their shapes (None for a free size), the example's shapes, the limits, and `why_fixed`."""
    inputs, channels = graph.inputs, channel_axes(graph)
    shapes = tuple(node.shape if graph.fixed_size else _free_shape(node, channels[node.name]) for node in inputs)
    names, examples = tuple(node.name for node in inputs), tuple(node.shape for node in inputs)
    return names, shapes, examples, size_limits.as_tuples(graph.size_limits), why_fixed(graph)


def why_fixed(graph: Graph) -> str:
    """A sentence on what fixes the inputs' sizes, or "" if nothing does or the graph does not tell."""
    if not graph.fixed_size or graph.fixed_by is None:
        return ""
    return f"The sizes are fixed by {repr(graph.fixed_by) if graph.fixed_by else 'the model itself'}."


def _free_shape(node: Node, channels: int) -> tuple[int | None, ...]:
    has_channels = len(node.shape) > 2 and is_float(node.dtype)
    return tuple(size if has_channels and axis == channels else None for axis, size in enumerate(node.shape))


def packed(packing: Any, outputs: Sequence[Tensor]) -> Any:
    if packing is None:
        return None
    if isinstance(packing, int):
        return outputs[packing]
    items = [packed(item, outputs) for item in packing[1]]
    if packing[0] == "dict":
        return {packing[2][index]: items[index] for index in range(len(items))}
    return items if packing[0] == "list" else tuple(items)


@static
def check_shapes(
    shapes: Sequence[Shape],
    names: Sequence[str],
    wanted: Sequence[Shape],
    examples: Sequence[Shape],
    limits: Sequence[Any] = (),
    fixing: str = "",
) -> None:
    if len(shapes) != len(names):
        raise InvalidType(f"This model takes {len(names)} input(s), but got {len(shapes)}. Pass each as an argument.")
    for name, shape, expected, example in zip(names, shapes, wanted, examples, strict=True):
        if len(shape) != len(expected) or any([differ(a, b) for a, b in zip(shape, expected, strict=True)]):
            differs_in_size = len(shape) == len(expected) and sorted(shape[1:], key=str) != sorted(example[1:], key=str)
            raise size_limits.WrongSize(
                f"{name!r} has shape {show(shape)}, but this model takes {show(expected)}, where None is any size "
                f"(it was traced on {show(example)}). Reshape it, with the batch first and the channels last, "
                f"or where the example had them. {fixing * differs_in_size}".rstrip()
            )
    size_limits.check(limits, shapes, examples)

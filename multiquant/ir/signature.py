"""What a graph takes, and how it returns its outputs."""

import ast
from collections.abc import Mapping, Sequence
from typing import Any

from .._base import InvalidType, quote_names
from ..backend_api import Shape, Tensor, framework_of, is_float, static
from ..ops.arguments import differ, show
from . import size_limits
from .channels import channel_axes
from .graph import Graph, Node, numbered


def accepted(graph: Graph) -> tuple[tuple[str, ...], tuple[Shape, ...], tuple[Shape, ...], tuple[Any, ...], str]:
    """The inputs' names, their shapes (None for a free size), the example's shapes, the limits, and `why_fixed`."""
    inputs, channels = graph.inputs, channel_axes(graph)
    shapes = tuple(node.shape if graph.fixed_size else _free_shape(node, channels[node.name]) for node in inputs)
    names, examples = tuple(node.keyword or node.name for node in inputs), tuple(node.shape for node in inputs)
    return names, shapes, examples, size_limits.as_tuples(graph.size_limits), why_fixed(graph)


def keywords_of(graph: Graph) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """The keys of the example's arrays, and its other entries as text. Both are empty unless it was a dict."""
    return tuple(x.keyword for x in graph.inputs if x.keyword), graph.inputs[0].attrs.get("settings", ())


def as_example(graph: Graph, arrays: Sequence[Any]) -> Any:
    """The graph's inputs as the example gave them to the model that it was traced from."""
    keywords, texts = keywords_of(graph)
    settings = {key: ast.literal_eval(value) for key, _, value in (text.partition("=") for text in texts)}
    return dict(zip(keywords, arrays, strict=True)) | settings if keywords else tuple(arrays)


def is_setting(value: Any) -> bool:
    return value is None or isinstance(value, (bool, int, float, str))


def setting_text(key: str, value: Any) -> str:
    return f"{key}={value!r}"


def ordered(keywords: tuple[Any, ...], given: tuple[Any, ...], named: Mapping[str, Any]) -> tuple[Any, ...]:
    """A call's arrays in the graph's order. They may come by position, as keywords, or in one dict."""
    if len(given) == 1 and len(named) == 0 and isinstance(given[0], dict):
        named = given[0]
        given = ()
    if len(named) == 0:
        return given
    arrays = tuple([key for key in named if not is_setting(named[key])])
    settings = tuple([(key, named[key]) for key in named if is_setting(named[key]) and named[key] is not None])
    _check_keys(keywords[0][len(given) :], keywords[1], arrays, settings)
    return given + tuple([named[key] for key in keywords[0][len(given) :]])


@static
def _check_keys(wanted: Sequence[str], traced: Sequence[str], arrays: Sequence[str], settings: Sequence[Any]) -> None:
    if not wanted:
        raise InvalidType(
            f"This model takes its inputs by position, but got {quote_names(map(str, arrays), 10)} by name. Pass a "
            "tuple of arrays, or quantize it with an example that is a dict."
        )
    if set(arrays) != set(wanted):
        raise InvalidType(
            f"This model takes {quote_names(wanted, 10)}, as its example had, but got "
            f"{quote_names(map(str, arrays), 10) or 'no array'}. Pass just those, or quantize it with another example."
        )
    for text in (setting_text(*item) for item in settings if setting_text(*item) not in traced):
        raise InvalidType(f"This model was not traced with {text}. Leave it out, or put it in the example's dict.")


class Outputs(dict[Any, Any]):
    """A dict whose entries can also be read as attributes or by position, as those of Hugging Face's models can."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The outputs are {quote_names(map(str, self), 10)}, and not {name!r}.")
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, (int, slice)):
            raise KeyError(key)
        return tuple(self.values())[key]


def port_names(graph: Graph) -> dict[str, str]:
    """For a model that takes a dict: by their default names, the keys of its inputs, and those of its outputs."""
    names = {node.name: node.keyword for node in graph.inputs if node.keyword}
    if names and isinstance(graph.packing, tuple) and graph.packing[0] == "dict":
        for index, key in zip(*graph.packing[1:], strict=True):
            if isinstance(index, int) and isinstance(key, str) and key not in names.values():
                names[numbered("output", index)] = key
    return names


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


def late_misfit(shapes: Sequence[Any], wanted: Sequence[Shape], limits: Sequence[Any]) -> Any:
    """What `check_shapes` cannot tell of sizes that are tensors: whether they are wrong, as a tensor, or else False."""
    if not any(framework_of(size) for shape in shapes for size in shape):
        return False
    wrong = size_limits.refuses(limits, shapes)
    for shape, expected in zip(shapes, wanted, strict=True):
        for size, fixed in zip(shape, expected, strict=True):
            wrong |= fixed is not None and size != fixed
    return wrong

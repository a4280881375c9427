"""Opening an ONNX file: what is refused before any work, and where external data may lie."""

import collections
import contextlib
import functools
import graphlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import onnx
import onnx.inliner
import onnx.version_converter
from google.protobuf.message import DecodeError

from ..._base import InvalidValue, paths, quote_names

LEAST_OPSET = 13
# The size is protobuf's own limit, and counts external data too.
MOST_BYTES, MOST_NODES, MOST_DEPTH = 2**31 - 2**20, 100_000, 8
_QUANTIZED = ("QuantizeLinear", "DequantizeLinear", "QLinear", "Integer", "MatMulNBits", "QGemm", "QAttention")


def read(path: Path) -> Any:
    """The model with its external data, without functions of its own, and at opset 13 or later."""
    name = repr(str(path))
    with paths.reading(path) as file:
        _check_size(os.fstat(file.fileno()).st_size, name)
        content = file.read()
    try:
        model = onnx.load_model_from_string(content)
    except DecodeError:
        model = onnx.ModelProto()
    ops = {node.op_type for body in (model.graph, *model.functions) for node in nodes_in(body)}
    if not model.graph.output or not opset_of(model) or not all(isinstance(op, str) for op in ops):
        raise InvalidValue(
            f"{name} is cut off or damaged, or is no ONNX model. Export or copy it again, as a binary file. "
            "If it comes from Git LFS, run git lfs pull."
        )
    _check_extent(model, name)
    if found := sorted(op for op in ops if any(word in op for word in _QUANTIZED)):
        raise InvalidValue(
            f"{name} is already quantized: it has {quote_names(found, 3)}. Load the float file that it was made from."
        )
    _load_external_data(model, path, len(content))
    _sort(model.graph)
    model.ir_version = max(model.ir_version, 4)  # from which on weights need not be listed as inputs
    try:
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        return model if opset_of(model) >= LEAST_OPSET else onnx.version_converter.convert_version(model, LEAST_OPSET)
    except Exception as error:
        raise InvalidValue(
            f"{name} has opset {opset_of(model)}, and could not be converted ({error!s:.200}). "
            f"Export it again with opset {LEAST_OPSET} or later."
        ) from None


class Outline:
    """What a file that `read` has taken says of itself, beyond its graph. A free size is None."""

    def __init__(self, path: Path) -> None:
        model = onnx.load(path, "protobuf", load_external_data=False)
        tensors = [x for body in (model.graph, *model.functions) for x in _tensors(body)]
        locations = {entry.value for x in tensors for entry in x.external_data if entry.key == "location"}
        self.data_files = [str(path.parent / location) for location in locations]
        self.outputs = [x.name for x in model.graph.output]
        self.shapes = {
            x.name: [size.dim_value if size.dim_value > 0 else None for size in x.type.tensor_type.shape.dim]
            for x in model.graph.input
        }


def _sort(graph: Any) -> None:
    """The format asks for each node to come after its inputs, but ONNX Runtime does not, nor do all of its tools."""
    nodes = list(graph.node)
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    reads = [
        [*node.input, *(x for g in _inner_graphs(node) for inner in nodes_in(g) for x in inner.input)] for node in nodes
    ]
    needs = {index: {makers[name] for name in names if name in makers} for index, names in enumerate(reads)}
    if any(other > index for index, others in needs.items() for other in others):
        with contextlib.suppress(graphlib.CycleError):  # which the interpreter reports
            places = {id(nodes[index]): i for i, index in enumerate(graphlib.TopologicalSorter(needs).static_order())}
            graph.node.sort(key=lambda node: places[id(node)])


def opset_of(model: Any) -> int:
    return next((item.version for item in model.opset_import if item.domain in ("", "ai.onnx")), 0)


def _inner_graphs(node: Any) -> list[Any]:
    return [graph for x in node.attribute for graph in (*x.graphs, *[x.g] * x.HasField("g"))]


def nodes_in(body: Any) -> Iterator[Any]:
    for node in body.node:
        yield node
        for graph in _inner_graphs(node):
            yield from nodes_in(graph)


def _check_size(size: int, name: str) -> None:
    if size > MOST_BYTES:
        raise InvalidValue(
            f"{name} has {size:,} bytes with its data, and the limit is {MOST_BYTES:,}. Quantize so large a model in "
            "its own framework, with mq.quantize_layers."
        )


def _check_extent(model: Any, name: str) -> None:
    """Counts the nodes that there will be once the file's own functions are written out."""
    functions = {(item.domain, item.name, item.overload): item for item in model.functions}

    def count(body: Any, depth: int) -> int:
        if depth > MOST_DEPTH:
            raise InvalidValue(f"{name} nests graphs or functions more than {MOST_DEPTH} deep. Export it without them.")
        calls = collections.Counter((node.domain, node.op_type, node.overload) for node in body.node)
        inner = sum(count(graph, depth + 1) for node in body.node for graph in _inner_graphs(node))
        return inner + sum(times * (called(key, depth + 1) if key in functions else 1) for key, times in calls.items())

    called = functools.cache(lambda key, depth: count(functions[key], depth))
    if (total := count(model.graph, 0)) > MOST_NODES:
        raise InvalidValue(f"{name} has {total:,} nodes, and the limit is {MOST_NODES:,}. Unroll fewer time steps.")


def _tensors(body: Any) -> Iterator[Any]:
    yield from getattr(body, "initializer", ())
    for node in body.node:
        yield from (tensor for x in node.attribute for tensor in (*x.tensors, *[x.t] * x.HasField("t")))
        for graph in _inner_graphs(node):
            yield from _tensors(graph)


def _load_external_data(model: Any, path: Path, size: int) -> None:
    name, parts = repr(str(path)), []
    for tensor in (x for body in (model.graph, *model.functions) for x in _tensors(body)):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            entries = {entry.key: entry.value for entry in tensor.external_data}
            source, numbers = (
                _beside(path, entries.get("location", "")),
                [entries.get(x, "0") for x in ("offset", "length")],
            )
            total = source.stat().st_size
            offset, length = (int(x) if x.isdecimal() and len(x) < 20 else total + 1 for x in numbers)
            if offset + length > total:
                raise InvalidValue(
                    f"{str(source)!r} is cut off: it lacks {tensor.name!r:.80} of {name}. Copy it again."
                )
            parts.append((tensor, source, offset, length if "length" in entries else total - offset))
    _check_size(size + sum(part[-1] for part in parts), name)
    for tensor, source, offset, length in parts:
        with paths.reading(source) as file:
            file.seek(offset)
            tensor.raw_data = file.read(length)
        tensor.ClearField("external_data")
        tensor.ClearField("data_location")


def _beside(path: Path, location: str) -> Path:
    """If the model is a link, as in Hugging Face's cache, its data may be one into the same folder."""
    source, folders = path.parent / location.replace("\0", ""), (path.parent.resolve(), path.resolve().parent)
    is_inside = not Path(location).is_absolute() and ".." not in Path(location).parts
    if not is_inside or not any(source.resolve().is_relative_to(folder) for folder in folders):
        raise InvalidValue(
            f"{str(path)!r} has its weights in {location!r:.120}, but only its own folder is read. "
            "Save the model again with its data beside it."
        )
    if not source.is_file():
        raise InvalidValue(f"{str(path)!r} has its weights in {location!r:.120}. Copy that file into the same folder.")
    return source

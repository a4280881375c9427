"""ONNX in QDQ form: float operations between QuantizeLinear and DequantizeLinear, which runtimes fuse."""

import json
import warnings
from typing import Any

import onnx

from ...integer.lowering import lower_all
from ...ir.resolved import ResolvedGraph, ResolvedNode, collecting
from ...quant.codes import Grid, Weights
from ...version import __version__
from ..file_formats import Port, Request, Written, cannot_express, check_size
from ..interface import Interface, output_names
from ..programs import builder_for
from ..runtimes.onnx_files import GRIDS_KEY, IR_VERSION, OPSET
from ..sizes import Sizes
from . import remarks
from .edges import add_input, add_output
from .operations import add_node
from .weights import float8_dtype
from .writer import Writer

RUNTIME = "onnx_runtime"


def write(request: Request) -> Written:
    resolved, names = request.resolved, output_names(len(request.outputs))
    steps = {step.name: step for step in lower_all(resolved, builder_for(request.target))[0].steps}
    writer = Writer(request, steps, set(map(request.interface.name, (*request.sizes.inputs, *names))))
    problems, inputs, outputs = dict[str, str](), list[Port](), list[Port]()
    for node in resolved.nodes:
        with collecting(problems, node.graph_name):
            writer.scope = node.name
            _check_formats(node)
            if node.is_input:
                inputs.append(add_input(writer, node))
            elif all(name in writer.values for name in node.sources):
                add_node(writer, node)
    for name, result in zip(names, request.outputs, strict=True):
        with collecting(problems, result):
            outputs += [] if problems else [add_output(writer, name, result)]
    if problems:
        raise cannot_express("ONNX", problems)
    check_size("ONNX", sum(len(tensor.raw_data) for tensor in writer.initializers))

    declared = [_declared(port, "batch") for port in inputs], [_declared(port, None) for port in outputs]
    model = onnx.helper.make_model(
        _pruned(onnx.helper.make_graph(writer.nodes, "model", *declared, writer.initializers)),
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="multiquant",
        producer_version=__version__,
    )
    if grids := {port.name: (port.scale, port.zero_point) for port in inputs + outputs if port.scale is not None}:
        onnx.helper.set_model_props(model, {GRIDS_KEY: json.dumps(grids)})
    return Written(model.SerializeToString(), writer.remarks, remarks.SATURATING in writer.remarks)


def write_in_float(request: Request, float_graph: ResolvedGraph) -> bytes:
    interface = Interface(orders=request.interface.orders)
    with warnings.catch_warnings(action="ignore"):  # they have been given for the quantized graph
        sizes = Sizes(float_graph, request.sizes.by_keyword)
    return write(Request(float_graph, sizes, float_graph.graph.outputs, interface)).content


def _check_formats(node: ResolvedNode) -> None:
    for holder in (*node.operands, *node.grids, *node.inner.values()):
        if isinstance(holder, (Grid, Weights)) and holder.scheme.element is not None:
            float8_dtype(holder.scheme)


def _declared(port: Port, first_axis: str | None) -> Any:
    shape = [
        size if size is not None else (axis == 0 and first_axis) or f"{port.name}_axis{axis}"
        for axis, size in enumerate(port.shape)
    ]
    return onnx.helper.make_tensor_value_info(port.name, Writer.type_of(port.dtype), shape)


def _pruned(graph: Any) -> Any:
    """Remove the nodes and initializers that no output needs, because runtimes warn about them."""
    needed = {output.name for output in graph.output}

    def keep(node: Any) -> None:
        needed.update(node.input)
        for inner in (inner for attribute in node.attribute for inner in attribute.g.node):
            keep(inner)

    for index in reversed(range(len(graph.node))):
        if needed.intersection(graph.node[index].output):
            keep(graph.node[index])
        else:
            del graph.node[index]
    for index in reversed(range(len(graph.initializer))):
        if graph.initializer[index].name not in needed:
            del graph.initializer[index]
    return graph

"""ONNX in QDQ form: float operations between QuantizeLinear and DequantizeLinear, which runtimes fuse."""

import json
from collections.abc import Sequence
from typing import Any

import onnx
import onnxruntime

from ...backend_api import Array
from ...integer.lowering import lower_all
from ...ir.graph import numbered
from ...ir.resolved import ResolvedGraph, collecting
from ...version import __version__
from ..file_formats import Port, cannot_express
from ..sizes import Sizes
from .edges import add_input, add_output
from .operations import add_node
from .writer import Writer

RUNTIME = "ONNX Runtime"
# The first opset with 4-bit and 16-bit codes and blocked scales.
OPSET, IR_VERSION = 21, 10
_GRIDS_KEY = "multiquant.grids"


def write(resolved: ResolvedGraph, sizes: Sizes, io: str, outputs: Sequence[str]) -> bytes:
    names = [numbered("output", index) for index in range(len(outputs))]
    steps = {step.name: step for step in lower_all(resolved)[0].steps}
    writer, problems, ports = Writer(sizes, steps, {*sizes.inputs, *names}), dict[str, str](), []
    for node in resolved.nodes:
        with collecting(problems, node.name):
            writer.scope = node.name
            if node.is_input:
                ports.append(add_input(writer, node, io))
            elif all(name in writer.values for name in node.sources):
                add_node(writer, node)
    for name, result in zip(names, outputs, strict=True):
        with collecting(problems, result):
            ports += [] if problems else [add_output(writer, name, result, io)]
    if problems:
        raise cannot_express("ONNX", problems)

    declared = list(map(_declared, ports))
    count = len(sizes.inputs)
    graph = onnx.helper.make_graph(writer.nodes, "model", declared[:count], declared[count:], writer.initializers)
    model = onnx.helper.make_model(
        _pruned(graph),
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="multiquant",
        producer_version=__version__,
    )
    if grids := {port.name: (port.scale, port.zero_point) for port in ports if port.scale is not None}:
        onnx.helper.set_model_props(model, {_GRIDS_KEY: json.dumps(grids)})
    return model.SerializeToString()


def _declared(port: Port) -> Any:
    is_input = port.name.startswith("input")
    shape = [
        size if size is not None else "batch" if is_input and axis == 0 else f"{port.name}_axis{axis}"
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


class _Session:
    def __init__(self, content: bytes) -> None:
        onnx.checker.check_model(content, full_check=True)
        self._session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
        grids = json.loads(self._session.get_modelmeta().custom_metadata_map.get(_GRIDS_KEY, "{}"))

        def port(entry: Any) -> Port:
            dtype = entry.type.removeprefix("tensor(").removesuffix(")").replace("float", "float32")
            shape = tuple(size if isinstance(size, int) else None for size in entry.shape)
            return Port(entry.name, shape, dtype, *grids.get(entry.name, ()))

        self.inputs = list(map(port, self._session.get_inputs()))
        self.outputs = list(map(port, self._session.get_outputs()))

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        return self._session.run(None, {port.name: x for port, x in zip(self.inputs, inputs, strict=True)})


open_session = _Session

"""What the runtimes of TFLite files share."""

from typing import Any

from ai_edge_litert import schema_py_generated as schema

from ..ports import Port

_DTYPES = {code: name.lower() for name, code in vars(schema.TensorType).items() if name.isupper()}


def ports_of(content: bytes) -> tuple[list[Port], list[Port]]:
    graph = schema.Model.GetRootAs(content).Subgraphs(0)
    inputs, outputs = graph.InputsAsNumpy(), graph.OutputsAsNumpy()
    return [port_of(graph.Tensors(i)) for i in inputs], [port_of(graph.Tensors(i)) for i in outputs]


def port_of(tensor: Any) -> Port:
    sizes = tensor.Shape if tensor.ShapeSignatureIsNone() else tensor.ShapeSignature
    shape = tuple(None if sizes(axis) < 0 else sizes(axis) for axis in range(tensor.ShapeLength()))
    grid = tensor.Quantization()
    scale = (grid.Scale(0), grid.ZeroPoint(0)) if grid is not None and grid.ScaleLength() else ()
    return Port(tensor.Name().decode(), shape, _DTYPES[tensor.Type()], *scale)

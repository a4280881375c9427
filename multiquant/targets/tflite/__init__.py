"""TFLite written straight from the integer program."""

import dataclasses
from collections.abc import Mapping

from ...backend_api import is_float
from ...integer.lowering import lower_all
from ...ir.resolved import ResolvedGraph, collecting
from ...ops.record import ELEMENTWISE, Scale
from ..catalog import TARGETS
from ..file_formats import Request, Written, cannot_express
from ..interface import Interface, output_names
from ..programs import builder_for, fitted
from . import native, operations, remarks
from .edges import add_input, add_output
from .writer import Writer

RUNTIME = "litert"


def write(request: Request) -> Written:
    if request.target is None and not _needs_a_target(request):
        return _written(request, operations.RULES, in_float=False)
    target = request.target or TARGETS["litert"]
    resolved = request.resolved if request.target else fitted(request.resolved, target)
    return _written(dataclasses.replace(request, resolved=resolved, target=target), native.RULES, in_float=False)


def _needs_a_target(request: Request) -> bool:
    """Whether a node takes several operators with values between them, which only a target's program has."""
    shapes, dtypes = request.sizes, {node.results[0]: node.dtype for node in request.resolved.nodes}
    for node in request.resolved.nodes:
        is_of_one = node.operation.is_arithmetic and len(node.sources) == 1 and is_float(node.dtype)
        is_spread = is_of_one and shapes[node.sources[0]] != shapes[node.results[0]]
        converts = is_float(node.dtype) and (node.operation.axes is ELEMENTWISE or node.operation.scale is Scale.JOIN)
        values = [x for x in node.operands[node.op == "where" :] if isinstance(x, str)]
        if node.op in operations.ONLY_FOR_A_TARGET or is_spread:
            return True
        if converts and not all(is_float(dtypes.get(name, "float32")) for name in values):
            return True
    return False


def write_in_float(request: Request, float_graph: ResolvedGraph) -> bytes:
    """It has the operators of the file for LiteRT, and that file's weights as floats."""
    target, interface = TARGETS["litert"], Interface(orders=request.interface.orders)
    plain = dataclasses.replace(request, resolved=fitted(request.resolved, target), interface=interface, target=target)
    return _written(plain, native.FLOAT_RULES, in_float=True).content


def _written(request: Request, rules: Mapping[str, operations.Rule], in_float: bool) -> Written:
    program, problems = lower_all(request.resolved, builder_for(request.target))
    if problems:
        raise cannot_express("An integer TFLite file", problems)
    names, inputs, outputs = output_names(len(request.outputs)), {}, {}
    writer = Writer(request, program, set(map(request.interface.name, (*request.sizes.inputs, *names))), in_float)
    for name in request.sizes.inputs:
        with collecting(problems, name):
            inputs[name] = add_input(writer, name)
    for step in program.steps:
        with collecting(problems, writer.nodes[step.node].graph_name):
            operations.add_step(writer, step, rules=rules)
    for name, result in () if problems else zip(names, request.outputs, strict=True):
        with collecting(problems, name):
            outputs[name] = add_output(writer, name, result)
    if problems:
        raise cannot_express("An integer TFLite file", problems)
    remarks.add_all(writer, program.steps)
    return Written(writer.finish(inputs, outputs), writer.remarks)

"""TFLite with integers throughout, written straight from the integer program."""

import dataclasses
from collections.abc import Mapping

from ...integer.lowering import lower_all
from ...ir.resolved import ResolvedGraph, collecting
from ..catalog import TARGETS
from ..file_formats import Request, Written, cannot_express
from ..interface import Interface, output_names
from ..programs import builder_for, fitted
from . import native, operations, remarks
from .edges import add_input, add_output
from .writer import Writer

RUNTIME = "litert"


def write(request: Request) -> Written:
    return _written(request, operations.RULES if request.target is None else native.RULES, in_float=False)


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
        with collecting(problems, step.node):
            operations.add_step(writer, step, rules)
    for name, result in () if problems else zip(names, request.outputs, strict=True):
        with collecting(problems, name):
            outputs[name] = add_output(writer, name, result)
    if problems:
        raise cannot_express("An integer TFLite file", problems)
    remarks.add_all(writer, program.steps)
    return Written(writer.finish(inputs, outputs), writer.remarks)

"""TFLite written straight from the integer program."""

import dataclasses
import warnings
from collections import defaultdict
from collections.abc import Mapping

from ...backend_api import is_float
from ...integer.builder import Builder
from ...integer.lowering import chains_of, lower_all
from ...ir.resolved import ResolvedGraph, collecting
from ...ops.record import ELEMENTWISE, Scale
from ..catalog import TARGETS
from ..file_formats import Request, Written, cannot_express
from ..fixed_positions import with_fixed_positions
from ..interface import Interface, output_names
from ..programs import builder_for, fitted, takes_float
from ..sizes import Sizes
from . import float_nodes, native, operations, remarks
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
    if takes_float(target, float_graph.graph):
        with warnings.catch_warnings(action="ignore"):  # they have been given for the quantized graph
            sizes = Sizes(float_graph, request.sizes.by_keyword)
        plain = Request(float_graph, sizes, float_graph.graph.outputs, interface, target)
        return _written(plain, native.RULES, in_float=False).content
    plain = dataclasses.replace(request, resolved=fitted(request.resolved, target), interface=interface, target=target)
    return _written(plain, native.FLOAT_RULES, in_float=True).content


def _in_float(request: Request, program: Builder, problems: Mapping[str, str]) -> set[str]:
    """The nodes of the graph that the file computes in float."""
    resolved, nodes = request.resolved, {node.name: node for node in request.resolved.nodes}
    may_be_float = request.target is not None and takes_float(request.target, resolved.graph)
    found = {nodes[name].graph_name for name in program.in_float} | set(problems if may_be_float else ())
    chains = (members for _, members in chains_of(resolved).values())
    return found.union(
        *({node.graph_name for node in members} for members in chains if members[-1].graph_name in found)
    )


def _written(request: Request, rules: Mapping[str, operations.Rule], in_float: bool) -> Written:
    program, problems = lower_all(request.resolved, builder_for(request.target))
    floats, steps = _in_float(request, program, problems), defaultdict(list)
    if problems := {name: problem for name, problem in problems.items() if name not in floats}:
        raise cannot_express("An integer TFLite file", problems)
    is_fixed = request.target is not None and request.target.has_fixed_sizes
    for step in with_fixed_positions(program, request.sizes.trials[0], request.outputs) if is_fixed else program.steps:
        steps[step.node].append(step)
    names, inputs, outputs = output_names(len(request.outputs)), {}, {}
    writer = Writer(request, program, set(map(request.interface.name, (*request.sizes.inputs, *names))), in_float)
    for name in request.sizes.inputs:
        with collecting(problems, name):
            inputs[name] = add_input(writer, name)
    for node in (node for node in request.resolved.nodes if not node.is_input):
        with collecting(problems, node.graph_name):
            if node.graph_name in floats:
                float_nodes.add_node(writer, node)
            for step in () if node.graph_name in floats else steps[node.name]:
                operations.add_step(writer, step, rules=rules)
    for name, result in () if problems else zip(names, request.outputs, strict=True):
        with collecting(problems, name):
            outputs[name] = add_output(writer, name, result)
    if problems:
        raise cannot_express("An integer TFLite file", problems)
    remarks.add_all(writer, [x for x in program.steps if writer.nodes[x.node].graph_name not in floats])
    return Written(writer.finish(inputs, outputs), writer.remarks)

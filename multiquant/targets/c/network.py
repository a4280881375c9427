"""A whole model as calls: its steps, its inputs and outputs, and the state that it carries between runs."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from ...integer.builder import Builder
from ...integer.lowering import lower_all
from ...integer.program import Program
from ...ir.operations import OPERATIONS
from ...ir.resolved import ResolvedGraph, collecting
from ..agreement import grids_of
from ..file_formats import Request, cannot_express
from ..fixed_positions import with_fixed_positions
from ..interface import output_names
from . import elementwise, layers, moves, products, recurrent, reductions
from .plan import Codes, Task
from .planner import Planner, Rule, copy, in_place

RULES: dict[str, Rule] = elementwise.RULES | layers.RULES | moves.RULES | recurrent.RULES | reductions.RULES
RULES |= products.RULES
_NOT_CARRIED = (
    "The C code does not carry the state {}: this model was saved without a record of which output is fed back. "
    "Quantize it again with state=, or carry it yourself as docs/c.md says."
)


@dataclasses.dataclass(frozen=True)
class Network:
    """Inputs and outputs go by their default names.

    Attributes:
        carried: For each input that is carried state, the output that becomes its next value.
        carrying: The tasks that copy those outputs. They run after all others.
    """

    program: Program
    tasks: Sequence[Task]
    inputs: dict[str, Codes]
    outputs: dict[str, Codes]
    carried: dict[str, str]
    carrying: Sequence[Task]
    remarks: Mapping[str, Sequence[str]]

    @property
    def resetting(self) -> list[Task]:
        states = ((name, self.inputs[name]) for name in self.carried)
        zeros = ((name, x, 1 if x.value.binary else x.value.zero_point) for name, x in states)
        return [Task(f"{name}: zeros", [moves.fill(x, code)], [], [x.block]) for name, x, code in zeros]


def network_for(request: Request) -> Network:
    resolved, orders = request.resolved, request.interface.orders
    builder, problems = lower_all(resolved, Builder)
    _raise_if_any(problems)
    values, results = {x.name: x for x in builder.values.values()}, [builder.values[x].name for x in request.outputs]
    steps = with_fixed_positions(builder, request.sizes.trials[0], request.outputs)
    program = Program(tuple(steps), values, tuple(request.sizes.inputs), tuple(results))
    shapes = {name: tuple(size or 0 for size in shape) for name, shape in request.sizes.trials[0].items()}
    planner, inputs, outputs = Planner(values, shapes, resolved.nodes), {}, {}
    carried = _carried(resolved, request.outputs, program, planner)
    for name in program.inputs:
        with collecting(problems, name):
            inputs[name] = _add_input(planner, program, name, shapes[name], orders.get(name))
    for step in program.steps:
        _raise_if_any(problems)
        with collecting(problems, planner.nodes[step.node].graph_name):
            is_resize = step.op in OPERATIONS and OPERATIONS[step.op].following  # all sizes are known here
            RULES[step.op](planner, dataclasses.replace(step, inputs=step.inputs[:1]) if is_resize else step)
    _raise_if_any(problems)
    state = {inputs[name].block for name in carried}
    for name, result in zip(output_names(len(results)), results, strict=True):
        y = planner.codes[result]
        y = y.transposed(orders[name]) if name in orders else y
        outputs[name] = y if y.is_contiguous and y.block not in state else planner.copied(y, f"{name}: copy")
    carrying = []
    for start, end in carried.items():
        x, y = (
            _in_model_order(codes, orders.get(name)) for name, codes in ((start, inputs[start]), (end, outputs[end]))
        )
        if x.shape != y.shape:
            problems[start] = f"has shape {x.shape}, but {end!r} feeds it {y.shape}. Give shapes= sizes that agree"
        order = orders.get(start, range(len(x.shape)))
        carrying.append(Task(f"{end} to {start}", [copy(y.transposed(order), inputs[start])], [y.block], [x.block]))
    _raise_if_any(problems)
    return Network(program, planner.tasks, inputs, outputs, carried, carrying, planner.remarks)


def _in_model_order(port: Codes, order: Sequence[int] | None) -> Codes:
    return port if order is None else port.transposed(np.argsort(order).tolist())


def _raise_if_any(problems: dict[str, str]) -> None:
    if problems:
        raise cannot_express("Integer C code", problems)


def _add_input(
    planner: Planner, program: Program, name: str, shape: Sequence[int], order: Sequence[int] | None
) -> Codes:
    value, order = program.values[name], order or range(len(shape))
    port = x = planner.new(value, tuple(shape[axis] for axis in order))
    if value.scale is not None and value.qmax - value.qmin < 2 ** (8 * port.width) - 1:
        x = planner.new(value, port.shape)  # the type holds more codes than the model takes
        planner.tasks.append(Task(f"{name}: clamp", [moves.clamp(port, x)], [port.block], [x.block], in_place(x, port)))
    planner.codes[name] = _in_model_order(x, order)
    return port


def _carried(resolved: ResolvedGraph, results: Sequence[str], program: Program, planner: Planner) -> dict[str, str]:
    """An older graph does not name the output that is fed back. It is the one with the state's quantizer and shape."""
    if resolved.graph.carried and tuple(results) == resolved.graph.outputs:
        names = output_names(len(results))
        return {start: names[index] for start, index in resolved.graph.carried.items()}
    nodes, grids, found = resolved.graph.by_name(), grids_of(resolved), {}
    ends = list(zip(output_names(len(results)), results, program.outputs, strict=True))
    for node in (node for node in resolved.graph.inputs if node.rounding == "stored"):
        fitting = {
            value: name
            for name, result, value in reversed(ends)
            if (grid := grids[result]) and grid.path == node.output_quant and nodes[result].shape == node.shape
        }
        if len(fitting) == 1:
            (found[node.name],) = fitting.values()
        else:
            planner.remarks.setdefault(_NOT_CARRIED, []).append(node.name)
    return found

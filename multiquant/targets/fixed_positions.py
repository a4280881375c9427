"""For a file of fixed sizes, computing beforehand the steps that depend only on positions."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from ..backend_api import Array, Shape
from ..integer.arithmetic import host_device
from ..integer.builder import Builder
from ..integer.context import Context
from ..integer.interpreter import as_codes, kernel_for
from ..integer.program import Step

_READ_ONLY_SHAPES = ("positions", "causal")


def with_fixed_positions(program: Builder, shapes: Mapping[str, Shape], outputs: Sequence[str]) -> list[Step]:
    """The program's steps, with constants in place of those. `shapes` has the file's."""
    known: dict[str, Array] = {}
    computed, steps, makers = set[str](), [], {step.outputs[0]: step for step in program.steps}

    def run(step: Step, *inputs: Array) -> Array:
        return np.asarray(kernel_for(step)(Context(host_device(), step, program.values))(None, *inputs))

    def shape_of(name: str) -> Shape:
        return shapes[name] if name in shapes else shape_of(makers[name].inputs[0])

    for step in program.steps:
        name = step.outputs[0]
        if step.op in _READ_ONLY_SHAPES:
            known[name] = run(step, *(np.broadcast_to(np.float32(0), shape_of(x)) for x in step.inputs))
        elif (
            computed.intersection(step.inputs)
            and not step.body
            and all(x in known or _is_constant(makers, x) for x in step.inputs)
        ):
            known[name] = run(step, *(known[x] if x in known else run(makers[x]) for x in step.inputs))
        elif step.op == "reshape_along":
            step = dataclasses.replace(
                step, op="reshape", inputs=step.inputs[:1], attrs=step.attrs | {"shape": shapes[name]}
            )
        if name in known:
            computed.add(name)
            attrs, codes = step.attrs | {"shape": known[name].shape}, as_codes(program.values[name], known[name])
            step = Step(step.name, "constant", (), step.outputs, attrs, {"codes": codes}, step.node)
        steps.append(step)
    read = {x for step in steps for x in (*step.inputs, *(y for inner in step.body for y in inner.inputs))}
    read |= {program.values[name].name for name in outputs}
    return [step for step in steps if step.op != "constant" or step.outputs[0] in read] if known else steps


def _is_constant(makers: Mapping[str, Step], name: str) -> bool:
    return name in makers and makers[name].op == "constant"

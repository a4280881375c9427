"""Holding another implementation to the integer program one node at a time, each on that implementation's own inputs.

A graph with odd scales can blow one flipped code up to any size, so its outputs alone cannot be held to a tight bound.
"""

import dataclasses
import functools
import itertools
from pathlib import Path

import numpy as np

import multiquant as mq
from multiquant._base import trees
from multiquant.integer.arithmetic import host_device
from multiquant.integer.interpreter import Interpreter
from multiquant.integer.program import Program
from multiquant.simulate.cursor import Cursor
from multiquant.targets.file_formats import Request, format_for
from multiquant.targets.runtimes.process import opened
from multiquant.targets.sizes import Sizes
from multiquant.workflow.convert import resolved_graph


def in_simulation(q, inputs):
    """Each value of the float simulation, by name."""
    nodes = q._graph.by_name()
    with np.errstate(all="ignore"):
        return {nodes[at.node].result: trees.leaves(at.result)[0] for at in Cursor.start(q, inputs).steps()}


def in_file(q, suffix, inputs):
    """Each value by name, from a file that has them all as outputs."""
    resolved, format = resolved_graph(q, "mq.export"), format_for(Path(f"all.{suffix}"))
    rounded = mq.convert(q).values  # which leaves out those inside a chain
    names = [node.results[0] for node in resolved.nodes if node.results[0] in rounded]
    with opened(format.RUNTIME, format.write(Request(resolved, Sizes(resolved, None), names)).content) as session:
        return dict(zip(names, session.run(inputs), strict=True))


def float_slack(q, program, inputs):
    """For each node, how many steps its result moves when its inputs move by a few of float32's rounding errors.

    It is 0 unless large terms cancel, in which case no float32 implementation can be closer.
    """
    g, nodes, found = np.random.default_rng(0), q._graph.by_name(), {}
    start = Cursor.start(q, inputs)
    with np.errstate(all="ignore"):
        for before, after in itertools.pairwise([start, *start.steps()]):
            if value := program.values.get(nodes[after.node].result):
                nudged = [trees.map_leaves(functools.partial(_nudged, g), before.values) for _ in range(4)]
                cursors = [after, *(dataclasses.replace(before, values=values).step() for values in nudged)]
                codes = np.float64([trees.leaves(at.unrounded)[0] for at in cursors]) / value.scale + value.zero_point
                found[after.node] = int(np.ptp(codes.clip(value.qmin, value.qmax), axis=0).max())
    return found


def _nudged(g, x):
    return x if x is None else np.float32(x * (1 + 2.0**-22 * g.choice([-1, 1], x.shape)))


def steps_off(program, values):
    """For each node, how many steps its result in `values` is from what the program makes of its inputs."""

    def centred(name):
        value = program.values[name]
        codes = np.rint(np.float64(values[name]) / value.scale)
        return np.float32(codes.clip(value.qmin - value.zero_point, value.qmax - value.zero_point))

    found = {}
    for node in dict.fromkeys(step.node for step in program.steps):
        steps = tuple(step for step in program.steps if step.node == node)
        if any(step.body for step in steps):  # a loop feeds back each tie, so only its mean error is small
            continue
        made, result = {name for step in steps for name in step.outputs}, steps[-1].outputs[0]
        sources = tuple({name: None for step in steps for name in step.inputs if name not in made})
        part = Interpreter(Program(steps, program.values, sources, (result,)), host_device())
        (expected,) = part.run([centred(name) for name in sources])
        found[node] = float(np.abs(centred(result) - expected).max())
    return found

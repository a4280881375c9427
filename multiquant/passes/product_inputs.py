"""Where activations in a float format are rounded: at the inputs of products, along the axis that those sum over.

That is where hardware has them. All other values stay float32. Each such input is offered a `narrow` node, and
placement keeps those that get a quantizer.
"""

import dataclasses
from typing import Any

import numpy as np

from ..ir.graph import Node, StateInfo, unique
from ..ir.model import Model
from ..ir.names import join, scopes_of
from ..quant.formats import FORMATS
from ..quant.spec import Spec


def is_float_format(source: Any) -> bool:
    return isinstance(source, Spec) and FORMATS[source.format].element is not None


def with_8_bits(spec: Spec) -> Spec:
    """The spec for a model's input, which like that of an integer model is not rounded to fewer bits."""
    if spec.bits >= 8:
        return spec
    return Spec.parse("mxfp8") if FORMATS[spec.format].block_size else Spec("fp8e4m3", 8, pow2=spec.pow2)


def _summed_axes(node: Node) -> dict[int, int]:
    """By operand, the axis that the node sums over."""
    op = node.operation
    if op.weights and not op.takes_indices:
        return {0: -1}
    return {0: -1, 1: -2} if op.multiplies_matrices else {0: -1, 1: -1, 2: -2} if op.attends else {}


def with_offers(model: Model) -> tuple[Model, set[str]]:
    """The model with a `narrow` node at each such input, and their names. Quantizers work along the last axis, so for
    the one before it, the node stands between two transposes."""
    graph, values = model.graph, dict(model.values)
    state, nodes, by_name, activations = dict(graph.state), list[Node](), graph.by_name(), graph.activations()
    taken = {scope for name in (*by_name, *state, *graph.quantizers) for scope in scopes_of(name)}
    results, offers = dict[tuple[str, bool], str](), set[str]()

    def add(reader: Node, op: str, x: Node, shape: tuple[int | None, ...], *variables: str, **attrs: Any) -> Node:
        taken.add(name := unique(join(reader.name, op), taken))
        operands = (x.name, *(join(name, variable) for variable in variables))
        nodes.append(Node(name, op, operands, attrs, x.module, shape, x.dtype))
        return nodes[-1]

    def swapped(reader: Node, x: Node) -> Node:
        axes = (*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2)
        return add(reader, "transpose", x, tuple(x.shape[axis] for axis in axes), axes=axes)

    def offer(reader: Node, x: Node, swaps: bool) -> str:
        x = swapped(reader, x) if swaps else x
        narrow = add(reader, "narrow", x, x.shape, "gain")
        offers.add(narrow.name)
        size, gain = x.shape[-1] if reader.operation.weights else 1, str(narrow.inputs[1])
        values[gain], state[gain] = np.ones(size or 1, np.float32), StateInfo((size or 1,), "float32", buffer=True)
        return (swapped(reader, narrow) if swaps else narrow).name

    for node in graph.nodes:
        operands = list(node.inputs)
        for index, axis in _summed_axes(node).items():
            if operands[index] in activations and not (x := by_name[str(operands[index])]).operation.narrows:
                key = x.name, axis == -2 and len(x.shape) > 1
                operands[index] = results[key] = results.get(key) or offer(node, x, key[1])
        nodes.append(dataclasses.replace(node, inputs=tuple(operands)))
    return dataclasses.replace(model.with_graph(nodes=tuple(nodes), state=state), values=values), offers

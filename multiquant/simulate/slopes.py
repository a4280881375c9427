"""The gradient at exactly 0 of functions that the importers write as several nodes.

Each node has its own rule at 0, and together they miss the function's. Rounding makes 0 a common value, so it matters.
Released checkpoints fix the nodes, so one of them runs a function with the same values and another gradient.
"""

from collections.abc import Iterator, Mapping

from .. import ops
from ..backend_api import Function, Tensor
from ..ir.graph import Node, Operand

_SOFTPLUS_TAIL = ["log", "add", "exp", "negative", "abs"]
_NEGATIVE_SIDE = {"multiply", "subtract", "exp"}
_TOTALS = {"sum", "mean", "multiply", "reshape", "transpose"}


def replacements(nodes: Mapping[str, Node]) -> dict[str, Function]:
    """By node, the function to run in place of its op's."""
    found: dict[str, Function] = {}
    for node in nodes.values():
        if node.op == "sqrt" and _is_sum_of_squares(node.inputs[0], nodes):
            found[node.name] = _root_of_squares
        elif node.op == "add":
            for one, other in (node.inputs, node.inputs[::-1]):
                if (relu := nodes.get(str(one))) is not None and relu.op == "relu":
                    found |= _beside(relu, other, nodes)
    return found


def _beside(relu: Node, other: Operand, nodes: Mapping[str, Node]) -> dict[str, Function]:
    """For relu(x) + other(x), as in softplus, ELU, SELU and PReLU."""
    names: list[str] = []
    for node in _sources(other, nodes):
        if node.op == "minimum" and node.inputs == (relu.inputs[0], 0) and set(names) <= _NEGATIVE_SIDE:
            return {node.name: _negative_part}
        names.append(node.op)
        if node.inputs == relu.inputs and names == _SOFTPLUS_TAIL:
            return {relu.name: _positive_part}
        if len(names) == len(_SOFTPLUS_TAIL):
            break
    return {}


def _is_sum_of_squares(value: Operand, nodes: Mapping[str, Node]) -> bool:
    for node in _sources(value, nodes):
        if node.op not in _TOTALS:
            break
        if node.op == "multiply" and node.inputs[0] == node.inputs[1]:
            return True
    return False


def _sources(value: Operand, nodes: Mapping[str, Node]) -> Iterator[Node]:
    """The node that makes a value, the one that makes its first operand, and so on."""
    while (node := nodes.get(str(value))) is not None and node.inputs:
        yield node
        value = node.inputs[0]


def _positive_part(x: Tensor) -> Tensor:
    return ops.maximum(x, 0.0)  # the slope at 0 is 1/2


def _negative_part(x: Tensor, zero: float) -> Tensor:
    return ops.clip(x, None, zero)  # the slope at 0 is 1


def _root_of_squares(x: Tensor) -> Tensor:
    """A norm or a standard deviation. As in torch, its gradient at 0 is 0, and not 0 times infinity."""
    is_zero = x == 0.0
    return ops.where(is_zero, 0.0, ops.sqrt(ops.where(is_zero, 1.0, x)))

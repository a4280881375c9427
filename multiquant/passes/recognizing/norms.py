"""LayerNorm and RMSNorm that a model has written with means, roots and products."""

import numpy as np

from ...ir.graph import Node, Operand
from ..editing import Edit


def merge_norms(edit: Edit) -> bool:
    return any([_merge(edit, node) for node in list(edit.nodes.values()) if node.name in edit.activations])


def _merge(edit: Edit, node: Node) -> bool:
    """`node` may be the one that divides by the root."""
    for x, other in (node.inputs, node.inputs[::-1])[: 1 + (node.op == "multiply")] if len(node.inputs) == 2 else ():
        parts = [node.name]
        exponent = {"multiply": -0.5, "divide": 0.5}.get(node.op)
        if exponent is None or (eps := _eps(edit, x, _base(edit, other, exponent, parts), parts)) is None:
            continue
        source = _centred(edit, x, parts)
        rows = edit.shape(x)[-1]
        readers = {user and user.name for name in parts[1:] for user in edit.users[name]}
        if rows is None or node.dtype != "float32" or not readers.issubset(parts):
            continue
        last, gain = _applied(edit, node, "multiply", parts)
        if gain is None and not _has_features(edit, x):  # a norm's gain would fix a length that is free
            continue
        last, offset = _applied(edit, last, "add", parts) if source else (last, None)
        edit.anchor = last
        operands = [source or x, _vector(edit, gain, rows, 1.0), *[_vector(edit, offset, rows, 0.0)] * bool(source)]
        edit.replace(last, "layer_norm" if source else "rms_norm", operands, {"eps": eps}, parts, last.module)
        return True
    return False


def _has_features(edit: Edit, x: Operand) -> bool:
    """Whether a dense layer takes or gives the operand's shape, which fixes its last axis."""
    layers = (node for node in edit.nodes.values() if node.operation.is_dense)
    return any(edit.shape(x) in (node.shape, edit.shape(node.inputs[0])) for node in layers)


def _base(edit: Edit, operand: Operand, exponent: float, parts: list[str]) -> Operand:
    """The value of which the operand is this power, or None."""
    while exponent != 1:
        node = edit.maker(operand)
        if node and node.op == "sqrt":
            operand, exponent = node.inputs[0], exponent * 2
        elif node and node.op == "divide" and node.inputs[0] == 1:
            operand, exponent = node.inputs[1], -exponent
        elif node and node.op == "power" and node.inputs[1] in (0.5, -0.5, -1):
            operand, exponent = node.inputs[0], exponent / float(node.inputs[1])
        else:
            return None
        parts.append(node.name)
    return operand


def _row_mean(edit: Edit, operand: Operand) -> Node | None:
    node = edit.maker(operand, "mean")
    return node if node and node.attrs == {"axis": (len(node.shape) - 1,), "keepdims": True} else None


def _difference(edit: Edit, operand: Operand) -> tuple[Operand, list[str]]:
    """If the operand is a value less the mean of its rows: that value, and the nodes in between."""
    node = edit.maker(operand, "subtract")
    mean = node and _row_mean(edit, node.inputs[1])
    return (node.inputs[0], [node.name, mean.name]) if node and mean and mean.inputs == node.inputs[:1] else (None, [])


def _eps(edit: Edit, x: Operand, operand: Operand, parts: list[str]) -> float | None:
    """The number that the operand adds to the mean square of the rows of `x`, or None if it is something else."""
    total = edit.maker(operand, "add")
    for value, eps in (total.inputs, total.inputs[::-1]) if total else ():
        mean = _row_mean(edit, value)
        square = mean and edit.maker(mean.inputs[0], "multiply", "power")
        if not (total and mean and square and isinstance(eps, (int, float)) and 0 < eps < np.inf):
            continue
        base, (source, between) = square.inputs[0], _difference(edit, square.inputs[0])
        is_same = base == x or (source is not None and source == _difference(edit, x)[0])
        if is_same and square.inputs[1] == (base if square.op == "multiply" else 2):
            parts += [total.name, mean.name, square.name, *between * (base != x)]
            return float(eps)
    return None


def _centred(edit: Edit, x: Operand, parts: list[str]) -> Operand:
    source, between = _difference(edit, x)
    if not {user and user.name for name in between for user in edit.users[name]} <= {*parts, *between}:
        return None
    parts += between
    return source


def _applied(edit: Edit, node: Node, op: str, parts: list[str]) -> tuple[Node, Operand]:
    """The node that applies a value for each channel to the result of `node`, and that value. Else (node, None)."""
    user = edit.only_user(node.name)
    if user is None or user.op != op:
        return node, None
    other = user.inputs[user.inputs[0] == node.name]
    shape = edit.shape(other)
    if other in edit.activations or user.shape != node.shape or shape != (1,) * (len(shape) - 1) + node.shape[-1:]:
        return node, None
    parts.append(user.name)
    return user, other


def _vector(edit: Edit, operand: Operand, size: int, default: float) -> Operand:
    if operand is None:
        return edit.constant(np.full(size, default, np.float32))
    is_flat = edit.shape(operand) == (size,)
    return operand if is_flat else edit.add("reshape", [operand], {"shape": (size,)}, (size,), "float32")

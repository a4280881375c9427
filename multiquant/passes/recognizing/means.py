"""A transformer's mean over the tokens that a mask keeps, written as one sum over another.

Both sums grow with the length, and so would pass the ranges that calibration gave them. Attention with equal scores
gives the same mean, and needs no range for either.
"""

import numpy as np

from ...ir.graph import Node, Operand
from ...ops.operators import WHOLE_AXIS
from ..editing import Edit
from .masks import Masks


def merge_means(edit: Edit) -> bool:
    if not any(node.operation.attends or node.operation.scales_rows for node in edit.nodes.values()):
        return False
    return any([_merge(edit, node) for node in list(edit.nodes.values()) if node.op in ("divide", "multiply")])


def _merge(edit: Edit, quotient: Node) -> bool:
    total, divisor = edit.maker(quotient.inputs[0], "sum"), quotient.inputs[1]
    if quotient.op == "multiply":
        inverse = edit.maker(divisor, "divide")
        divisor = inverse.inputs[1] if inverse and inverse.inputs[0] == 1 else None
    count, masked = _count(edit, divisor), total and edit.maker(total.inputs[0], "multiply", "where")
    if not (total and count and masked) or len(masked.shape) != 3 or masked.dtype != "float32":
        return False
    (flags, is_set), tokens = _flags(edit, count.inputs[0]), masked.shape[:2]
    is_along_tokens = total.attrs["axis"] == count.attrs["axis"] == (1,) and quotient.shape == total.shape
    if flags is None or not is_along_tokens or len(edit.shape(divisor)) != len(total.shape):
        return False
    for x, condition, keeps in _readings(masked):
        shapes = [edit.shape(item) for item in (condition, count.inputs[0], flags.name)]
        fits = all(shape[:2] == tokens for shape in shapes) and flags.shape[2:] in ((), (1,)) and len(shapes[0]) == 3
        is_whole = x in edit.activations and edit.shape(x) == masked.shape
        if fits and is_whole and _flags(edit, condition) == (flags, is_set == keeps):
            _as_attention(edit, quotient, x, (flags, is_set), [masked.name, total.name])
            return True
    return False


def _readings(node: Node) -> list[tuple[Operand, Operand, bool]]:
    """The ways in which the node may zero tokens: their values, a mask, and whether it keeps those that are set."""
    if node.op == "multiply":
        return [(x, mask, True) for x, mask in (node.inputs, node.inputs[::-1])]
    mask, first, second = node.inputs
    return [(x, mask, x is first) for x, other in ((first, second), (second, first)) if other == 0]


def _as_attention(edit: Edit, quotient: Node, x: Operand, kept: tuple[Node, bool], parts: list[str]) -> None:
    edit.anchor, (batch, length, width), flags = quotient, edit.shape(x), kept[0]
    mask = Masks(edit).truth(flags.name, kept[1])
    index = (WHOLE_AXIS, None, WHOLE_AXIS, 0)[: len(flags.shape) + 1]
    mask = edit.add("slice", [mask], {"index": index}, (batch, 1, length), "bool")
    query = edit.add("slice", [x], {"index": (WHOLE_AXIS, (None, 1, None))}, (batch, 1, width), "float32")
    operands, attrs = [query, x, x, mask, None, None], {"causal": False, "scale": 0.0, "unseen": "zeros", "p": 0.0}
    if len(quotient.shape) == 3:
        edit.replace(quotient, "attention", operands, attrs, parts, quotient.module)
    else:
        mean = edit.add("attention", operands, attrs, (batch, 1, width), "float32")
        edit.replace(quotient, "slice", [mean], {"index": (WHOLE_AXIS, 0)}, parts, quotient.module)


def _count(edit: Edit, operand: Operand) -> Node | None:
    """The sum that the operand is, but for nodes that move it or keep it from 0."""
    while (node := edit.maker(operand)) and node.op != "sum":
        operand, other, *rest = *node.inputs, None
        is_floor = isinstance(other, (int, float)) and not any(rest) and 0 < other <= (1e-6 if node.op == "add" else 1)
        if not (_only_spreads(edit, node) or (is_floor and node.op in ("clip", "maximum", "add"))):
            return None
    return node


def _flags(edit: Edit, operand: Operand) -> tuple[Node | None, bool]:
    """The mask that the operand copies in another shape or dtype, and False if it is the inverse of that mask."""
    node = edit.maker(operand)
    if node is None or _only_spreads(edit, node):
        return _flags(edit, node.inputs[0]) if node else (None, True)
    if node.op in ("logical_not", "compare") and (inner := _flags(edit, node.inputs[0]))[0]:
        if node.op == "logical_not":
            return inner[0], not inner[1]
        if not isinstance(node.inputs[1], str):
            low, high = node.operation.run(np.arange(2), node.inputs[1], **node.attrs)
            return (inner[0], inner[1] == bool(high)) if low != high else (None, True)
    return node if node.dtype == "bool" or _is_mask_input(edit, node) else None, True


def _is_mask_input(edit: Edit, node: Node) -> bool:
    """Whether an input of whole numbers is a mask by its key or its use. Any other may hold weights."""
    if not node.is_input or node.dtype == "float32":
        return False
    is_looked_up = any(x and x.operation.takes_indices for x in edit.users[node.name])
    masks = (x.inputs[3] for x in edit.nodes.values() if x.op == "attention" and not is_looked_up)
    return "mask" in (node.keyword or "").lower() or any(node in edit.ancestors(mask) for mask in masks)


def _only_spreads(edit: Edit, node: Node) -> bool:
    """Whether the node gives its first operand another dtype or further axes."""
    others = node.inputs[1:]
    if node.op == "slice":
        return all(item in (None, WHOLE_AXIS) for item in node.attrs["index"])
    if node.op == "reshape":
        return [x for x in node.shape if x != 1] == [x for x in edit.shape(node.inputs[0]) if x != 1]
    if node.op == "add":
        return bool(edit.maker(others[0], "zeros_like")) or (
            (zeros := edit.fixed_value(others[0])) is not None and not zeros.any()
        )
    return (node.op, *others) in (("multiply", 1), ("where", 1, 0))

"""A transformer's mean over the tokens that a mask keeps, written as one sum over another.

Both sums grow with the length, and so would pass the ranges that calibration gave them. Their means do not.
"""

from ...ir.graph import Node, Operand
from ..editing import Edit

# The least mean of a mask, so that one of zeros gives 0 and not NaN.
_LEAST = 1e-9


def merge_means(edit: Edit) -> bool:
    if not any(node.operation.attends or node.operation.scales_rows for node in edit.nodes.values()):
        return False
    return any([_merge(edit, node) for node in list(edit.nodes.values()) if node.op == "divide"])


def _merge(edit: Edit, quotient: Node) -> bool:
    total, (count, between) = edit.maker(quotient.inputs[0], "sum"), _count(edit, quotient.inputs[1])
    product = total and edit.maker(total.inputs[0], "multiply")
    if not (total and count and product) or len(edit.users[total.name]) > 1 or total.dtype != "float32":
        return False
    flags = _flags(edit, count.inputs[0])
    lengths = [[edit.shape(x.inputs[0])[axis] for axis in x.attrs["axis"]] for x in (total, count)]
    if (
        flags is None
        or flags not in [_flags(edit, x) for x in product.inputs]
        or lengths[0] != lengths[1]
        or None in lengths[0]
    ):
        return False
    edit.anchor, share = quotient, count.inputs[0]
    if edit.dtype(share) != "float32":
        share = edit.add("multiply", [share, 1.0], {}, edit.shape(share), "float32")
    share = edit.add("mean", [share], count.attrs, count.shape, "float32")
    for node in reversed(between):
        inputs: list[Operand] = [share] if node.passes_on else [share, _LEAST]
        share = edit.add(node.op if node.passes_on else "maximum", inputs, node.attrs, node.shape, "float32")
    edit.change(total, "mean", total.inputs, total.attrs)
    edit.rewire(quotient, quotient.inputs[1], share)
    return True


def _count(edit: Edit, operand: Operand) -> tuple[Node | None, list[Node]]:
    """The sum that the operand is, and the nodes after it that move it or keep it from 0."""
    between: list[Node] = []
    while (node := edit.maker(operand)) and node.op != "sum":
        operand, other, *rest = *node.inputs, None
        is_floor = isinstance(other, (int, float)) and not any(rest) and 0 < other <= (1e-6 if node.op == "add" else 1)
        if node.op in ("reshape", "slice") or (is_floor and node.op in ("clip", "maximum", "add")):
            between.append(node)
        elif (node.op, other) != ("multiply", 1):
            return None, []
    return node, between


def _flags(edit: Edit, operand: Operand) -> str | None:
    """The mask or the integer input that the operand is a copy of, in another shape or dtype."""
    while node := edit.maker(operand):
        if (node.dtype == "bool" and not node.passes_on) or (
            node.is_input and (node.keyword or node.dtype != "float32")
        ):
            return node.name
        operand, *others = node.inputs or (None,)
        fixed = [edit.fixed_value(x) for x in others] if node.op == "add" else []
        is_spread = bool(fixed) and fixed[0] is not None and not fixed[0].any()
        if not (
            node.op in ("reshape", "slice") or is_spread or (node.op, *others) in (("multiply", 1), ("where", 1, 0))
        ):
            return None
    return None

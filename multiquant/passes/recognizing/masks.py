"""Masks that a model applies by huge negative scores. They become the boolean operand of a masked softmax."""

import functools

import numpy as np

from ...backend_api import Array, Shape
from ...ir.graph import Node, Operand
from ..editing import Edit

# A score this low hides its key. From the second on, float32 also loses the score that it is added to.
_HIDING, _ABSORBING = -1000.0, -1e8
_JOINING = {"multiply": "logical_and", "minimum": "logical_and", "maximum": "logical_or"}


def merge_masks(edit: Edit) -> bool:
    masks = Masks(edit)
    return any([masks.merge(x) for x in list(edit.nodes.values()) if x.op == "softmax" and x.name in edit.activations])


def broadcast(*shapes: Shape) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in columns)


def _hidden_in(scores: Array) -> Array:
    """The entries of a bias that hide keys. A slope that only goes as low, as ALiBi's does, has no gap above them."""
    for level in (_HIDING, _ABSORBING):
        is_hidden = scores <= level
        if not is_hidden.all() and scores[~is_hidden].min() > level / 10:
            return is_hidden
    return np.zeros(scores.shape, bool)


class Masks:
    def __init__(self, edit: Edit) -> None:
        self._edit, self._lows = edit, list[float]()
        self._fills, self._factor = list[float](), 1.0  # scores that replace others, and what multiplies them later

    def merge(self, softmax: Node) -> bool:
        """Take the masks out of the softmax's scores. Nothing is rewired unless one is found."""
        edit, self._lows, self._fills, self._factor = self._edit, [], [], 1.0
        edit.anchor, masks, parts = softmax, list[Operand](), list[str]()
        scores = self._unmasked(softmax.inputs[0], softmax, masks, parts)
        if not masks and not parts:
            return False
        if not masks:  # only the largest score was taken out
            edit.rewire(softmax, softmax.inputs[0], scores)
            return True
        highest = max(self._lows, default=-np.inf)
        if max([highest, *self._fills]) * self._factor > _HIDING / 16:
            return False
        unseen = "zeros" if highest == -np.inf else "even" if highest <= _ABSORBING else "unmasked"
        last, user = softmax, edit.only_user(softmax.name)
        if user and len(masks) == 1 and self._zeroed_by(user, softmax.name) == masks[0]:
            last, unseen = user, "zeros"
        inputs = [scores, functools.reduce(functools.partial(self.joined, "logical_and"), masks)]
        edit.replace(
            last, "masked_softmax", inputs, softmax.attrs | {"unseen": unseen}, [*parts, softmax.name], last.module
        )
        return True

    def _zeroed_by(self, node: Node, weights: str) -> Operand:
        """The mask outside which the node makes the weights 0, or None."""
        if node.op == "where" and node.inputs[1:] in ((weights, 0), (0, weights)):
            return self.truth(node.inputs[0], node.inputs[1] == weights)
        if node.op == "multiply":
            lows, other = self._lows[:], node.inputs[node.inputs[0] == weights]
            mask, self._lows = self._mask(other, -_HIDING, _HIDING), lows
            return mask
        return None

    def _unmasked(self, scores: Operand, softmax: Node, masks: list[Operand], parts: list[str]) -> Operand:
        """The scores without what masks them, which goes into `masks`. `parts` gets the nodes that did that."""
        edit, node = self._edit, self._edit.maker(scores)
        if node is None or node.name not in edit.activations:
            return scores
        largest = edit.maker(node.inputs[-1], "max") if node.op == "subtract" else None
        whole_rows = {"axis": (softmax.attrs["axis"],), "keepdims": True}
        if largest and largest.inputs == node.inputs[:1] and largest.attrs == whole_rows:
            parts += [node.name, largest.name]
            return self._unmasked(node.inputs[0], softmax, masks, parts)
        inner, rest, count = None, None, len(masks)
        if node.op in ("add", "subtract"):
            for x, term in (node.inputs, node.inputs[::-1])[: 1 + (node.op == "add")]:
                if inner is None and edit.shape(x) == node.shape and not self._is_plain(x):
                    rest = self._bias(term, 1.0 if node.op == "add" else -1.0, masks)
                    inner = x if len(masks) > count else None
        elif node.op == "where" and (found := self._filled(node)) and edit.shape(found[1]) == node.shape:
            masks.append(found[0])
            inner = found[1]
        elif node.op in ("maximum", "clip") and self._is_hiding(node.inputs[1]) and node.inputs[2:] in ((), (None,)):
            inner = node.inputs[0]
        if inner is None:
            return self._through(node, softmax, masks, parts)
        inner = self._unmasked(inner, softmax, masks, parts)
        parts.append(node.name)
        return inner if rest is None else edit.add(node.op, [inner, rest], {}, node.shape, node.dtype)

    def _through(self, node: Node, softmax: Node, masks: list[Operand], parts: list[str]) -> Operand:
        """A bias or a positive factor may come after the mask."""
        edit, count = self._edit, len(masks)
        is_factor = node.op in ("multiply", "divide") and isinstance(node.inputs[1], float) and node.inputs[1] > 0
        for index in (0, 1) if node.op == "add" else (0,) * is_factor:
            if edit.shape(x := node.inputs[index]) == node.shape and not self._is_plain(x):
                found: list[str] = []
                inner = self._unmasked(x, softmax, masks, found)
                if len(masks) > count:
                    parts += [*found, node.name]
                    self._factor *= (
                        float(node.inputs[1] or 1) ** (1 if node.op == "multiply" else -1) if is_factor else 1
                    )
                    inputs = (inner, node.inputs[1]) if index == 0 else (node.inputs[0], inner)
                    return edit.add(node.op, inputs, {}, node.shape, node.dtype)
        return node.name

    def _is_plain(self, operand: Operand) -> bool:
        """Whether no layer and no product of matrices goes into it, as for a mask."""
        found = self._edit.ancestors(operand)
        return not any(x.operation.has_parameters or x.operation.multiplies_matrices for x in found) and not (
            (node := self._edit.maker(operand)) and node.is_input and node.shape == self._edit.anchor.shape
        )

    def _is_hiding(self, operand: Operand) -> bool:
        value = self._edit.fixed_value(operand) if operand is not None else None
        return value is not None and bool((value <= _HIDING).all())

    def _filled(self, where: Node) -> tuple[Operand, Operand] | None:
        """If one branch hides: the mask of where the other one is taken, and that branch."""
        condition, *branches = where.inputs
        for index in (index for index in (0, 1) if self._is_hiding(branches[1 - index])):
            low = float(np.max(self._edit.fixed_value(branches[1 - index])))  # type: ignore[arg-type]
            self._fills.append(low)
            self._lows.append(min(low, _ABSORBING))  # it replaces the score, however small it is
            return self.truth(condition, index == 0), branches[index]
        return None

    def _bias(self, term: Operand, sign: float, masks: list[Operand]) -> Operand:
        """What is left of an added term without its masks, or None."""
        edit, node, count, lows = self._edit, self._edit.maker(term), len(masks), len(self._lows)
        if (mask := self._mask(term, sign, 0.0)) is not None and len(self._lows) > lows:
            masks.append(mask)
            return None
        del self._lows[lows:]
        if node is None and isinstance(term, str) and (value := edit.fixed_value(term)) is not None:
            if (is_hidden := _hidden_in(sign * value)).any():
                self._lows.append(float((sign * value)[is_hidden].max()))
                masks.append(edit.constant(~is_hidden))
                return edit.constant(np.where(is_hidden, np.float32(0), value))
        elif node and node.op == "add":
            rests = [x for x in (self._bias(x, sign, masks) for x in node.inputs) if x is not None]
            if len(masks) > count:
                shape = broadcast((), *map(edit.shape, rests))
                return edit.add("add", rests, {}, shape, "float32") if len(rests) > 1 else next(iter(rests), None)
        elif node and node.op == "where" and sign > 0 and (found := self._filled(node)):
            masks.append(found[0])
            return self._bias(found[1], sign, masks)
        elif node and node.passes_on and node.op in ("take", "slice"):  # of a table with both
            rest = self._bias(node.inputs[0], sign, masks)
            masks[count:] = [self._moved(node, x) for x in masks[count:]] if len(masks) == count + 1 else []
            if len(masks) > count:
                return rest and edit.add(node.op, [rest, *node.inputs[1:]], node.attrs, node.shape, node.dtype)
        return term

    def _moved(self, node: Node, mask: Operand) -> Operand:
        return self._edit.add(node.op, [mask, *node.inputs[1:]], node.attrs, node.shape, "bool")

    def _mask(self, operand: Operand, factor: float, offset: float) -> Operand:
        """A mask of the operand's shape, if `operand * factor + offset` is 0 or hides at each place. Else None."""
        edit, node = self._edit, self._edit.maker(operand)
        if node is None:
            value = edit.fixed_value(operand)
            with np.errstate(all="ignore"):
                scores = np.float64(np.nan if value is None else value) * factor + offset
            if not ((scores == 0) | (scores <= _HIDING)).all():
                return None
            self._lows += [float(np.max(scores, where=scores < 0, initial=-np.inf))] * bool(np.any(scores))
            return edit.constant(scores == 0) if np.ndim(scores) else bool(scores == 0)
        numbers = [float(x) for x in node.inputs if isinstance(x, (int, float))]
        source = next(x for x in (*node.inputs, "") if isinstance(x, str))
        if node.op == "zeros_like":
            return None if offset else edit.add("compare", [node.name, 0], {"relation": "=="}, node.shape, "bool")
        ends = np.array([offset, factor + offset])
        takes_flags = ends.max() == 0 and ends.min() <= _HIDING
        if takes_flags and node.op in _JOINING and not numbers and (flag := self._joined_flags(node)):
            self._lows.append(float(ends.min()))
            return self.truth(flag, not ends[1])
        if node.dtype == "bool" or node.is_input:
            if not takes_flags:
                return None
            self._lows.append(float(ends.min()))
            return self.truth(node.name, not ends[1])
        if node.op == "where":
            return self._chosen(node, factor, offset)
        if node.op == "negative":
            return self._mask(source, -factor, offset)
        if node.op == "multiply" and numbers:
            return self._mask(source, factor * numbers[0], offset)
        if node.op in ("add", "subtract") and numbers:
            signs = (1, 1) if node.op == "add" else (1, -1) if node.inputs[0] == source else (-1, 1)
            return self._mask(source, factor * signs[0], offset + factor * signs[1] * numbers[0])
        if node.op == "add" or (node.op == "minimum" and factor > 0):
            return self._of_sum(node, factor, offset)
        if (
            node.passes_on
            and not node.operation.makes_zeros
            and not node.operation.state
            and "keepdims" not in node.attrs
        ):
            inner = self._mask(source, factor, offset)
            return inner and self._moved(node, inner)
        return None

    def _joined_flags(self, node: Node) -> Operand:
        """Where the node gives 1, if both of its operands hold only ones and zeros."""
        lows = self._lows[:]
        sides = [self._mask(x, _HIDING, 0.0) and self._mask(x, -_HIDING, _HIDING) for x in node.inputs]
        self._lows = lows
        return self.joined(_JOINING[node.op], *sides) if all(isinstance(x, str) for x in sides) else None

    def _of_sum(self, node: Node, factor: float, offset: float) -> Operand:
        """Zeros that only spread a value to more axes may be on either side."""
        is_zero = [self._is_zero(x) for x in node.inputs]
        if offset and not (node.op == "add" and any(is_zero)):
            return None
        sides = [self._mask(x, factor, 0.0 if zero else offset) for x, zero in zip(node.inputs, is_zero, strict=True)]
        return None if None in sides else self.joined("logical_and", *sides)

    def _is_zero(self, operand: Operand) -> bool:
        edit, node = self._edit, self._edit.maker(operand)
        if node is None:
            return (value := edit.fixed_value(operand)) is not None and not value.any()
        if node.op == "where" and self._is_zero(node.inputs[0]):
            return self._is_zero(node.inputs[2])
        return node.op == "zeros_like" or (node.passes_on and self._is_zero(node.inputs[0]))

    def _chosen(self, node: Node, factor: float, offset: float) -> Operand:
        condition, *branches = node.inputs
        is_spread = self._edit.shape(condition) == node.shape
        first, second = (self._mask(0 if is_spread and self._is_zero(x) else x, factor, offset) for x in branches)
        if first is None or second is None or (isinstance(first, bool) and first is second):
            return None
        if isinstance(first, bool):
            return self.joined("logical_or" if first else "logical_and", self.truth(condition, first), second)
        if isinstance(second, bool):
            return self.joined("logical_or" if second else "logical_and", self.truth(condition, not second), first)
        return self._edit.add("where", [self.truth(condition, True), first, second], {}, node.shape, "bool")

    def joined(self, op: str, first: Operand, second: Operand) -> Operand:
        if isinstance(first, bool) or isinstance(second, bool):
            neutral = op == "logical_and"
            return second if first is neutral else first if second is neutral else None
        return self._edit.add(op, [first, second], {}, broadcast(*map(self._edit.shape, (first, second))), "bool")

    def truth(self, operand: Operand, is_set: bool) -> Operand:
        """The mask of where the operand is not 0, or without `is_set`, of where it is."""
        edit, node = self._edit, self._edit.maker(operand)
        if node and node.op == "logical_not" and node.dtype == "bool":
            return self.truth(node.inputs[0], not is_set)
        if edit.dtype(operand) != "bool":
            return edit.add(
                "compare", [operand, 0], {"relation": "!=" if is_set else "=="}, edit.shape(operand), "bool"
            )
        if not is_set and node is None and (value := edit.fixed_value(operand)) is not None:
            return edit.constant(~value)
        return operand if is_set else edit.add("logical_not", [operand], {}, edit.shape(operand), "bool")

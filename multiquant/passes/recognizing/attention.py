"""A softmax between two products of matrices becomes one node of attention."""

import functools
import math

import numpy as np

from ...ir.graph import Node, Operand
from ..editing import Edit
from .masks import Masks, broadcast


def merge_attention(edit: Edit) -> bool:
    merger = _Merger(edit)
    softmaxes = [x for x in edit.nodes.values() if x.op in ("softmax", "masked_softmax") and len(x.shape) > 1]
    return any([merger.merge(node) for node in softmaxes])


def _swap(rank: int) -> tuple[int, ...]:
    return (*range(rank - 2), rank - 1, rank - 2)


class _Merger:
    def __init__(self, edit: Edit) -> None:
        self._edit, self._kind = edit, functools.cache(self._kind_of)

    def merge(self, softmax: Node) -> bool:
        edit, rank, parts = self._edit, len(softmax.shape), [softmax.name]
        is_turned = softmax.attrs["axis"] == rank - 2  # its scores are (keys, queries)
        last, dropout = self._last_product(softmax, is_turned, parts)
        first, scale, biases = self._first_product(softmax.inputs[0], parts)
        if last is None or first is None or softmax.attrs["axis"] < rank - 2 or first.shape != softmax.shape:
            return False
        operands = (*first.inputs, last.inputs[1])
        if not all(x in edit.activations and edit.dtype(x) == "float32" and len(edit.shape(x)) > 1 for x in operands):
            return False
        edit.anchor, (rows, columns), mask = last, first.inputs, (*softmax.inputs, None)[1]
        for index, x in enumerate((rows, columns)):
            x, factor = self._unscaled(x, parts)
            rows, columns, scale = (x, columns, scale * factor) if index == 0 else (rows, x, scale * factor)
        q, k = (self._swapped(columns), rows) if is_turned else (rows, self._swapped(columns))
        bias = self._sum(biases)
        parts.append(parts.pop(parts.index(last.name)))  # older state has the result's range under the latest name
        last, unseen = self._zeroing(last, mask, parts) or (last, softmax.attrs.get("unseen", "zeros"))
        mask, bias = (self._swapped(x) if is_turned and x is not None else x for x in (mask, bias))
        mask, causal = self._without_causal(mask, edit.shape(q)[-2], edit.shape(k)[-2])
        attrs = {"causal": causal, "scale": scale, "unseen": "zeros" if mask is None else unseen}
        attrs["p"] = float(dropout.attrs["p"]) if dropout else 0.0
        inputs = [q, k, operands[2], mask, bias, dropout.inputs[1] if dropout else None]
        edit.replace(last, "attention", inputs, attrs, parts, edit.anchor.module)
        return True

    def _last_product(self, softmax: Node, is_turned: bool, parts: list[str]) -> tuple[Node | None, Node | None]:
        """The product of the weights with the values, and the dropout before it."""
        node, dropout = softmax, None
        while user := self._edit.only_user(node.name):
            parts.append(user.name)
            if user.op == "matmul" and user.inputs[0] == node.name and not is_turned:
                return user, dropout
            if user.op == "dropout" and dropout is None:
                dropout = user
            elif is_turned and user.attrs == {"axes": _swap(len(user.shape))}:
                is_turned = False
            else:
                break
            node = user
        return None, None

    def _factor(self, node: Node) -> tuple[Operand, float] | None:
        """If the node multiplies a value by a number: the two."""
        if node.op in ("multiply", "divide"):
            for x, number in (node.inputs, node.inputs[::-1])[: 1 + (node.op == "multiply")]:
                if isinstance(number, (int, float)) and math.isfinite(number) and number:
                    return x, float(number if node.op == "multiply" else 1 / number)
        return None

    def _first_product(
        self, scores: Operand, parts: list[str]
    ) -> tuple[Node | None, float, list[tuple[Operand, float]]]:
        """The product of queries and keys, its factor in the scores, and the other terms with theirs."""
        edit, node = self._edit, self._edit.maker(scores)
        if node is None or len(edit.users[node.name]) != 1:
            return None, 1.0, []
        if node.op == "matmul":
            parts.append(node.name)
            return node, 1.0, []
        orders = {"add": (node.inputs, node.inputs[::-1]), "subtract": (node.inputs,)}.get(node.op, ())
        choices = [(x, 1.0, [(other, 1.0 if node.op == "add" else -1.0)]) for x, other in orders]
        for x, factor, terms in [(*found, [])] if (found := self._factor(node)) else choices:
            product, scale, biases = self._first_product(x, parts)
            if product is not None:
                parts.append(node.name)
                return product, scale * factor, [(term, own * factor) for term, own in biases] + terms
        return None, 1.0, []

    def _sum(self, terms: list[tuple[Operand, float]]) -> Operand:
        edit, total = self._edit, None
        for x, factor in (term for term in terms if isinstance(term[0], str)):  # a number changes no softmax
            if (value := edit.fixed_value(x)) is not None and not value.any():
                continue
            x = x if factor == 1 else edit.add("multiply", [x, factor], {}, edit.shape(x), "float32")
            shape = broadcast(edit.shape(total), edit.shape(x))
            total = x if total is None else edit.add("add", [total, x], {}, shape, "float32")
        return total

    def _unscaled(self, operand: Operand, parts: list[str]) -> tuple[Operand, float]:
        """Take a factor that was applied to the queries or the keys out of them."""
        edit, between, node = self._edit, list[Node](), self._edit.maker(operand)
        while node and len(edit.users[node.name]) == 1:
            if (found := self._factor(node)) and edit.dtype(found[0]) == "float32":
                parts.append(node.name)
                for index, reader in enumerate(reversed(between)):
                    edit.rewire(reader, reader.inputs[0], reader.inputs[0] if index else found[0], changes_value=True)
                return operand if between else found[0], found[1]
            if node.op not in ("transpose", "reshape"):
                break
            between.append(node)
            node = edit.maker(node.inputs[0])
        return operand, 1.0

    def _swapped(self, x: Operand) -> Operand:
        edit, shape = self._edit, self._edit.shape(x)
        if len(shape) < 2:
            return edit.add("reshape", [x], {"shape": (-1, 1)}, (*shape, 1, 1)[:2], edit.dtype(x))
        axes, earlier = _swap(len(shape)), edit.maker(x, "transpose")
        result = tuple(shape[axis] for axis in axes)
        if earlier:
            x, axes = earlier.inputs[0], tuple(earlier.attrs["axes"][axis] for axis in axes)
        return (
            x if axes == tuple(range(len(axes))) else edit.add("transpose", [x], {"axes": axes}, result, edit.dtype(x))
        )

    def _zeroing(self, last: Node, mask: Operand, parts: list[str]) -> tuple[Node, str] | None:
        """The node after attention that zeroes the queries which see no key, as torch's import writes it."""
        edit, user = self._edit, self._edit.only_user(last.name)
        if user is None or user.op != "where" or user.inputs[1:] != (last.name, 0):
            return None
        test = edit.maker(user.inputs[0], "compare")
        most = test and test.attrs["relation"] == "<" and test.inputs[0] == 0 and edit.maker(test.inputs[1], "max")
        if not most or most.inputs != (mask,) or most.attrs != {"axis": (len(most.shape) - 1,), "keepdims": True}:
            return None
        parts.append(user.name)
        return user, "zeros"

    def _without_causal(self, mask: Operand, queries: int | None, keys: int | None) -> tuple[Operand, bool]:
        """The mask without the factors that hide nothing or only later keys, and whether it had the latter."""
        edit, node = self._edit, self._edit.maker(mask)
        if mask is None or (kind := self._kind(mask)) == "open":
            return None, False
        if kind == "causal" and edit.shape(mask)[-2:] == (queries, keys):
            return None, True
        if node and node.op == "logical_and":
            (first, one), (second, other) = (self._without_causal(x, queries, keys) for x in node.inputs)
            both = first and second and (mask if (first, second) == node.inputs else None)
            if first and second and not both:
                both = Masks(edit).joined("logical_and", first, second)
            return both or first or second, one or other
        if node and node.op == "reshape" and node.shape[-2:] == edit.shape(node.inputs[0])[-2:] == (queries, keys):
            inner, causal = self._without_causal(node.inputs[0], queries, keys)
            if inner is None:
                return None, causal
        return mask, False

    def _kind_of(self, mask: Operand) -> str:
        value = self._edit.fixed_value(mask)
        if value is None or value.all():
            return "other" if value is None else "open"
        is_causal = value.ndim > 1 and (value == np.tri(value.shape[-2], value.shape[-1], dtype=np.bool_)).all()
        return "causal" if is_causal else "other"

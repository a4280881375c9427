"""A masked softmax on TFLite Micro: hidden scores move far below the rest, where their weights are 0."""

import dataclasses
from collections.abc import Callable

import numpy as np

from ...ir.resolved import ResolvedNode
from ..builder import Builder, scale_of, unscaled
from ..ops.masks import add_comparison, mask_of
from ..program import Value

# exp(-_FAR) is 0 in every table of a softmax.
_FAR, _TOP = 18.0, 2**15 - 1
# Takes a step's name, the scores and the result, and adds the softmax.
Softmax = Callable[[str, Value, Value], Value]


def scores_with_room(name: str, shape: tuple[int | None, ...], reach: float, unseen: str) -> Value:
    """A 16-bit grid for scores of up to `reach` in size, with room below them for the hidden ones."""
    scale = (reach * (3 if unseen == "unmasked" else 1) + _FAR) / _TOP
    return Value(name, shape, "int16", float(np.float32(scale)), 0, -_TOP - 1, _TOP)


def add_masked(
    builder: Builder, name: str, x: Value, mask: Value, result: Value, unseen: str, softmax: Softmax, leaks: bool
) -> Value:
    """`x` is on a grid from `scores_with_room`. With `leaks`, the softmax may give a hidden score the code 1."""

    def part(label: str, like: Value) -> Value:
        builder.shaped_like[f"{name}:{label}"] = x.name
        return dataclasses.replace(like, name=f"{name}:{label}")

    if unseen == "unmasked":
        drop = (2 * _TOP * scale_of(x) + _FAR) / 3
        low = builder.affine(f"{name}:low", [x], [1.0], -drop, part("low", x))
    else:
        low = builder.stored(f"{name}:low", np.array(x.qmin), x)
    scores = builder.add(f"{name}:masked", "where", [mask, x, low], part("masked", x), {})
    if unseen != "zeros" and not leaks:
        return softmax(name, scores, result)
    weights = softmax(f"{name}:weights", scores, part("weights", result))
    if unseen != "zeros":  # the weights of a row that sees nothing have to stay
        flags = unscaled("", x.shape, "bool")
        large = add_comparison(builder, f"{name}:large", weights, ">", scale_of(weights), part("large", flags))
        mask = builder.add(f"{name}:kept", "logical_or", [mask, large], part("kept", flags), {})
    zero = builder.stored(f"{name}:zero", np.array(result.zero_point), result)
    return builder.add(name, "where", [mask, weights, zero], result, {})


def lower_masked(builder: Builder, node: ResolvedNode, softmax: Softmax, leaks: bool) -> None:
    result, x, unseen = builder.result(node), builder.source(node.operands[0]), node.attrs["unseen"]
    roomy = scores_with_room(f"{node.name}:scores", x.shape, x._max_offset * scale_of(x), unseen)
    mask = mask_of(builder, f"{node.name}:mask", node.operands[1])
    builder.shaped_like[roomy.name] = result.name
    add_masked(builder, node.name, builder.rescaled(roomy.name, x, roomy), mask, result, unseen, softmax, leaks)

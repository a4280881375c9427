"""Recognising a pixel shuffle or a channel shuffle that a model spells out as a reshape, a transpose and a reshape.

Those go through five or six axes, and with the channels first. As one op they need neither.
"""

import functools
import math
from collections.abc import Iterator

import numpy as np

from ... import ops
from ...backend_api import Function, Shape
from ...ir.graph import Node
from ..symbol import Symbol
from .nodes import NodeList

_LONGEST_CHAIN = 4
# To the channels last and back, for tensors that have them first and for those that have them last.
_LAYOUTS = (((0, 2, 3, 1), (0, 3, 1, 2)), ((0, 1, 2, 3), (0, 1, 2, 3)))


def as_shuffle(r: NodeList, x: Symbol, shape: Shape) -> Symbol | None:
    """The reshape of `x` to `shape`, if that ends a shuffle of an earlier image."""
    if len(shape) != 4 or x.ndim < 5 or not x.from_input:
        return None
    chain: list[Node] = []
    while x.ndim != 4 and len(chain) < _LONGEST_CHAIN and (maker := r.maker(x, "reshape", "transpose")):
        chain.insert(0, maker)
        x = r.operands(maker)[0]
    if x.ndim != 4 or x.shape[0] != shape[0]:
        return None
    places = moved = np.arange(math.prod(x.shape), dtype=np.int32).reshape(x.shape)
    for node in chain:
        moved = node.operation.run(moved, **node.attrs)
    for there, _ in _LAYOUTS:
        for to_last, back in _LAYOUTS:
            given, wanted = places.transpose(there), moved.reshape(shape).transpose(to_last)
            for shuffle in _candidates(given.shape, wanted.shape, chain):
                if np.array_equal(shuffle(given), wanted):
                    return ops.transpose(shuffle(ops.transpose(x, there)), back)
    return None


def _candidates(given: Shape, wanted: Shape, chain: list[Node]) -> Iterator[Function]:
    if given == wanted:
        counts = {
            size for node in chain for size in node.shape if size and 1 < size < given[-1] and given[-1] % size == 0
        }
        yield from (functools.partial(ops.channel_shuffle, groups=count) for count in sorted(counts))
        return
    for function, coarse, fine in ((ops.depth_to_space, given, wanted), (ops.space_to_depth, wanted, given)):
        block, rest = np.divmod(fine[1:3], coarse[1:3])
        if not rest.any() and coarse[-1] == fine[-1] * block.prod():
            yield from (functools.partial(function, block=block.tolist(), order=order) for order in ("CRD", "DCR"))

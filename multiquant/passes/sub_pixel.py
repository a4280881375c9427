"""Deploying a transposed convolution as an ordinary one, whose channels are then spread over blocks of pixels."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from ..backend_api import Array, Shape
from ..ir.resolved import ResolvedNode
from ..ops.transposed import block_order, sub_pixel_form, sub_pixel_weight
from ..quant.codes import Weights, code_dtype
from ..quant.scheme import Scheme
from ..quant.spec import Spec, scheme_of


def in_sub_pixel_form(node: ResolvedNode) -> Iterator[ResolvedNode]:
    """The nodes that stand for `node`. The last has its name, and any others are named NODE:LABEL."""
    weights = node.operands[1] if node.operation.is_transposed else None
    if not isinstance(weights, Weights) or not weights.scheme.has_accumulator or isinstance(node.operands[2], str):
        yield node
        return
    attrs, stride = node.attrs, node.attrs["stride"]
    taps, pairs, gaps, cut = sub_pixel_form(weights.codes.shape[:-2], stride, attrs["padding"], attrs["dilation"])
    spread, blocks = _spread(weights, taps, attrs["groups"], math.prod(stride)), node.shape[1:-1]
    if cut:
        blocks = tuple(
            n and n + (start or 0) - (stop or 0) for n, (start, stop, _) in zip(blocks, cut[1:], strict=True)
        )
    coarse = (n and n // step for n, step in zip(blocks, stride, strict=True))
    window = attrs | {"stride": (1,) * len(stride), "padding": pairs, "dilation": gaps}
    parts = [(f"conv{len(stride)}d", window, (node.shape[0], *coarse, spread.codes.shape[-1]))]
    if max(stride) > 1:
        order = {"block": stride, "order": block_order(attrs["groups"])}
        parts.append(("depth_to_space", order, (node.shape[0], *blocks, node.shape[-1])))
    parts += [("slice", {"index": cut}, node.shape)] * bool(cut)
    # A range that is measured at each call or by channel can be applied only to the whole result.
    (grid,), operands = node.grids, (node.operands[0], spread, None)
    early = grid if grid is not None and grid.is_static_per_tensor else None
    for index, (op, settings, shape) in enumerate(parts, 1 - len(parts)):
        name, fused = f"{node.name}:{op}", node.fused * (op == parts[0][0])
        part = dataclasses.replace(node, op=op, operands=operands, attrs=settings, fused=fused, shape=shape)
        yield (
            dataclasses.replace(part, name=name, results=(name,), grids=(early,), origin=node.graph_name)
            if index
            else part
        )
        operands = (name,)  # type: ignore[assignment]


def _spread(weights: Weights, taps: Shape, groups: int, pixels: int) -> Weights:
    def for_each_pixel(x: Array | None) -> Array | None:
        if x is None or x.size < weights.codes.shape[-1]:
            return x
        return np.tile(x, pixels) if block_order(groups) == "DCR" else np.repeat(x, pixels)

    fields = ("scale", "zero_point", "bias", "accumulator_scale", "bias_codes")
    repeated = {name: for_each_pixel(getattr(weights, name)) for name in fields}
    codes = sub_pixel_weight(weights.centred, taps, groups) + repeated["zero_point"]
    scheme = with_zero(weights.scheme) if codes.size > weights.codes.size else weights.scheme
    codes = codes.astype(code_dtype(scheme.qmin, scheme.qmax))
    return dataclasses.replace(weights, codes=codes, scheme=scheme, **repeated)  # type: ignore[arg-type]


def with_zero(scheme: Scheme) -> Scheme:
    """Binary and DoReFa weights have only odd codes, so storing zeros among them takes another bit."""
    if scheme.qmax - scheme.qmin < 2**scheme.bits or scheme.bits == 16:
        return scheme
    return scheme_of(Spec("int", scheme.bits + 1, granularity=scheme.granularity), "weights")

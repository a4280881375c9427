"""The one table of graph operations: how each runs, and what it does to a quantized input."""

import dataclasses
from typing import Literal, TypeAlias

from .. import ops, quant
from ..backend_api.contract import Function, Tensor
from ..ops import elementwise, layers, operators, recurrent

# layer: has weights to quantize.    computes: makes new values, which need a quantizer.
# moves: picks or rearranges values, so they stay on their grid.
# averages: is rounded back to its input's grid.    joins: puts its inputs on one grid.
# recurs: has weights, quantizers inside its loop, and several results for `item` nodes to pick.
Kind: TypeAlias = Literal["layer", "computes", "moves", "averages", "joins", "recurs"]


@dataclasses.dataclass(frozen=True)
class Operation:
    # Takes a node's inputs, and its attrs as keywords. For an operation with state or a mode,
    # this gives only the signature and the shape; the graph's module does the real work.
    run: Function
    kind: Kind


def _input() -> Tensor:
    raise AssertionError("inputs are given, not computed")


def _concat(*tensors: Tensor, axis: int) -> Tensor:
    return ops.concat(tensors, axis)


def _batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, *, eps: float, momentum: float
) -> Tensor:
    return layers.batch_norm(x, (weight, bias, mean, variance), False, eps, momentum, "BatchNorm")[0]


def _dropout(x: Tensor, draws: Tensor, *, p: float) -> Tensor:
    return x


def _quantize(x: Tensor, *, quantizer: str) -> Tensor:
    return x


def _group(kind: Kind, *same_name: Function, **renamed: Function) -> dict[str, Operation]:
    functions = {function.__name__: function for function in same_name} | renamed
    return {name: Operation(function, kind) for name, function in functions.items()}


OPERATIONS = {
    **_group("layer", layers.linear, layers.embedding, conv1d=layers.conv, conv2d=layers.conv),
    **_group("recurs", recurrent.lstm),
    **_group("moves", recurrent.item),
    **_group("joins", concat=_concat),
    **_group("averages", layers.avg_pool2d),
    **_group("moves", ops.reshape, ops.flatten, ops.transpose, ops.upsample, ops.pad, slice=operators.take_slice),
    **_group("moves", layers.max_pool2d, ops.min, ops.max, ops.relu, ops.zeros_like, ops.stop_gradient),
    **_group("moves", elementwise.clip_gradient, dropout=_dropout),
    **_group("computes", input=_input, quantize=_quantize, batch_norm=_batch_norm),
    **_group("computes", operators.add, operators.subtract, operators.multiply, operators.divide),
    **_group("computes", operators.power, operators.negative, operators.compare),
    **_group("computes", operators.logical_and, operators.logical_or, operators.logical_not),
    **_group("computes", ops.relu6, ops.gelu, ops.silu, ops.hardswish, ops.sigmoid, ops.tanh, ops.exp, ops.log),
    **_group("computes", ops.sqrt, ops.abs, ops.sign, ops.round, ops.floor, ops.straight_through),
    **_group("computes", ops.maximum, ops.minimum, ops.where, ops.clip),
    **_group("computes", ops.sum, ops.mean, ops.softmax, ops.log_softmax, ops.matmul, layers.layer_norm),
    **_group("computes", *(getattr(quant, name) for name in quant.__all__)),
}

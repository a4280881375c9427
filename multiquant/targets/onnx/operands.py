"""A node's operands, as tensors of the file."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ...quant.codes import Weights
from .rounding import arranged
from .weights import dequantized
from .writer import TensorRef, Writer, natural


def tensor(writer: Writer, operand: Any, order: tuple[int, ...] | None = None, dtype: str = "float32") -> str:
    """The name in the file of a value, weights or a constant, converted to the axis `order` and to `dtype`."""
    x = writer.values[operand] if isinstance(operand, str) else operand
    if isinstance(x, TensorRef):
        name = arranged(writer, x, order if order and len(order) == len(x.order) else natural(len(x.order)))
        return name if x.dtype == dtype else writer.cast(name, dtype)
    if isinstance(x, Weights):
        return dequantized(writer, x, order or natural(x.codes.ndim))
    if order is not None and np.ndim(x) > 0:
        x = np.reshape(x, (1,) * (len(order) - np.ndim(x)) + np.shape(x)).transpose(order)
    return writer.constant(x, dtype)


def common_order(writer: Writer, operands: Sequence[Any], rank: int) -> tuple[int, ...]:
    """An axis order in which the operands broadcast. If possible, it is the current order of the first operand."""
    orders = [writer.values[x].order for x in operands if isinstance(x, str)]
    if any(0 < len(order) < rank for order in orders):
        return natural(rank)
    return next((order for order in orders if len(order) == rank), natural(rank))


def float_matrix(writer: Writer, operand: Any) -> str:
    """A matrix for a float product. A no-op Max hides its DequantizeLinear, or runtimes quantize the other factor."""
    name = tensor(writer, operand)
    return writer.add("Max", name, writer.constant(-np.inf)) if isinstance(operand, Weights) else name

"""Shape and dtype inference for ops, which avoids computing the result where possible."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._base import Error
from ..backend_api import Array
from ..ops.record import ELEMENTWISE, Scale
from .operations import OPERATIONS


def placeholder(shape: Sequence[int], dtype: Any) -> Array:
    """An array that takes no memory: ones if float, else zeros, so that it passes every op's value checks."""
    return np.broadcast_to(np.array(np.dtype(dtype).kind == "f", dtype), tuple(shape))


def result_like(op: str, values: Sequence[Any], attrs: dict[str, Any]) -> Any:
    """An array with the shape and dtype of the result of `op`. Invalid operands raise the same errors as in `op`."""
    operation = OPERATIONS[op]
    try:
        if operation.infer is not None:
            return placeholder(*operation.infer(*values, **attrs))
        if operation.axes is ELEMENTWISE:
            shape = np.broadcast_shapes(*map(np.shape, values))
            return placeholder(shape, operation.run(*map(_one_value, values), **attrs).dtype)
        batched = values if operation.scale is Scale.JOIN else values[:1]
        has_batch = np.ndim(values[0]) > 1 and len({np.shape(x)[:1] for x in batched}) == 1
        if has_batch and not operation.results and operation.axes.keeps_samples_apart(attrs, np.ndim(values[0])):
            empty = operation.run(*(x[:0] for x in batched), *values[len(batched) :], **attrs)
            return placeholder((len(values[0]), *empty.shape[1:]), empty.dtype)
    except (Error, ValueError):
        pass  # running on the whole operands gives a message with the real shapes
    return operation.run(*values, **attrs)


def _one_value(value: Any) -> Any:
    return placeholder((1,), value.dtype) if isinstance(value, np.ndarray) else value

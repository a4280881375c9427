"""The shape and dtype of an operation's result, without its arithmetic."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._base.errors import Error
from ..backend_api.contract import Array
from .operations import OPERATIONS

UNARY = frozenset(
    """
    relu relu6 gelu silu hardswish sigmoid tanh exp log sqrt abs sign round floor negative logical_not
    zeros_like stop_gradient
    """.split()  # noqa: SIM905
)
BROADCASTING = frozenset(
    "add subtract multiply divide power compare logical_and logical_or maximum minimum where clip".split()  # noqa: SIM905
)
_BY_SAMPLE = frozenset(
    "linear conv1d conv2d embedding max_pool2d avg_pool2d batch_norm layer_norm upsample".split()  # noqa: SIM905
)
_ALONG_AXES = frozenset({"sum", "mean", "min", "max", "softmax", "log_softmax", "concat"})


def placeholder(shape: Sequence[int], dtype: Any) -> Array:
    """An array that takes no memory. Its ones, or for indices zeros, pass every check."""
    return np.broadcast_to(np.array(np.dtype(dtype).kind == "f", dtype), tuple(shape))


def result_like(op: str, values: Sequence[Any], attrs: dict[str, Any]) -> Any:
    """An array of the shape and dtype that `op` gives. It raises what `op` would."""
    run = OPERATIONS[op].run
    try:
        if op in UNARY or op in BROADCASTING:
            shape = np.broadcast_shapes(*map(np.shape, values))
            return placeholder(shape, run(*map(_one_value, values), **attrs).dtype)
        if op == "matmul" and values[0].ndim > 1 and values[1].ndim > 1:
            empty = run(values[0][..., :0, :], values[1][..., :0])
            return placeholder((*empty.shape[:-2], values[0].shape[-2], values[1].shape[-1]), empty.dtype)
        if _keeps_samples_apart(op, values, attrs):
            cut = len(values) if op == "concat" else 1
            empty = run(*(x[:0] for x in values[:cut]), *values[cut:], **attrs)
            return placeholder((len(values[0]), *empty.shape[1:]), empty.dtype)
    except (Error, ValueError):
        pass  # the whole operands make the better message
    return run(*values, **attrs)


def _one_value(value: Any) -> Any:
    return placeholder((1,), value.dtype) if isinstance(value, np.ndarray) else value


def _keeps_samples_apart(op: str, values: Sequence[Any], attrs: dict[str, Any]) -> bool:
    """Whether an empty batch shows the rest of the result's shape."""
    ndim = np.ndim(values[0])
    if ndim < 2:
        return False
    if op == "concat" and any(np.shape(x)[:1] != values[0].shape[:1] for x in values):
        return False
    if op in _ALONG_AXES:
        return not {0, -ndim}.intersection(np.ravel(attrs["axis"]).tolist())
    return op in _BY_SAMPLE or (op == "pad" and attrs["pad_width"][0] == (0, 0))

"""ONNX Runtime on x86-64, whose 8-bit kernels requantize in float32.

It runs other nodes in float between their quantizers. Their steps stay as they are without a target.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...backend_api import Array
from ...ir.resolved import ResolvedNode
from ..builder import Builder
from ..ops import LOWERINGS
from ..program import Step, Value

_F32 = np.float32


def has_integer_kernel(step: Step, values: Sequence[Value]) -> bool:
    """Whether the runtime has an 8-bit kernel for a layer with these inputs and result."""
    # QLinearConv takes only one zero point for all channels.
    is_uniform = step.op == "linear" or len(np.unique(step.arrays["weight_zero_point"])) == 1
    is_narrow = step.attrs["accumulator_bits"] == 32 and step.arrays["weight"].itemsize == 1
    return is_uniform and is_narrow and _are_bytes(values)


def _are_bytes(values: Sequence[Value]) -> bool:
    return all(x.dtype in ("int8", "uint8") and not x.binary for x in values)


def _stored_zero_point(value: Value) -> int:
    return value.zero_point + 128 * (value.dtype == "int8")


def _lower(builder: Builder, node: ResolvedNode) -> None:
    """Lower as without a target, and then give the step the kernel's arithmetic, if it has a kernel."""
    LOWERINGS[node.op](builder, node)
    step = builder.steps[-1]
    values = [builder.values[name] for name in (*step.inputs, *step.outputs)]
    if any(x.scale is None for x in (*values, *map(builder.source, node.sources))):
        return
    scales = [_F32(x.scale) for x in values]
    if _are_bytes(values) and (changes := _KERNELS[node.op](node, step, values, scales)):
        op, attrs, arrays = changes
        kept = {key: step.arrays[key] for key in ("weight", "weight_zero_point", "bias") if key in step.arrays}
        arrays = kept | {key: np.asarray(item, _F32) for key, item in arrays.items()}
        attrs = step.attrs | attrs | {"rounding": "float32"}
        builder.steps[-1] = dataclasses.replace(step, op=op, attrs=attrs, arrays=arrays)


# A step's op, its further attrs, and its float32 arrays; or None if the runtime has no integer kernel for it.
_Changes = tuple[str, dict[str, Any], dict[str, Any]] | None


def _layer(node: ResolvedNode, step: Step, values: list[Value], scales: list[Any]) -> _Changes:
    factor: Array = scales[0] * node.operands[1].scale / scales[1]
    return (step.op, {}, {"factor": np.minimum(factor, 2.0**64)}) if has_integer_kernel(step, values) else None


def _add(node: ResolvedNode, step: Step, values: list[Value], scales: list[Any]) -> _Changes:
    if len(step.inputs) < 2 or max(scales[:2]) >= 2**20 * scales[2]:  # the kernel's int32 would overflow
        return None
    factors, zero_points = np.array(scales[:2]) / scales[2], tuple(map(_stored_zero_point, values))
    # The first product is fused with the sum.
    offset = _F32(zero_points[2]) - _F32(float(factors[0]) * zero_points[0] + float(factors[1] * zero_points[1]))
    return "add", {"stored_zero_points": zero_points}, {"factor": factors, "offset": offset}


def _multiply(node: ResolvedNode, step: Step, values: list[Value], scales: list[Any]) -> _Changes:
    if len(step.inputs) < 2 or (factor := scales[0] * scales[1] / scales[2]) >= 2**14:
        return None
    return "multiply", {"stored_zero_point": _stored_zero_point(values[2])}, {"factor": factor}


def _mean(node: ResolvedNode, step: Step, values: list[Value], scales: list[Any]) -> _Changes:
    rank, count = len(values[0].shape), math.prod(size or 1 for size in values[0].shape[1:-1])
    is_global_pool = rank in (3, 4) and sorted(node.attrs["axis"]) == list(range(1, rank - 1))
    fits = 2.0**-20 < scales[0] / scales[1] / count < 2**7  # beyond 2^-32..2^8, the kernel raises
    return ("mean", {}, {"factor": scales[0], "divisor": scales[1]}) if is_global_pool and fits else None


def _avg_pool(node: ResolvedNode, step: Step, values: list[Value], scales: list[Any]) -> _Changes:
    """The file has a convolution with ones, which is faster than the runtime's pooling, and exact."""
    share = _F32(1 / math.prod(node.attrs["size"]))
    return None if node.attrs["padding"] == "same" else (step.op, {}, {"factor": scales[0] * share / scales[1]})


_KERNELS = {
    **dict.fromkeys(("linear", "conv1d", "conv2d"), _layer),
    **{"add": _add, "multiply": _multiply, "mean": _mean, "avg_pool2d": _avg_pool},
}


class MlasBuilder(Builder):
    ARITHMETIC = "onnxruntime"
    INPUT_ROUNDING = "divide"
    lowerings = dict.fromkeys(_KERNELS, _lower)

    def linear_chain(self, node: ResolvedNode, x: Value, function: Callable[[Array], Array]) -> None:
        """The runtime computes in float32. That decides ties, and in `pixels / 127.5 - 1` every value is one."""
        result = self.result(node)
        if not _are_bytes([x, result]) or x.shape != result.shape:
            super().linear_chain(node, x, function)
            return
        values = function((np.arange(x.qmin, x.qmax + 1, dtype=_F32) - x.zero_point) * _F32(x.scale))
        self.check_finite(values)
        codes = np.clip(np.rint(_F32(values) / _F32(result.scale)) + result.zero_point, result.qmin, result.qmax)
        self.add(node.name, "table", [x], result, {"first": x.qmin}, {"table": codes.astype(result.dtype)})

"""LiteRT on x86-64. XNNPACK runs most 8-bit operators, and leaves the others to kernels like TFLite Micro's."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from ...backend_api import Array
from ...ir.resolved import ResolvedNode
from ..builder import Builder, Lowering, scale_of
from ..ops import LOWERINGS
from ..ops.reductions import add_softmax
from ..program import Value
from .micro import MicroBuilder
from .tflite_limits import is_wide, stored_zero_point

_F32 = np.float32
# The ratios of scales for which XNNPACK takes an operator.
_ADD_RATIOS, _MULTIPLY_RATIOS = (2.0**-10, 255.0), (2.0**-16, 255.0)


def _lower_in_float(builder: Builder, node: ResolvedNode) -> None:
    """LiteRT's float kernels are faster than its 16-bit ones, and within a step of the library's own arithmetic."""
    LOWERINGS[node.op](builder, node)
    builder.in_float.add(node.name)


class XnnpackBuilder(MicroBuilder):
    ARITHMETIC = "litert"
    INPUT_ROUNDING = "multiply"
    HAS_FLOATS = True
    lowerings: ClassVar[Mapping[str, Lowering]] = {
        **MicroBuilder.lowerings,
        **dict.fromkeys(("attention", "masked_softmax", "matmul", "layer_norm", "rms_norm"), _lower_in_float),
    }

    def layer_rounding(self, x: Value, scale: Array, result: Value, is_dense: bool) -> tuple[str, dict[str, Array]]:
        if is_wide(x):
            return super().layer_rounding(x, scale, result, is_dense)
        return "float32", {"factor": _F32(x.scale) * scale / _F32(result.scale)}

    def sum_of_two(self, name: str, inputs: Sequence[Value], result: Value, sign: int) -> Value:
        ratios = np.array([x.scale for x in inputs], _F32) / _F32(result.scale)
        if not is_wide(result) and sign > 0 and ratios.max() >= _ADD_RATIOS[1]:
            # LiteRT's own ADD would get this, and its result wraps around. Its SUB saturates.
            return self.sum_of_two(name, [inputs[0], self._negated(f"{name}:negated", inputs[1])], result, -1)
        if is_wide(result) or ratios.min() < _ADD_RATIOS[0] or ratios.max() >= _ADD_RATIOS[1]:
            return super().sum_of_two(name, inputs, result, sign)
        shift = 21 - math.frexp(ratios.max())[1]
        arrays = {"multiplier": np.rint(np.ldexp(ratios, shift)).astype(np.int32), "shift": np.array(shift, np.int32)}
        return self.add(name, "add", inputs, result, {"rounding": "up", "sign": sign}, arrays)

    def _negated(self, name: str, x: Value) -> Value:
        mirror = dataclasses.replace(
            x, name=name, dtype="int8", zero_point=-1 - stored_zero_point(x), qmin=-128, qmax=127
        )
        return self.product(name, [x, self.constant(f"{name}:constant", -1.0, x)], mirror)

    def product(self, name: str, inputs: Sequence[Value], result: Value) -> Value:
        factor = _F32(inputs[0].scale) * _F32(inputs[1].scale) / _F32(result.scale)
        if is_wide(result) or not _MULTIPLY_RATIOS[0] <= factor < _MULTIPLY_RATIOS[1]:
            return super().product(name, inputs, result)
        return self.add(name, "multiply", inputs, result, {"rounding": "float32"}, {"factor": np.asarray(factor)})

    def reduction(self, node: ResolvedNode, x: Value, result: Value) -> tuple[dict[str, Any], dict[str, Array]]:
        if is_wide(x):
            return super().reduction(node, x, result)
        attrs = {"rounding": "float32", "stored_zero_point": stored_zero_point(result)}
        return attrs, {"factor": np.array(x.scale, _F32), "divisor": np.array(result.scale, _F32)}

    def function(self, node: ResolvedNode, x: Value, result: Value) -> Array:
        steps, ratio = np.arange(x.qmin, x.qmax + 1, dtype=_F32) - x.zero_point, _F32(x.scale) / _F32(result.scale)
        if not is_wide(x) and node.op in ("sigmoid", "tanh"):
            return np.rint(
                _F32(node.operation.run(np.asarray(steps * _F32(x.scale), np.float64))) / _F32(scale_of(result))
            )
        ratios = ratio * np.array([1, node.attrs.get("slope", 1)], _F32)
        if not is_wide(x) and node.op == "leaky_relu" and all(2.0**-8 <= abs(each) <= 127.99 for each in ratios):
            return (steps * np.where(steps < 0, *np.rint(256 * ratios[::-1])) + 128) // 256
        return super().function(node, x, result)

    def softmax(self, name: str, inputs: Sequence[Value], result: Value, axis: int) -> Value:
        if is_wide(result):
            return super().softmax(name, inputs, result, axis)
        return add_softmax(self, name, inputs[0], result, axis)

    def resize_attrs(self, x: Value) -> dict[str, Any]:
        return super().resize_attrs(x) if is_wide(x) else {"rounding": "up"}

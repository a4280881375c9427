"""A builder each of whose steps is one TFLite operator, with the arithmetic of TFLite Micro's reference kernels."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np

from ...backend_api import Array
from ...ir.resolved import ResolvedNode, refuse
from ...quant.codes import Weights
from ..builder import Builder, scale_of
from ..multipliers import capped
from ..program import Value
from ..roundings import HIGH_BITS
from . import gemmlowp
from .tflite_limits import FIXED_GRIDS, WIDENING, fitted_layer, is_wide, stored_zero_point

# Takes a step's name, its inputs and its result, which all have one width, and adds the step.
Emit = Callable[[str, Sequence[Value], Value], Value]
_WEIGHT_TOP = 127


class TfliteBuilder(Builder):
    """A subclass has the lowerings, and may change how the operators round."""

    # Whether the file may compute a step in float, if the runtime has no integer operator for it.
    HAS_FLOATS: ClassVar[bool] = False

    def refuse_dead(self) -> None:
        fix = self.override_hint(self.node, "activations", "uint8/fixed(0,1)")
        refuse(f"has all but no range, as after seeing only zeros. Calibrate on other data, or use {fix}", False)

    def twice(self, real: Any, bound: int) -> dict[str, Array]:
        """The arrays for a multiplier. Kernels first shift an accumulator of up to `bound` to the left, in int32."""
        multiplier, shift = gemmlowp.quantized_multiplier(real)
        if bound * 2.0 ** (HIGH_BITS - int(shift)) >= 2**31:
            self.refuse_dead()
        return {"multiplier": multiplier, "shift": shift}

    def at_one_width(self, name: str, inputs: Sequence[Value], result: Value, emit: Emit) -> Value:
        """An operator takes 8-bit tensors or 16-bit ones. A mixture is computed at 16 bits."""
        if not any(map(is_wide, (*inputs, result))):
            return emit(name, inputs, result)
        inputs = [self.widened(f"{name}:wide{index}", x) for index, x in enumerate(inputs)]
        if is_wide(result):
            return emit(name, inputs, result)
        fine = Value(f"{name}:fine", result.shape, "int16", scale_of(result) / WIDENING, 0, -(2**15), 2**15 - 1)
        self.shaped_like[fine.name] = result.name
        return self._converted(name, emit(fine.name, inputs, fine), result)

    def widened(self, name: str, x: Value) -> Value:
        """`x` at 16 bits."""
        if is_wide(x):
            return x
        return self._converted(name, x, Value(name, x.shape, "int16", scale_of(x) / WIDENING, 0, -(2**15), 2**15 - 1))

    def narrowed(self, name: str, x: Value) -> Value:
        """`x` at 8 bits, over the same range."""
        if not is_wide(x):
            return x
        scale = float(np.float32(scale_of(x) * max(x._max_offset / 128, 1)))
        return self._converted(name, x, Value(name, x.shape, "int8", scale, 0, -128 * (x.qmin < 0), 127))

    def _converted(self, name: str, x: Value, result: Value) -> Value:
        arrays = self.twice(scale_of(x) / scale_of(result), x._max_offset)
        return self.add(name, "convert", [x], result, {"rounding": "twice"}, arrays)

    def _from_whole(self, name: str, x: Value, result: Value) -> Value:
        """The operator multiplies in int32, so the numbers are first limited to the result's range."""
        reach = math.ceil((result._max_offset + 1) * scale_of(result))
        if reach < x._max_offset:
            for op, bound in (("maximum", -reach), ("minimum", reach)):
                limit = self.stored(f"{name}:{op}:constant", np.array(bound), x)
                x = self.add(f"{name}:{op}", op, [x, limit], dataclasses.replace(x, name=f"{name}:{op}"), {})
        arrays = self.twice(1 / scale_of(result), min(reach, x._max_offset))
        return self.add(name, "convert", [x], result, {"rounding": "twice"}, arrays)

    @property
    def has_wide_tables(self) -> bool:
        """Whether a function of 16 bits is computed in float, as it is on LiteRT in a transformer."""
        return self.HAS_FLOATS and self.has_blocks

    def table(self, node: ResolvedNode, x: Value, function: Callable[[Array], Array]) -> None:
        if self.has_wide_tables and (is_wide(x) or is_wide(self.result(node))):
            super().table(node, x, function)
            self.in_float.add(node.name)
            return
        if is_wide(self.result(node)):
            fix = self.override_hint(node.name, "activations", "uint8")
            refuse(f"needs a table, which TFLite has only for 8 bits. Use {fix}")
        super().table(node, self.narrowed(f"{node.name}:narrow", x), function)

    def layer(
        self, name: str, op: str, attrs: dict[str, Any], x: Value, weights: Weights, bias: Any, result: Value
    ) -> Value:
        """`bias` is in steps of the accumulator."""

        def emit(name: str, inputs: Sequence[Value], result: Value) -> Value:
            rows = weights.centred.reshape(-1, weights.codes.shape[-1])
            steps = np.asarray(bias, np.float64) * (scale_of(x) / scale_of(inputs[0]))
            codes, scale, steps = fitted_layer(rows, weights.scale, steps, inputs[0], result)
            rounding, arrays = self.layer_rounding(inputs[0], scale, result, is_dense=op == "linear")
            arrays |= {
                "weight": codes.reshape(weights.codes.shape),
                "weight_zero_point": np.zeros(len(steps), np.int32),
            }
            settings = attrs | {"accumulator_bits": 8 * steps.itemsize, "rounding": rounding}
            hints = {"weight_scale": scale, "scheme": weights.scheme}
            return self.add(name, op, inputs, result, settings, arrays | {"bias": steps}, hints)

        return self.at_one_width(name, [x], result, emit)

    def constant(self, name: str, number: float, like: Value, shape: tuple[int, ...] = ()) -> Value:
        """A number as a large code, so that the first of two roundings keeps its fraction."""
        size = 2**14 if is_wide(like) else 2**6
        scale, code = float(np.float32(abs(number) / size)), int(math.copysign(size, number))
        if not 2.0**-100 < scale < 2.0**100:
            scale, code = (1.0, 0) if scale < 1 else (2.0**100, code)
        value = Value(name, shape, "int16" if is_wide(like) else "int8", scale, 0, code, code)
        return self.add(name, "constant", [], value, {"code": code, "shape": shape})

    def affine(self, name: str, inputs: Sequence[Value], factors: Sequence[Any], offset: Any, result: Value) -> Value:
        self.check_finite(*factors, offset)
        if len(inputs) == 2:
            return self.at_one_width(name, inputs, result, functools.partial(self.sum_of_two, sign=int(factors[1])))
        (x,), (factor, offset) = (
            inputs,
            np.broadcast_arrays(np.asarray(factors[0], np.float64), np.asarray(offset, np.float64)),
        )
        if x.scale is None and not x._max_offset and x.shape != result.shape:  # zeros, which any scale holds
            label = f"{name}:zeros"
            inputs = [x := self._from_whole(label, x, dataclasses.replace(result, name=label, shape=x.shape))]
        if x.scale is None:
            if x.dtype != "bool" and x.shape == result.shape and (factor == 1).all() and not offset.any():
                return self._from_whole(name, x, result)
            reach = (result._max_offset * scale_of(result) + np.abs(offset)) / np.where(factor, np.abs(factor), np.inf)
            inputs = (x,) = self.reals(name, [x], min(reach.max(), x._max_offset))
        if len(x.shape) != len(result.shape) or x.shape[1:] != result.shape[1:]:
            inputs = [x := self._broadcast(f"{name}:broadcast", x, factor.shape, result)]
        gain, shift, is_uniform = factor.flat[0], offset.flat[0], not (np.ptp(factor) or np.ptp(offset))
        if is_uniform and (gain, shift) == (1, 0):
            if is_wide(x) != is_wide(result):
                return self._converted(name, x, result)
            if (x.scale, x.zero_point, x.dtype) == (result.scale, result.zero_point, result.dtype):
                return self.add(name, "clamp", [x], result, {})

        def emit(name: str, inputs: Sequence[Value], result: Value) -> Value:
            # The other operators overflow if a step of the input or the constant is too many of the result.
            is_steep = max(abs(gain) * scale_of(inputs[0]), abs(shift) / 64) > 250 * scale_of(result)
            if not is_uniform or is_steep or (shift and abs(gain) != 1):
                return self._by_channel(name, inputs[0], factor, offset, result)
            number = self.constant(f"{name}:constant", float(shift or gain), result)
            if not shift:
                return self.product(name, [inputs[0], number], result)
            return self.sum_of_two(name, [inputs[0], number][:: int(gain)], result, sign=int(gain))

        return self.at_one_width(name, inputs, result, emit)

    def _broadcast(self, name: str, x: Value, shape: tuple[int, ...], result: Value) -> Value:
        """The same codes in the larger shape of a constant, by a product with ones."""
        self.shaped_like[name] = result.name
        ones = self.constant(f"{name}:constant", 1.0, x, shape)
        return self.product(name, [x, ones], dataclasses.replace(x, name=name, shape=result.shape))

    def _by_channel(self, name: str, x: Value, factor: Array, offset: Array, result: Value) -> Value:
        """A depthwise layer with one weight for each channel, whose scale is the factor."""
        shape = tuple(np.trim_zeros(np.array(factor.shape, int) - 1, "f") + 1)
        steps = scale_of(x) / scale_of(result)
        (factor,), offset = capped(
            [factor.ravel() * steps], [x._max_offset], offset.ravel() / scale_of(result), result.qmax - result.qmin
        )
        factor, offset = factor / steps, offset * scale_of(result)
        unit = np.maximum(np.abs(factor) / _WEIGHT_TOP, np.abs(offset) / scale_of(x) / 2**30)
        unit = np.maximum(unit, 2.0**-100).astype(np.float32)
        codes, bias = np.rint(factor / unit)[None], np.rint(offset / unit / scale_of(x))
        codes, scale, bias = fitted_layer(codes, np.asarray(unit), bias, x, result)
        rounding, arrays = self.layer_rounding(x, scale, result, is_dense=False)
        arrays = {key: item.reshape(shape) for key, item in ({"weight": codes, "bias": bias} | arrays).items()}
        return self.add(name, "scale", [x], result, {"rounding": rounding}, arrays, {"weight_scale": scale})

    def layer_rounding(self, x: Value, scale: Array, result: Value, is_dense: bool) -> tuple[str, dict[str, Array]]:
        """How the runtime requantizes a layer whose weights have `scale`, and the arrays for that."""
        # A dense layer with a single scale multiplies the two scales in float32.
        has_one = is_dense and not np.ptp(scale)
        real = np.asarray(
            scale * np.float32(x.scale) if has_one else np.asarray(scale, np.float64) * scale_of(x), np.float64
        ) / scale_of(result)
        multiplier, shift = (gemmlowp.short_multiplier if is_wide(x) else gemmlowp.quantized_multiplier)(real)
        return "up" if is_wide(x) else "twice", {"multiplier": multiplier, "shift": shift}

    def sum_of_two(self, name: str, inputs: Sequence[Value], result: Value, sign: int) -> Value:
        headroom, common = 15 if is_wide(result) else 20, 2 * max(map(scale_of, inputs))
        real = common / 2**headroom / scale_of(result)
        if real >= 0.5:  # from 1, the runtime ends its process
            self.refuse_dead()
        multipliers, shifts = gemmlowp.quantized_multiplier([scale_of(x) / common for x in inputs])
        arrays = {"input_multiplier": multipliers, "input_shift": shifts} | self.twice(real, 0)
        return self.add(name, "add", inputs, result, {"rounding": "twice", "sign": sign, "headroom": headroom}, arrays)

    def product(self, name: str, inputs: Sequence[Value], result: Value) -> Value:
        real = scale_of(inputs[0]) * scale_of(inputs[1]) / scale_of(result)
        bound = math.prod(x._max_offset for x in inputs)
        return self.add(name, "multiply", inputs, result, {"rounding": "twice"}, self.twice(real, bound))

    def reduction(self, node: ResolvedNode, x: Value, result: Value) -> tuple[dict[str, Any], dict[str, Array]]:
        """The attrs and arrays of a sum or a mean."""
        count = 1 if node.op == "mean" else math.prod(x.shape[axis] or 1 for axis in node.attrs["axis"])
        return {"rounding": "twice"}, self.twice(scale_of(x) / scale_of(result), 2 * count * x._max_offset)

    def function(self, node: ResolvedNode, x: Value, result: Value) -> Array:
        """For each code of `x`, the centred result of the runtime's operator. `has_operator` has to hold."""
        steps, scale, unit = np.arange(x.qmin, x.qmax + 1.0) - x.zero_point, scale_of(x), scale_of(result)
        if node.op in FIXED_GRIDS and is_wide(x):
            return gemmlowp.wide_sigmoid(steps, scale, as_tanh=node.op == "tanh")
        if node.op in FIXED_GRIDS:
            return (gemmlowp.tanh if node.op == "tanh" else gemmlowp.sigmoid)(steps, scale)
        if node.op == "hardswish":
            return gemmlowp.hardswish(steps, scale, unit)
        if node.op == "abs":
            return gemmlowp.scaled(np.abs(steps), scale / unit)
        below = gemmlowp.scaled(steps, scale * float(np.float32(node.attrs["slope"])) / unit)
        return np.where(steps < 0, below, gemmlowp.scaled(steps, scale / unit))

    def softmax(self, name: str, inputs: Sequence[Value], result: Value, axis: int) -> Value:
        (x,), distances = inputs, np.arange(inputs[0].qmax - inputs[0].qmin + 1.0)
        if not 2.0**-25 < scale_of(x) < (2 if is_wide(x) else math.inf):
            refuse(f"has scores in steps of {x.scale:.2g}, which the runtime cannot take. Scale them", permanent=False)
        if is_wide(x):
            arrays = dict(
                zip(("table", "reciprocals"), gemmlowp.wide_softmax_tables(distances, scale_of(x)), strict=True)
            )
        else:
            arrays = {"table": gemmlowp.softmax_table(distances, scale_of(x))}
        return self.add(
            name, "softmax", inputs, result, {"axis": axis, "rounding": "up" if is_wide(x) else "twice"}, arrays
        )

    def resize_attrs(self, x: Value) -> dict[str, Any]:
        return {"rounding": "away", "stored_zero_point": stored_zero_point(x)}

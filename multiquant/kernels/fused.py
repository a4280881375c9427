"""The contract's fused kernels, for frameworks whose CPU tensors have zero-copy NumPy views."""

import functools
import importlib.util
import math
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..backend_api import Array, Kernels, Norm, NumpyInterop, Tensor, Variable, backend_of
from ..ops.layers import moments
from ..quant.elements import Element
from ..quant.scheme import Scheme
from ..quant.state import SETTLED, measured

# Without numba, the composed operations run instead.
HAS_NUMBA = importlib.util.find_spec("numba") is not None


def composed_norm_gradients(norm_pass: Any, grad: Tensor, x: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    """The gradients of x, weight and bias that `norm_pass.gradients` gives, but composed from primitives.

    Unlike the kernel's, these can be differentiated again.
    """
    b, channel = backend_of(x), 1 if norm_pass.is_nchw else x.ndim - 1
    axes, along = tuple([axis for axis in range(x.ndim) if axis != channel]), (-1,) + (1,) * (x.ndim - 1 - channel)
    mean, variance = moments(x, axes, True)
    deviation, weight = b.unary("sqrt", variance + norm_pass.eps), b.reshape(weight, along)
    unit = (x - mean) / deviation
    y = b.stop_gradient(unit * weight + b.reshape(bias, along))
    scale, zero_point, _ = norm_pass.grid.ravel().tolist()
    codes = b.unary("round", y * (1 / scale)) + zero_point
    grad = b.where((codes >= float(norm_pass.codes[0])) & (codes <= float(norm_pass.codes[1])), grad, y * 0.0)
    if norm_pass.activation:
        grad = b.where((y > 0.0) & (y < (6.0 if norm_pass.activation == "relu6" else math.inf)), grad, y * 0.0)
    spread = grad - b.reduce("mean", grad, axes, True) - unit * b.reduce("mean", grad * unit, axes, True)
    return [spread * weight / deviation, b.reduce("sum", grad * unit, axes, False), b.reduce("sum", grad, axes, False)]


@functools.cache
def _passes(name: str = "passes") -> types.ModuleType:
    """Imported at first use, because numba is slow to load."""
    return importlib.import_module(f".{name}", __package__)


def scale_and_round(b: NumpyInterop, x: Tensor, bias: Tensor, factor: Tensor, low: float, high: float) -> Tensor | None:
    """`Exact.scale_and_round` in one pass, if there is one factor for each index of the last axis or one for all."""
    if not backend_of(x).fuses(x) or x.shape[-1:] != np.broadcast_shapes(x.shape[-1:], factor.shape):
        return None
    return b.tensor(_passes().scale_and_round(b, b.view(x), b.view(bias), b.view(factor), low, high))


class NumbaKernels(Kernels):
    """A backend subclasses this, sets `interop`, and overrides `fuses` to accept its CPU tensors."""

    interop: NumpyInterop

    def fused_fake_quant(
        self, x: Tensor, scale: Tensor, zero_point: Tensor, draw: Tensor, qmin: float, qmax: float, learn: bool
    ) -> Tensor:
        b = self.interop
        # The order of the values does not matter if they share one scale and are not rounded at random.
        x, is_nchw = b.as_stored(x) if draw is None and scale.ndim == zero_point.ndim == 0 else (x, False)
        values = b.view(x)
        round_pass = _passes().pass_for_scale(b, values.shape, b.view(scale), b.view(zero_point), draw, qmin, qmax)
        y = b.round(round_pass, values, x, scale if learn else None)
        return b.channels_last(y) if is_nchw else y

    def fused_float_quant(
        self, element: Element, x: Tensor, scale: Tensor, inverse: Tensor, draw: Tensor, clips: bool
    ) -> Tensor | None:
        b = self.interop
        x, is_nchw = b.as_stored(x) if draw is None and scale.ndim == 0 else (x, False)
        values, passes = b.view(x), _passes("float_passes")
        float_pass = passes.pass_for_element(b, element, values.shape, b.view(scale), b.view(inverse), draw, clips)
        y = b.round(float_pass, values, x, None) if clips else b.replace(float_pass.forward(values)[0], x)
        return b.channels_last(y) if is_nchw else y

    def fused_mx_quant(self, element: Element, blocks: Tensor, draw: Tensor) -> Tensor | None:
        b = self.interop
        return b.replace(_passes("float_passes").round_mx_blocks(b, element, b.view(blocks), draw), blocks)

    def dropout_mask(self, like: Tensor, draw: Tensor, p: float) -> Tensor | None:
        b = self.interop
        if not self.fuses(like) or backend_of(like).dtype(like) != "float32" or not like.ndim:
            return None
        return b.tensor(_passes().dropout_mask(b, tuple(like.shape), int(b.view(draw)), p))

    def fused_finite_range(self, blocks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        b = self.interop
        low, high, found = _passes().finite_range(b, b.view(blocks))
        return b.tensor(low), b.tensor(high), b.tensor(found)

    def _state(self, kept: Sequence[Variable], norm: Norm | None, channels: tuple[int, ...]) -> Any:
        """Writable views of the range's and the BatchNorm's variables, or None if the kernels cannot use them.

        The kernels check no bounds, so the shapes are checked here.
        """
        arrays = self.interop.memory(kept if norm is None else (*kept, *norm.state))
        if arrays is None:
            return None
        own, statistics = arrays[: len(kept)], arrays[len(kept) :]
        fits = own[0].shape in ((), channels) and own[1].shape == own[0].shape and own[-1].size > 0
        return (own, statistics) if fits and all([array.shape == channels for array in statistics]) else None

    def _start(self, scheme: Scheme, own: Sequence[Array], values: Callable[[], Array]) -> None:
        """Initialise a learned step from `values()`, unless that has been done."""
        if scheme.range_update == "learned" and own[2] < SETTLED:
            # The search runs in NumPy, since a framework's memory pool would never release its temporaries.
            with np.errstate(all="ignore"):
                found = measured(scheme, values(), (own[0], own[1], own[2]))
            for array, value in zip(own, found, strict=True):
                array[...] = value

    def fused_activations(
        self, scheme: Scheme, kept: Sequence[Variable], x: Tensor, norm: Norm | None, activation: str
    ) -> tuple[Tensor, Tensor, Tensor] | None:
        b, passes, step = self.interop, _passes(), kept[0] if scheme.range_update == "learned" else None
        if (arrays := self._state(kept, norm, tuple(x.shape[-1:]))) is None or kept[0].ndim > 0:
            return None
        (own, statistics), (x, is_nchw) = arrays, b.as_stored(x)
        values = b.view(x)
        if norm is None:
            self._start(scheme, own, lambda: passes.activated(values, activation))
            fused_pass = passes.pass_for_quantizer(b, scheme, values, own, activation)
            y = b.round(fused_pass, values, x, step)
        else:
            fused_pass = passes.NormPass(
                b, values, is_nchw, activation, Norm(tuple(statistics), norm.eps, norm.momentum)
            )
            self._start(scheme, own, lambda: fused_pass.forward(values))
            fused_pass.round_by(scheme, values.shape, own)
            y = b.normalize(fused_pass, values, x, norm.state[0], norm.state[1], step)
        scale, zero_point = b.tensor(fused_pass.grid[0, 0, 0, ...]), b.tensor(fused_pass.grid[1, 0, 0, ...])
        return b.channels_last(y) if is_nchw else y, scale, zero_point

    def fused_tracking(self, scheme: Scheme, kept: Sequence[Variable], x: Tensor) -> bool:
        if (arrays := self._state(kept, None, tuple(x.shape[-1:]))) is None or kept[0].ndim > 0:
            return False
        b = self.interop
        _passes().pass_for_quantizer(b, scheme, b.view(b.as_stored(x)[0]), arrays[0], "")  # which measures
        return True

    def fused_weights(
        self, scheme: Scheme, kept: Sequence[Variable], weight: Tensor, bias: Tensor, norm: Norm | None,
        input_scale: Tensor, limit: float,
    ) -> tuple[Tensor, Tensor] | None:  # fmt: skip
        b, passes, step = self.interop, _passes(), kept[0] if scheme.range_update == "learned" else None
        if (arrays := self._state(kept, norm, tuple(weight.shape[-1:]))) is None:
            return None
        (own, statistics), values = arrays, b.view(weight)
        whole = np.zeros(values.shape[-1:], np.float32) if bias is None else b.view(bias).copy()
        outer = np.empty_like(whole)
        if norm is None:
            outer.fill(1)
        elif passes.fold(statistics, norm.eps, whole, outer):
            return None
        self._start(scheme, own, lambda: values)
        round_pass = passes.pass_for_quantizer(b, scheme, values, own)
        if input_scale is not None and (bias is not None or norm is not None):
            passes.round_bias(scheme, round_pass.grid, b.view(input_scale), limit, outer, whole)
            bias = b.replace(whole, bias) if norm is None else bias
        return b.round(round_pass, values, weight, step), bias

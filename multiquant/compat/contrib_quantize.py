"""tf.contrib.quantize's three quantizers, with TensorFlow's arithmetic, and the graph rewriter's `build`."""

import math
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from .._base import InvalidType, InvalidValue, as_path, checks
from ..backend_api import Flag, Shape, Tensor, backend_of, both, may_be_true, select, static, to_numpy
from ..config.config import Config
from ..config.files import graph_rewriter
from ..config.files.source import Source
from ..nn import range_sync
from ..nn.lazy import LazyModule
from ..nn.module import RUNTIME, Buffer, Module
from ..ops.arguments import as_float, differ, show
from ..quant import ranges
from ..quant.grids import larger
from ..quant.min_max import round_to_range
from ..quant.spec import Spec, scheme_of
from ..workflow.quantize import quantize

__all__ = ["FixedQuantize", "LastValueQuantize", "MovingAvgQuantize", "build"]


def _refuse_inputs(first_argument: Any) -> None:
    if getattr(first_argument, "ndim", 0):
        raise InvalidType("This quantizer is a module, and got a tensor. Make it once, without inputs, and call that.")


def _initial_range(init_min: float, init_max: float, may_be_zero: bool) -> tuple[float, float]:
    low, high = checks.real(init_min, "init_min", -math.inf), checks.real(init_max, "init_max", -math.inf)
    if low >= high and not (may_be_zero and low == high == 0):
        raise InvalidValue(f"init_min={init_min} must be below init_max={init_max}.")
    return low, high


class FixedQuantize(Module):
    """Fake-quantizes to 8 bits over a fixed range, which the attributes `min` and `max` hold."""

    _is_quantizer = True

    def __init__(self, init_min: float = -6.0, init_max: float = 6.0) -> None:
        super().__init__()
        _refuse_inputs(init_min)
        self.min, self.max = _initial_range(init_min, init_max, may_be_zero=False)

    def forward(self, x: Tensor) -> Tensor:
        return round_to_range(x, self.min, self.max, 8, False, False, True)


class _Tracking(LazyModule):
    _is_quantizer = True
    _sized_by = ("min", -1)
    _observer: Any = None  # as in nn.Quantizer

    def __init__(
        self,
        rule: Spec,
        init: tuple[float, float],
        is_training: bool,
        narrow_range: bool,
        symmetric: bool,
        channels: int | None,
    ) -> None:
        super().__init__()
        self._scheme, self._init = scheme_of(rule, "activations"), _initial_range(*init, may_be_zero=True)
        self.per_channel, self.num_bits = rule.granularity == "channel", rule.bits
        self.is_training, self.narrow_range, self.symmetric = bool(is_training), bool(narrow_range), bool(symmetric)
        self._start(1 if not self.per_channel else None if channels is None else checks.whole(channels, "channels"))

    def _build(self, size: int) -> None:
        shape = self._scale_shape = (size,) if self.per_channel else ()
        self.min, self.max = (Buffer(np.full(shape, end, np.float32)) for end in self._init)
        self.seen = Buffer(np.zeros(shape))

    def _size_of(self, x: Any) -> int:
        _check_channels(tuple(x.shape), None)
        return x.shape[-1]

    def forward(self, x: Tensor) -> Tensor:
        x = as_float(x)
        b = backend_of(x)
        if self.per_channel:
            _check_channels(b.shape(x), self.min.shape[0])
        if self._observer is not None:
            return self._observe(x)
        low, high, seen = RUNTIME.read(self.min), RUNTIME.read(self.max), RUNTIME.read(self.seen)
        live = both(self.is_training, self._live())
        if may_be_true(live):
            moved = ranges.advance(self._scheme, (low, high, seen), self._batch_range(b.cast(x, "float32"), live))
            low, high = select(live, moved[0], low), select(live, moved[1], high)
            self._store("min", low)
            self._store("max", high)
            self._store("seen", select(live, moved[2], seen))
        return round_to_range(x, low, high, self.num_bits, self.narrow_range, self.per_channel, self.per_channel)

    def _observe(self, x: Tensor) -> Tensor:
        low, high, found = map(to_numpy, self._batch_range(backend_of(x).cast(x, "float32"), False))
        self._observer.add(np.where(found, [low, high], np.float32(np.nan)))
        return x

    def _batch_range(self, x: Tensor, live: Flag) -> tuple[Tensor, Tensor, Tensor]:
        low, high, found = range_sync.batch_range(self._scheme, x, live)
        if not self.symmetric:
            return low, high, found
        b = backend_of(x)
        ratio = b.asarray(-1.0 if self.narrow_range else -(1.0 - 2.0 / 2**self.num_bits), x)
        return -larger(-low, -b.divide(high, ratio)), larger(high, b.optimization_barrier(ratio * low)), found


def _rule(per_channel: bool, num_bits: int, name: str, *args: float) -> Spec:
    _refuse_inputs(per_channel)
    bits = checks.whole(num_bits, "num_bits", 2, 16)
    return Spec("uint", bits, "channel" if per_channel else "tensor", range=name, range_args=args)


class LastValueQuantize(_Tracking):
    """Quantizes over the range of the last training batch, kept in the buffers `min` and `max`.

    With `is_training=False`, or in eval mode, the stored range does not change. Without `channels`, a
    `per_channel` quantizer takes the number of channels from its first input.
    """

    def __init__(
        self,
        per_channel: bool = False,
        init_min: float = -6.0,
        init_max: float = 6.0,
        is_training: bool = True,
        num_bits: int = 8,
        narrow_range: bool = False,
        symmetric: bool = False,
        *,
        channels: int | None = None,
    ) -> None:
        rule = _rule(per_channel, num_bits, "last")
        super().__init__(rule, (init_min, init_max), is_training, narrow_range, symmetric, channels)


class MovingAvgQuantize(_Tracking):
    """Like `LastValueQuantize`, but the range is a debiased exponential moving average of the batches' ranges."""

    def __init__(
        self,
        per_channel: bool = False,
        init_min: float = -6.0,
        init_max: float = 6.0,
        ema_decay: float = 0.999,
        is_training: bool = True,
        num_bits: int = 8,
        narrow_range: bool = False,
        symmetric: bool = False,
        *,
        channels: int | None = None,
    ) -> None:
        rule = _rule(per_channel, num_bits, "ema", checks.real(ema_decay, "ema_decay", 0, 1))
        super().__init__(rule, (init_min, init_max), is_training, narrow_range, symmetric, channels)


@static
def _check_channels(shape: Shape, channels: int | None) -> None:
    if len(shape) not in (1, 2, 4):
        raise InvalidValue(f"per_channel takes a tensor of 1, 2 or 4 axes, but got shape {show(shape)}. Reshape it.")
    if differ(shape[-1], channels):
        raise InvalidValue(f"This quantizer has ranges for {channels} channels, but got shape {show(shape)}.")


def build(
    graph_rewriter_config: Any, quant_overrides_config: Any = None, is_training: bool = True, is_export: bool = False
) -> Callable[[Any, Any], Any]:
    """Return a function `rewrite(model, example)` that applies an object-detection config with `mq.quantize`.

    Each config is protobuf text, a path or a message. The rewritten model is in training mode if `is_training`, and
    otherwise in eval mode. `is_export` has no effect: eval mode ignores delays, so the eval and export models are the
    same. Training, eval and export models load each other's checkpoints.
    """
    given = {"graph_rewriter_config": graph_rewriter_config, "quant_overrides_config": quant_overrides_config}
    sources = [_source(value, name) for name, value in given.items() if value is not None or "rewriter" in name]
    # A QuantOverrides message without entries is empty text.
    config = Config(**graph_rewriter.settings(sources[0], *(item for item in sources[1:] if item.text.strip())))

    def rewrite(model: Any, example: Any) -> Any:
        return quantize(model, config, example=example).train(bool(is_training))

    return rewrite


def _source(config: Any, name: str) -> Source:
    if hasattr(config, "ListFields") or (isinstance(config, str) and (not config or set(config) & set("{<\n"))):
        return Source.of_text(str(config), name)
    if not isinstance(config, (str, os.PathLike)):
        raise InvalidType(f"{name} must be protobuf text, a path or a message, but got {config!r:.80}.")
    return Source.read(as_path(config))

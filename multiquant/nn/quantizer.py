"""The quantizer module, which stores a range. The arithmetic is in `multiquant.quant`."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np

from .._base import InvalidAttribute, InvalidValue, checks, rng
from ..backend_api import (
    Array,
    Exact,
    Flag,
    Shape,
    Tensor,
    backend_of,
    both,
    may_be_true,
    negate,
    select,
    selection,
    settled,
    static,
    to_numpy,
)
from ..ops.arguments import as_float, differ, show
from ..quant import grids, ranges, refinement, state, weight_ranges
from ..quant.formats import round_values
from ..quant.scheme import scale_shape
from ..quant.spec import Spec, scheme_of
from . import placeholders, range_sync, range_watch, rounded_weights
from .layers import next_count
from .module import RUNTIME, Buffer, Module, Parameter

# Compilers never call these, but must not parse them either.
_remembered_range, _remembered_step = static(weight_ranges.measure), static(weight_ranges.settled)
_report_values = static(range_watch.see_quantizer)
_EXACT: Exact = selection.part("exact")


class Quantizer(Module):
    """Fake-quantizes a tensor as `spec` describes. In training mode, each call first updates the range.

    Args:
        spec: Such as "uint8" or "int4/channel".
        role: "activations" or "weights". It decides the spec's defaults.
        channels: The size of the last axis, for a spec with a scale for each channel. For groups,
            the weight's whole shape.
        delay: The number of the first training call that is quantized. Eval mode always quantizes.
    """

    _is_quantizer = True
    # Set while `calibrate` runs: the observer that receives each input tensor.
    _observer: Any = None
    # The names of the variables that `refine` has added, and for compilers, what follows from them.
    _refinement: tuple[str, ...] = ()
    _is_refined = _corrects_bias = False
    min: Any
    max: Any
    seen: Any

    def __init__(
        self,
        spec: str | Spec,
        *,
        role: str = "activations",
        channels: int | tuple[int, ...] | None = None,
        delay: int = 0,
    ) -> None:
        super().__init__()
        self.spec, self.role, self.delay = Spec.parse(spec), role, checks.whole(delay, "delay", minimum=0)
        self._scheme = scheme_of(self.spec, role)
        sizes = channels if isinstance(channels, (tuple, list)) else (channels,)
        self._sizes = None if channels is None else tuple(checks.whole(size, "channels") for size in sizes)
        self._scale_shape = scale_shape(self._scheme, self._sizes)
        if self._scale_shape is None and self._scheme.range_update not in ("fixed", "per_call"):
            need = "the weight's shape" if self.spec.granularity == "group" else "the size of the last axis"
            raise InvalidValue(
                f"Quantizer('{self.spec}') keeps a scale for each {self.spec.granularity}. Pass {need} as channels=."
            )
        if role == "weights" or self._scheme.range_update == "learned":  # for refined codes and step sizes
            selection.part("state_guard").install()
        initial = self._fresh_state()
        self._stored = tuple(initial)
        for name, value in initial.items():
            setattr(self, name, Parameter(value) if name == "step" else Buffer(value))

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_settled(name) and value != getattr(self, name):
            raise InvalidAttribute(
                f"Cannot set the {name} of Quantizer('{self.spec}') to {value!r:.80}, because its state was made "
                "for the first one. Quantize the model again with another Config, or make a new nn.Quantizer."
            )
        if name == "training" and value:
            rounded_weights.forget(self)
        super().__setattr__(name, value)

    def _is_settled(self, name: str) -> bool:
        if name not in ("spec", "role", "delay") or "_stored" not in vars(self):
            return False
        # Another delay needs only the counter that the first one brought, unless a graph has recorded it.
        return name != "delay" or "calls" not in self._stored or self._link is not None

    def _fresh_state(self) -> dict[str, Array]:
        stream = rng.new_stream() if self.spec.stochastic else 0
        return state.initial_state(self._scheme, self._scale_shape, self.delay, stream)

    def _settings(self) -> dict[str, Any] | None:
        settings: dict[str, Any] = {
            "spec": str(self.spec),
            "role": self.role,
            "channels": self._sizes,
            "delay": self.delay,
        }
        if self._is_refined:
            settings["refinement"] = {name: list(getattr(self, name).shape) for name in self._refinement}
        return settings if type(self) is Quantizer else None

    @classmethod
    def _from_settings(cls, settings: dict[str, Any]) -> Self:
        made = cls(**{key: value for key, value in settings.items() if key != "refinement"})
        made._set_refinement({name: np.zeros(shape) for name, shape in settings.get("refinement", {}).items()})
        return made

    def _set_refinement(self, arrays: Mapping[str, Array], like: Any = None) -> None:
        """Replace the variables of `quant.refinement`, on the device of `like`. Call `announce` afterwards."""
        for name in self._refinement:
            delattr(self, name)
        self._refinement = tuple(name for name in refinement.NAMES if name in arrays)
        for name in self._refinement:
            setattr(self, name, Buffer(np.asarray(arrays[name], np.float32)))
        self._is_refined, self._corrects_bias = bool(self._refinement), refinement.BIAS_OFFSET in arrays
        if like is not None:
            RUNTIME.move(self, like)

    @property
    def _keeps_grid(self) -> bool:
        """Whether a scale can be stored, or none is needed. It cannot if the number of channels was not given."""
        return self._scale_shape is not None or self._scheme.range_update == "fixed"

    def _repeats_itself(self) -> bool:
        """Whether a call now depends only on its input and the state, and changes nothing."""
        return type(self) is Quantizer and not self.training and self._observer is None and self._tracer is None

    def _corrected(self, bias: Tensor, clock: tuple[Tensor, int] | None = None) -> Tensor:
        """A layer's bias, or None, plus the offset that `refine` chose for it. `clock` is as for `_quantize`."""
        if not self._corrects_bias or self._observer is not None or self._tracer is not None:
            return bias
        offset = self._read(("bias_offset",))[0]
        b = backend_of(offset)
        if self.delay > 0:
            clock = (self._read(("calls",))[0], self.delay)
        offset = select(has_started(clock, self._mode()), offset, b.zeros_like(offset))
        if bias is None:
            return offset
        bias = b.asarray(bias)
        return b.optimization_barrier(bias + b.cast(b.reshape(offset, b.shape(bias)), b.dtype(bias)))

    def __repr__(self) -> str:
        return f"Quantizer('{self.spec}', role={self.role!r})"

    @property
    def range(self) -> tuple[Array, Array]:
        """The range as (min, max). For weights and dynamic ranges, this is from the last call in training mode."""
        low, high = state.stored_range(self._scheme, self._snapshot())
        return self._per_scale(low), self._per_scale(high)

    @property
    def scale(self) -> Array:
        """The step size: the distance between two neighbouring quantized values."""
        return self._per_scale(state.stored_grid(self._scheme, self._snapshot())[0])

    @property
    def zero_point(self) -> Array:
        """The integer code that represents the real value 0."""
        return self._per_scale(state.stored_grid(self._scheme, self._snapshot())[1]).astype(np.int32)

    def _snapshot(self) -> dict[str, Array]:
        if self.spec.format == "float" or (self._scale_shape is None and self._scheme.range_update != "fixed"):
            raise InvalidAttribute(f"Quantizer('{self.spec}') keeps no range between calls.")
        return {name: to_numpy(getattr(self, name)) for name in self._stored}

    def _per_scale(self, values: Array) -> Array:
        return np.array(np.broadcast_to(values, self._scale_shape or ()))

    def forward(self, x: Tensor) -> Tensor:
        b = backend_of(x)
        x = b.asarray(x)
        fused = self._forward_fused(x) if b.fuses(x) else None
        return self._quantize(x, None, None)[0] if fused is None else fused[0]

    def _forward_fused(self, x: Tensor) -> Any:
        b, kept = backend_of(x), self._fused_state(x, None)
        if kept is None:
            return None
        if self._scheme.for_weights:
            return b.fused_weights(self._scheme, kept, x, None, None, None, 0.0)
        return b.fused_activations(self._scheme, kept, x, None, "")

    def _fused_state(self, x: Tensor, clock: tuple[Tensor, int] | None) -> Any:
        """The range's variables, if this is a plain training call that a fused kernel can run; otherwise None."""
        scheme, b = self._scheme, backend_of(x)
        is_watched = self._observer is not None or self._tracer is not None
        if not scheme.is_fusable or is_watched or self._held or self.delay > 0 or self._mode() is not True:
            return None
        if self._scale_shape is None or self._is_refined:
            return None
        if clock is not None and settled(clock[0] > clock[1]) is not True:
            return None
        shape = b.shape(x)
        if b.dtype(x) != "float32" or any([size == 0 for size in shape if isinstance(size, int)]):
            return None
        _check_shape(shape, scheme.granularity, self._sizes)
        return None if range_sync.is_synced(scheme, True) else [getattr(self, name) for name in self._stored]

    def _quantize(
        self, x: Tensor, clock: tuple[Tensor, int] | None, least_scale: Tensor, observe: bool = True
    ) -> tuple[Tensor, Tensor, Tensor, Flag]:
        """Returns (fake-quantized `x`, scale, zero point, whether the delay has passed).

        Args:
            clock: (the model's count of training calls, the delay in calls), or None.
            least_scale: A lower bound for the scale, or None.
            observe: If False, round to nearest with the stored range, and change no state.
        """
        scheme = self._scheme
        if scheme.format == "float":
            return x, None, None, True
        x = as_float(x)
        b = backend_of(x)
        _check_shape(b.shape(x), scheme.granularity, self._sizes)
        values = b.cast(x, "float32")
        if self._observer is not None:
            if observe:
                self._observer.add(b.to_numpy(values))
            return x, None, None, True
        if self._is_refined:
            offset = self._read(("weight_offset",))[0]
            _check_offset(b.shape(values), b.shape(offset))
            values = b.optimization_barrier(values) + b.cast(offset, "float32")
        training = self._mode()
        if self.delay > 0:
            clock = (next_count(self, "calls", both(training, observe)), self.delay)
        moving = both(training, observe and not self._held)
        if clock is not None and clock[1] > 1 and scheme.range_update in ("once", "learned") and may_be_true(moving):
            # Measure again when the delay ends, because the range from the first call is stale by then.
            seen = self._read(("seen",))[0]
            self._store("seen", select(both(moving, clock[0] == clock[1]), seen * state.ONLY_ZEROS, seen))
        if scheme.block_scale != "" and not self._is_refined:
            return self._in_blocks(x, values, clock, observe)
        scale, zero_point = self._grid(values, moving)
        # Under a tracer, the call is only being timed or searched for a fault.
        if scheme.needs_data and may_be_true(negate(training)) and self._tracer is None:
            scale = placeholders.checked(self, scale, negate(training))
        if observe and not scheme.for_weights and not may_be_true(training) and _EXACT.place(values) is not None:
            _report_values(self, values)
        if least_scale is not None:
            least_scale = grids.usable_scale(scheme, least_scale)
            scale = b.where(scale < least_scale, least_scale, scale)
        active = has_started(clock, training)
        y = b.cast(self._round(values, scale, zero_point, both(training, observe)), b.dtype(x))
        return select(active, y, x), scale, zero_point, active

    def _in_blocks(
        self, x: Tensor, values: Tensor, clock: tuple[Tensor, int] | None, observe: bool
    ) -> tuple[Tensor, Tensor, Tensor, Flag]:
        """The end of `_quantize` for a block format, which measures as it rounds."""
        b, training = backend_of(x), self._mode()
        moving, active = both(training, observe and not self._held), has_started(clock, training)
        if self._scale_shape is not None and may_be_true(moving):
            self._grid(values, moving)  # for `range` and `scale` to report
        y = b.cast(self._round(values, None, None, both(training, observe)), b.dtype(x))
        return select(active, y, x), None, None, active

    def _only_tracks(self, x: Tensor) -> bool:
        """Update a running range as a call would, without rounding. Returns False if a call would do more than that."""
        if self._scheme.range_update != "running" or self._observer is not None or self._mode() is not True:
            return False
        if not self._held:
            b, names = backend_of(x), ("min", "max", "seen")
            measured = range_sync.batch_range(self._scheme, b.cast(x, "float32"), True)
            self._update(names, ranges.advance(self._scheme, self._read(names), measured), True)
        return True

    def _round(self, x: Tensor, scale: Tensor, zero_point: Tensor, training: Flag) -> Tensor:
        if not (self._scheme.stochastic and may_be_true(training)):
            return round_values(self._scheme, x, scale, zero_point, None)
        y = round_values(self._scheme, x, scale, zero_point, next_count(self, "draws", training))
        return y if isinstance(training, bool) else select(training, y, self._round(x, scale, zero_point, False))

    def _grid(self, x: Tensor, training: Flag) -> tuple[Tensor, Tensor]:
        scheme = self._scheme
        if scheme.range_update == "learned":
            return self._learned_grid(x, training)
        if scheme.range_update == "fixed":
            low, high = state.fixed_range(scheme, x)
        elif self._is_refined:
            low, high = self._read(("min", "max"))
        elif scheme.range_update == "per_call" and self._can_remember(x):
            low, high = _remembered_range(scheme, x)[:2]
        elif scheme.range_update == "per_call":
            # The range is stored only so that the `range` property can report it.
            stores = False if self._scale_shape is None else training
            low, high, found = range_sync.batch_range(scheme, x, stores)
            if may_be_true(stores):
                self._update(("min", "max"), (low, high), both(stores, found))
        elif not may_be_true(training) or self._is_up_to_date(x, training):
            low, high = self._read(("min", "max"))
        else:
            names = ("min", "max", "seen")
            if scheme.range_update == "running":
                moved = ranges.advance(scheme, self._read(names), range_sync.batch_range(scheme, x, training))
            else:
                moved = range_sync.settled_range(scheme, x, self._read(names), training)
            low, high = self._update(names, moved, training)[:2]
        return grids.grid_of(scheme, low, high)

    def _is_up_to_date(self, x: Tensor, training: Flag) -> bool:
        """Whether the stored range serves this training call. A float format's is updated here, if a kernel can."""
        scheme, b = self._scheme, backend_of(x)
        if scheme.range_update == "once":
            return self._has_settled()
        if scheme.element is None or training is not True or scheme.granularity != "tensor":
            return False
        if range_sync.is_synced(scheme, True):
            return False
        return b.fuses(x) and b.fused_tracking(scheme, [self.min, self.max, self.seen], b.stop_gradient(x))

    def _learned_grid(self, x: Tensor, training: Flag) -> tuple[Tensor, Tensor]:
        scheme, b, names = self._scheme, backend_of(x), ("step", "zero", "seen")
        step, zero_point, seen = self._read(names)
        value = b.stop_gradient(step)
        # Weights need no data, so their step size can be initialized in eval mode too.
        may_start = True if scheme.for_weights else training
        if may_be_true(may_start) and not self._has_settled():
            if self._can_remember(x):
                started = _remembered_step(scheme, x, (value, zero_point, seen))
            else:
                started = range_sync.settled_range(scheme, x, (value, zero_point, seen), may_start)
            if may_be_true(training):
                self._update(names, started, training)
            value, zero_point = started[:2]
        return b.straight_through(
            state.learned_scale(scheme, value), step * state.step_factor(scheme, x, value)
        ), zero_point

    def _can_remember(self, x: Tensor) -> bool:
        """Whether these are weights in eval mode, which are likely to come again, and can be read now."""
        return self._scheme.for_weights and backend_of(x).is_concrete(x) and not may_be_true(self._mode())

    def _has_settled(self) -> bool:
        return RUNTIME.has_reached(self.seen, state.SETTLED)

    def _read(self, names: tuple[str, ...]) -> Any:
        return tuple([RUNTIME.read(getattr(self, name)) for name in names])

    def _update(self, names: tuple[str, ...], values: tuple[Tensor, ...], live: Flag) -> Any:
        """Store the values if `live` is true, and return the variables' resulting values."""
        if not isinstance(live, bool):
            earlier = self._read(names)
            values = tuple([select(live, values[i], earlier[i]) for i in range(len(names))])
        for i in range(len(names)):
            self._store(names[i], values[i])
        return values


def has_started(clock: tuple[Tensor, int] | None, training: Flag) -> Flag:
    """Whether the delay has passed, for `clock` = (training calls, delay). Always true in eval mode."""
    if clock is None or not may_be_true(training):
        return True
    return negate(both(training, settled(clock[0] < clock[1])))


@static
def _check_offset(shape: Shape, refined: Shape) -> None:
    if tuple(shape) != tuple(refined):
        raise InvalidValue(
            f"This quantizer was refined for weights of shape {show(refined)}, but got shape {show(shape)}. "
            "Quantize and refine the model again."
        )


@static
def _check_shape(shape: Shape, granularity: str, sizes: tuple[int, ...] | None) -> None:
    if granularity == "tensor":
        return
    if len(shape) < (2 if granularity == "group" else 1):
        raise InvalidValue(f"A tensor of shape {show(shape)} has too few axes for a scale for each {granularity}.")
    expected = sizes if granularity == "group" and sizes is not None and len(sizes) > 1 else (sizes or ())[-1:]
    pairs = zip(shape[::-1], expected[::-1], strict=False)
    if granularity not in ("token", "block") and (len(shape) < len(expected) or any([differ(a, b) for a, b in pairs])):
        raise InvalidValue(
            f"This quantizer was made for {expected[-1]} channels on the last axis (shape {show(expected)}), "
            f"but got shape {show(shape)}. If you resized a layer, quantize the model again. Otherwise change "
            "channels=, or the input."
        )

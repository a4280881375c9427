"""One pass through a plan.

Everything here is a tuple, and is replaced where it would be edited: `mindspore.jit` loses track
of tensors in lists and dicts that change.
"""

from collections.abc import Sequence
from typing import Any

from ..contract import Flag, Tensor
from ..dispatch import backend_of, both, may_hold, negate, select
from ..nn.layers import run_dropout
from ..nn.module import RUNTIME
from ..ops import layers
from ..ops.arguments import as_float
from ..quant import folding
from ..quant.grids import least_weight_scale
from ..quant.rounding import round_values
from .plan import Call, Plan, Site, Step

# (in training, the number of this training call or None). A plain tuple, which every compiler takes.
Clock = tuple[Flag, Tensor]
Operands = tuple[Any, ...]


def run(model: Any, plan: Plan, inputs: Sequence[Tensor], training: Flag, calls: Tensor) -> Operands:
    clock = (training, calls)
    norms_live = True if plan.freeze_bn_delay is None else _settled(calls < plan.freeze_bn_delay)
    values = tuple(inputs) + (None,) * (plan.slots - len(inputs))
    # For each value on a known grid: its scale, its zero point, and whether they apply yet.
    grids: tuple[Any, ...] = (None,) * plan.slots
    for step in plan.steps:
        if step.call.op == "input":
            y, grid = _input(values[step.slot], plan.input_dtypes[step.slot]), None
        else:
            grid = _source_grid(step.call.operands[0], grids)
            y = _run_step(model, step, _fetch(model, values, step.call.operands), grid, clock, norms_live)
        if step.output is not None:
            y, grid = _quantize_output(model, step, step.output, y, grid, clock)
        for slot in step.frees:
            values = _with(values, slot, None)
        values = _with(values, step.slot, y)
        grids = _with(grids, step.slot, grid if step.gives_grid else None)
    return _fetch(model, values, plan.outputs)


def _with(items: tuple[Any, ...], index: int, item: Any) -> tuple[Any, ...]:
    return items[:index] + (item,) + items[index + 1 :]


def _input(x: Tensor, dtype: str) -> Tensor:
    return as_float(x) if dtype == "float32" else backend_of(x).asarray(x)


def _source_grid(operand: tuple[str, Any], grids: tuple[Any, ...]) -> Any:
    return grids[operand[1]] if operand[0] == "value" else None


def _fetch(model: Any, values: Operands, operands: tuple[tuple[str, Any], ...]) -> Operands:
    found: Operands = ()
    for kind, key in operands:
        if kind == "state":
            found = found + (RUNTIME.read(model._member(key)),)
        else:
            found = found + (values[key] if kind == "value" else key,)
    return found


def _run_step(model: Any, step: Step, operands: Operands, grid: Any, clock: Clock, norms_live: Flag) -> Tensor:
    if step.weights is None:
        y = _apply(model, step.call, operands, norms_live)
    elif step.norm is None:
        y = _quantized_layer(model, step, step.weights, operands, grid, clock)
    else:
        live = _norm_is_live(model, step.norm, norms_live)
        y = _folded_layer(model, step, step.weights, step.norm, operands, grid, clock, live)
    for call in step.rest:
        y = _apply(model, call, (y,) + _fetch(model, (), call.operands[1:]), norms_live)
    return y


def _settled(flag: Tensor) -> Flag:
    """A Python bool where that is free, so that the side not taken is not computed."""
    return bool(flag) if backend_of(flag).is_concrete(flag) else flag


def _is_active(site: Site, clock: Clock) -> Flag:
    training, calls = clock
    if site.delay == 0 or not may_hold(training):
        return True
    return negate(both(training, _settled(calls < site.delay)))


def _apply(model: Any, call: Call, operands: Operands, norms_live: Flag) -> Tensor:
    if call.op == "batch_norm":
        return _batch_norm(model, call, operands[0], operands[1:], _norm_is_live(model, call, norms_live))
    if call.op == "dropout":
        path = call.operands[1][1]
        return run_dropout(operands[0], model._member(path[:-1]), path[-1], call.attrs["p"])
    return _compute(call, operands)


def _compute(call: Call, operands: Operands) -> Tensor:
    return call.run(*operands, **call.attrs)


def _norm_is_live(model: Any, call: Call, norms_live: Flag) -> Flag:
    return both(model._member(call.operands[3][1][:-1])._mode(), norms_live)


def _batch_norm(model: Any, call: Call, x: Tensor, state: Any, live: Flag) -> Tensor:
    y, mean, variance = layers.batch_norm(x, state, live, call.attrs["eps"], call.attrs["momentum"], "BatchNorm")
    if may_hold(live):
        for path, value in ((call.operands[3][1], mean), (call.operands[4][1], variance)):
            model._member(path[:-1])._store(path[-1], value)
    return y


def _quantize_output(model: Any, step: Step, site: Site, y: Tensor, grid: Any, clock: Clock) -> tuple[Tensor, Any]:
    if step.rounding in ("kept", "deferred"):
        return y, grid
    quantizer = model._member(site.path)
    if step.rounding == "shared":
        if grid is not None:
            b = backend_of(y)
            rounded = round_values(quantizer._scheme, b.cast(y, "float32"), grid[0], grid[1], None)
            y = select(grid[2], b.cast(rounded, b.dtype(y)), y)
        return y, grid
    active = negate(clock[0]) if step.rounding == "eval" else _is_active(site, clock)
    if site.is_own:
        return select(active, quantizer(y), y), None
    y, scale, zero_point, active = quantizer._quantize(y, active, None)
    return y, None if scale is None else (scale, zero_point, active)


def _quantized_layer(model: Any, step: Step, site: Site, operands: Operands, grid: Any, clock: Clock) -> Tensor:
    quantizer, active = model._member(site.path), _is_active(site, clock)
    if site.is_own:
        quantized = (select(active, quantizer(operands[1]), operands[1]),) + operands[2:]
    elif len(operands) == 2:
        quantized = (quantizer._quantize(operands[1], active, None)[0],)
    else:
        quantized = _weights_and_bias(step, quantizer, operands[1], operands[2], None, grid, active)
    return _compute(step.call, operands[:1] + quantized)


def _folded_layer(
    model: Any, step: Step, site: Site, norm: Call, operands: Operands, grid: Any, clock: Clock, live: Flag
) -> Tensor:
    x, weight, bias = operands
    state = _fetch(model, (), norm.operands[1:])
    factor = layers.norm_factor(state[0], state[3], norm.attrs["eps"])
    folded = folding.folded_bias(bias, factor, state[1], state[2])
    quantizer, active = model._member(site.path), _is_active(site, clock)
    weight, rounded = _weights_and_bias(step, quantizer, weight, folded, factor, grid, active)
    if not may_hold(live):
        return _compute(step.call, (x, weight * factor, rounded))
    # While the batch's own statistics apply there is no fixed bias to round, and one convolution does.
    y = _batch_norm(model, norm, _compute(step.call, (x, weight, bias)), state, live)
    return y if isinstance(live, bool) else layers.add_bias(y, _rounding_error(live, rounded, folded))


def _rounding_error(live: Flag, rounded: Tensor, exact: Tensor) -> Tensor:
    b = backend_of(exact)
    return b.stop_gradient(select(live, b.zeros_like(exact), rounded - exact))


def _weights_and_bias(
    step: Step, quantizer: Any, weight: Tensor, bias: Tensor, factor: Tensor, input_grid: Any, active: Flag
) -> tuple[Tensor, Tensor]:
    """The quantized weight, with BatchNorm's `factor` divided out again, and the quantized bias."""
    b, scheme = backend_of(weight), quantizer._scheme
    inner, outer, dead = (
        (None, None, None) if factor is None else folding.split_factor(scheme, factor, step.plain_weights)
    )
    least = None
    if bias is not None and input_grid is not None and step.bias_limit > 0:
        least = least_weight_scale(bias, input_grid[0], step.bias_limit)
        if outer is not None:
            least = b.divide(least, outer)
        if scheme.granularity == "tensor" and (outer is None or outer.ndim == 0):
            least = b.reduce("max", least, (0,), False)
    quantized, scale, _, active = quantizer._quantize(weight if inner is None else weight * inner, active, least)
    if inner is not None:
        quantized = quantized / b.where(dead, b.asarray(1.0, inner), inner)
    if dead is not None:  # it adds nothing to the output, but gamma needs a gradient to come back to life
        quantized = b.where(dead, weight, quantized)
    if least is None or scale is None:
        return quantized, bias
    rounded = folding.quantize_bias(
        bias, input_grid[0], scale if outer is None else b.rounded(scale * outer), step.bias_limit
    )
    return quantized, select(both(active, input_grid[2]), rounded, bias)

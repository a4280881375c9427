"""One pass through a plan."""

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


def run(model: Any, plan: Plan, inputs: Sequence[Tensor], training: Flag, calls: Tensor) -> list[Tensor]:
    clock = (training, calls)
    values: dict[str, Tensor] = {}
    grids: dict[str, tuple[Tensor, Tensor, Flag]] = {}  # scale, zero point, and whether they apply yet
    for index in range(len(inputs)):
        b = backend_of(inputs[index])
        x = b.asarray(inputs[index])
        values[plan.input_names[index]] = as_float(x) if plan.input_dtypes[index] == "float32" else x
    norms_live = True if plan.freeze_bn_delay is None else _settled(calls < plan.freeze_bn_delay)

    for step in plan.steps:
        grid = grids[step.source] if step.source in grids else None  # noqa: SIM401 (for mindspore.jit)
        if step.call.op == "input":
            y = values[step.result]
        else:
            operands = [_fetch(model, values, operand) for operand in step.call.operands]
            if step.weights is None:
                y = _apply(model, step.call, operands, norms_live)
            else:
                y = _quantized_layer(model, step, step.weights, operands, grid, clock, norms_live)
        for call in step.rest:
            y = _apply(model, call, [y] + [_fetch(model, values, item) for item in call.operands[1:]], norms_live)
        if step.output is not None:
            y, grid = _quantize_output(model, step, step.output, y, grid, clock)
            if step.gives_grid and grid is not None:
                grids[step.result] = grid
        for name in step.frees:
            values[name] = None
        values[step.result] = y
    return [_fetch(model, values, output) for output in plan.outputs]


def _fetch(model: Any, values: dict[str, Tensor], operand: tuple[str, Any]) -> Any:
    kind, key = operand
    if kind == "state":
        return RUNTIME.read(model._member(key))
    return values[key] if kind == "value" else key


def _settled(flag: Tensor) -> Flag:
    """A Python bool where that is free, so that the side not taken is not computed."""
    return bool(flag) if backend_of(flag).is_concrete(flag) else flag


def _is_active(site: Site, clock: Clock) -> Flag:
    training, calls = clock
    if site.delay == 0 or not may_hold(training):
        return True
    return negate(both(training, _settled(calls < site.delay)))


def _apply(model: Any, call: Call, operands: list[Tensor], norms_live: Flag) -> Tensor:
    if call.op == "batch_norm":
        return _batch_norm(model, call, operands[0], tuple(operands[1:]), _norm_is_live(model, call, norms_live))
    if call.op == "dropout":
        path = call.operands[1][1]
        return run_dropout(operands[0], model._member(path[:-1]), path[-1], call.attrs["p"])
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


def _quantized_layer(
    model: Any, step: Step, site: Site, operands: list[Tensor], grid: Any, clock: Clock, norms_live: Flag
) -> Tensor:
    call, norm, quantizer = step.call, step.norm, model._member(site.path)
    x, weight, active = operands[0], operands[1], _is_active(site, clock)
    if site.is_own:
        return call.run(x, select(active, quantizer(weight), weight), *operands[2:], **call.attrs)
    if call.op == "embedding":
        return call.run(x, quantizer._quantize(weight, active, None)[0], **call.attrs)
    bias = operands[2]
    input_grid = grid if step.bias_limit > 0 else None
    if norm is None:
        weight, bias = _weights_and_bias(step, quantizer, weight, bias, None, input_grid, active)
        return call.run(x, weight, bias, **call.attrs)

    state = tuple([_fetch(model, {}, operand) for operand in norm.operands[1:]])
    factor = layers.norm_factor(state[0], state[3], norm.attrs["eps"])
    folded = folding.folded_bias(bias, factor, state[1], state[2])
    weight, rounded = _weights_and_bias(step, quantizer, weight, folded, factor, input_grid, active)
    live = _norm_is_live(model, norm, norms_live)
    if not may_hold(live):
        return call.run(x, weight * factor, rounded, **call.attrs)
    # While the batch's own statistics apply there is no fixed bias to round, and one convolution does.
    y = _batch_norm(model, norm, call.run(x, weight, bias, **call.attrs), state, live)
    if isinstance(live, bool):
        return y
    b = backend_of(y)
    return y + b.cast(b.stop_gradient(select(live, b.zeros_like(folded), rounded - folded)), b.dtype(y))


def _weights_and_bias(
    step: Step, quantizer: Any, weight: Tensor, bias: Tensor, factor: Tensor, input_grid: Any, active: Flag
) -> tuple[Tensor, Tensor]:
    """The quantized weight, with BatchNorm's `factor` divided out again, and the quantized bias."""
    b, scheme = backend_of(weight), quantizer._scheme
    inner, outer, dead = (None, None, None) if factor is None else folding.split_factor(scheme, factor, step.plain_weights)
    least = None
    if bias is not None and input_grid is not None:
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
    rounded = folding.quantize_bias(bias, input_grid[0], scale if outer is None else b.rounded(scale * outer), step.bias_limit)
    return quantized, select(both(active, input_grid[2]), rounded, bias)

"""The float simulation: one forward pass through a plan, with fake quantization.

Tensors are kept in tuples, which are rebuilt and never edited, because `mindspore.jit` loses track
of tensors in lists and dicts that change.
"""

from collections.abc import Sequence
from typing import Any

from ..backend_api import Flag, Function, Tensor, backend_of, both, may_be_true, select, settled
from ..nn.layers import run_dropout
from ..nn.module import RUNTIME
from ..nn.quantizer import has_started
from ..ops import layers
from ..ops.arguments import as_float
from ..ops.attending import DROPOUT
from ..quant import folding
from ..quant.formats import round_values
from .plan import Call, Plan, PlanStep, QuantizerUse

# (in training, the number of this training call or None). A plain tuple, which every compiler takes.
Clock = tuple[Flag, Tensor]
Operands = tuple[Any, ...]


def run(model: Any, plan: Plan, inputs: Sequence[Tensor], training: Flag, calls: Tensor, fused: Any) -> Operands:
    """Run every step, and return the graph's outputs. `fused` is None, or a function that replaces `run_step`."""
    clock = (training, calls)
    norms_update = norms_update_at(plan, calls)
    values = tuple(inputs) + (None,) * (plan.slots - len(inputs))
    # For each value with a known scale: (scale, zero point, whether the quantizer's delay has passed).
    grids: tuple[Any, ...] = (None,) * plan.slots
    for step in plan.steps:
        operands, grid = operands_of(model, plan, step, values, grids)
        y, grid = (run_step if fused is None else fused)(model, step, operands, grid, clock, norms_update)
        if step.squashing != "":
            y = backend_of(y).with_logits(y, operands[0], step.squashing, training)
        values, grids = with_result(step, values, grids, y, grid)
    return fetch(model, values, plan.outputs)


def norms_update_at(plan: Plan, calls: Tensor) -> Flag:
    return True if plan.freeze_bn_delay is None else settled(calls < plan.freeze_bn_delay)


def operands_of(model: Any, plan: Plan, step: PlanStep, values: Operands, grids: Operands) -> tuple[Operands, Any]:
    """What a step reads, and the grid of its first operand."""
    if len(step.call.operands) == 0:
        x = values[step.slot]
        return (as_float(x) if plan.input_dtypes[step.slot] == "float32" else backend_of(x).asarray(x),), None
    kind, key = step.call.operands[0]
    return fetch(model, values, step.call.operands), grids[key] if kind == "value" else None


def with_result(step: PlanStep, values: Operands, grids: Operands, y: Tensor, grid: Any) -> tuple[Operands, Operands]:
    for slot in step.frees:
        values = _with(values, slot, None)
    return _with(values, step.slot, y), _with(grids, step.slot, grid if step.gives_grid else None)


def run_step(model: Any, step: PlanStep, operands: Operands, grid: Any, clock: Clock, norms_update: Flag) -> Any:
    """Run one step. Returns the result and its grid: (scale, zero point, whether the delay has passed), or None."""
    return finish(model, step, start(model, step, operands, grid, clock, norms_update), grid, clock, norms_update)


def _with(items: tuple[Any, ...], index: int, item: Any) -> tuple[Any, ...]:
    return items[:index] + (item,) + items[index + 1 :]


def fetch(model: Any, values: Operands, operands: tuple[tuple[str, Any], ...]) -> Operands:
    found: Operands = ()
    for kind, key in operands:
        if kind == "state":
            found = found + (RUNTIME.read(model._member(key)),)
        else:
            found = found + (values[key] if kind == "value" else key,)
    return found


def start(model: Any, step: PlanStep, operands: Operands, grid: Any, clock: Clock, norms_update: Flag) -> Tensor:
    """Run the node itself, and a BatchNorm that is folded into it."""
    if len(step.call.operands) == 0:
        return operands[0]
    if step.call.run_rounded is not None:
        return _with_inner(model, step, step.call.run_rounded, operands, grid, clock)
    if step.weights is None:
        return _apply(model, step.call, operands, norms_update)
    if step.norm is None:
        return compute(
            step.call, operands[:1] + _quantized_weights(model, step, step.weights, operands[1:], grid, clock)
        )
    live = norm_updates(model, step.norm, norms_update)
    return _folded_layer(model, step, step.weights, step.norm, operands, grid, clock, live)


def finish(model: Any, step: PlanStep, y: Tensor, grid: Any, clock: Clock, norms_update: Flag) -> Any:
    """Run the nodes that are fused into the step, and its output quantizer."""
    y = run_rest(model, step, y, norms_update)
    if model._watcher is not None:
        model._watcher.computed(step.name, y)
    y, grid = quantize_output(model, step, y, grid, clock)
    if model._watcher is not None:
        model._watcher.finished(step.name, y)
    return y, grid


def run_rest(model: Any, step: PlanStep, y: Tensor, norms_update: Flag) -> Tensor:
    for call in step.rest:
        y = run_fused_node(model, call, y, norms_update)
    return y


def run_fused_node(model: Any, call: Call, x: Tensor, norms_update: Flag) -> Tensor:
    return _apply(model, call, (x,) + fetch(model, (), call.operands[1:]), norms_update)


def delay_at(use: QuantizerUse, clock: Clock) -> tuple[Tensor, int] | None:
    return None if use.delay == 0 else (clock[1], use.delay)


def _apply(model: Any, call: Call, operands: Operands, norms_update: Flag) -> Tensor:
    if call.state == "statistics":
        return run_norm(model, call, operands[0], operands[1:], norm_updates(model, call, norms_update))
    if call.state == "counter":
        path = call.operands[1][1]
        return run_dropout(operands[0], model._member(path[:-1]), path[-1], call.attrs["p"])
    return compute(call, operands)


def compute(call: Call, operands: Operands) -> Tensor:
    return call.run(*operands, **call.attrs)


def norm_updates(model: Any, call: Call, norms_update: Flag) -> Flag:
    return both(norm_owner(model, call)._live(), norms_update)


def norm_owner(model: Any, call: Call) -> Any:
    return model._member(call.operands[3][1][:-1])


def run_norm(model: Any, call: Call, x: Tensor, state: Any, live: Flag) -> Tensor:
    momentum = norm_owner(model, call)._next_momentum(live) if call.asks_momentum else call.attrs["momentum"]
    y, mean, variance = layers.batch_norm(x, state, live, call.attrs["eps"], momentum, "BatchNorm")
    if may_be_true(live):
        for path, value in ((call.operands[3][1], mean), (call.operands[4][1], variance)):
            model._member(path[:-1])._store(path[-1], value)
    return y


def quantize_output(model: Any, step: PlanStep, y: Tensor, grid: Any, clock: Clock) -> tuple[Tensor, Any]:
    use = step.output
    if use is None or step.rounding in ("kept", "deferred"):
        return y, grid
    quantizer = model._member(use.path)
    if step.rounding == "inner":  # the quantizer already ran inside the op
        return y, _stored_grid(quantizer, y, has_started(delay_at(use, clock), clock[0])) if step.gives_grid else None
    if step.rounding == "shared":
        if grid is not None:
            b, (scale, zero_point, active) = backend_of(y), grid
            mean = _ties_to_even(b.cast(y, "float32"), scale)
            rounded = round_values(quantizer._scheme, mean, scale, zero_point, None)
            y = select(active, b.cast(rounded, b.dtype(y)), y)
        return y, grid
    if step.rounding == "eval" and clock[0] is True and not use.is_custom and quantizer._only_tracks(y):
        return y, None
    if use.is_custom:
        rounded, grid = _round_at(model, use, y, clock), None
    else:
        given = backend_of(y).stop_gradient(y) if step.is_unmasked else y
        rounded, scale, zero_point, active = quantizer._quantize(
            given, delay_at(use, clock), None, step.rounding != "stored"
        )
        if step.is_unmasked:  # `rounded` still has the gradient of a learned step
            rounded = backend_of(y).straight_through(rounded, rounded + y)
        grid = None if scale is None else (scale, zero_point, active)
    return select(clock[0], y, rounded) if step.rounding == "eval" else rounded, grid


def _ties_to_even(mean: Tensor, scale: Tensor) -> Tensor:
    """Round a mean of codes with ties to even. Such means often are ties, which float error must not decide."""
    b = backend_of(mean)
    step = b.stop_gradient(scale)
    steps = b.unary("round", b.stop_gradient(mean) / step * 1024.0) * (1 / 1024)
    return b.straight_through(b.unary("round", steps) * step, mean)


def _stored_grid(quantizer: Any, y: Tensor, active: Flag) -> Any:
    if quantizer._observer is not None:
        return None
    return quantizer._grid(backend_of(y).cast(y, "float32"), False) + (active,)


def _with_inner(model: Any, step: PlanStep, run_rounded: Function, operands: Operands, grid: Any, clock: Clock) -> Any:
    context, places = (model, step, clock), step.call.weight_places
    if step.weights is not None:
        at = len(places) + 1
        weight, bias = _quantized_weights(model, step, step.weights, (operands[1], operands[at]), grid, clock)
        operands = _with(_with(operands, 1, weight), at, bias)
    for index in range(1, len(places)):
        operands = _with(operands, index + 1, _round_inner(context, places[index], operands[index + 1]))
    return run_rounded(operands, step.call.attrs, _round_inner, context)


def _round_inner(context: tuple[Any, PlanStep, Clock], place: Any, x: Tensor) -> Tensor:
    model, step, clock = context
    if place == DROPOUT:
        path = step.call.operands[-1][1]
        return run_dropout(x, model._member(path[:-1]), path[-1], step.call.attrs["p"])
    return _round_at(model, step.inner[place], x, clock) if place in step.inner else x


def _round_at(model: Any, use: QuantizerUse, x: Tensor, clock: Clock) -> Tensor:
    quantizer = model._member(use.path)
    if use.is_custom:
        return select(has_started(delay_at(use, clock), clock[0]), quantizer(x), x)
    return quantizer._quantize(x, delay_at(use, clock), None)[0]


def _quantized_weights(
    model: Any, step: PlanStep, use: QuantizerUse, operands: Operands, grid: Any, clock: Clock
) -> Operands:
    """Fake-quantize a layer's weight, and its bias if it has one."""
    if use.is_custom or len(operands) == 1:
        return (_round_at(model, use, operands[0], clock),) + operands[1:]
    quantizer = model._member(use.path)
    return weights_and_bias(
        step,
        quantizer,
        operands[0],
        quantizer._corrected(operands[1], delay_at(use, clock)),
        None,
        grid,
        delay_at(use, clock),
    )


def _with_corrected_bias(model: Any, use: QuantizerUse, operands: Operands, clock: Clock) -> Operands:
    return operands[:2] + (model._member(use.path)._corrected(operands[2], delay_at(use, clock)),)


def _folded_layer(
    model: Any, step: PlanStep, use: QuantizerUse, norm: Call, operands: Operands, grid: Any, clock: Clock, live: Flag
) -> Tensor:
    operands = _with_corrected_bias(model, use, operands, clock)
    x, bias, state = operands[0], operands[2], fetch(model, (), norm.operands[1:])
    weight, factor, folded, rounded = _folded_weights(model, step, use, norm, operands, state, grid, clock)
    if not may_be_true(live):
        return compute(step.call, (x, weight * factor, rounded))
    # With batch statistics there is no fixed bias to quantize, so a single convolution is enough.
    y = run_norm(model, norm, compute(step.call, (x, weight, bias)), state, live)
    return y if isinstance(live, bool) else layers.add_bias(y, _rounding_error(live, rounded, folded))


def _folded_weights(
    model: Any, step: PlanStep, use: QuantizerUse, norm: Call, operands: Operands, state: Any, grid: Any, clock: Clock
) -> Operands:
    """The quantized weight without BatchNorm's factor, that factor, and the folded bias before and after rounding."""
    factor = layers.norm_factor(state[0], state[3], norm.attrs["eps"])
    folded = folding.folded_bias(operands[2], factor, state[1], state[2])
    weight, rounded = weights_and_bias(
        step, model._member(use.path), operands[1], folded, factor, grid, delay_at(use, clock)
    )
    return weight, factor, folded, rounded


def unfolded(
    model: Any, step: PlanStep, use: QuantizerUse, norm: Call, operands: Operands, grid: Any, clock: Clock, live: Flag
) -> tuple[Tensor, Function]:
    """A folded layer in two parts, for a hook between them: the layer's own result, and its BatchNorm."""
    operands, state = _with_corrected_bias(model, use, operands, clock), fetch(model, (), norm.operands[1:])
    weight, _, folded, rounded = _folded_weights(model, step, use, norm, operands, state, grid, clock)

    def normalize(x: Tensor) -> Tensor:
        y = run_norm(model, norm, x, state, live)
        return y if live is True else layers.add_bias(y, _rounding_error(live, rounded, folded))

    return compute(step.call, (operands[0], weight, operands[2])), normalize


def _rounding_error(live: Flag, rounded: Tensor, exact: Tensor) -> Tensor:
    b = backend_of(exact)
    return b.stop_gradient(select(live, b.zeros_like(exact), rounded - exact))


def weights_and_bias(
    step: PlanStep, quantizer: Any, weight: Tensor, bias: Tensor, factor: Tensor, input_grid: Any, delay: Any
) -> tuple[Tensor, Tensor]:
    """The quantized weight, with BatchNorm's `factor` divided out again, and the quantized bias."""
    b, scheme = backend_of(weight), quantizer._scheme
    inner, outer, dead = (
        (None, None, None) if factor is None else folding.split_factor(scheme, factor, step.plain_weights)
    )
    least = None
    if bias is not None and input_grid is not None and step.bias_limit > 0:
        least = folding.least_scale(scheme, bias, input_grid[0], step.bias_limit, outer)
        least = folding.unless_dead(input_grid[0], least, b.zeros_like(least))
    result = quantizer._quantize(weight if inner is None else weight * inner, delay, least)
    quantized, scale, active = result[0], result[1], result[3]
    if inner is not None:
        quantized = quantized / b.where(dead, b.asarray(1.0, inner), inner)
    if dead is not None:  # such a channel adds nothing to the output, but its gamma needs a gradient to recover
        quantized = b.where(dead, weight, quantized)
    if scale is None or input_grid is None or (least is None and not step.feeds_binary):
        return quantized, bias
    scale = scale if outer is None else b.optimization_barrier(scale * outer)
    exact = b.zeros_like(scale) if bias is None else bias
    rounded = folding.quantize_bias(exact, input_grid[0], scale, step.bias_limit)
    rounded = folding.unless_dead(input_grid[0], rounded, exact)
    if step.feeds_binary:  # a sum of exactly 0 must count as positive, whatever float rounding does
        rounded = rounded + folding.accumulator_scale(input_grid[0], scale) * 0.25
    return quantized, select(both(active, input_grid[2]), rounded, exact)

"""Running a plan's steps in training with the backend's fused kernels, wherever they apply.

`runner` defines the result, and computes whatever no fused kernel covers.
"""

import math
from typing import Any

from ..backend_api import Flag, Norm, Tensor, backend_of
from ..ops.shapes import count
from . import runner
from .plan import Call, PlanStep, QuantizerUse
from .runner import Clock, Operands

# Maps the clamp bounds of a step's fused nodes to the kernels' name for that activation.
_ACTIVATIONS: dict[Any, str] = {(): "", ((0, math.inf),): "relu", ((0, 6),): "relu6"}


def run_step(model: Any, step: PlanStep, operands: Operands, grid: Any, clock: Clock, norms_update: Flag) -> Any:
    norm = None if step.norm is None else _live_norm(model, step.norm, norms_update)
    weights = None
    if step.weights is not None and step.call.run_rounded is None and (step.norm is None or norm is not None):
        weights = _weights(model, step, step.weights, operands[1:], grid, clock, norm)
    if weights is None:
        y, norm = runner.start(model, step, operands, grid, clock, norms_update), None
    else:
        y = runner.compute(step.call, operands[:1] + weights)
    if step.output is not None and norm is None and _has_tracked(model, step, step.output, y, clock):
        return y, None
    if step.output is not None and (fused := _output(model, step, step.output, y, clock, norm)) is not None:
        return fused[0], (fused[1], fused[2], True)
    if step.norm is not None and norm is not None:
        y = runner.run_norm(model, step.norm, y, runner.fetch(model, (), step.norm.operands[1:]), True)
    return runner.finish(model, step, y, grid, clock, norms_update)


def _live_norm(model: Any, call: Call, norms_update: Flag) -> Norm | None:
    if runner.norm_updates(model, call, norms_update) is not True or any(
        kind != "state" for kind, _ in call.operands[1:]
    ):
        return None
    momentum = runner.norm_owner(model, call).momentum if call.asks_momentum else call.attrs["momentum"]
    if momentum is None:  # the runner counts the batches
        return None
    return Norm(tuple([model._member(path) for _, path in call.operands[1:]]), call.attrs["eps"], momentum)


def _weights(
    model: Any, step: PlanStep, use: QuantizerUse, operands: Operands, grid: Any, clock: Clock, norm: Norm | None
) -> Any:
    if use.is_custom or step.feeds_binary:
        return None
    quantizer, weight, bias = model._member(use.path), operands[0], operands[1] if len(operands) > 1 else None
    b, scheme = backend_of(weight), quantizer._scheme
    # With any other scheme, part of BatchNorm's factor goes into the codes, which the fused kernel cannot do.
    if norm is not None and not (scheme.granularity == "channel" and scheme.is_symmetric and not scheme.pow2):
        return None
    has_accumulator = grid is not None and step.bias_limit > 0
    if (has_accumulator and grid[2] is not True) or (bias is not None and not _fits(bias, weight)):
        return None
    kept = quantizer._fused_state(weight, runner.delay_at(use, clock))
    if kept is None or not scheme.for_weights:
        return None
    fused = b.fused_weights(scheme, kept, weight, bias, norm, grid[0] if has_accumulator else None, step.bias_limit)
    return None if fused is None else fused[: len(operands)]


def _fits(bias: Tensor, weight: Tensor) -> bool:
    b = backend_of(weight)
    return backend_of(bias) is b and b.dtype(bias) == "float32" and b.shape(bias) == b.shape(weight)[-1:]


def _has_tracked(model: Any, step: PlanStep, use: QuantizerUse, y: Tensor, clock: Clock) -> bool:
    """Whether a kernel has updated the range of a value that only eval mode rounds."""
    if use.is_custom or step.rounding != "eval" or len(step.rest) > 0:
        return False
    quantizer = model._member(use.path)
    kept = quantizer._fused_state(y, runner.delay_at(use, clock))
    is_running = kept is not None and quantizer._scheme.range_update == "running"
    return is_running and backend_of(y).fused_tracking(quantizer._scheme, kept, y)


def _output(model: Any, step: PlanStep, use: QuantizerUse, y: Tensor, clock: Clock, norm: Norm | None) -> Any:
    activation = _ACTIVATIONS.get(tuple([call.clamp for call in step.rest]))
    if use.is_custom or step.rounding != "own" or step.lends_scale or step.is_unmasked or activation is None:
        return None
    b, quantizer = backend_of(y), model._member(use.path)
    kept = quantizer._fused_state(y, runner.delay_at(use, clock))
    if kept is None or quantizer._scheme.for_weights:
        return None
    if norm is not None and isinstance(samples := count(b.shape(y)[:-1]), int) and samples < 2:
        return None
    return b.fused_activations(quantizer._scheme, kept, y, norm, activation)

"""The loop of `simulate.runner.run`, with pins. It keeps to the rules for code inside `forward`."""

from typing import Any

from ...backend_api import Tensor, backend_of, settled, static
from ...ir.graph import COUNTER
from ...nn.layers import next_count
from ...simulate import fusion, runner

_fused_step = static(fusion.run_step)  # compilers never call it, but must not parse it either


def run_steps(
    model: Any,
    inputs: tuple[Tensor, ...],
    pins: tuple[Tensor, ...],
    replaces: bool,
    pinned: tuple[tuple[int, ...], ...],
    shown: tuple[bool, ...],
) -> Any:
    """For each step, `pinned` has the positions of its pinned operands, and `shown` whether to return its result."""
    plan, training = model._plan, model._mode()
    calls = next_count(model, COUNTER, training) if plan.counts_calls else None
    norms_update = True if plan.freeze_bn_delay is None else settled(calls < plan.freeze_bn_delay)
    fuses = backend_of(inputs[0]).fuses(inputs[0]) and isinstance(training, bool) and training
    values = tuple(inputs) + (None,) * (plan.slots - len(inputs))
    grids: tuple[Any, ...] = (None,) * plan.slots
    results: tuple[Tensor, ...] = ()
    read: tuple[Tensor, ...] = ()
    for index in range(len(plan.steps)):
        step = plan.steps[index]
        operands, grid = runner.operands_of(model, plan, step, values, grids)
        for position in pinned[index]:
            x = operands[position]
            if len(pins) > 0:
                x = pins[len(read)] if replaces else x * pins[len(read)]
            operands, read = operands[:position] + (x,) + operands[position + 1 :], read + (x,)
        run_step = _fused_step if fuses else runner.run_step
        y, grid = run_step(model, step, operands, grid, (training, calls), norms_update)
        values, grids = runner.with_result(step, values, grids, y, grid)
        if shown[index]:
            results = results + (y,)
    return results, read, runner.fetch(model, values, plan.outputs)

"""Calling a graph model whose submodules have hooks. A model without any does not come here."""

import warnings
import weakref
from collections.abc import Sequence
from typing import Any

from .._base import InvalidValue, quote_names
from ..backend_api import Function, Tensor, backend_of, static
from ..ir.graph import COUNTER
from ..nn import state
from ..nn.layers import next_count
from ..nn.module import TOOLS
from . import fusion, runner
from .hooked_run import HookedRun
from .integer_eval import EXACT, run_exactly
from .runner import Clock
from .spans import Spans


def _hooked_paths(model: Any) -> list[str]:
    return [path for path in model._hooked if TOOLS.has_hooks(model._member(tuple(path.split("."))))]


def _any_hooks(model: Any, can_run_python: bool) -> bool:
    paths = _hooked_paths(model)
    if paths and not can_run_python:
        raise InvalidValue(
            f"Cannot compile a graph model that has hooks on {quote_names(paths)}. Remove them, or do not compile "
            "it, or use mq.quantize_layers, which keeps the model's modules."
        )
    return len(paths) > 0


def _hooked_outputs(model: Any, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    """In eval mode, hooks that only look leave the outputs those of the integer program."""
    training, b = model._mode(), backend_of(inputs[0])
    clock: Clock = training, next_count(model, COUNTER, training) if model._plan.counts_calls else None
    step: Function = fusion.run_step if training is True and b.fuses(b.asarray(inputs[0])) else runner.run_step
    is_exact = training is False and EXACT.place(b.asarray(inputs[0])) is not None
    paths = _hooked_paths(model)
    hooks = _forward_hooks({path: model._member(tuple(path.split("."))) for path in paths})
    hooked = HookedRun(model, spans_of(model), paths, clock, step, compares=is_exact)
    outputs = hooked.outputs(inputs)
    if is_exact:
        earlier, changed = _evaluated.get(model._plan, (hooks, False))
        _evaluated[model._plan] = hooks, hooked.changed or (changed and earlier <= hooks)
    return run_exactly(model, inputs, lambda *_: outputs) if is_exact and not hooked.changed else outputs


def _forward_hooks(modules: dict[str, Any]) -> set[tuple[str, Any]]:
    return {(path, key) for path, module in modules.items() for key in TOOLS.forward_hooks(module)}


def warn_of_lost_hooks(model: Any, call: str, stacklevel: int) -> None:
    """Warn that `call` leaves out the model's forward hooks, but not of those that in eval mode have only looked."""
    # Accelerate's own replacement only adds autocast.
    if "forward" in vars(model) and not hasattr(model, "_original_forward"):
        warnings.warn(
            f"{call} uses the model's graph, and not the forward that was assigned to it. Put that change in the "
            "float model, and quantize again.",
            stacklevel=stacklevel + 1,
        )
    seen, changed = _evaluated.get(model._plan, (set(), False))
    if lost := _forward_hooks(state.modules(model)) - (set() if changed else seen):
        paths = sorted({path or "the model itself" for path, _ in lost})
        warnings.warn(
            f"{call} leaves out the forward hooks on {quote_names(paths, 3)}. If they change a value, what it makes "
            "computes other results than mq.predict does. Remove them first, and put any such change in the float "
            "model's forward.",
            stacklevel=stacklevel + 1,
        )


# Kept outside the models, so that copies do not include them. A plan lives as long as its model has that graph.
_spans: weakref.WeakKeyDictionary[Any, Spans] = weakref.WeakKeyDictionary()
# The forward hooks of the last call in eval mode, and whether they have changed a value in any such call.
_evaluated: weakref.WeakKeyDictionary[Any, tuple[set[tuple[str, Any]], bool]] = weakref.WeakKeyDictionary()


def spans_of(model: Any) -> Spans:
    return _spans.get(model._plan) or _spans.setdefault(model._plan, Spans(model._graph))


has_hooks = static(_any_hooks)
run_with_hooks = static(TOOLS.uncompiled(_hooked_outputs))

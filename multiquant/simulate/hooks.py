"""Calling a graph model whose submodules have hooks. A model without any does not come here."""

import weakref
from collections.abc import Sequence
from typing import Any

from .._base import InvalidValue, quote_names
from ..backend_api import Function, Tensor, backend_of, static
from ..ir.graph import COUNTER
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
    hooked = HookedRun(model, spans_of(model), _hooked_paths(model), clock, step, compares=is_exact)
    outputs = hooked.outputs(inputs)
    return run_exactly(model, inputs, lambda *_: outputs) if is_exact and not hooked.changed else outputs


# Kept outside the models, so that copies do not include them. A plan lives as long as its model has that graph.
_spans: weakref.WeakKeyDictionary[Any, Spans] = weakref.WeakKeyDictionary()


def spans_of(model: Any) -> Spans:
    return _spans.get(model._plan) or _spans.setdefault(model._plan, Spans(model._graph))


has_hooks = static(_any_hooks)
run_with_hooks = static(TOOLS.uncompiled(_hooked_outputs))

"""Training steps as graphs."""

from collections.abc import Sequence
from typing import Any

from multiquant.backend_api.contract import Function, Tensor

from . import host
from .framework import tf

# Batches of ever new shapes would spend more time in tracing than they save.
_MOST_TRACES = 4


def accelerate(step: Function) -> Function:
    graphs: dict[Any, Function] = {}

    def run(*args: Tensor) -> Any:
        key = tuple((arg.dtype, tuple(arg.shape)) for arg in args)
        if key not in graphs:
            graphs[key] = _traced(step, args) if len(graphs) < _MOST_TRACES else step
        return graphs[key](*args)

    return run


def _traced(step: Function, args: Sequence[Tensor]) -> Function:
    try:
        with host.call_state(fixed_modes=True):
            return tf.function(lambda *args: step(*args), autograph=False).get_concrete_function(*args)
    except Exception:
        # Python that reads tensors' values works only eagerly. A real fault will be raised there.
        return step

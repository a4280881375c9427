"""Filling all of a model's recorders in one call."""

from typing import Any

import numpy as np

from .._base import Error, InvalidValue, rng, trees
from ..backend_api import Array
from ..inference.predict import evaluating, native
from ..nn import state
from ..nn.module import RUNTIME
from ..quant.recording import recording
from ..simulate.graph_model import GraphModel
from .variables import Untracked

_HINT = "Pass a batch as the second argument, or give the model an input_shape such as (1, 28, 28, 1)."


def record_quantization_variables(model: Any, example: Any = None) -> None:
    """Run one random batch in eval mode with recording on. Non-tracked variables are reset before and after.

    The batch has the shape of the model's `input_shape` attribute, with 1 for None, or of a traced
    model's inputs. Failing those, it is one row for the model's first parameter, if that is a matrix.

    Args:
        example: A batch to run instead, or a tuple of them for a model with several inputs.
    """
    state.check_model(model)
    if example is None:
        inputs = native(model, _random_inputs(model))
    else:
        given = example if isinstance(example, tuple) else (example,)
        inputs = [native(model, x) if isinstance(x, np.ndarray) else x for x in given]
    _reset(model)
    try:
        with recording(True), evaluating(model):
            model(*inputs)
    except Error as error:
        if example is None:
            error.add_note(f"The model was run on a random batch of shape {tuple(inputs[0].shape)}. {_HINT}")
        raise
    finally:
        _reset(model)


def _reset(model: Any) -> None:
    for module in state.modules(model).values():
        for value in trees.leaves(list(vars(module).values())):
            if isinstance(value, Untracked):
                value.reset_var()


def _random_inputs(model: Any) -> list[Array]:
    if isinstance(model, GraphModel):
        return [_random(node.shape).astype(node.dtype) for node in model._graph.inputs]
    shape = getattr(model, "input_shape", None)
    if shape is not None:
        return [_random(item) for item in (shape if isinstance(shape[0], (tuple, list)) else [shape])]
    for module in state.modules(model).values():  # `parameters` refuses a model with layers that wait for a size
        own = [x for x in RUNTIME.members(module)[0].values() if not RUNTIME.is_buffer(x)]
        if own and len(own[0].shape) == 2:
            return [_random((1, own[0].shape[0]))]
        if own:
            break
    raise InvalidValue(f"record_quantization_variables cannot tell the input shape of {type(model).__name__}. {_HINT}")


def _random(shape: Any) -> Array:
    with rng.unchanged():
        return rng.generator().random([1 if size is None else size for size in shape], np.float32)

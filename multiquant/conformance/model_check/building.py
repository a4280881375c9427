"""Making the user's model on this process's backend."""

import contextlib
import dataclasses
import importlib.util
import random
import sys
from typing import Any

import numpy as np

from ... import nn
from ..._base import InvalidValue, rng
from ...backend_api import Array, framework_of, numeric_array, tensor
from ...frontends.trace import trace
from ...nn import state
from ...nn.weight_layouts import has_record
from ...workflow.save_load import load
from .source import Source


class BadResult(InvalidValue):
    """The function returns something that no backend could check."""


@dataclasses.dataclass(frozen=True)
class Built:
    model: Any
    example: tuple[Array, ...] | None  # a checkpoint has none
    is_native: bool = False  # whether it was traced from a model that only this backend can build


def build(source: Source) -> Built:
    if source.function is None:
        return Built(load(source.file), None)
    tensor(0)  # MindSpore's backend must be loaded before the script uses MindSpore
    with contextlib.chdir(source.folder):
        model, example = _checked(source, _call(source))
        if is_neutral := _is_neutral(model):
            state.build_pending(model, lambda: model(*example))
        else:
            model = trace(model, example)
    # The script may have traced a native model itself, which leaves a record of its layouts.
    was_native = hasattr(model, "_graph") and has_record(model._graph)
    return Built(model, example, was_native or not is_neutral)


def _is_neutral(model: Any) -> bool:
    return isinstance(model, nn.Module) and all(isinstance(part, nn.Module) for part in state.modules(model).values())


def _call(source: Source) -> Any:
    """Import the script as Python would run it, but not as `__main__`, and call its function."""
    stem = source.file.stem
    name = stem if stem.isidentifier() and stem not in sys.modules and not stem.startswith("__") else "model_script"
    spec = importlib.util.spec_from_file_location(name, source.file)
    assert spec is not None and spec.loader is not None
    sys.argv = [source.path]
    sys.path.insert(0, str(source.file.parent))
    sys.modules[name] = module = importlib.util.module_from_spec(spec)  # mindspore.jit imports it by name
    for seed in (rng.seed, random.seed, np.random.seed):
        seed(0)
    spec.loader.exec_module(module)
    function = getattr(module, str(source.function), None)
    if not callable(function) or _is_model(function):
        raise BadResult(f"{source} is not a function. Name one that returns (model, example).")
    return function()


def _is_model(value: Any) -> bool:
    bases = {base.__name__ for base in type(value).__mro__}
    return isinstance(value, nn.Module) or not bases.isdisjoint(("Module", "Layer", "Cell"))


def _checked(source: Source, result: Any) -> tuple[Any, tuple[Array, ...]]:
    if not isinstance(result, (tuple, list)) or len(result) != 2 or not _is_model(result[0]):
        is_sequence = isinstance(result, (tuple, list))
        kinds = ", ".join(type(item).__name__ for item in (result[:5] if is_sequence else [result]))
        raise BadResult(
            f"{source} returns {f'({kinds})' if is_sequence else kinds}. "
            "Return a model and an example, as in `return model, x[:8]`."
        )
    model, example = result
    items = example if isinstance(example, (tuple, list)) else [example]
    arrays = [numeric_array(x, "The example") for x in items if isinstance(x, np.ndarray) or framework_of(x)]
    if not arrays or len(arrays) != len(items) or any(x.ndim == 0 or x.size == 0 for x in arrays):
        raise BadResult(
            f"The example that {source} returns is {example!r:.80}. "
            "Return an array with the batch axis first, or a tuple of them for a model with several inputs."
        )
    return model, tuple(arrays)

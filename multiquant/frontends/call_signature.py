"""How a model takes its inputs."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from .._base import InvalidType, quote_names, trees
from ..simulate.graph_model import GraphModel

# Arguments of `call` that Keras fills in itself.
_CONTEXT = ("training", "mask")


def input_count(model: Any) -> tuple[int, int | None]:
    """The minimum and maximum number of positional inputs. The maximum is None if there is no limit."""
    if isinstance(model, GraphModel):
        return len(model._graph.inputs), len(model._graph.inputs)
    if declared := _declared_inputs(model):
        return declared, declared
    parameters = _signature(model).parameters.values()
    positional = [item for item in parameters if item.kind in (item.POSITIONAL_ONLY, item.POSITIONAL_OR_KEYWORD)]
    if _method_name(model) == "call":
        positional = [item for item in positional if item.name not in _CONTEXT or item.default is item.empty]
    is_open = any(item.kind is item.VAR_POSITIONAL for item in parameters)
    more = len(trees.leaves(bundle)) - 1 if isinstance(bundle := _first_argument(model), (list, tuple)) else 0
    return sum(item.default is item.empty for item in positional) + more, None if is_open else len(positional) + more


def call(model: Any, inputs: Any, training: bool = False) -> Any:
    """Call a model on a tuple of tensors, or on a dict of keywords."""
    # Keras layers store no mode, and take `training` at each call. For some, such as RandomFlip, the default is True.
    mode = {"training": training} if _method_name(model) == "call" else {}
    if not isinstance(inputs, dict):
        return model(*_arguments(model, inputs), **mode)
    return model(inputs, **mode) if takes_one_dict(model, inputs, "A batch") else model(**inputs | mode)


def takes_one_dict(model: Any, inputs: Mapping[str, Any], what: str) -> bool:
    """Whether the dict is the model's only argument, as for a Keras model with named inputs, and not its keywords."""
    signature = _signature(model)
    try:
        signature.bind(**inputs)
    except TypeError as error:
        is_built_in = type(model).__module__.startswith("keras.src.layers.")
        is_bundle = len(inputs) > 1 or (_method_name(model) == "call" and not is_built_in)
        takes_one = input_count(model)[0] == 1 or _declared_inputs(model) > 0
        has_own_keys = _declared_inputs(model) > 0 or not inputs.keys() & signature.parameters  # one may be "mask"
        if is_bundle and takes_one and has_own_keys and not isinstance(model, GraphModel):
            return True
        raise InvalidType(
            f"{what} has the keys {quote_names(inputs, 10)}, which are passed as keywords, but {type(model).__name__} "
            f"takes {quote_names(signature.parameters, 10)} ({error}). Change the keys, or pass a tuple of arrays."
        ) from None
    return False


def takes_keyword(model: Any, name: str) -> bool:
    parameters = _signature(model).parameters
    return name in parameters or any(item.kind is item.VAR_KEYWORD for item in parameters.values())


def _arguments(model: Any, inputs: Any) -> Any:
    """The positional arguments for a tuple of inputs. A Keras model may want several of them in one list."""
    if declared := _declared_inputs(model):
        return [list(inputs)] if declared > 1 else inputs
    bundle = _first_argument(model)
    if isinstance(bundle, dict):
        raise InvalidType(
            f"{type(model).__name__} takes a dict with the keys {quote_names(map(str, bundle), 10)}, but got "
            f"{len(inputs)} array(s) without names. Pass the inputs as such a dict."
        )
    count = len(trees.leaves(bundle))
    return [trees.with_leaves(bundle, list(inputs[:count])), *inputs[count:]] if len(inputs) >= count else inputs


def _first_argument(model: Any) -> Any:
    """The structure of the first argument that a Keras layer was built on, with 0 for each tensor. Else just 0."""
    is_keras = _method_name(model) == "call" and hasattr(model, "get_build_config")
    config = (model.get_build_config() if is_keras else None) or {}
    return _structure(config.get("input_shape") or next(iter(config.get("shapes_dict", {}).values()), ()))


def _structure(shapes: Any) -> Any:
    if isinstance(shapes, dict):
        return dict.fromkeys(shapes, 0)
    if not isinstance(shapes, (list, tuple)) or not any(isinstance(item, Iterable) for item in shapes):
        return 0
    items = [None if item is None else _structure(item) for item in shapes]
    return items if isinstance(shapes, list) else tuple(items)


def _method_name(model: Any) -> str:
    return next((name for name in ("forward", "call", "construct") if hasattr(model, name)), "__call__")


def _signature(model: Any) -> inspect.Signature:
    return inspect.signature(getattr(model, _method_name(model)))


def _declared_inputs(model: Any) -> int:
    """How many inputs a functional Keras model takes, all in one argument. For other models, 0."""
    inputs = getattr(model, "inputs", None) if _method_name(model) == "call" else None
    return len(inputs) if isinstance(inputs, list) else 0

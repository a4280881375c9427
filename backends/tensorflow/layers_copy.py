"""A deep copy of any Keras model.

Keras copies models through `get_config`. Most subclassed models lack a full config, and no config holds tied
variables or quantizers. So this copies the objects themselves.
"""

import copy
import functools
import types
from typing import Any

from keras.src.ops.function import Function
from keras.src.ops.node import Node
from keras.src.ops.symbolic_arguments import SymbolicArguments
from keras.src.saving.keras_saveable import KerasSaveable
from keras.src.utils.tracking import DotNotTrackScope, Tracker

from .framework import keras, tf

_TRACKING = tf.__internal__.tracking
# These are made empty at first and filled later, since a functional model is a chain too long to recurse along.
_LINKED = (KerasSaveable, Node, SymbolicArguments, Tracker, keras.KerasTensor, keras.random.SeedGenerator)
_SHARED = (tf.Tensor, tf.distribute.Strategy, keras.DTypePolicy, types.ModuleType)
# What `compile` and `fit` leave on a model is bound to its own variables.
_DROPPED = ("optimizer", "history", "_compile_config", "_compiled_trainable_state")
_UNCOMPILED = {"compiled": False} | dict.fromkeys(
    (
        "loss",
        "_compile_loss",
        "_compile_metrics",
        "_loss_tracker",
        "train_function",
        "test_function",
        "predict_function",
    )
)


def copy_model(model: Any, memo: dict[int, Any]) -> Any:
    return _Copier(memo).run(model)


class _Copier:
    def __init__(self, memo: dict[int, Any]) -> None:
        self._memo = memo
        self._pairs: list[tuple[Any, Any]] = []

    def run(self, model: Any) -> Any:
        # Layers and variables come first, so that `copy.deepcopy` finds their copies when it meets them in users'
        # objects.
        for member in (*model._flatten_layers(), *model.variables):
            self._copy(member)
        for original, twin in self._pairs:  # it grows meanwhile
            self._fill(original, twin)
        with DotNotTrackScope():
            for original, twin in self._pairs:
                self._relink(original, twin)
        return self._memo[id(model)]

    def _copy(self, value: Any) -> Any:
        if id(value) not in self._memo:
            self._memo[id(value)] = self._new(value)
            self._memo.setdefault(id(self._memo), []).append(value)  # keeps its id taken, as deepcopy does
        return self._memo[id(value)]

    def _new(self, value: Any) -> Any:
        kind: Any = type(value)
        if isinstance(value, keras.Variable):
            return _copy_variable(value)
        if isinstance(value, _LINKED):
            # A layer's own __new__ binds its `build`.
            twin = keras.layers.Layer.__new__(kind) if isinstance(value, keras.layers.Layer) else object.__new__(kind)
            self._pairs.append((value, twin))
            return twin
        if isinstance(value, _SHARED):
            return value
        if isinstance(value, types.MethodType):
            return types.MethodType(value.__func__, self._copy(value.__self__))
        if isinstance(value, functools.partial):
            made = functools.partial(self._copy(value.func), *self._copy(value.args), **self._copy(value.keywords))
            vars(made).update(self._copy(vars(value)))
            return made
        if _is_wrapper(value):  # `_relink` wraps the copy, once the layers in it are whole
            return self._copy(value.__wrapped__ if hasattr(value, "__wrapped__") else value._storage)
        if isinstance(value, tuple):
            items = [self._copy(item) for item in value]
            return kind(*items) if hasattr(value, "_fields") else tuple(items)
        if isinstance(value, (list, set, dict)):
            return self._new_container(value)
        try:
            return copy.deepcopy(value, self._memo)
        except (TypeError, ValueError, tf.errors.OpError):  # a lock or a resource, which both can use
            return value

    def _new_container(self, value: Any) -> Any:
        is_tracked = hasattr(value, "tracker")
        twin = self._memo[id(value)] = type(value)() if is_tracked else copy.copy(value)
        twin.clear()
        if isinstance(value, dict):
            twin.update({self._copy(key): self._copy(item) for key, item in value.items()})
        else:
            (twin.extend if isinstance(value, list) else twin.update)([self._copy(item) for item in value])
        if is_tracked:
            twin.tracker = self._copy(value.tracker)
        return twin

    def _fill(self, original: Any, twin: Any) -> None:
        is_layer, is_model = isinstance(original, keras.layers.Layer), isinstance(original, keras.Model)
        for name, value in vars(original).items():
            if is_model and name in _UNCOMPILED:
                vars(twin)[name] = _UNCOMPILED[name]
            elif not (name.startswith("_self_") or (is_layer and name == "build") or (is_model and name in _DROPPED)):
                vars(twin)[name] = self._copy(value)

    def _relink(self, original: Any, twin: Any) -> None:
        """Rebuild the tables that Keras and TensorFlow key by `id`."""
        if isinstance(twin, Tracker):
            twin.stored_ids = {name: set(map(id, store)) for name, (_, store) in twin.config.items()}
        if isinstance(twin, Function):
            keys = (key.partition("_") for key in original._nodes)
            vars(twin)["_nodes"] = {f"{id(self._memo[int(number)])}_{rest}" for number, _, rest in keys}
        for name, value in list(vars(twin).items()):
            if not name.startswith("_self_") and _is_wrapper(vars(original).get(name)):
                vars(twin)[name] = _TRACKING.wrap(value)
        for name in vars(original).get("_self_unconditional_dependency_names", ()):
            if isinstance(child := vars(twin).get(name), _TRACKING.Trackable):
                twin._track_trackable(child, name, overwrite=True)


def _is_wrapper(value: Any) -> bool:
    """TensorFlow wraps the containers in a layer's attributes, for its checkpoints."""
    return isinstance(value, _TRACKING.Trackable) and isinstance(value, (list, tuple, dict))


def _copy_variable(variable: Any) -> Any:
    with tf.init_scope(), tf.device(variable._value.device):
        twin = keras.Variable(
            variable._value.read_value(),
            dtype=variable.dtype,
            trainable=variable._value.trainable,  # true for a frozen weight, or no tape would see it once it thaws
            name=variable.name,
            **{name: getattr(variable, name) for name in ("aggregation", "synchronization") if hasattr(variable, name)},
        )
    settings = {name: item for name, item in vars(variable).items() if not name.startswith("_self_")}
    vars(twin).update(settings | {"_value": twin._value})
    return twin

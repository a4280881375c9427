"""The Keras layer that `nn.Module` derives from."""

import contextlib
import functools
import re
import threading
import warnings
import weakref
from typing import Any

from keras.src.backend.common.stateless_scope import in_stateless_scope
from keras.src.backend.common.symbolic_scope import in_symbolic_scope
from tensorflow.python.eager import record

from multiquant._base import Error, InvalidType
from multiquant.backend_api import Flag, Function, Tensor
from multiquant.quant.refinement import WEIGHT_OFFSET

from ..module_copy import blank, copy_module
from ..recomputation import Recomputation, kept_on, load_buffers, save_buffers
from ..scoped import temporarily
from .framework import check_keras, keras, tf


class _Call(threading.local):
    """The state that the outermost module's call shares with the modules inside it."""

    inside = False
    training: bool | None = None  # Keras's training=, if it was given
    fixed_modes = False  # the graph being traced will never see a mode change
    error: Error | None = None
    arguments: Any = None  # the real arguments, if Keras was given only the tensors


_call = _Call()
# By module: the Keras models that have traced it into their graphs.
traced_by: weakref.WeakKeyDictionary[Any, weakref.WeakSet[Any]] = weakref.WeakKeyDictionary()
_SETTINGS = "multiquant"  # the key in a config that is not made of the constructor's arguments
_FROZEN = "multiquant_frozen"  # the key for what `mq.freeze` holds, which `trainable` does not tell


def call_state(**changes: Any) -> contextlib.AbstractContextManager[None]:
    return temporarily(vars(_call), **changes)


@functools.cache
def _export_in_eval_mode() -> None:
    """Keras exports a call without `training=`, which would leave a module of ours in its own mode."""
    export = keras.Model.export

    @functools.wraps(export)
    def in_eval_mode(*args: Any, **kwargs: Any) -> Any:
        with call_state(training=False):
            return export(*args, **kwargs)

    keras.Model.export = in_eval_mode


def _log_of_checkpoint(own: Any) -> Any:
    """A call of `tf.recompute_grad` is known by its dict of keywords, and lasts no longer than its tensors."""
    tensors = (x for x in tf.nest.flatten((own["args"], own["kwargs"])) if isinstance(x, tf.Tensor))
    return kept_on(next(tensors, own["current_var_scope"]), id(own["kwargs"]))


def _load(saved: Any) -> None:
    _call.training = saved[0]  # the backward pass is outside the Keras call that gave the mode
    load_buffers(saved[1])


_RECOMPUTATION = Recomputation(
    "tensorflow.python.ops.custom_gradient",
    first_runs={"recompute_grad.<locals>.inner": _log_of_checkpoint},
    reruns={"recompute_grad.<locals>.inner.<locals>.grad_wrapper.<locals>.inner_recompute_grad": _log_of_checkpoint},
    save=lambda module: (_call.training, save_buffers(module, tf.convert_to_tensor)),
    load=_load,
)
is_checkpointing = _RECOMPUTATION.logs_calls


@tf.autograph.experimental.do_not_convert
def _forward(module: Any, args: Any, kwargs: Any) -> Any:
    return _RECOMPUTATION.run(module, module.forward, args, kwargs)


def new_variable(value: Any, trainable: bool, buffer: bool) -> Any:
    # Every replica computes its own ranges and statistics; the first one's are kept.
    aggregation = "only_first_replica" if buffer else "none"
    with contextlib.nullcontext() if tf.executing_eagerly() else tf.init_scope():  # which is slow to enter
        # A tape never watches a variable that was made frozen, so a parameter is frozen only afterwards.
        made = keras.Variable(
            value, dtype=value.dtype.name, trainable=not buffer, autocast=False, aggregation=aggregation
        )
    made.trainable, made._is_buffer, made._is_unnamed = trainable, buffer, True
    return made


def is_buffer(variable: Any) -> bool:
    return getattr(variable, "_is_buffer", not variable.trainable)


def _name_variables(owner: Any, name: str, member: Any) -> None:
    """Keras's optimizers choose variables by their names and paths. A shared one keeps its first."""
    if isinstance(member, Host):
        for variable in member.variables:
            if hasattr(variable, "_is_unnamed") and variable.path.startswith(f"{member.name}/"):
                variable._path = f"{owner.name}/{name}{variable.path.removeprefix(member.name)}"
    elif getattr(member, "_is_unnamed", False):
        member._name, member._path, member._is_unnamed = name, f"{owner.name}/{name}", False


def _copy_variable(value: Any) -> Any:
    if not isinstance(value, keras.Variable):
        return None
    return new_variable(value.value.read_value(), value.trainable, is_buffer(value))


def _renamed(name: str) -> property:
    """Lets a child be called `input` or `output`, which Keras has as read-only properties."""

    def get(self: Any) -> Any:
        return self.__dict__[name] if name in self.__dict__ else getattr(keras.layers.Layer, name).fget(self)

    return property(get, lambda self, value: self.__dict__.__setitem__(name, value))


class Host(keras.layers.Layer):
    forward: Function
    input = _renamed("input")
    output = _renamed("output")

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith(("multiquant.nn.", "multiquant.simulate.")):
            keras.saving.register_keras_serializable("multiquant")(cls)

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        check_keras()
        _export_in_eval_mode()
        keras.layers.Layer.__init__(self, autocast=False, dtype="float32")
        self.built = True  # or Keras would run forward twice at first, and then refuse new children
        self._convert_input_args = False
        self._allow_non_tensor_positional_args = True
        self.__dict__.update(_training=True, _training_variable=None, _names={})

    def _user_attributes(self) -> dict[str, Any]:
        return {name: self.__dict__[name] for name in self._names if name in self.__dict__}

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = copy_module(self, memo, _copy_variable)
        vars(twin).update(self._keras_attributes())
        return twin

    def _keras_attributes(self) -> dict[str, Any]:
        return {name: vars(self).get(name) for name in ("_trainable", "_auto_config")}

    def __reduce_ex__(self, protocol: Any) -> Any:
        return blank, (type(self),), (self._user_attributes(), self._keras_attributes(), self._training)

    def __setstate__(self, state: Any) -> None:
        for name, value in state[0].items():
            if isinstance(value, keras.Variable):  # TensorFlow unpickles a variable without its settings
                value = vars(value).setdefault("_remade", _copy_variable(value))
            self._attach(name, value)
        self.__dict__.update(state[1], _training=state[2])
        self._restored()

    def get_config(self) -> dict[str, Any]:
        config = {"name": self.name, "trainable": self.trainable, "training": self._training}
        if any(frozen := self._frozen_parts()):
            config[_FROZEN] = frozen
        if (settings := self._settings()) is not None:
            return config | {_SETTINGS: settings}
        if type(self).get_config is not Host.get_config:  # the subclass adds its arguments
            return config
        if self._auto_config is not None:
            return self._auto_config.config | config
        raise InvalidType(
            f"Keras cannot store the arguments of this {type(self).__name__}. Save the model that mq.quantize or "
            'mq.trace makes of it, or save only the weights, as in ModelCheckpoint("best.weights.h5", '
            "save_weights_only=True)."
        )

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        arguments = dict(config)
        keys = "name", "trainable", "training", _FROZEN
        name, trainable, training, frozen = (arguments.pop(key, None) for key in keys)
        if _SETTINGS in arguments:
            made = cls._from_settings(keras.saving.deserialize_keras_object(arguments[_SETTINGS]))
        else:
            made = cls(**arguments)
        vars(made)["name"] = name or made.name
        if trainable is False:
            made.trainable = False
        if frozen:
            made._freeze_parts(frozen)
        return made.train(training is not False)

    @property
    def trainable(self) -> bool:
        return self._trainable

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        keras.layers.Layer.trainable.fset(self, trainable)
        self._hold(not trainable)  # as Keras's own BatchNorm does

    def _attach(self, name: str, value: Any) -> None:
        own = self.__dict__
        if name == "trainable":  # Keras skips a value that the layer already has, though its variables may be frozen
            object.__setattr__(self, name, value)
            return
        is_native = name.startswith("_self_") or (name not in own.get("_names", ()) and hasattr(_BASE, name))
        if "_names" not in own or name == "training" or (is_native and name not in ("input", "output")):
            keras.layers.Layer.__setattr__(self, name, value)
            return
        earlier = own.get(name)
        own["_names"][name] = None
        if _is_member(earlier) and sum(item is earlier for item in self._user_attributes().values()) == 1:
            self._tracker.untrack(earlier)
        if not _is_member(value):
            object.__setattr__(self, name, value)  # Keras would wrap lists and dicts
            return
        is_frozen = isinstance(value, keras.Variable) and not value.trainable and not is_buffer(value)
        if is_frozen:  # or Keras would file it with the buffers, where `trainable = True` does not reach it
            value.trainable = True
        keras.layers.Layer.__setattr__(self, name, value)
        if is_frozen:
            value.trainable = False
        _name_variables(self, name, value)
        if name in ("input", "output"):  # weight files skip attributes of these names
            own[f"_{name}_child"] = value

    def __delattr__(self, name: str) -> None:
        if name in self._names:
            self._attach(name, None)
            del self._names[name], self.__dict__[name]
            self.__dict__.pop(f"_{name}_child", None)
        else:
            super().__delattr__(name)

    def get_weights(self) -> list[Any]:
        # Files of earlier releases hold variables by their place, so the order has to stay.
        names = [variable.name for variable in self._trainable_variables]
        if "bias" in names and "kernel" in names[names.index("bias") :]:
            warnings.warn(
                "This layer of a graph model lists its bias before its kernel, unlike the float model's. Use its "
                "attributes kernel and bias, or mq.state_dict.",
                stacklevel=2,
            )
        return super().get_weights()

    def _open_name_scope(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()  # Keras's own refuses a name with a slash

    def _store(self, name: str, value: Tensor) -> None:
        getattr(self, name).assign(tf.stop_gradient(value))

    @property
    def training(self) -> bool:
        return self._training if _call.training is None else _call.training

    @training.setter
    def training(self, mode: bool) -> None:
        self._set_training(mode)

    def _set_training(self, mode: bool) -> None:
        if self._training_variable is not None and mode != self._training:
            with tf.init_scope():
                self._training_variable.assign(mode)
        self.__dict__["_training"] = mode

    def _mode(self) -> Flag:
        if _call.training is not None or _call.fixed_modes or tf.executing_eagerly():
            return self.training
        if self._training_variable is None:
            with tf.init_scope():
                self.__dict__["_training_variable"] = tf.Variable(self._training, trainable=False)
        return self._training_variable.read_value()

    @tf.autograph.experimental.do_not_convert
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _call.inside and "training" not in kwargs:
            return _forward(self, args, kwargs)
        try:
            return self._call_through_keras(args, kwargs)
        except Exception as wrapped:
            error, _call.error = _call.error, None
            if error is None or not isinstance(wrapped, type(error)):
                raise
            raise error from error.__cause__  # without the paragraphs that Keras adds

    def _call_through_keras(self, args: Any, kwargs: dict[str, Any]) -> Any:
        """Keras refuses *args or **kwargs that mix tensors with other values, and takes a `mask` for its own. In those
        cases it gets only the tensors.
        """
        own = {name: value for name, value in kwargs.items() if name != "training"}
        leaves = [leaf for leaf in tf.nest.flatten((args, own)) if leaf is not None]
        tensors = [leaf for leaf in leaves if tf.is_tensor(leaf)]
        is_plain = len(tensors) == len(leaves) and "mask" not in own
        if is_plain or not tensors or any(isinstance(leaf, keras.KerasTensor) for leaf in leaves):
            return super().__call__(*args, **kwargs)
        with call_state(arguments=(args, own)):
            return super().__call__(*tensors, **{name: kwargs[name] for name in kwargs.keys() - own.keys()})

    def call(self, *args: Any, training: bool | None = None, **kwargs: Any) -> Any:
        args, kwargs = _call.arguments or (args, kwargs)
        if not tf.executing_eagerly() and isinstance(outer := self._get_call_context().entry_layer, keras.Model):
            traced_by.setdefault(self, weakref.WeakSet()).add(outer)
        given = _call.training if training is None else bool(training)
        if given is None:  # Keras children, such as Dropout, read the mode from here
            self._warn_if_mode_surprises()
            self._get_call_context().training = self._training
        try:
            with call_state(inside=True, training=given, arguments=None):
                return _forward(self, args, kwargs)
        except Error as error:
            _call.error = error
            raise
        finally:
            if given is None:
                self._get_call_context().training = None

    def _warn_if_mode_surprises(self) -> None:
        """Without `training=`, the Keras layers around this module are in eval mode."""
        if not self._training or isinstance(self._get_call_context().entry_layer, Host):
            return
        is_for_results = not (in_symbolic_scope() or in_stateless_scope() or record.could_possibly_record())
        if is_for_results and any(map(_changes_in_training, self._flatten_layers())):
            warnings.warn(
                f"A Keras model was called without training=, but the {type(self).__name__} inside it is in "
                "training mode. So this call drops values at random and moves statistics and ranges. Pass "
                "training=False, or call eval() on that module.",
                stacklevel=2,
            )

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        """`tf.train.Checkpoint` asks this, with a cache, for each part that it has saved. It skips a missing one."""
        found = super()._lookup_dependency(name, cached_dependencies)
        is_skipped = found is None and cached_dependencies is not None
        if is_skipped and (name == WEIGHT_OFFSET or _stem(name) in map(_stem, self._names)):
            reason = "codes that refine chose" if name == WEIGHT_OFFSET else f"a layer that Keras named {name!r}"
            warnings.warn(
                f"The checkpoint has {reason}, which this model lacks, so it is restored only in part. "
                "Use mq.save and mq.load, or a .keras file.",
                stacklevel=2,
            )
        return found


def _changes_in_training(layer: Any) -> bool:
    own = vars(layer).items() if isinstance(layer, Host) else ()
    buffers = [name for name, value in own if isinstance(value, keras.Variable) and is_buffer(value)]
    return any(name.endswith("draws") or not (layer._held or name.endswith("calls")) for name in buffers)


def _stem(name: str) -> str:
    return re.sub(r"_[0-9]+$", "", name)


def _is_member(value: Any) -> bool:
    return isinstance(value, (keras.Variable, keras.layers.Layer))


_BASE = keras.layers.Layer()

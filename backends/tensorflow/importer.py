"""Imports a Keras model: built-in layers are translated whole, and all else by its TensorFlow operations."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tensorflow.python import pywrap_tfe
from tensorflow.python.framework import op_callbacks
from tensorflow.python.ops import custom_gradient

from multiquant import ops
from multiquant._base import InvalidValue, paths, quote_names, trees
from multiquant.backend_api import Function, Shape, Tensor, Variable, contract
from multiquant.frontends.native import elementwise
from multiquant.frontends.native.arguments import no_effect
from multiquant.frontends.native.session import CUSTOM_GRADIENT, Session, patched

from . import host, importer_layers, runtime
from .framework import keras, tf
from .importer_rules import rule_for
from .importer_sizes import SIZE_OPS, SizeTensors
from .tools import eagerly


def _gelu(features: Tensor, approximate: bool = False, name: str | None = None) -> Tensor:
    no_effect(name)
    return elementwise.gelu(features, approximate)


# TensorFlow makes these of several operations, which would each be quantized.
_WHOLE: Mapping[str, Function] = {
    "gelu": _gelu,
    "silu": lambda features, beta=1.0: ops.silu(features * beta) / beta,
}


def _reading_variables(execute: Function) -> Function:
    """An eager operation that is given a variable reads it without a callback, so it would seem to be a constant."""

    def read(value: Any) -> Any:
        if type(value) in (list, tuple) and any(isinstance(item, tf.Variable) for item in value):
            return list(map(read, value))
        return tf.convert_to_tensor(value) if isinstance(value, tf.Variable) else value

    return lambda *args: execute(*map(read, args))


class _Watcher:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._variables: dict[int, Any] = {}
        self._zeros: dict[Any, Tensor] = {}
        self._sizes: SizeTensors | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name in _WHOLE:
                stack.enter_context(patched(tf.nn, name, functools.partial(self._as_one, name)))
            stack.enter_context(patched(pywrap_tfe, "TFE_Py_FastPathExecute", _reading_variables))
            stack.enter_context(patched(custom_gradient, "_eager_mode_decorator", self._noting_gradient))
            stack.enter_context(eagerly())
            op_callbacks.add_op_callback(self._see)
            stack.callback(op_callbacks.remove_op_callback, self._see)
            stack.callback(self._zeros.clear)
            if self._session.recorder.watch is not None:
                self._sizes = SizeTensors(self._session.recorder.watch, self.mark_of)
                stack.enter_context(self._sizes.watching())
            yield

    def mark(self, tensor: Tensor, mark: Any) -> None:
        if runtime.is_variable(tensor):
            self._variables |= dict.fromkeys(map(id, (tensor, tensor.value, tensor.value.handle)), mark)
            return
        tensor._multiquant_mark = self, mark
        if self._session.is_live(tensor):
            tensor._numpy = self._session.refuse_reading

    def mark_of(self, tensor: Tensor) -> Any:
        owner, mark = getattr(tensor, "_multiquant_mark", (None, None))
        return mark if owner is self else self._variables.get(id(tensor))

    def stand_in(self, shape: Shape, like: Tensor) -> Tensor:
        key = (shape, tf.as_dtype(like.dtype))
        if key not in self._zeros:
            self._zeros[key] = tf.zeros(*key)
        return tf.raw_ops.Identity(input=self._zeros[key])  # another tensor, in the same memory

    def _noting_gradient(self, call: Function) -> Function:
        """Of the libraries' own functions, such as a recomputed one, only `tf.grad_pass_through` changes a gradient."""

        def noting(function: Function, args: Any, kwargs: Any) -> Any:
            is_users = str(function.__module__).partition(".")[0] not in ("tensorflow", "keras", "multiquant")
            is_custom = is_users or getattr(function, "__name__", "") == "_grad_pass_through_op"
            result = call(function, args, kwargs)
            if is_custom and self._session.is_live(result):
                self._session.dropped[CUSTOM_GRADIENT] = None
            return result

        return noting

    def _as_one(self, name: str, original: Function) -> Function:
        return lambda *args, **kwargs: self._session.operation(
            name, _WHOLE[name], args, kwargs, lambda: original(*args, **kwargs)
        )

    def _see(self, name: Any, inputs: Any, attrs: Any, outputs: Any, op_name: Any = None, graph: Any = None) -> None:
        name = tf.compat.as_str(name)
        if graph is None and self._sizes is not None:
            self._sizes.see(name, inputs, outputs)
        if graph is not None or name in SIZE_OPS:
            return
        if name.startswith("Assign"):
            self._session.check_write(inputs[0])
        elif name in ("ReadVariableOp", "Identity"):
            if (mark := self.mark_of(inputs[0])) is not None:
                self.mark(outputs[0], mark)
        elif self._session.is_live(list(inputs)):
            rule = rule_for(name, dict(zip(attrs[::2], attrs[1::2], strict=True)) if attrs else {})
            self._session.operation(name, rule, inputs, {}, lambda: list(outputs), may_skip=False)


class Importer(contract.Importer):
    WATCHER = _Watcher
    METHOD = "call"
    PACKAGE = "keras."
    LAYERS = importer_layers.LAYERS

    def read_keras_file(self, path: Path) -> tuple[Any, list[str]]:
        with paths.reading(path):
            try:
                model = keras.saving.load_model(path.absolute(), compile=False)
            except Exception as error:
                raise InvalidValue(
                    f"Keras cannot load {str(path)!r} ({' '.join(str(error).split()):.300}). If it has layers of your "
                    "own, load it in Python, and pass it to mq.quantize."
                ) from error
        return model, [x.name for x in getattr(model, "inputs", None) or ()]

    def call(self, model: Any, inputs: Any, training: bool) -> Any:
        if isinstance(inputs, dict):
            return model(**inputs | {"training": training})
        if isinstance(inputs[0], dict):
            return model(inputs[0], training=training)
        structure = getattr(model, "_inputs_struct", None)  # a functional model's: a tensor, a list or a dict
        if structure is not None and len(keras.tree.flatten(structure)) == len(inputs):
            return model(keras.tree.pack_sequence_as(structure, inputs), training=training)
        if isinstance(model, host.Host):
            return model(*inputs)
        parameters = list(inspect.signature(model.call).parameters.values())[1 : len(inputs)]
        takes_each = len(parameters) == len(inputs) - 1 and not {"training", "mask"} & {
            item.name for item in parameters
        }
        return model(*inputs, training=training) if takes_each else model(list(inputs), training=training)

    def refusal(self, module: Any) -> str | None:
        if not getattr(module, "stateful", False):
            return None
        return (
            "it is stateful, but a graph keeps nothing between calls. Build it with return_state=True, and make its "
            "initial_state an input of the model and its new state an output"
        )

    def is_buffer(self, module: Any, variable: Variable) -> bool:
        # A frozen layer still lists its parameters in `_trainable_variables`.
        return not any(item is variable for item in module._trainable_variables) and runtime.is_buffer(variable)

    def dropped_at_ends(self, model: Any, outputs: Sequence[Any], has_keys: bool) -> list[str]:
        found = []
        if any(getattr(output, "_keras_mask", None) is not None for output in outputs):
            found.append(
                "the Keras mask of its output, so a loss, a metric or a later layer would count the padding (give "
                "them the mask as sample_weight or as mask)"
            )
        structure = getattr(model, "_inputs_struct", None)
        declared, taken = trees.leaves(structure), keras.tree.flatten(structure)
        if structure is not None and not has_keys and list(map(id, declared)) != list(map(id, taken)):
            keys = [".".join(map(str, path)) for path, _ in keras.tree.flatten_with_path(structure)]
            found.append(f"the order of its dict of inputs (pass them sorted by key: {quote_names(keys, len(keys))})")
        return found

    def dropped(self, module: Any) -> list[str]:
        variables = runtime.members(module)[0].values()
        found = {
            "a plain tf.Variable, which becomes a constant (make it with add_weight)": any(
                isinstance(item, tf.Variable) for item in vars(module).values()
            ),
            "a regularizer": module.activity_regularizer or any(item.regularizer for item in variables),
            "a constraint": any(item.constraint for item in variables),
            "a loss from add_loss": module._losses and not module.activity_regularizer,
            "dropout's noise_shape": getattr(module, "noise_shape", None),
            "dropout by whole channels": type(module).call is keras.layers.SpatialDropout2D.call,
            "an LSTM's dropout": isinstance(module, keras.layers.LSTM) and (module.dropout or module.recurrent_dropout),
            "a GRU's dropout": isinstance(module, keras.layers.GRU) and (module.dropout or module.recurrent_dropout),
            "batch renormalization": getattr(module, "renorm", False),
        }
        return [what for what, holds in found.items() if holds]

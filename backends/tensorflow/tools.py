"""The layers that `quantize_layers` has changed, in `.keras` files and in pickles, which Keras makes of those.

Such a layer keeps its class, whose config has no place for quantizers. So its config is wrapped in one that has.
"""

import contextlib
import dataclasses
import functools
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from keras.src.legacy.saving import legacy_h5_format
from keras.src.models import cloning
from keras.src.saving import serialization_lib

from multiquant._base import InvalidValue
from multiquant.backend_api import Function, Layout, QuantizerSite, contract, selection

from ..scoped import SharedSetting
from .framework import keras, tf
from .host import Host, is_buffer, is_checkpointing, traced_by


@contextlib.contextmanager
def eagerly() -> Iterator[None]:
    """A block in which each `tf.function` runs as plain Python."""
    with contextlib.ExitStack() as undo:
        undo.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
        tf.config.run_functions_eagerly(True)
        yield


_EAGER = SharedSetting(eagerly)


class Tools(contract.Tools):
    """Keras has no hooks, and no tools that look for BatchNorms."""

    is_checkpointing = staticmethod(is_checkpointing)

    def variables_changed(self, modules: Mapping[str, Any]) -> None:
        outer = {model for module in modules.values() for model in traced_by.get(module, ())}
        for model in (x for x in (*modules.values(), *outer) if isinstance(x, keras.Model)):
            for step in ("train", "test", "predict"):  # or it would go on with the graphs that it has traced
                if getattr(model, f"{step}_function", None) is not None:
                    getattr(model, f"make_{step}_function")(force=True)

    def without_compilers(self, modules: Iterable[Any]) -> contextlib.AbstractContextManager[Any]:
        is_compiled = any(hasattr(getattr(type(x), "call", None), "get_concrete_function") for x in modules)
        return _EAGER if is_compiled else contextlib.nullcontext()

    def state_loaded(self, modules: Mapping[str, Any]) -> None:
        if adapted := [x for x in modules.values() if isinstance(x, keras.layers.Normalization) and x.weights]:
            for layer in adapted:
                layer.finalize_state()
            self.variables_changed(modules)


class QuantizedLayer:
    """Stands for such a layer in a config. Keras takes what `from_config` returns as the layer."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        layer, build = keras.saving.deserialize_keras_object(config["layer"]), config["layer"].get("build_config")
        if build and not layer.built:  # Keras would do it later, but building may make the inner layers
            layer.build_from_config(build)
            layer.built = True
        parts, adapters = _parts(layer), selection.part("layers")
        if [type(part).__name__ for part in parts] != [saved["kind"] for saved in config["parts"]]:
            raise InvalidValue(
                f"Cannot put the quantizers back into {layer.name!r}, since its config does not make the layers that "
                "it had. Build and quantize the model again, and read the file with load_weights."
            )
        for part, saved in zip(parts, keras.saving.deserialize_keras_object(config["parts"]), strict=True):
            sites = tuple(_site(**site) for site in saved["sites"])
            if sites and isinstance(part, Host):
                for name, value in (saved["quantizers"] | {"_sites": sites}).items():
                    setattr(part, name, value)
            elif sites:
                adapters.attach(part, saved["quantizers"])
                vars(part)["_sites"] = sites
            for index in saved.get("frozen", ()):
                variable = _own_variables(part)[index]
                variable.trainable = variable._is_buffer = False
        adapters.finish(layer, dict(enumerate(parts)))
        return layer


_NAME = "multiquant>QuantizedLayer"
keras.saving.get_custom_objects()[_NAME] = QuantizedLayer


def _site(layout: dict[str, Any], **fields: Any) -> QuantizerSite:
    return QuantizerSite(layout=Layout(**layout), **fields)


def _parts(layer: Any) -> list[Any]:
    """The layer and those inside it, without the quantizers that `quantize_layers` added."""
    return [layer, *(part for inner in layer._layers if not _is_quantizer(layer, inner) for part in _parts(inner))]


def _is_quantizer(layer: Any, inner: Any) -> bool:
    return any(getattr(layer, site.slot) is inner for site in vars(layer).get("_sites", ()))


def _has_quantizers(layer: Any) -> bool:
    return isinstance(layer, keras.layers.Layer) and any(vars(part).get("_sites") for part in _parts(layer))


def _own_variables(part: Any) -> list[Any]:
    return [*part._trainable_variables, *part._non_trainable_variables]


def _frozen(part: Any) -> list[int]:
    """Which parameters do not train, in a Keras layer of a model from `quantize_layers`."""
    variables = _own_variables(part) if "__deepcopy__" in vars(part) else []
    return [index for index, variable in enumerate(variables) if not variable.trainable and not is_buffer(variable)]


def _described(part: Any) -> dict[str, Any]:
    sites = vars(part).get("_sites", ())
    return {
        "kind": type(part).__name__,
        "sites": [dataclasses.asdict(site) for site in sites],
        "quantizers": {site.slot: getattr(part, site.slot) for site in sites},
        "frozen": _frozen(part),
    }


def _wrap(layer: Any, config: dict[str, Any]) -> None:
    # A model that lists its layers in its config gets their quantizers with them.
    lists_layers = isinstance(layer, (keras.Sequential, keras.Function)) and "layers" in config["config"]
    if not isinstance(layer, keras.layers.Layer) or lists_layers:
        return
    parts = [_described(part) for part in _parts(layer)]
    if any(part["sites"] or part["frozen"] for part in parts):
        inner = {key: config.pop(key) for key in list(config) if key != "compile_config"}
        config["config"] = {"layer": inner, "parts": keras.saving.serialize_keras_object(parts)}
        config.update(module=__name__, class_name="QuantizedLayer", registered_name=_NAME)


def _save_h5(save: Function, model: Any, *args: Any, **kwargs: Any) -> Any:
    if _has_quantizers(model):
        raise InvalidValue(
            f"Cannot save {model.name!r} in Keras's legacy .h5 format, which has no place for the quantizers that "
            "quantize_layers added. Use a .keras file, save_weights, or mq.save."
        )
    return save(model, *args, **kwargs)


def _clone(given: Function | None, layer: Any) -> Any:
    """A layer's clone for `clone_model`, which was given that `clone_function`."""
    if given is None and _has_quantizers(layer):
        classes = {type(inner).__name__: type(inner) for inner in layer._flatten_layers()}
        return keras.saving.deserialize_keras_object(keras.saving.serialize_keras_object(layer), classes)
    clone = type(layer).from_config(layer.get_config()) if given is None else given(layer)
    if _has_quantizers(layer) and not _has_quantizers(clone):
        warnings.warn(
            "The clone_function gave a layer without the quantizers that quantize_layers had added. "
            "Call mq.quantize_layers on the clone.",
            stacklevel=2,
        )
    return clone


@functools.cache
def wrap_configs() -> None:
    """From now on, Keras serializes and clones quantizers with their layers. Other layers stay as they are."""
    complete = serialization_lib.get_build_and_compile_config  # the one step that sees an object and its whole config

    def completed(obj: Any, config: dict[str, Any]) -> None:
        complete(obj, config)
        _wrap(obj, config)

    serialization_lib.get_build_and_compile_config = completed
    legacy_h5_format.save_model_to_hdf5 = functools.partial(_save_h5, legacy_h5_format.save_model_to_hdf5)
    wrap = cloning._wrap_clone_function
    cloning._wrap_clone_function = lambda given, *args, **kwargs: wrap(
        functools.partial(_clone, given), *args, **kwargs
    )

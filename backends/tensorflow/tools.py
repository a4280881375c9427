"""The layers that `quantize_layers` has changed, in `.keras` files and in pickles, which Keras makes of those.

Such a layer keeps its class, whose config has no place for quantizers. So its config is wrapped in one that has.
"""

import dataclasses
import functools
from typing import Any

from keras.src.saving import serialization_lib

from multiquant._base import InvalidValue
from multiquant.backend_api import Layout, QuantizerSite, contract, selection

from .framework import keras
from .host import Host


class Tools(contract.Tools):
    """Keras has no hooks, and no tools that look for BatchNorms."""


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


def _described(part: Any) -> dict[str, Any]:
    sites = vars(part).get("_sites", ())
    return {
        "kind": type(part).__name__,
        "sites": [dataclasses.asdict(site) for site in sites],
        "quantizers": {site.slot: getattr(part, site.slot) for site in sites},
    }


def _wrap(layer: Any, config: dict[str, Any]) -> None:
    # A model that lists its layers in its config gets their quantizers with them.
    lists_layers = isinstance(layer, (keras.Sequential, keras.Function)) and "layers" in config["config"]
    if not isinstance(layer, keras.layers.Layer) or lists_layers:
        return
    parts = [_described(part) for part in _parts(layer)]
    if any(part["sites"] for part in parts):
        inner = {key: config.pop(key) for key in list(config) if key != "compile_config"}
        config["config"] = {"layer": inner, "parts": keras.saving.serialize_keras_object(parts)}
        config.update(module=__name__, class_name="QuantizedLayer", registered_name=_NAME)


@functools.cache
def wrap_configs() -> None:
    """From now on, Keras serializes quantizers with their layers. Other layers' configs stay as they are."""
    complete = serialization_lib.get_build_and_compile_config  # the one step that sees an object and its whole config

    def completed(obj: Any, config: dict[str, Any]) -> None:
        complete(obj, config)
        _wrap(obj, config)

    serialization_lib.get_build_and_compile_config = completed

"""Quantizing a model layer by layer, without tracing it."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from .._base import AccuracyWarning, InvalidType, InvalidValue
from ..backend_api import Description, Layout, QuantizerSite
from ..config.apply import warn_of_idle_overrides
from ..config.config import Config, check_matches, defaults_of, given_to, overrides_for, rules_of
from ..inference.predict import adopt, observed
from ..ir.names import join, scopes_of
from ..nn import layer_adapters, learned_steps, quantizer_factory, refined_state, state, tied_tables
from ..nn.module import RUNTIME, Module
from ..nn.quantizer import Quantizer
from ..quant.observers import WeightObserver
from ..simulate.graph_model import GraphModel
from . import coverage, heads
from .closures import rebind_closures

_Model = TypeVar("_Model")


def quantize_layers(model: _Model, config: Config | None = None) -> _Model:
    """A copy of any model, whose dense, convolution and embedding layers quantize their weights and inputs.

    Nothing is traced: the copy has the model's class, call signature, state names, ties, device,
    dtype and mode. `mq.summary` tells what stayed float, and why. Quantizers written into `model`
    are kept, and those that an earlier call made are replaced.

    Args:
        config: Its `activations` are the layers' inputs, and its overrides match module names.
    """
    state.check_model(model)
    config = given_to("quantize_layers", config)
    _check(model, config)
    refined_state.warn_if_from_codes(state.modules(model), "its rounded weights are quantized again", stacklevel=2)
    backend = layer_adapters.backend_layers()
    copy = backend.copy_model(model)
    rebind_closures(model, copy)
    modules, names = _modules(copy), _names(copy)
    for module in modules.values():
        tied_tables.give_back(module)
    layers = {path: found for path, module in modules.items() if (found := coverage.describe(module)) is not None}
    defaults, rules = defaults_of(config), rules_of(config)
    for pattern, _ in rules:
        check_matches(pattern, sorted({name for path in modules for name in names[path]}), "The override")
    warn_of_idle_overrides(rules, (name for path in layers for name in names[path]))
    if not layers:
        warnings.warn(
            f"{type(model).__name__} has no dense, convolution or embedding layer, so nothing is quantized.",
            stacklevel=2,
        )
    for path, layer in layers.items():
        settings = defaults | overrides_for(names[path], rules)
        _check_built(modules[path], path, layer, settings)
        if layer.sites:
            _insert_quantizers(modules[path], path, layer, settings, _mode_at(modules, path))
    heads.share_quantizers(modules)
    _warn_of_coarse_head(modules, lambda path: overrides_for(names[path], rules))
    _mark(copy, "_by_layers", True)
    backend.finish(copy, state.modules(copy))
    return copy


def _check(model: Any, config: Config) -> None:
    if isinstance(model, GraphModel):
        raise InvalidType(
            "quantize_layers got a traced model, which has a graph in place of layers. "
            "Pass the model that it was traced from, or call mq.quantize."
        )
    if config.target is not None:
        raise InvalidValue(
            f"The config has the target {config.target!r}, but a model from quantize_layers has no graph, so it "
            "cannot be exported. Call mq.quantize, or leave the target out."
        )
    if config.freeze_bn_delay is not None:
        warnings.warn(
            "quantize_layers leaves BatchNorm alone, so freeze_bn_delay has no effect. Use mq.freeze.", stacklevel=3
        )


def _warn_of_coarse_head(modules: Mapping[str, Any], overrides_of: Callable[[str], Mapping[str, Any]]) -> None:
    layers = heads.vocabulary_layers(modules)
    quantizer = layers[0].quantizer if layers else None
    if quantizer is not None and quantizer.spec.bits < 8 and "weights" not in overrides_of(layers[0].path):
        tied = [layer for layer in layers if layer.weight is layers[0].weight]
        warnings.warn(
            f"The output head {layers[0].path!r} gets '{quantizer.spec}' weights, and below 8 bits a head can cost a "
            f"language model more than all its other layers. Add {heads.overrides_for(tied, 'int8/channel')} to the "
            "config. To keep these bits, name the head in an override, and call mq.refine, which measures the loss.",
            AccuracyWarning,
            stacklevel=3,
        )


def _modules(model: Any) -> dict[str, Any]:
    """The model's modules by path, without quantizers and the layers inside custom quantizers."""
    quantizers = quantizer_factory.quantizers(model)
    return {
        path: module
        for path, module in state.modules(model).items()
        if not any(scope in quantizers for scope in scopes_of(path))
    }


def _names(model: Any) -> dict[str, list[str]]:
    """The names by which an override can match each module: its paths (several if it is shared) and its parents'."""
    found = {paths[0]: [scope for path in paths for scope in scopes_of(path)] for paths in state.module_paths(model)}
    return found | {"": [state.kind_name(model)]}


def _mode_at(modules: Mapping[str, Any], path: str) -> bool:
    """The mode of the nearest module that has one. Keras's layers have none, and a plain call means eval there."""
    lineage = [modules[scope] for scope in ["", *scopes_of(path)] if scope in modules]
    return next((bool(module.training) for module in reversed(lineage) if hasattr(module, "training")), False)


def _check_built(module: Any, path: str, layer: Description, settings: Mapping[str, Any]) -> None:
    if not layer.is_built and {str(settings["weights"]), str(settings["activations"])} != {"float"}:
        unused = f" If it never runs that layer, add the override {{{path!r}: 'float'}}." if path else ""
        raise InvalidValue(
            f"{type(module).__name__}{f' at {path!r}' if path else ''} has no weights yet, since it takes its size "
            f"from its first input. Call the model once before quantize_layers.{unused}"
        )


def _insert_quantizers(module: Any, path: str, layer: Description, settings: Mapping[str, Any], training: bool) -> None:
    replaceable = {site.slot for site in layer_adapters.sites_in_use(module) or ()}
    free = [site for site in layer.sites if site.slot in replaceable or getattr(module, site.slot, None) is None]
    like = state.first_variable(module)
    made = {site.slot: _quantizer(site, path, settings, training, like) for site in free}
    used = [_without_needless_transposes(site, made[site.slot]) for site in free if made[site.slot] is not None]
    if isinstance(module, Module):
        for slot, quantizer in made.items():
            setattr(module, slot, quantizer)
    else:
        layer_adapters.backend_layers().attach(module, made)
    _mark(module, "_sites", tuple(used))
    if isinstance(module, Module):
        module._has_placed_weight = any(site.position is None for site in used)
    for site in used:
        _initialize_step(module, site)


def _mark(module: Any, name: str, value: Any) -> None:
    """Set a plain attribute that copies keep, and that no framework tracks."""
    if isinstance(module, Module):
        setattr(module, name, value)
    else:
        vars(module)[name] = value


def _quantizer(site: QuantizerSite, path: str, settings: Mapping[str, Any], training: bool, like: Any) -> Any:
    role = "weights" if site.position is None else "activations"
    source = quantizer_factory.spec_if_plain(settings[role])
    made = quantizer_factory.make_quantizer(source, role, site.shape, repr(join(path, site.slot)), settings["delay"])
    if made is not None:
        RUNTIME.move(made, like)
        for module in state.modules(made).values():
            RUNTIME.set_training(module, training)
    return made


def _without_needless_transposes(site: QuantizerSite, quantizer: Any) -> QuantizerSite:
    """Drop an input's layout for a per-tensor quantizer. Order matters only to stochastic rounding and to offsets."""
    is_plain = isinstance(quantizer, Quantizer) and quantizer._scheme.granularity == "tensor"
    if is_plain and site.position is not None and not quantizer.spec.stochastic:
        return dataclasses.replace(site, layout=Layout())
    return site


def _initialize_step(module: Any, site: QuantizerSite) -> None:
    """Initialise a weight's learned step now, or eval mode would search for it at each call."""
    quantizer = getattr(module, site.slot)
    if site.position is None and isinstance(quantizer, Quantizer) and quantizer._scheme.range_update == "learned":
        observers = {quantizer: WeightObserver(quantizer._scheme)}
        with observed(observers), RUNTIME.no_gradients(), np.errstate(all="ignore"):
            layer_adapters.quantized(module, site.name, RUNTIME.read(getattr(module, site.name)))
        adopt(observers)
        learned_steps.note_first_step(quantizer)

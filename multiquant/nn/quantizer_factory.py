"""Building a quantizer module from a user's spec, module or factory function."""

import copy
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from .._base import Error, InvalidType, rng
from ..backend_api import Tensor, select
from ..quant.spec import Spec
from .layers import next_count
from .module import RUNTIME, Buffer, Module
from .quantizer import Quantizer, has_started
from .state import modules, variables

WEIGHT_SLOTS = ("weight_quant", "recurrent_quant", "depthwise_quant", "key_weight_quant", "value_weight_quant")
SLOTS = (*WEIGHT_SLOTS, "input_quant", "output_quant", "key_quant", "value_quant")

# A spec, a module to copy, or a function from the number of channels to a module.
QuantizerSource: TypeAlias = str | Spec | Module | Callable[[int], Module] | None


class Delayed(Module):
    """Wraps a custom quantizer, and returns the input unquantized in training calls before call number `delay`."""

    def __init__(self, inner: Any, delay: int) -> None:
        super().__init__()
        self.inner, self.delay, self.calls = inner, delay, Buffer(np.int64(0))

    def _settings(self) -> dict[str, Any]:
        return {"inner": self.inner, "delay": self.delay}

    def forward(self, x: Tensor) -> Tensor:
        training = self._mode()
        return select(has_started((next_count(self, "calls", training), self.delay), training), self.inner(x), x)


def make_quantizer(source: QuantizerSource, role: str, shape: tuple[int, ...], place: str, delay: int = 0) -> Any:
    """A new quantizer for weights of `shape`, or for activations with `shape[-1]` channels, or None."""
    if source is None:
        return None
    if isinstance(source, (str, Spec)):
        try:
            spec = Spec.parse(source)
            return None if spec.format == "float" else Quantizer(spec, role=role, channels=shape, delay=delay)
        except Error as error:
            raise type(error)(f"In {place}: {error}") from None
    made = _from_module(source, role, shape, place)
    return Delayed(made, delay) if delay else made


def spec_if_plain(source: Any) -> Any:
    """The spec of a `Quantizer` without a delay, so that each place can give it its own channels. Else `source`."""
    return source.spec if type(source) is Quantizer and not source.delay else source


def _from_module(source: Any, role: str, shape: tuple[int, ...], place: str) -> Any:
    if type(source) is Quantizer and source.role != role:  # the layer's attribute decides the role
        return Quantizer(source.spec, role=role, channels=shape, delay=source.delay)
    if isinstance(source, RUNTIME.MODULE_TYPE):
        made = copy.deepcopy(source)
        for module in modules(made).values():
            if isinstance(module, Quantizer) and module.spec.stochastic:
                module.assign("draws", rng.new_stream())
        return made
    made = source(shape[-1]) if callable(source) else source
    if not isinstance(made, RUNTIME.MODULE_TYPE):
        raise InvalidType(
            f"{place} takes a spec such as 'int8', a module, or a function from the number of channels "
            f"to a module, but got {source!r:.80}. Wrap a function of tensors in an nn.Module."
        )
    return made


def quantizers(model: Any) -> dict[str, Any]:
    """Every quantizer by path: the built-in ones, and custom modules in an attribute that `SLOTS` names."""
    return {
        path: module
        for path, module in modules(model).items()
        if getattr(module, "_is_quantizer", False) or path.rpartition(".")[2] in SLOTS
    }


def quantizer_variables(model: Any) -> set[int]:
    """The ids of the variables inside quantizers."""
    return {id(variable) for module in quantizers(model).values() for variable in variables(module).values()}

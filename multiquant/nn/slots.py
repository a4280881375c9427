"""Turning what users give for a quantizer into a module."""

import copy
from collections.abc import Callable
from typing import Any, TypeAlias

from .. import rng
from ..errors import Error, InvalidType
from ..quant.spec import Spec
from .module import RUNTIME, Module
from .quantizer import Quantizer
from .state import modules, variables

SLOTS = ("weight_quant", "recurrent_quant", "input_quant", "output_quant")

# A spec, a module to copy, or a function from the number of channels to a module.
QuantizerSource: TypeAlias = str | Spec | Module | Callable[[int], Module] | None


def make_quantizer(source: QuantizerSource, role: str, shape: tuple[int, ...], place: str) -> Any:
    """A new quantizer for weights of `shape`, or for activations with `shape[-1]` channels, or None."""
    if source is None:
        return None
    if isinstance(source, (str, Spec)):
        try:
            spec = Spec.parse(source)
            return None if spec.format == "float" else Quantizer(spec, role=role, channels=shape)
        except Error as error:
            raise type(error)(f"In {place}: {error}") from None
    if type(source) is Quantizer and source.role != role:  # the slot knows the role better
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
    """Every quantizer by path: the library's, and users' own modules in a slot."""
    return {
        path: module
        for path, module in modules(model).items()
        if getattr(module, "_is_quantizer", False) or path.rpartition(".")[2] in SLOTS
    }


def quantizer_variables(model: Any) -> set[int]:
    """The ids of the variables inside quantizers."""
    return {id(variable) for module in quantizers(model).values() for variable in variables(module).values()}

"""The optional parts that work on a framework's own layers, without a graph."""

import contextlib
import copy
import dataclasses
from collections.abc import Container, Iterable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from ..._base import InvalidType, InvalidValue
from .required import Part


@dataclasses.dataclass(frozen=True)
class Layout:
    """How to view a native tensor in the library's layout: weights with outputs last, activations with channels last.

    Attributes:
        tail: The axes that move to the end, in this order.
        merged: How many of the last axes are then merged into the channel axis.
        view: A shape to reshape to first, if an axis has to be split.
    """

    tail: tuple[int, ...] = ()
    merged: int = 1
    view: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class QuantizerSite:
    """A weight or an input of a layer, at which a quantizer can be inserted.

    Attributes:
        name: The attribute that holds a weight, or the keyword of an input.
        slot: The layer's attribute that holds the quantizer.
        shape: A weight's shape in the library's layout, or (channels,) for an input.
        position: An input's index among the arguments, or None for a weight.
        is_borrowed: Whether the quantizer is that of another layer with the same weight.
    """

    name: str
    slot: str
    shape: tuple[int, ...]
    layout: Layout
    position: int | None = None
    is_borrowed: bool = False


@dataclasses.dataclass(frozen=True)
class Window:
    """How a convolution reads its input. Each tuple has an item for each spatial axis.

    `padding` is "valid", "same", or (before, after) for each axis. A transposed convolution ignores it.
    """

    size: tuple[int, ...]
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    padding: str | tuple[tuple[int, int], ...] = "valid"
    groups: int = 1
    is_transposed: bool = False


@dataclasses.dataclass(frozen=True)
class Product:
    """What a weight is multiplied with, so that `refine` can choose its codes.

    Attributes:
        inputs: The names of input sites. With several, each has an equal share of the weight's outputs.
        window: None for a dense layer.
        has_bias: Whether the layer has a bias for each output, which it passes through `layer_adapters.corrected`.
        after: The slot of another weight of the layer, if this one is multiplied with that one's result.
    """

    inputs: tuple[str, ...]
    window: Window | None = None
    has_bias: bool = False
    after: str | None = None


@dataclasses.dataclass(frozen=True)
class Description:
    """What can be quantized in a dense, convolution, embedding or attention layer, or why it has to stay float.

    `products` is by the slot of a weight. A weight without an entry, such as an embedding, is rounded to nearest.
    """

    sites: tuple[QuantizerSite, ...] = ()
    obstacle: str = ""
    is_built: bool = True
    products: Mapping[str, Product] = dataclasses.field(default_factory=dict)


class LayerAdapters(Part):
    """What `quantize_layers`, `freeze` and `load` need to work on the framework's own layers."""

    def copy_model(self, model: Any) -> Any:
        """A deep copy of any model, in which tied weights stay tied."""
        return copy.deepcopy(model)

    def describe(self, layer: Any) -> Description | None:
        """Describe a native dense, convolution, embedding or attention layer. Return None for any other module."""

    def attach(self, layer: Any, quantizers: Mapping[str, Any]) -> None:
        """Put quantizers in a layer's slots, and make it pass its tensors through `layer_adapters.quantized`.

        None empties a slot. A layer may get this call more than once.
        """
        raise InvalidType(f"The {self._backend} backend cannot quantize a native {type(layer).__name__}. Use mq.nn.")

    def finish(self, model: Any, modules: Mapping[str, Any]) -> None:
        """Adjust the whole model after `attach`, for example to switch off fast paths that bypass its layers."""

    def is_training(self, layer: Any) -> bool:
        """Whether the present call is for training, in a framework that can say so without a change of mode."""
        return False

    def hold_statistics(self, layer: Any, held: bool) -> None:
        """Freeze or release the running statistics of a native BatchNorm. Ignore other modules."""

    def match_names(
        self,
        saved: Iterable[str],
        own: Iterable[str],
        modules: Mapping[str, Any],
        ordered: Container[str] | None = None,
    ) -> dict[str, str]:
        """Map a checkpoint's paths to a model's, if the framework names identical models differently.

        `saved` and `own` name their variables, each in its model's order, and `modules` has the model's modules by
        path. If only some of the saved paths are known to be in order, `ordered` has those. The result also covers
        the modules that hold the variables. It is empty if no path is to be renamed.
        """
        return {}


class Pretrained(Part):
    """What models of Hugging Face's `transformers` need after `quantize_layers`."""

    def without_caches(self, model: Any) -> AbstractContextManager[Any]:
        """A block in which the model keeps nothing of a call for later ones, as a decoder does for generating."""
        return contextlib.nullcontext()

    def write_compressed(self, model: Any, folder: Path) -> list[str]:
        """Write a Hugging Face model in the format of `compressed-tensors`, and return notes for the user."""
        raise InvalidValue(
            f"The target 'compressed-tensors' is for PyTorch models, and the backend is {self._backend}. "
            "Call mq.save(model, path, packed=True) for a small file."
        )

    def read_compressed(self, model: Any, folder: Path) -> Any:
        """Load what `write_compressed` wrote, as a user would."""
        raise NotImplementedError

    def sample_inputs(self, model: Any) -> Any:
        """A batch that the model itself offers for trying it, or None."""

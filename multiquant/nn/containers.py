"""Modules that hold numbered children."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any, Self

from .._base.errors import InvalidType
from ..backend_api.contract import Norm, Tensor
from ..backend_api.dispatch import backend_of, framework_of
from ..ops.shapes import count
from .layers import ReLU, ReLU6
from .module import BACKEND, RUNTIME, Module
from .normalization import BatchNorm

_ACTIVATIONS = {ReLU: "relu", ReLU6: "relu6"}


class _Numbered(Module):
    def __init__(self, layers: Iterable[Module]) -> None:
        super().__init__()
        self._keys: tuple[str, ...] = ()
        for layer in layers:
            self.append(layer)

    def append(self, layer: Module) -> Self:
        """Add a layer at the end."""
        key = str(len(self._keys))
        setattr(self, key, self._checked(layer))
        self._keys += (key,)
        return self

    def _checked(self, layer: Any) -> Any:
        if not isinstance(layer, RUNTIME.MODULE_TYPE):
            hint = "Unpack it with *." if isinstance(layer, (list, tuple)) else "Use a layer, such as nn.ReLU()."
            raise InvalidType(f"{type(self).__name__} holds modules, but got {layer!r:.80}. {hint}")
        return layer

    def __len__(self) -> int:
        return len(self._keys)

    def __iter__(self) -> Iterator[Any]:
        return iter([getattr(self, key) for key in self._keys])

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [getattr(self, key) for key in self._keys[index]]
        return getattr(self, self._keys[index])

    def __setitem__(self, index: int, layer: Module) -> None:
        setattr(self, self._keys[index], self._checked(layer))


class ModuleList(_Numbered):
    """A list of layers, named 0, 1, ..., for `forward` to index or loop over."""

    def __init__(self, layers: Iterable[Module] = ()) -> None:
        super().__init__(layers)


class Sequential(_Numbered):
    """Layers, named 0, 1, ..., that run one after another."""

    def __init__(self, *layers: Module) -> None:
        super().__init__(layers)

    def forward(self, x: Tensor) -> Tensor:
        if self._can_be_merged() and self._tracer is None:
            return _run_merging(list(self), x)
        for key in self._keys:
            x = getattr(self, key)(x)
        return x


def _run_merging(layers: list[Any], x: Tensor) -> Tensor:
    """A BatchNorm and the ReLU after it take one fused pass in training, which saves a tensor."""
    merged = None
    for layer, follower in itertools.zip_longest(layers, layers[1:]):
        if merged is not None:
            x, merged = merged, None
        elif type(layer) is not BatchNorm or (merged := _merged(layer, follower, x)) is None:
            x = layer(x)
    return x


def _merged(norm: BatchNorm, follower: Any, x: Tensor) -> Tensor | None:
    if type(follower) not in _ACTIVATIONS or not (norm._can_be_merged() and follower._can_be_merged()):
        return None
    b = backend_of(x)
    if framework_of(x) != BACKEND or not b.fuses(x) or norm._live() is not True or b.dtype(x) != "float32":
        return None
    if b.shape(x)[-1:] != (norm.features,) or count(b.shape(x)[:-1]) < 2:
        return None
    state = Norm((norm.weight, norm.bias, norm.running_mean, norm.running_var), norm.eps, norm.momentum)
    fused = b.fused_activations(None, (), x, state, _ACTIVATIONS[type(follower)])
    return None if fused is None else fused[0]

"""Modules that hold numbered children."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

from .._base import InvalidType
from ..backend_api import Tensor
from .module import RUNTIME, Module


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
        for key in self._keys:
            x = getattr(self, key)(x)
        return x

    def _settings(self) -> dict[str, Any] | None:
        return {"layers": list(self)} if type(self) is Sequential else None

    @classmethod
    def _from_settings(cls, settings: dict[str, Any]) -> Self:
        return cls(*settings["layers"])

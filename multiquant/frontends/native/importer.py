"""What a backend's `importer` module provides."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol

from ...backend_api.contract import Array, Function, Shape, Tensor, Variable

if TYPE_CHECKING:
    from .session import Session


class Watcher(Protocol):
    """Follows one run of a model on tensors whose values mean nothing."""

    def watching(self) -> AbstractContextManager[Any]:
        """Pass each of the framework's operations to `Session.operation`."""

    def mark(self, tensor: Tensor, mark: Any) -> None:
        """Remember something for a tensor or variable, without keeping its memory in use."""

    def mark_of(self, tensor: Tensor) -> Any:
        """What was remembered, or None."""

    def stand_in(self, shape: Shape, like: Tensor) -> Tensor:
        """A new tensor that is cheap to make, of `like`'s dtype and on its device."""


class Importer(Protocol):
    # The name of the method that a native module computes in.
    METHOD: str
    # The start of the module names of the framework's own classes.
    PACKAGE: str
    # Layers that are translated whole, by their METHOD: each is `rule(session, layer, *args, **kwargs)`,
    # which gets symbols and arrays for tensors, and gives symbols or raises Missing.
    LAYERS: Mapping[Function, Function]

    def watcher(self, session: "Session") -> Watcher: ...

    def tensor(self, model: Any, array: Array) -> Tensor:
        """An input, on the model's device and at its precision."""

    def call(self, model: Any, inputs: Sequence[Tensor], training: bool) -> Any:
        """Run the model eagerly, without gradients. Modules that have a mode are in this one already."""

    def is_buffer(self, module: Any, variable: Variable) -> bool:
        """Whether a module's variable is state that never trains, as against a parameter, frozen or not."""

    def dropped(self, module: Any) -> list[str]:
        """What a graph cannot keep of this module itself, such as "a forward hook"."""

"""The base class of all layers and models."""

import types
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from .._base import Error, InvalidAttribute, InvalidType, InvalidValue, trees
from ..backend_api import (
    Flag,
    Tensor,
    Tools,
    Traced,
    Variable,
    backend_of,
    framework_of,
    numeric_array,
    selection,
    static,
)
from ..ops.arguments import differ, show
from .reserved import RESERVED, SETTINGS
from .state import first_variable, frozen, has_pending, held, modules, set_frozen

BACKEND = selection.backend()
RUNTIME = selection.runtime()
TOOLS: Tools = selection.part("tools")

if TYPE_CHECKING:
    from ..backend_api import Host
else:
    Host = RUNTIME.HOST


def Parameter(array: Any) -> Variable:
    """A trainable float32 variable of the backend. Assign it to an attribute of a module."""
    values = numeric_array(array, "The value of a Parameter")
    return RUNTIME.variable(values.astype(np.float32), trainable=True, buffer=False)


def Buffer(array: Any) -> Variable:
    """A variable that is saved but not trained. Assign it to an attribute of a module."""
    return RUNTIME.variable(numeric_array(array, "The value of a Buffer"), trainable=False, buffer=True)


class Module(Host):
    """A `torch.nn.Module`, `keras.layers.Layer` or `mindspore.nn.Cell`, by the backend.

    A subclass calls `super().__init__()`, assigns its layers and variables to attributes, and
    writes `forward`. It starts in training mode, and converts NumPy arrays that it is called on.
    """

    # Set only while a graph is being traced.
    _tracer: Any = None
    _traced_variables: tuple[str, ...] = ()
    # Whether `freeze` has frozen this module's own ranges or statistics.
    _held = False
    # Set on the parts of a graph model: the `simulate.scopes.Link` to that model.
    _link: Any = None

    def __init__(self) -> None:
        super().__init__()
        self._attach("_ready", True)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise InvalidType(f"{type(self).__name__} cannot be called, because it has no forward method. Write one.")

    def train(self, mode: bool = True) -> Self:
        """Put this module and all inside it in training mode, or with False in eval mode."""
        if not isinstance(mode, bool):
            raise InvalidType(f"train takes True or False, but got {mode!r:.80}. To train a model, call mq.fit.")
        for module in modules(self).values():
            RUNTIME.set_training(module, mode)
        return self

    def eval(self) -> Self:
        """Put this module and all inside it in eval mode."""
        return self.train(False)

    def assign(self, name: str, value: Tensor) -> None:
        """Write one of this module's parameters or buffers, also from a compiled `forward`."""
        variable = getattr(self, name) if hasattr(self, name) else None
        if isinstance(variable, Traced):
            variable.refuse(
                f"it assigns to {name!r}, but only built-in layers and quantizers can keep state in a graph. "
                "Use the model without tracing it"
            )
        _check_variable(isinstance(variable, np.ndarray) or framework_of(variable) != "", name)
        b = backend_of(variable, value)
        current = b.asarray(variable)
        value = b.asarray(value, current)
        _check_assignment(b.shape(value), b.shape(current), name)
        self._store(name, b.cast(value, b.dtype(current)))

    def _live(self) -> Flag:
        """Whether this call updates the module's ranges or statistics."""
        return False if self._held else self._mode()

    def _hold(self, held: bool) -> None:
        """Freeze or release this module's own ranges or statistics, if it has any."""
        own = RUNTIME.members(self)[0]
        if any(RUNTIME.is_buffer(own[name]) and not name.endswith(("draws", "calls")) for name in own):
            self._held = held

    def _frozen_parts(self) -> list[list[str]]:
        """The frozen parameters and the held modules inside this one, as JSON data for `_freeze_parts`."""
        return [[], []] if has_pending(self) else [list(frozen(self)), list(held(self))]

    def _freeze_parts(self, parts: list[list[str]]) -> None:
        if not has_pending(self):
            set_frozen(self, set(parts[0]), set(parts[1]))

    def _before_hooking(self) -> None:
        if self._link is not None:
            self._link.add_hook()

    def _check_change(self, name: str, value: Any) -> None:
        """Raise if a framework's tool must not put this child in place of an attribute."""

    def _check_alone(self, action: str) -> None:
        """Raise if a framework's tool must not treat this module as one that computes by itself."""

    def _check_reparametrizing(self, action: str) -> None:
        """Raise if a framework's tool must not compute one of this module's parameters from others."""

    def _restored(self) -> None:
        """Called on a copy or an unpickled module, once it has all its attributes."""

    def _settings(self) -> dict[str, Any] | None:
        """Modules and JSON data from which `_from_settings` makes a like module, or None for the constructor's."""
        return None

    @classmethod
    def _from_settings(cls, settings: dict[str, Any]) -> Self:
        return cls(**settings)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._tracer is not None:
            return self._tracer.call(self, args, kwargs)
        try:
            if not all([framework_of(value) == BACKEND for value in (*args, *kwargs.values())]):
                args, kwargs = trees.map_leaves(self._native, (args, kwargs))
            return super().__call__(*args, **kwargs)
        except Error as error:
            _locate(error, self)
            raise

    def _native(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            array = numeric_array(value, "A module's input")
            return array if BACKEND == "numpy" else RUNTIME.tensor(array, first_variable(self))
        if isinstance(value, Traced):
            value.refuse(
                f"it calls a {type(self).__name__} that is not part of the model. "
                "Make layers in __init__, and keep them in attributes or an nn.ModuleList"
            )
        if framework_of(value) not in ("", BACKEND):
            raise InvalidType(
                f"{type(self).__name__} got a {framework_of(value)} tensor, but the backend is {BACKEND}. "
                f"Pass mq.to_numpy(x), or set MULTIQUANT_BACKEND={framework_of(value)} before the program starts."
            )
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        is_member = _is_member(value)
        if "_ready" not in vars(self):
            if is_member:
                raise InvalidAttribute(f"{type(self).__name__} sets {name!r} too early. Call super().__init__() first.")
        elif name == "construct" and isinstance(value, types.MethodType) and value.__self__ is self:
            pass  # MindSpore's automatic mixed precision wraps the method
        elif name in RESERVED and (is_member or name not in SETTINGS):
            raise InvalidValue(
                f"{type(self).__name__} cannot have an attribute {name!r}: {RESERVED[name]} uses that name, "
                f"and a model has to run on every backend. Choose another, such as '{name}_'."
            )
        elif not name.startswith("_") and not is_member and any(map(_is_member, trees.leaves(value))):
            raise InvalidType(
                f"{type(self).__name__}.{name} is a plain {type(value).__name__} of layers or variables, which "
                "would not be trained or saved. Use nn.ModuleList, or give each an attribute of its own."
            )
        elif not is_member and value is not None and self._holds_variable(name):
            self._set_variable(name, value)
            return
        if is_member and vars(self).get(name, value) is None:
            delattr(self, name)  # so that members are ordered by when they were set, as on torch
        self._attach(name, value)

    def _holds_variable(self, name: str) -> bool:
        if self._tracer is not None:
            return name in self._traced_variables
        # The cheap tests come first, since the frameworks set their own attributes at every call.
        return hasattr(getattr(self, name, None), "shape") and name in RUNTIME.members(self)[0]

    def _set_variable(self, name: str, value: Any) -> None:
        """Handle `=` on a variable. As a plain attribute, the value would be left out of training and checkpoints."""
        if self._tracer is None and not RUNTIME.is_buffer(getattr(self, name)):
            raise InvalidType(
                f"{type(self).__name__}.{name} is a parameter, and a plain {type(value).__name__} in its place would "
                f"not be trained or saved. Call assign({name!r}, value) on the module, or give an nn.Parameter."
            )
        if self._tracer is None and TOOLS.REPLACES_BUFFERS and framework_of(value) == BACKEND:
            self._attach(name, value)
        else:
            self.assign(name, value)


def _is_member(value: Any) -> bool:
    return isinstance(value, RUNTIME.MODULE_TYPE) or RUNTIME.is_variable(value)


def _locate(error: Error, module: Module) -> None:
    """Start the message with the path of the failing layer, as seen from `module`."""
    origin, message = vars(error).setdefault("_origin", (module, str(error)))
    path = next((name for name, inner in modules(module).items() if inner is origin), "")
    if path:
        error.args = (f"In {path!r}: {message}",)


@static
def _check_variable(is_variable: bool, name: str) -> None:
    if not is_variable:
        raise InvalidValue(f"assign got {name!r}, which is no variable of this module. Make it an nn.Buffer first.")


@static
def _check_assignment(given: tuple[Any, ...], shape: tuple[Any, ...], name: str) -> None:
    if len(given) != len(shape) or any([differ(a, b) for a, b in zip(given, shape, strict=True)]):
        raise InvalidValue(f"assign got shape {show(given)} for {name!r}, which has shape {show(shape)}.")

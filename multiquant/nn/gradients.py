"""Gradients, in the same form on every backend."""

from collections.abc import Callable
from typing import Any

from .._base import InvalidType, InvalidValue
from ..backend_api import Function, Tensor, backend_of, framework_of, is_float, numeric_array, selection
from ..ops.arguments import show
from .state import build_pending, first_variable, parameters


def value_and_grad(fn: Function, wrt: Any = None) -> Callable[..., tuple[Tensor, Any]]:
    """Turn a function that returns a scalar into one that returns `(value, grads)`.

    Args:
        wrt: A model, to get a dict of gradients by parameter name. Without one, `grads` is a tuple
            with a gradient for each positional argument. Either way, any input that the value does not
            depend on gets a zero gradient.
    """
    if not callable(fn):
        raise InvalidType(f"value_and_grad takes a function, but got {fn!r:.80}. Pass the function uncalled.")

    def differentiated(*args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
        runtime = selection.runtime()

        def scalar(*args: Any) -> tuple[Tensor, tuple[()]]:
            return as_scalar(fn(*args, **kwargs), "The function given to value_and_grad"), ()

        if wrt is None:
            value, _, grads = runtime.gradients(scalar, [_native(arg, None, True) for arg in args], None)
            return value, tuple(grads)
        like = first_variable(wrt)
        args = tuple(_native(arg, like, False) for arg in args)
        build_pending(wrt, lambda: fn(*args, **kwargs))
        named = parameters(wrt)
        value, _, grads = runtime.gradients(scalar, args, list(named.values()))
        return value, dict(zip(named, grads, strict=True))

    return differentiated


def _native(value: Any, like: Any, always: bool) -> Any:
    framework = framework_of(value)
    if framework == selection.backend():
        return backend_of(value).asarray(value)
    if framework:
        raise InvalidType(
            f"value_and_grad got a {framework} tensor, but the backend is {selection.backend()}. "
            "Convert it with mq.tensor."
        )
    if not always and not hasattr(value, "__array__"):
        return value
    return selection.runtime().tensor(numeric_array(value, "Each argument to differentiate by"), like)


def as_scalar(value: Any, source: str) -> Tensor:
    if framework_of(value) == "":
        raise InvalidType(
            f"{source} returned {value!r:.80}, which has no gradient. Compute it with mq.ops, not with NumPy."
        )
    b = backend_of(value)
    value = b.asarray(value)
    if any(not isinstance(size, int) or size != 1 for size in b.shape(value)) or not is_float(b.dtype(value)):
        raise InvalidValue(
            f"{source} must return one float, but returned {b.dtype(value)} of shape {show(b.shape(value))}. "
            "Reduce it with ops.mean or ops.sum."
        )
    return b.reshape(value, ()) if value.ndim else value

"""Gradients and Adam on MindSpore."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from multiquant._base import trees
from multiquant.backend_api import Array, Function, Shape, Tensor, Variable, contract

from .framework import ms, ops
from .ops import to_numpy
from .runtime import devices

_ADAM = ops.Adam()
_LARGEST_STATISTIC = 2**16


def _copy(variable: Variable) -> Array | None:
    if not hasattr(variable, "_is_buffer") and variable.size > _LARGEST_STATISTIC:
        return None  # taken to be a frozen weight, which a native cell does not tell from its statistics
    if variable.dtype == ms.float32 and variable.is_contiguous():  # `asnumpy` has NumPy parse a format in Python
        return np.ndarray(variable.shape, np.float32, variable.get_bytes())
    return to_numpy(variable)


def _narrowed(labels: Tensor) -> Tensor:
    return labels.astype(ms.int32) if labels.dtype == ms.int64 else labels


class Training(contract.Training):
    COMPILERS: Mapping[str, Function] = {"mindspore.jit": ms.jit}

    def gradients(
        self, function: Function, args: Sequence[Tensor], variables: Sequence[Variable] | None
    ) -> tuple[Tensor, Any, list[Tensor]]:
        extras: list[Tensor] = []
        errors: list[BaseException] = []

        def scalar(*args: Tensor) -> Tensor:
            try:
                value, others = function(*args)
            except BaseException as error:  # raised through MindSpore, it would leave gradient recording on
                errors.append(error)
                return ms.Tensor(0.0)
            extras.extend(ops.stop_gradient(other) for other in others)
            return value

        if not (args if variables is None else variables):
            value, grads = scalar(*args), ()
        elif variables is not None:
            value, grads = ms.value_and_grad(lambda: scalar(*args), None, list(variables))()
        else:
            # Copies, so that one tensor passed twice gets each argument's own gradient.
            differentiated = ms.value_and_grad(
                lambda *args: scalar(*[arg.copy() for arg in args]), tuple(range(len(args)))
            )
            value, grads = differentiated(*[ops.stop_gradient(arg).copy() for arg in args])
        if errors:
            raise errors[0]
        return value, tuple(extras), list(grads) if isinstance(grads, tuple) else [grads]

    def adam(self, items: Sequence[tuple[Variable, ...]], rate: Tensor, eps: Tensor, betas: Shape) -> bool:
        if not all([x.dtype == ms.float32 for item in items for x in item[:2]]):
            return False
        # Powers of 0 switch off the bias correction in MindSpore's Adam.
        first, second, zero = (ms.Tensor(value, ms.float32) for value in (*betas, 0.0))
        for parameter, grad, mean, square in items:
            _ADAM(parameter, mean, square, zero, zero, rate, first, second, eps, grad)
        return True

    def adapted_loss(self, loss: Function) -> Function:
        """Some of MindSpore's losses take only int32 labels and others only int64, which only a call can tell."""
        wants_int32 = False

        def adapted(outputs: Any, labels: Any) -> Tensor:
            nonlocal wants_int32
            if not wants_int32:
                try:
                    return loss(outputs, labels)
                except (TypeError, RuntimeError) as error:
                    wants_int32 = "int32" in str(error).lower()
                    if not wants_int32:
                        raise
            return loss(outputs, trees.map_leaves(_narrowed, labels))

        return adapted

    def sums_of_squares(self, tensors: Sequence[Tensor]) -> Tensor:
        if not all([x.device == "CPU" and x.dtype == ms.float32 for x in tensors]):
            return super().sums_of_squares(tensors)
        # On views, since each of MindSpore's own operations takes longer to start than a small sum takes.
        views = [x.asnumpy().reshape(-1) for x in tensors]
        return np.array([np.einsum("i,i", view, view) for view in views], np.float32)

    def copies(self, variables: Sequence[Variable | None]) -> list[Any]:
        return [None if item is None else _copy(item) for item in variables]

    def wait(self) -> None:
        if "gpu" in devices():  # on a CPU it is not supported
            ms.runtime.synchronize()

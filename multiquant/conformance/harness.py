"""Registering and running conformance cases, and the assertions that they use."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .. import ops
from ..backend_api import Array, Function, Tensor, selection, tensor, to_numpy
from ..nn.gradients import value_and_grad

EAGER = "eager"


class Run:
    """One way of running functions on this process's backend: eagerly, or by one of its compilers."""

    def __init__(self, mode: str) -> None:
        self.mode = mode
        self.compile: Callable[[Function], Function] = selection.runtime().COMPILERS.get(mode, lambda f: f)
        self.has_gradients = trains(selection.backend())

    def passes(
        self, compiled: Function, inputs: Sequence[Array], upstream: Sequence[Array], wrt: Any = None
    ) -> tuple[list[Array], Any]:
        """A function's outputs, and the gradients of sum(output * upstream) if the backend has any."""
        if not self.has_gradients:
            return [to_numpy(output) for output in compiled(*map(tensor, inputs))], None
        outputs: list[Tensor] = []

        def total(*tensors: Tensor) -> Tensor:
            outputs[:] = compiled(*tensors)
            return sum(ops.sum(output * tensor(weight)) for output, weight in zip(outputs, upstream, strict=True))

        _, grads = value_and_grad(total, wrt)(*map(tensor, inputs))
        arrays = [to_numpy(grad) for grad in grads] if wrt is None else {k: to_numpy(g) for k, g in grads.items()}
        return [to_numpy(output) for output in outputs], arrays


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    check: Callable[[Run], None]
    compiles: bool
    needs_gradients: bool

    def applies(self, backend: str, mode: str) -> bool:
        return (self.compiles or mode == EAGER) and (trains(backend) or not self.needs_gradients)


CASES: list[Case] = []


def case(*, compiles: bool = True, needs_gradients: bool = False) -> Callable[[Function], Function]:
    def register(check: Function) -> Function:
        CASES.append(Case(check.__name__, check, compiles, needs_gradients))
        return check

    return register


def trains(backend: str) -> bool:
    return backend in selection.FRAMEWORKS


def modes() -> list[str]:
    return [EAGER, *selection.runtime().COMPILERS]


def random(*shape: int, seed: int = 0) -> Array:
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def same(what: str, actual: Any, expected: Any) -> None:
    """Assert equal values, shape and dtype kind. NaN equals NaN, and -0.0 equals 0.0."""
    close(what, actual, expected, 0.0)


def close(what: str, actual: Any, expected: Any, tolerance: float = 1e-5) -> None:
    """Like `same`, but values may differ by `tolerance` times the largest finite expected magnitude."""
    actual, expected = to_numpy(actual), np.asarray(expected)
    if actual.shape != expected.shape or (expected.dtype.kind == "f") != (actual.dtype == np.float32):
        raise AssertionError(f"{what}: got {actual.dtype} {actual.shape}, expected {expected.dtype} {expected.shape}")
    bound = tolerance * np.abs(expected[np.isfinite(expected)]).max(initial=0)
    wrong = ~np.isclose(actual, expected, rtol=0, atol=bound, equal_nan=True)
    if wrong.any():
        first = tuple(int(index) for index in np.argwhere(wrong)[0])
        raise AssertionError(
            f"{what}: {wrong.sum()} of {wrong.size} values differ; "
            f"at {first} got {actual[first]:.9g}, expected {expected[first]:.9g}"
        )


def holds(what: str, condition: Any) -> None:
    if not condition:
        raise AssertionError(f"it does not hold that {what}")

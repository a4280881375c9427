"""NumPy does not train, so its process is always the only worker."""

import contextlib
from typing import Any

from multiquant.backend_api.contract import Flag, Function, Shape, Tensor


def index() -> int:
    return 0


def count() -> int:
    return 1


def connect() -> None:
    pass


def unwrapped(model: Any) -> Any:
    return model


def replicas() -> int:
    return 1


def gather(x: Tensor, live: Flag) -> Tensor:
    return x[None]


def total(x: Tensor) -> Tensor:
    return x


def can_run_eagerly() -> bool:
    return True


def run_eagerly(update: Function, settings: Any, x: Tensor, state: Shape) -> Any:
    return update(settings, x, state)


def seeded_loaders(seed: int) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()

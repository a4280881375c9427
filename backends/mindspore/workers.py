"""Collectives by mindspore.communication: under msrun, or after the user's own `init`."""

import contextlib
import os
from typing import Any

from multiquant.backend_api.contract import Flag, Function, Shape, Tensor
from multiquant.backend_api.dispatch import static

from ..launching import is_worker_process
from . import exact
from .framework import is_compiling, ms, ops

_communication = ms.communication


def _is_connected() -> bool:
    return _communication.GlobalComm.INITED


def index() -> int:
    return _communication.get_rank() if _is_connected() else 0


@static
def count() -> int:
    return _communication.get_group_size() if _is_connected() else 1


def connect() -> None:
    pass


def unwrapped(model: Any) -> Any:
    return model


def replicas() -> int:
    return _replicas(is_compiling())


@static
def _replicas(compiling: bool) -> int:
    # Nothing marks a data-parallel step here. The nearest sign is that gradients are being recorded.
    return count() if _is_connected() and (compiling or exact.records_gradients()) else 1


def gather(x: Tensor, live: Flag) -> Tensor:
    row = ops.reshape(x, (1, -1))
    # A real branch, so that one worker can run a compiled graph alone in eval mode.
    rows = ops.AllGather()(row) if live else ops.tile(row, (count(), 1))
    return ops.reshape(rows, (count(),) + x.shape)


def total(x: Tensor) -> Tensor:
    return ops.AllReduce()(x)


def can_run_eagerly() -> bool:
    return not is_compiling()


def run_eagerly(update: Function, settings: Any, x: Tensor, state: Shape) -> Any:
    return update(settings, x, state)


def seeded_loaders(seed: int) -> contextlib.AbstractContextManager[Any]:
    return contextlib.nullcontext()


# msrun starts the same script once more as its scheduler, which stays in `init` until the job ends.
if os.environ.get("MS_ROLE") in ("MS_WORKER", "MS_SCHED") and is_worker_process() and not _is_connected():
    _communication.init()

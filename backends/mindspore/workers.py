"""Collectives by mindspore.communication: under msrun, or after the user's own `init`."""

import os

from multiquant.backend_api import Flag, Tensor, contract, static

from ..launching import is_worker_process
from .framework import is_compiling, ms, ops, records_gradients

_communication = ms.communication


def _is_connected() -> bool:
    return _communication.GlobalComm.INITED


@static
def _count() -> int:
    return _communication.get_group_size() if _is_connected() else 1


@static
def _replicas(compiling: bool) -> int:
    # Nothing marks a data-parallel step here. The nearest sign is that gradients are being recorded.
    return _count() if _is_connected() and (compiling or records_gradients()) else 1


@ms.jit_class
class Workers(contract.Workers):
    def index(self) -> int:
        return _communication.get_rank() if _is_connected() else 0

    def count(self) -> int:
        return _count()

    def replicas(self) -> int:
        return _replicas(is_compiling())

    def gather(self, x: Tensor, live: Flag) -> Tensor:
        row = ops.reshape(x, (1, -1))
        # A real branch, so that one worker can run a compiled graph alone in eval mode.
        rows = ops.AllGather()(row) if live else ops.tile(row, (_count(), 1))
        return ops.reshape(rows, (_count(),) + x.shape)

    def total(self, x: Tensor) -> Tensor:
        return ops.AllReduce()(x)

    def can_run_eagerly(self) -> bool:
        return not is_compiling()


# msrun starts the same script once more as its scheduler, which stays in `init` until the job ends.
if os.environ.get("MS_ROLE") in ("MS_WORKER", "MS_SCHED") and is_worker_process() and not _is_connected():
    _communication.init()

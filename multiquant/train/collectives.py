"""Plain values between workers, carried by the framework's collectives.

Every worker has to make the same calls in the same order. In a single process they cost nothing.
"""

import contextlib
import json
import os
import warnings
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import workers
from .._base import errors
from ..backend_api import Array, Tensor, selection, to_numpy

# Most messages fit in one round of this many bytes, with their length.
_ENVELOPE, _LENGTH = 256, 8
_LAUNCHERS = {"torch": ("torchrun", "TORCHELASTIC_RUN_ID"), "mindspore": ("msrun", "MS_ROLE")}


class WorkerFailed(errors.Error, RuntimeError):
    pass


def connect() -> None:
    if workers.count() > 1:
        workers.engine().connect()
        return
    for backend, (launcher, variable) in _LAUNCHERS.items():
        if variable in os.environ and backend != selection.backend():
            warnings.warn(
                f"This process was started by {launcher}, but the backend is {selection.backend()}, so each "
                f"worker trains alone. Set MULTIQUANT_BACKEND={backend} to train together.",
                stacklevel=3,
            )


def everyones(value: Any) -> list[Any]:
    """Each worker's JSON value, in their order."""
    if workers.count() == 1:
        return [value]
    return [json.loads(text) for text in everyones_bytes(json.dumps(value).encode())]


def first(value: Any) -> Any:
    return everyones(value if workers.index() == 0 else None)[0]


def everyones_bytes(content: bytes) -> list[bytes]:
    message = len(content).to_bytes(_LENGTH, "little") + content
    found = _gather(message[:_ENVELOPE], _ENVELOPE)
    ends = [_LENGTH + int.from_bytes(row[:_LENGTH], "little") for row in found]
    if max(ends) > _ENVELOPE:
        found = _gather(message, 1 << (max(ends) - 1).bit_length())  # few sizes, since engines keep a plan for each
    return [row[_LENGTH:end] for row, end in zip(found, ends, strict=True)]


def _gather(content: bytes, size: int) -> list[bytes]:
    words = selection.runtime().tensor(np.frombuffer(content.ljust(size, b"\0"), np.int32))
    with _connected():
        return [row.tobytes() for row in to_numpy(workers.engine().gather(words, True))]


def total(x: Tensor) -> Tensor:
    with _connected():
        return workers.engine().total(x)


def firsts_array(array: Array) -> Array:
    """The first worker's array of this shape and dtype, bit for bit."""
    # As a sum with zeros, whose traffic does not grow with the number of workers. float32 holds 16 bits exactly.
    halves = np.frombuffer(array.tobytes() + b"\0" * (array.nbytes % 2), np.uint16)
    summed = to_numpy(total(selection.runtime().tensor(halves.astype(np.float32) * (workers.index() == 0))))
    return np.frombuffer(summed.astype(np.uint16).tobytes(), array.dtype, array.size).reshape(array.shape)


@contextlib.contextmanager
def _connected() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise WorkerFailed(
            f"Worker {workers.index()} has lost the others: one has probably ended, so look at their output. "
            "Start the job again, and with checkpoint= it goes on from the last save."
        ) from error


@contextlib.contextmanager
def together() -> Iterator[list[Any]]:
    """If this block fails on one worker, it fails on all, so that none is left waiting.

    What a worker appends to the list that this gives, all have in it afterwards, in their order.
    """
    notes: list[Any] = []
    if workers.count() == 1:
        yield notes
        return
    try:
        yield notes
    except Exception as error:
        with contextlib.suppress(WorkerFailed):
            everyones([(type(error).__name__, str(error)), []])
        raise
    reports = everyones([None, notes])
    for index, (failure, _) in enumerate(reports):
        if failure is not None:
            name, message = failure
            if name in vars(errors):
                raise vars(errors)[name](f"On worker {index}: {message}")
            raise WorkerFailed(f"Worker {index} failed with {name}: {message}")
    notes[:] = [note for _, theirs in reports for note in theirs]


def checksum(*arrays: Array) -> int:
    value = 0
    for array in arrays:
        value = zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, value)
    return value

"""A file of TensorBoard events.

tensorboardX's own `SummaryWriter` writes from a thread. A full disk ends that thread, and training then waits for ever
on its queue. So this takes only the encoding from tensorboardX, and writes in the caller's thread.
"""

import contextlib
import secrets
import time
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from .._base import FileError, atomic
from .._base.paths import cause_and_fix

_SECONDS_BETWEEN_FLUSHES = 10


class EventFile:
    """A folder that cannot be written is an error at once. A later failure gives a warning, and ends only the log."""

    def __init__(self, folder: Path) -> None:
        self._name = repr(str(folder))
        self._writer: Any = None
        self._next_flush = 0.0
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # An absolute path, which tensorboardX cannot take for a bucket's address. The suffix keeps runs apart.
            self._path = folder.resolve() / f"events.out.tfevents.{int(time.time())}.{secrets.token_hex(4)}"
            atomic.check_writable(self._path)
        except OSError as error:
            cause = error.__cause__ if isinstance(error.__cause__, OSError) else error
            raise FileError(f"Cannot write to the folder {self._name}, the log_dir: {cause_and_fix(cause)}") from error

    @property
    def is_open(self) -> bool:
        return self._writer is not None

    def open(self) -> None:
        from tensorboardX import RecordWriter

        with self._given_up_on_failure():
            self._writer = RecordWriter(str(self._path))
        self._write(file_version="brain.Event:2")

    def add(self, step: int, summaries: Iterable[Any]) -> None:
        """Takes the results of functions in `tensorboardX.summary`."""
        self._write(step=step, summary={"value": [value for item in summaries for value in item.value]})

    def _write(self, **fields: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        if self.is_open:
            with self._given_up_on_failure():
                self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
        if time.monotonic() >= self._next_flush:
            self.flush()

    def flush(self) -> None:
        self._next_flush = time.monotonic() + _SECONDS_BETWEEN_FLUSHES
        if self.is_open:
            with self._given_up_on_failure():
                self._writer.flush()

    def close(self) -> None:
        writer, self._writer = self._writer, None
        if writer is not None:
            with self._given_up_on_failure():
                writer.close()

    @contextlib.contextmanager
    def _given_up_on_failure(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            writer, self._writer = self._writer, None
            if writer is not None:
                with contextlib.suppress(OSError):
                    writer.close()
            warnings.warn(
                f"Training goes on without its log, because the log_dir {self._name} can no longer be written: "
                f"{cause_and_fix(error)}",
                stacklevel=1,
            )

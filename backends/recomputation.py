"""Making activation checkpointing repeat a module's call exactly.

A framework runs a checkpointed function again for the backward pass, with its own random generator rewound. Our
ranges and random counters are buffers, so that run would round and drop other values than the first one did, and give
wrong gradients. So each call in a first run logs the module's buffers, and each call in a rerun starts from them and
leaves no change behind. No framework tells when it does either, but the call stack shows it.
"""

import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from multiquant._base import InvalidValue
from multiquant.backend_api import selection

# From a frame's local variables: a dict that lasts until the backward pass, and a key for the log in it. Or None.
Locate = Callable[[Any], tuple[dict[Any, Any], Any] | None]
_LOG = "_multiquant_log"
_COUNT = "_batches"  # what a BatchNorm without a momentum has averaged, which is a plain number


def kept_on(owner: Any, key: Any = None) -> tuple[dict[Any, Any], Any]:
    return vars(owner).setdefault(_LOG, {}), key


@dataclasses.dataclass(frozen=True)
class Recomputation:
    """One framework's checkpointing.

    Attributes:
        module: The Python module that implements it.
        first_runs, reruns: Its functions that make those runs, by qualified name.
        save: Copies the state of a module and of all inside it.
        load: Puts such a copy back.
    """

    module: str
    first_runs: Mapping[str, Locate]
    reruns: Mapping[str, Locate]
    save: Callable[[Any], Any]
    load: Callable[[Any], None]

    def run(self, module: Any, call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        logs, replay = self._enclosing_runs()
        if not logs and replay is None:
            return call(*args, **kwargs)
        now = self.save(module)
        start = now if replay is None else _next_state(replay, module)
        for log in logs:
            log.append((id(module), start))
        if replay is None:
            return call(*args, **kwargs)
        self.load(start)
        try:
            return call(*args, **kwargs)
        finally:
            self.load(now)

    def logs_calls(self) -> bool:
        logs, replay = self._enclosing_runs()
        return bool(logs) or replay is not None

    def _enclosing_runs(self) -> tuple[list[list[Any]], Iterator[Any] | None]:
        """The logs of the first runs around this call, and the rest of the log of a rerun around those."""
        logs, frame = list[list[Any]](), sys._getframe(1).f_back
        while frame is not None and frame.f_code is not _RUN:  # an outer module has seen to the runs around it
            if frame.f_globals.get("__name__") == self.module:
                name, own = frame.f_code.co_qualname, frame.f_locals
                if name in self.reruns and (place := self.reruns[name](own)):
                    return logs, own.setdefault(_LOG, iter(place[0].get(place[1], ())))
                if name in self.first_runs and (place := self.first_runs[name](own)):
                    logs.append(own.setdefault(_LOG, []))
                    place[0][place[1]] = logs[-1]
            frame = frame.f_back
        return logs, None


_RUN = Recomputation.run.__code__


def _next_state(replay: Iterator[Any], module: Any) -> Any:
    called, state = next(replay, (None, None))
    if called != id(module):
        raise InvalidValue(
            f"Activation checkpointing runs a {type(module).__name__} again whose first run is not known, so the "
            "gradients would be wrong. Call the same modules in both runs, and compile around the checkpoint, not "
            "inside it."
        )
    return state


def save_buffers(module: Any, copy: Callable[[Any], Any]) -> list[tuple[Any, str, Any]]:
    """(owner, name, value) for the buffers of our modules. The framework's own layers keep their own ways."""
    runtime = selection.runtime()
    variables, children = runtime.members(module)
    own = variables.items() if isinstance(module, runtime.HOST) else ()
    saved = [(module, name, copy(variable)) for name, variable in own if runtime.is_buffer(variable)]
    if hasattr(type(module), "_next_momentum"):
        saved.append((module, _COUNT, getattr(module, _COUNT)))
    return saved + [item for child in children.values() for item in save_buffers(child, copy)]


def load_buffers(saved: list[tuple[Any, str, Any]]) -> None:
    for owner, name, value in saved:
        (owner._attach if name == _COUNT else owner._store)(name, value)

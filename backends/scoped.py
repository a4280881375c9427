"""Settings that last for one block."""

import contextlib
import threading
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any


@contextlib.contextmanager
def temporarily(settings: MutableMapping[str, Any], **changes: Any) -> Iterator[None]:
    """Change some entries of `os.environ`, or of `vars()` of a thread-local object, and restore them afterwards."""
    before = {name: settings[name] for name in changes if name in settings}
    settings.update(changes)
    try:
        yield
    finally:
        for name in changes:
            settings.pop(name, None)
        settings.update(before)


class SharedSetting:
    """A setting of the whole process, which holds from the first thread's entry to the last one's exit."""

    def __init__(self, block: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self._block, self._users, self._lock, self._undo = block, 0, threading.Lock(), contextlib.ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if not self._users:
                self._undo.enter_context(self._block())
            self._users += 1

    def __exit__(self, *error: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()

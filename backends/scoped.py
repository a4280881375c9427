"""Settings that last for one block."""

import contextlib
from collections.abc import Iterator, MutableMapping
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

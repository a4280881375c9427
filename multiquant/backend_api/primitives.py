"""Each backend's `Ops`, as an attribute that loads at first use.

Compilers cannot follow an import, but they do read a module's attributes, so the first use may
come from inside compiled code.
"""

from . import selection
from .contract import Ops


def __getattr__(name: str) -> Ops:
    if name not in selection.BACKENDS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = selection.load(name).OPS
    return globals()[name]

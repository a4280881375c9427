"""Giving a native model's variables other values for a moment, to see what depends on them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from ...backend_api import Array, Importer, Variable, to_numpy


@contextlib.contextmanager
def overwritten(
    importer: Importer, variables: Mapping[str, Variable], other: Callable[[Array], Array]
) -> Iterator[list[str]]:
    """A block in which each variable holds `other` of its value. It gives the names of those that are not read-only."""
    before = {}
    try:
        for name, variable in variables.items():
            value = to_numpy(variable)
            with contextlib.suppress(RuntimeError):
                importer.overwrite(variable, np.asarray(other(value)))
                before[name] = value
        yield list(before)
    finally:
        for name, value in before.items():
            importer.overwrite(variables[name], value)

"""The whole contract between the library and a backend, which is a package `backends/NAME`.

required.py is what every backend provides: tensor primitives, variables, and a base class for modules.
optional.py and layers.py are what a backend may add, in parts that each have defaults.

A backend holds no quantization policy, and may assume that its arguments have been checked.
"""

from . import optional, required
from .layers import *  # noqa: F403
from .optional import *  # noqa: F403
from .required import *  # noqa: F403


class Ops(required.RequiredOps, optional.Kernels):
    """The type of `backend_of(x)`: a backend's `OPS`, to which `selection.load` has added its kernels."""


class Runtime(required.RequiredRuntime, optional.Training):
    """The type of `selection.runtime()`: a backend's `RUNTIME`, with its training part added in the same way."""

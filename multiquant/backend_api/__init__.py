"""The seam between the library and a framework: the contract, and how a backend is chosen."""

from .contract import *  # noqa: F403
from .dispatch import *  # noqa: F403

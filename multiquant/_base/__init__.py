"""Helpers that know nothing of tensors or quantization: errors, argument checks, trees, files and random numbers."""

from .atomic import as_path as as_path
from .errors import *  # noqa: F403

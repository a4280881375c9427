"""Helpers that know nothing of tensors or quantization: errors, argument checks, trees, files and random numbers."""

from .errors import *  # noqa: F403
from .paths import as_path as as_path

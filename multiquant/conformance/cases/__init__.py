"""Importing this registers every case.

A compiled function has to be a `def` that `mindspore.jit` can read. Each case packs many checks
into one such function, because compiling takes far longer than running.
"""

from . import (
    compat,
    fixed_point,
    float_formats,
    functions,
    integers,
    layers,
    models,
    operations,
    quantizers,
    refining,
    training,
    transformers,
    vision_and_audio,
)

__all__ = [
    "compat",
    "fixed_point",
    "float_formats",
    "functions",
    "integers",
    "layers",
    "models",
    "operations",
    "quantizers",
    "refining",
    "training",
    "transformers",
    "vision_and_audio",
]

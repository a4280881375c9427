"""A recorded run as a file of test vectors. docs/integers.md has its layout."""

import dataclasses
import io
import json
from typing import Any

import numpy as np

from .model import IntegerModel

# Version 2 names a runtime's arithmetic. A reader of version 1 would take such steps for the library's own.
FORMAT_VERSION = 2


def as_npz(model: IntegerModel) -> bytes:
    """The recorded run as .npz bytes. Keys use step indices, since a user's step name could be an unsafe path."""
    steps = [
        {key: getattr(step, key) for key in ("name", "op", "inputs", "outputs", "attrs")}
        | {"arrays": list(step.arrays), "recorded": list(model.records[step.name])}
        for step in model.steps
    ]
    manifest: dict[str, Any] = {
        "inputs": model._program.inputs,
        "outputs": model._program.outputs,
        "values": {name: dataclasses.asdict(value) for name, value in model.values.items()},
        "steps": steps,
    }
    if model.arithmetic is not None:
        manifest |= {"arithmetic": model.arithmetic, "input_rounding": model._program.input_rounding}
    version = 1 if model.arithmetic is None else FORMAT_VERSION
    entries: dict[str, Any] = {"format_version": np.int32(version), "manifest": np.array(json.dumps(manifest))}
    for index, step in enumerate(model.steps):
        entries |= {f"{index}/{key}": array for key, array in (step.arrays | model.records[step.name]).items()}
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **entries)
    return buffer.getvalue()

"""A recorded run as a file of test vectors. docs/integers.md has its layout."""

import dataclasses
import io
import json
from typing import Any

import numpy as np

from .model import IntegerModel

FORMAT_VERSION = 1


def as_npz(model: IntegerModel) -> bytes:
    """The recorded run as .npz bytes. Keys use step indices, since a user's step name could be an unsafe path."""
    steps = [
        {key: getattr(step, key) for key in ("name", "op", "inputs", "outputs", "attrs")}
        | {"arrays": list(step.arrays), "recorded": list(model.records[step.name])}
        for step in model.steps
    ]
    manifest = {
        "inputs": model._program.inputs,
        "outputs": model._program.outputs,
        "values": {name: dataclasses.asdict(value) for name, value in model.values.items()},
        "steps": steps,
    }
    entries: dict[str, Any] = {"format_version": np.int32(FORMAT_VERSION), "manifest": np.array(json.dumps(manifest))}
    for index, step in enumerate(model.steps):
        entries |= {f"{index}/{key}": array for key, array in (step.arrays | model.records[step.name]).items()}
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **entries)
    return buffer.getvalue()

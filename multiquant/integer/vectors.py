"""A recorded run as a file of test vectors. docs/integers.md has its layout."""

import dataclasses
import io
import json
from typing import Any

import numpy as np

from .model import IntegerModel
from .program import Step

# Version 2 names a runtime's arithmetic. A reader of version 1 would take such steps for the library's own.
FORMAT_VERSION = 2


def _described(step: Step) -> dict[str, Any]:
    fields = {key: getattr(step, key) for key in ("name", "op", "inputs", "outputs", "attrs")}
    return fields | {"arrays": list(step.arrays)} | ({"body": list(map(_described, step.body))} if step.body else {})


def as_npz(model: IntegerModel) -> bytes:
    """The recorded run as .npz bytes. Keys use step indices, since a user's step name could be an unsafe path."""
    steps = [_described(step) | {"recorded": list(model.records[step.name])} for step in model.steps]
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
        for place, inner in enumerate(step.body):
            entries |= {f"{index}/{place}/{key}": array for key, array in inner.arrays.items()}
    buffer = io.BytesIO()
    np.savez_compressed(buffer, **entries)
    return buffer.getvalue()

"""Writes the files in tests/frozen/VERSION. Run it once for a release, with that release's code, on each backend:

    MULTIQUANT_BACKEND=numpy python tests/freeze.py tests/frozen/0.1.0

NumPy writes a model for each op and each kind of spec, and each framework its unfinished runs.
"""

import dataclasses
import json
import shutil
import sys
import tempfile
from pathlib import Path

import frozen_runs
import numpy as np
from float_recipes import RECIPES

import multiquant as mq
from multiquant import nn, ops
from multiquant.conformance import graphs

SPECS = [
    ("float", "float"),
    ("int8", "int8"),
    ("int8/channel/full", "uint8/narrow"),
    ("uint8/channel", "uint8/minmax"),
    ("int4/channel", "uint4"),
    ("int2/mse", "uint3/mse"),
    ("int6/percentile(99)", "int7/percentile"),
    ("int12/channel", "uint16/last"),
    ("int5/channel/pow2", "uint8/ema(0.9)/pow2"),
    ("int8/fixed(-2,2)", "int8/fixed(-6,6)"),
    ("int8/channel/stochastic", "uint8/stochastic"),
    ("binary", "uint8"),
    ("binary/channel", "binary"),
    ("ternary/channel", "int16"),
    ("dorefa1", "dorefa1"),
    ("dorefa3", "dorefa4"),
    ("int4/group2", "float"),
    ("uint4/group3", "uint8/channel"),
    ("int8/channel", "uint8/dynamic"),
    ("int8/group4", "int8/token/dynamic"),
]


def small_net(g):
    layers = nn.Conv1d(2, 3, 2), nn.BatchNorm(3), nn.Flatten(), nn.Linear(6, 4), nn.Linear(4, 3)
    return nn.Sequential(*layers), [(3, 2)]


def models():
    recipes = {name: (recipe, None) for name, recipe in (graphs.OPERATIONS | RECIPES | {"net": graphs.net}).items()}
    recipes |= {f"{w} {a}".replace("/", "-"): (small_net, mq.Config(w, a)) for w, a in SPECS}
    for name, (recipe, config) in recipes.items():
        yield name, *graphs.quantized(recipe, 0, config, samples=2)
    x = np.random.default_rng(0).normal(size=(2, 3)).astype(np.float32)
    net = nn.Sequential(nn.Dropout(0.5), nn.Linear(3, 2, weight_quant="int4", input_quant="int8/fixed(-4,4)"))
    yield "dropout and quantize", mq.calibrate(mq.quantize(net, example=x), x), (x,)
    cell = graphs.Lambda(lambda x, h, dense: (ops.tanh(dense(x) + h),), nn.Linear(3, 3))
    q = mq.quantize(cell, example=(x, x), state={"input_1": "output"})
    yield "carried state", mq.calibrate(q, (x, x / 4)), (x, x / 4)


def program_of(q):
    """The integer program as arrays by name, one of them JSON text. It is empty if the model has no such program."""
    try:
        program = mq.convert(q)
    except mq.Error:
        return {}
    steps = [[step.name, step.op, step.inputs, step.outputs, step.attrs] for step in program.steps]
    fields = ("shape", "dtype", "scale", "zero_point", "qmin", "qmax", "binary")
    values = {name: [dataclasses.asdict(value)[key] for key in fields] for name, value in program.values.items()}
    arrays = {f"step{i}.{key}": x for i, step in enumerate(program.steps) for key, x in step.arrays.items()}
    return arrays | {"program": np.array(json.dumps([steps, values], sort_keys=True).encode())}


def outputs_of(q, inputs):
    outputs = mq.predict(q, inputs)
    return list(outputs) if isinstance(outputs, (tuple, list)) else [outputs]


def results_of(q, inputs):
    arrays = {f"input{index}": x for index, x in enumerate(inputs)}
    return arrays | {f"output{index}": y for index, y in enumerate(outputs_of(q, inputs))} | program_of(q)


def freeze_models(folder):
    for name, q, inputs in models():
        mq.save(q, folder / f"{name}.safetensors")
        np.savez(folder / f"{name}.npz", **results_of(q, inputs))


def freeze_runs(folder):
    for name in frozen_runs.CONFIGS:
        stem, q = folder / f"{mq.backend()} {name}", frozen_runs.quantized(name)
        frozen_runs.fit(q, f"{stem}.safetensors", callback=lambda history: True)
        results = results_of(q, frozen_runs.data()[:1]) | {"nodes": [row["name"] for row in mq.summary(q).rows]}
        losses = frozen_runs.fit(q, shutil.copy(f"{stem}.safetensors", folder / "resumed"))["loss"]
        (folder / "resumed").unlink()
        np.savez(f"{stem}.npz", **results, losses=losses)


if __name__ == "__main__":
    mq.seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        (freeze_models if mq.backend() == "numpy" else freeze_runs)(Path(scratch))
        shutil.make_archive(f"{sys.argv[1]}/{mq.backend()}", "zip", scratch)

import contextlib
import importlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import multiquant as mq
from multiquant import nn
from multiquant._base import trees
from multiquant.ptq.calibrate import calibrate_unchecked

ROOT = Path(__file__).parent.parent
STARTUP = ROOT / "tests/startup"
FRAMEWORKS = ("torch", "tensorflow", "mindspore")
SLOW_BACKENDS = ("tensorflow", "mindspore")  # the same test takes them five to ten times as long as torch
FORMATS = ("onnx", "tflite")


def environment(**variables):
    """For a process that imports this checkout, with no backend chosen but by the keywords."""
    inherited = {key: value for key, value in os.environ.items() if not key.startswith(("MULTIQUANT_", "TL_", "TF_"))}
    return inherited | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(STARTUP)])} | variables


def python(*arguments, executable=sys.executable, **variables):
    command = [executable, *map(str, arguments)]
    return subprocess.run(command, env=environment(**variables), capture_output=True, text=True)


def without_frameworks(*arguments, before="", **variables):
    """The multiquant command, in a process that cannot import a framework."""
    blocked = f"import sys; sys.modules.update(dict.fromkeys({(*FRAMEWORKS, 'keras', 'numba')}))"
    return python(
        "-c", f"{blocked}\nfrom multiquant.cli import main\n{before}\nsys.exit(main())", *arguments, **variables
    )


def succeeded(result):
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-3000:]
    return result.stdout


@contextlib.contextmanager
def refused(kind, *phrases):
    with pytest.raises(kind) as caught:
        yield
    assert isinstance(caught.value, mq.Error), repr(caught.value)
    for phrase in phrases:
        assert phrase in str(caught.value)


def array(values):
    return np.array(values, np.float32)


def random(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def span(low, high, *shape):
    """Samples of `shape` whose values run from low to high."""
    return np.linspace(low, high, 64, dtype=np.float32).reshape(-1, *[1] * len(shape)) * np.ones(shape, np.float32)


def model(function, **members):
    """A module whose `forward` is `function(self, ...)`."""
    made = type("Model", (nn.Module,), {"forward": function})()
    for name, member in members.items():
        setattr(made, name, member)
    return made


def native(function):
    mq.tensor(0)
    framework = importlib.import_module(mq.backend())
    if mq.backend() == "tensorflow":
        return type("Net", (framework.keras.Model,), {"call": lambda self, x: function(x)})()
    base, method = (framework.nn.Module, "forward") if mq.backend() == "torch" else (framework.nn.Cell, "construct")
    return type("Net", (base,), {method: lambda self, x: function(x)})()


def with_state(module, values):
    state = mq.state_dict(module)
    assert values.keys() <= state.keys()
    changed = {name: np.broadcast_to(array(value), state[name].shape) for name, value in values.items()}
    mq.load_state_dict(module, state | changed)
    return module


def calibrated(module, inputs, config=None):
    return calibrate_unchecked(mq.quantize(module, config, example=inputs), inputs)


def rows(module):
    return {row["name"]: row for row in mq.summary(module).rows}


def assert_same_state(actual, expected):
    assert actual.keys() == expected.keys()
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], err_msg=name, strict=True)


def small_net():
    return nn.Sequential(
        nn.Conv2d(1, 4, 3, stride=2, padding="same", bias=False),
        nn.BatchNorm(4),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(64, 10),
    )


def few_digits(count=128):
    (x, y), _ = mq.datasets.digits()
    return x[:count], y[:count]


def simulated(q, *inputs):
    """Eval mode's float simulation, which a compiled graph gets."""
    from multiquant.simulate.graph_model import simulate

    with mq.nn.state.mode(q, False), np.errstate(all="ignore"):
        return trees.map_leaves(mq.to_numpy, q._pack(simulate(q, [mq.tensor(x) for x in inputs])))


def from_file(path, *inputs):
    """An exported file's outputs, with its runtime used as its own docs say."""
    names = ["input", *(f"input_{index}" for index in range(1, len(inputs)))]
    feed = {name: x.astype(np.float32) if x.dtype.kind == "f" else x for name, x in zip(names, inputs, strict=True)}
    if path.endswith(".onnx"):
        import onnxruntime

        return onnxruntime.InferenceSession(path).run(None, feed)
    from ai_edge_litert.interpreter import Interpreter

    feed = {name: x.astype(np.int32) if x.dtype == np.int64 else x for name, x in feed.items()}
    outputs = Interpreter(path).get_signature_runner()(**feed)
    return [outputs[name] for name in sorted(outputs)]


def everywhere(q, inputs, weights="int8"):
    """A model's output by predict, by convert and from both files; TFLite's spec has no place for some weights."""
    inputs = inputs if isinstance(inputs, tuple) else (inputs,)
    formats = FORMATS[:1] if weights.startswith(("uint8", "int16")) else FORMATS
    files = [from_file(mq.export(q, f"model.{suffix}").path, *inputs)[0] for suffix in formats]
    return [mq.predict(q, inputs), mq.convert(q)(*inputs), *files]


def assert_near(q, inputs, expected, weights="int8"):
    """Within two steps of the output's grid, by predict, by convert and from both files."""
    for result in everywhere(q, inputs, weights):
        np.testing.assert_allclose(result, expected, rtol=0, atol=2 * mq.convert(q).outputs[0].scale)

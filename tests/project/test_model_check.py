import json
from pathlib import Path

import pytest
from helpers import FRAMEWORKS, python, succeeded

SCRIPT = """
import numpy as np
import multiquant as mq
from multiquant import nn, ops

x = np.random.default_rng(0).normal(size=(8, 6)).astype("float32")


class Signs(nn.Module):
    def forward(self, w):
        return ops.sign(w) * w.std()  # torch divides by n - 1, and NumPy by n


def differing():
    net = nn.Sequential(nn.Linear(6, 5), nn.ReLU(), nn.Linear(5, 4), nn.ReLU(), nn.Linear(4, 3))
    return mq.quantize(net, mq.Config(overrides={"2": {"weights": Signs()}}), example=x), x


def native():
    import torch

    net = torch.nn.Sequential(torch.nn.Linear(6, 5), torch.nn.BatchNorm1d(5), torch.nn.ReLU())
    return mq.calibrate(mq.quantize(net, example=x), x), torch.tensor(x)


def only_a_model():
    return nn.Linear(6, 3)


def no_samples():
    return nn.Linear(6, 3), x[:0]


def wrong_width():
    return nn.Linear(7, 3), x


def raising():
    return {}["key"]


def crashing():
    import os

    os._exit(3)


if __name__ == "__main__":
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(4, 4, 3, padding="same", bias=False), nn.BatchNorm(4)

        def forward(self, x):
            return ops.relu(x + self.norm(self.conv(x)))

    (images, _), _ = mq.datasets.digits()
    net = nn.Sequential(nn.Conv2d(1, 4, 3, stride=2), Block(), nn.GlobalAvgPool(), nn.Dropout(0.2), nn.Linear(4, 10))
    mq.save(mq.calibrate(mq.quantize(net, example=images), images[:64]), "resnet.safetensors")
    mq.save(net, "state.safetensors")
"""


@pytest.fixture(autouse=True)
def script(seeded_in_a_scratch_folder):
    Path("net.py").write_text(SCRIPT)


def check(source, *backends, options=("--eager",)):
    chosen = [word for name in backends for word in ("--backend", name)]
    return python("-m", "multiquant", "conformance", "--model", source, *chosen, *options)


def assert_a_resnet_passes(options, modes):
    succeeded(python("net.py", MULTIQUANT_BACKEND="numpy"))
    rows = json.loads(succeeded(check("resnet.safetensors", options=("--json", *options))))["results"]
    assert [row["backend"] for row in rows if row["mode"] == "eager"] == [*FRAMEWORKS, "numpy"]
    assert {row["mode"] for row in rows} == modes
    for row in rows:
        kinds = ("outputs", "state") if row["backend"] == "numpy" else ("outputs", "gradients", "state")
        assert all(row[kind]["ok"] for kind in kinds)
    assert any(row["gradients"] and row["gradients"]["difference"] > 0 for row in rows)


@pytest.mark.slow
def test_a_checkpoint_passes_on_every_backend():
    assert_a_resnet_passes(["--eager"], {"eager"})


@pytest.mark.slow
@pytest.mark.thorough
def test_a_checkpoint_passes_under_every_compiler():
    assert_a_resnet_passes([], {"eager", "torch.compile", "tf.function", "XLA", "mindspore.jit"})


@pytest.mark.slow
def test_a_model_that_differs_fails_at_the_right_node():
    result = check("net.py:differing", "numpy", "torch")
    assert (result.returncode, result.stderr) == (1, "")
    assert "numpy (eager): The first node that differs is '2': in training step 1, its result is off" in result.stdout
    assert "FAILED" in result.stdout and "1 passed, 1 failed" in result.stdout


@pytest.mark.slow
def test_a_native_model_is_built_on_its_own_framework_and_checked_as_a_graph():
    text = succeeded(check("net.py:native", "numpy", "torch"))
    assert "It was traced on torch" in text and "2 passed, 0 failed" in text


@pytest.mark.parametrize(
    ("source", "phrase"),
    [
        ("gone.safetensors", "no file 'gone.safetensors'"),
        ("gone.py:build", "no file 'gone.py'"),
        ("notes.txt", "notes.txt"),
        ("net.py", "Write net.py:NAME"),
        ("net.py:difering", "has no function 'difering'"),
        ("broken.py:build", "'broken.py' is not valid Python"),
        ("net.py:x", "net.py:x is not a function"),
        ("net.py:only_a_model", "returns Linear. Return a model and an example"),
        ("net.py:no_samples", "Return an array with the batch axis first"),
        ("net.py:wrong_width", "7"),
        ("net.py:raising", "KeyError: 'key' (net.py, line 39)"),
    ],
)
def test_a_bad_source_is_refused(source, phrase):
    Path("notes.txt").write_text("no checkpoint")
    Path("broken.py").write_text("def build(:")
    result = check(source, "numpy")
    assert (result.returncode, result.stdout) == (2, "")
    assert phrase in result.stderr and "Traceback" not in result.stderr


def test_a_checkpoint_needs_a_graph_and_excludes_the_built_in_cases():
    succeeded(python("net.py", MULTIQUANT_BACKEND="numpy"))
    result = check("state.safetensors")
    assert result.returncode == 2 and "no graph" in result.stderr and "script.py:function" in result.stderr
    result = check("resnet.safetensors", options=("--case", "conv"))
    assert result.returncode == 2 and "Leave one of the two out" in result.stderr


def test_a_process_that_dies_is_a_failure():
    result = check("net.py:crashing", "numpy")
    assert result.returncode == 1 and "could not run" in result.stdout

import pytest
from helpers import FRAMEWORKS, python, succeeded

SHOW = "import multiquant as mq; print(mq.backend())"
# A None in sys.modules makes Python treat a package as not installed.
WITHOUT = "import sys; sys.modules.update(dict.fromkeys({!r})); "


@pytest.mark.parametrize(
    ("program", "environment", "expected"),
    [
        (SHOW, {"MULTIQUANT_BACKEND": " TF "}, "tensorflow"),
        (SHOW, {"MULTIQUANT_BACKEND": "ms", "TL_BACKEND": "torch"}, "mindspore"),
        (SHOW, {"MULTIQUANT_BACKEND": "", "TL_BACKEND": "PyTorch"}, "torch"),
        (SHOW, {}, "torch"),
        ("from multiquant import nn, ops; import mindspore; " + SHOW, {}, "mindspore"),
        (WITHOUT.format(["torch"]) + SHOW, {}, "tensorflow"),
        (WITHOUT.format(FRAMEWORKS) + SHOW, {}, "numpy"),
        ("import os, multiquant as mq; mq.backend(); os.environ['MULTIQUANT_BACKEND'] = 'tf'; " + SHOW, {}, "torch"),
    ],
)
def test_the_backend_is_chosen_once_at_first_need(program, environment, expected):
    assert succeeded(python("-c", program, **environment)).strip() == expected


@pytest.mark.parametrize(
    ("program", "environment", "phrases"),
    [
        (SHOW, {"MULTIQUANT_BACKEND": "tensorflw"}, ["InvalidValue", "'tensorflw'", "closest is 'tensorflow'"]),
        (WITHOUT.format(["torch"]) + SHOW, {"MULTIQUANT_BACKEND": "torch"}, ["MissingPackage", '".[torch]"']),
        ("import multiquant as mq; mq.tensor(1)", {"MULTIQUANT_DEVICE": "tpu"}, ["'tpu'", "cpu or gpu"]),
    ],
)
def test_a_bad_choice_is_explained(program, environment, phrases):
    last_line = python("-c", program, **environment).stderr.splitlines()[-1]
    assert all(phrase in last_line for phrase in phrases), last_line


def test_importing_loads_no_framework_and_prints_nothing():
    program = "import sys, multiquant as mq; from multiquant import nn, ops, quant, optim; mq.Config(); ops.relu([1.0])"
    result = python("-c", f"{program}; assert not {{'numba', 'keras', *{FRAMEWORKS}}} & set(sys.modules)")
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


ALL_AT_ONCE = """
import keras, mindspore, numpy, pytest, tensorflow, torch
import multiquant as mq

values = numpy.float32([0.25, 0.75])
mq.ops.relu(mindspore.Tensor(values))
for make in (numpy.array, torch.tensor, tensorflow.constant, mindspore.Tensor):
    y = mq.quant.fake_quant(mq.ops.relu(make(values)), 0.5, 0, -3, 3)
    assert type(y) is type(make(values)) and mq.to_numpy(y).tolist() == [0, 1]
assert mq.to_numpy(keras.Variable(values)).tolist() == values.tolist()
with pytest.raises(TypeError, match="both a torch tensor and a tensorflow tensor"):
    mq.ops.maximum(torch.tensor(values), tensorflow.constant(values))
with pytest.raises(TypeError, match="got a mindspore tensor, but the backend is torch"):
    mq.nn.Linear(2, 2)(mindspore.Tensor(values))
"""


@pytest.mark.slow
def test_functions_serve_every_framework_and_modules_only_their_own():
    succeeded(python("-c", ALL_AT_ONCE, MULTIQUANT_BACKEND="torch"))


FIRST_USE_COMPILED = {
    "torch": "import torch; print(torch.compile(f, fullgraph=True, backend='eager')(torch.tensor([0.75])).numpy())",
    "tensorflow": "import tensorflow as tf; print(tf.function(f)(tf.constant([0.75])).numpy())",
    "mindspore": "import mindspore as ms; print(ms.jit(f)(mq.tensor([0.75])).asnumpy())",
}


@pytest.mark.slow
@pytest.mark.parametrize("backend", FRAMEWORKS)
def test_the_first_use_may_be_inside_a_compiler(backend, tmp_path):
    head = "import multiquant as mq\ndef f(x):\n    return mq.quant.fake_quant(mq.ops.relu(x), 0.5, 0, -3, 3)\n"
    (tmp_path / "first.py").write_text(head + FIRST_USE_COMPILED[backend])
    assert succeeded(python("first.py", MULTIQUANT_BACKEND=backend)).strip() == "[1.]"


def test_mindspore_is_traced_whole_when_it_launches_from_its_own_threads():
    """It does that on more than four cores, or if it has run before multiquant's backend loads."""
    program = """
import multiquant as mq, numpy as np
mq.tensor(0)
from mindspore import nn, ops

class Net(nn.Cell):
    def construct(self, x):
        return ops.cat([x, ops.addn([x, ops.cat([x[:, 1:], x[:, :1]], 1)])], 1)

print(mq.predict(mq.trace(Net(), example=np.ones((1, 2), np.float32)), [[1.0, 2.0]]).tolist())
"""
    printed = succeeded(python("-c", program, MULTIQUANT_BACKEND="mindspore", MS_DEV_LAUNCH_BLOCKING="0"))
    assert printed.strip() == "[[1.0, 2.0, 3.0, 3.0]]"

"""`ops.roll`, from each framework's own models to the integer program and both files."""

import importlib

import numpy as np
import pytest
from helpers import FORMATS, calibrated, everywhere, from_file, native, random, refused

import multiquant as mq
from multiquant import nn, ops
from multiquant.conformance.graphs import Lambda

host = pytest.mark.only("numpy")
EXACT = mq.Config(activations="uint8/fixed(0,255)")


def codes(*shape):
    return np.random.default_rng(0).integers(0, 256, shape).astype(np.float32)


def framework_roll(x, shifts, axes):
    # MindSpore's Roll operator has no CPU kernel.
    return importlib.import_module(mq.backend().replace("mindspore", "mindspore.numpy")).roll(x, shifts, axes)


@pytest.mark.parametrize("shape", [(2, 5), (3, 1), (2, 0), (0, 3)])
@pytest.mark.parametrize(("shift", "axis"), [(0, 1), (2, -1), (-13, 1), (1, 0), (2**30, 1)])
def test_values_are_numpys(shape, shift, axis):
    x = random(*shape)
    np.testing.assert_array_equal(mq.to_numpy(ops.roll(mq.tensor(x), shift, axis)), np.roll(x, shift, axis))


@pytest.mark.only("tensorflow")
def test_a_size_may_be_a_tensor():
    import tensorflow as tf

    x, function = random(2, 3), tf.function(lambda x: ops.roll(x, -7), input_signature=[tf.TensorSpec((None, None))])
    np.testing.assert_array_equal(function(x), np.roll(x, -7, -1))


@pytest.mark.only("torch", "tensorflow", "mindspore")
@pytest.mark.parametrize(("shifts", "axes"), [(3, 1), ((-3, -3), (1, 2)), ((1, 9), (-1, -1))])
def test_a_native_roll_reaches_the_integer_program_and_both_files(shifts, axes):
    x, other = codes(4, 6, 5, 4), codes(3, 2, 7, 4)
    q = calibrated(native(lambda x: framework_roll(x, shifts, axes)), x, EXACT)
    for y in everywhere(q, x):
        np.testing.assert_array_equal(y, np.roll(x, shifts, axes))
    if mq.backend() != "mindspore":  # mindspore.numpy.roll is made of slices, and is traced as those
        np.testing.assert_array_equal(mq.predict(q, other), np.roll(other, shifts, axes))
        assert {step.op for step in mq.convert(q).steps} == {"roll"}


@pytest.mark.only("torch", "mindspore")
def test_a_native_roll_without_axes_is_of_the_flattened_tensor():
    x = random(3, 4, 5)
    q = mq.trace(native(lambda x: framework_roll(x, 7, () if mq.backend() == "torch" else None)), x)
    np.testing.assert_array_equal(mq.predict(q, x), np.roll(x, 7))


@pytest.mark.only("mindspore")
def test_mindspores_operator_has_a_rule():
    from multiquant.backends.mindspore.importer_rules import rule_for

    x = random(2, 3, 4)
    np.testing.assert_array_equal(rule_for("Roll", {})(x, (1, -2), (1, 2)), np.roll(x, (1, -2), (1, 2)))


@pytest.mark.only("torch")
def test_a_roll_between_convolutions_needs_no_transpose():
    import torch

    x, conv = random(2, 3, 6, 5), torch.nn.Conv2d(3, 3, 1)
    net = torch.nn.Sequential(conv, native(lambda x: torch.roll(x, (1, -2), (1, -1))), conv)
    assert [node.op for node in mq.trace(net, x)._graph.nodes].count("transpose") == 2


@host
@pytest.mark.parametrize("suffix", FORMATS)
@pytest.mark.parametrize(("shift", "axis"), [(3, 1), (-11, 2), (0, 1), (1, 0), (-1, -1), (-(2**30), 1)])
@pytest.mark.parametrize("stop", [None, 4])
def test_the_files_are_right_at_every_free_size(stop, shift, axis, suffix):
    q = calibrated(Lambda(lambda x: ops.roll(x[:, :stop], shift, axis)), codes(2, 8, 8, 3), EXACT)
    path = mq.export(q, f"net.{suffix}", shapes={"input": (None, None, None, 3)}).path
    for x in (codes(1, 1, 1, 3), codes(3, 2, 5, 3), codes(2, 3, 11, 3), codes(5, 13, 4, 3)):
        np.testing.assert_array_equal(from_file(path, x)[0], np.roll(x[:, :stop], shift, axis))


@host
def test_onnx_rolls_the_right_axis_after_a_convolution():
    x = random(4, 6, 5, 2)
    ours, *others = everywhere(q := calibrated(Lambda(lambda x, f: ops.roll(f(x), 2, 1), nn.Conv2d(2, 3, 1)), x), x)
    for y in others:
        np.testing.assert_allclose(y, ours, atol=1.01 * mq.convert(q).outputs[0].scale)


@host
def test_a_roll_of_the_batch_is_not_run_in_parts(monkeypatch):
    monkeypatch.setattr("multiquant.integer.model._VALUES_AT_ONCE", 8)
    x = codes(7, 4)
    for y in everywhere(calibrated(Lambda(lambda x: ops.roll(x, 1, 0)), x, EXACT), x):
        np.testing.assert_array_equal(y, np.roll(x, 1, 0))


@pytest.mark.parametrize(
    ("shift", "axis", "kind"), [(1.5, 0, TypeError), ((1, 2), 0, TypeError), (2**31, 0, ValueError), (1, 2, ValueError)]
)
def test_bad_arguments_are_refused(shift, axis, kind):
    with refused(kind, "ops.roll"):
        ops.roll(mq.tensor(random(2, 3)), shift, axis)

"""Integer inputs, masks and indices, from a native model to its files. The oracle is the framework."""

import numpy as np
import pytest
from helpers import calibrated, everywhere, native, random, refused
from native_layers import framework, subclassed

import multiquant as mq

pytestmark = pytest.mark.only("torch")
NUMBERS = np.random.default_rng(0).integers(0, 100, (32, 4))


def on_micro(net, x):
    q = calibrated(net, x, mq.Config(target="tflite-micro"))
    assert mq.export(q, "net.tflite", check=x).identical == 1
    return mq.predict(q, x)


@pytest.mark.parametrize("size", [1, 1000])
def test_a_function_of_whole_numbers_sees_small_and_large_ones(size):
    net, x = native(lambda n: (n * (0.02 / size)).tanh()), NUMBERS * size
    for found in (*everywhere(calibrated(net, x), x), on_micro(net, x)):
        np.testing.assert_allclose(found, np.tanh(NUMBERS * 0.02), atol=0.02)


def test_the_argmax_of_tokens_is_exact():
    tokens = np.array([[49406, 320, 49407, 0], [49406, 49407, 0, 0]])
    for found in everywhere(calibrated(native(lambda n: n.argmax(-1)), tokens), tokens):
        assert found.tolist() == [2, 1]
    assert mq.export(calibrated(native(lambda n: n.argmax(-1)), tokens), "net.c", check=tokens).identical == 1


def test_numbers_beyond_32_bits_are_never_clipped():
    for function, x in ((lambda n: n * 10**8, NUMBERS), (lambda n: n / 1e12, NUMBERS * 10**10)):
        q = calibrated(native(function), x)
        np.testing.assert_allclose(mq.predict(q, x), function(x), atol=0.003)
        with refused(ValueError, "32 bits"):
            mq.convert(q)(x)


def test_a_division_by_whole_numbers_needs_them_as_floats():
    x = NUMBERS * 1000 + 50_000
    q = calibrated(native(lambda n: n[:, :2] / n[:, 2:]), x)
    np.testing.assert_allclose(mq.predict(q, x), x[:, :2] / x[:, 2:], atol=0.01)
    with refused(ValueError, "n * 1.0"):
        mq.convert(q)
    program = mq.convert(calibrated(native(lambda n: n[:, :2].float() / (n[:, 2:] * 1.0)), x))
    np.testing.assert_allclose(program(x), x[:, :2] / x[:, 2:], atol=0.04)


def test_whole_numbers_join_floats():
    inputs = NUMBERS % 6, random(32, 2)
    q = calibrated(subclassed(lambda self, n, x: framework().cat([n, x], 1)), inputs)
    for found in everywhere(q, inputs):
        np.testing.assert_allclose(found, np.hstack(inputs), atol=0.04)
    for found in everywhere(calibrated(native(lambda n: n.where(n > 2, 0.5)), inputs[0]), inputs[0]):
        np.testing.assert_allclose(found, np.where(inputs[0] > 2, inputs[0], 0.5), atol=0.02)


@pytest.mark.parametrize("head", [lambda y: y.sigmoid() > 0.5, lambda y: y.argmax(1, keepdim=True)])
def test_a_channels_first_mask_or_class_map_reaches_micro(head):
    net, x = subclassed(lambda self, x: head(self.conv(x)), conv=framework().nn.Conv2d(2, 3, 1)), random(8, 2, 4, 5)
    assert np.mean(on_micro(net, x) == mq.predict(net, x)) > 0.95

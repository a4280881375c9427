"""BatchNorm folded into the layer before it."""

import numpy as np
import pytest
from helpers import array, assert_near, calibrated, everywhere, model, random, span, with_state
from hypothesis import given
from hypothesis import strategies as st

import multiquant as mq
from multiquant import nn, ops


@pytest.mark.parametrize(
    "weights", ["int16/channel", "int16", "uint16/channel", "int16/full/channel", "int16/pow2", "int16/group4"]
)
@given(gamma=st.lists(st.floats(-3, 3, width=32), min_size=3, max_size=3), seed=st.integers(0, 100))
def test_folding_keeps_what_the_float_model_computes(weights, gamma, seed):
    state = {
        "1.weight": gamma,
        "1.running_var": [0.1, 1, 4],
        "0.bias": random(3),
        "1.running_mean": random(3, seed=seed),
    }
    net, x = with_state(nn.Sequential(nn.Linear(6, 3), nn.BatchNorm(3)), state), random(16, 6, seed=seed)
    expected = mq.predict(net, x)
    np.testing.assert_allclose(mq.predict(calibrated(net, x, mq.Config(weights, "uint16")), x), expected, atol=3e-3)


def test_a_scale_by_tensor_covers_the_folded_weights():
    net = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm(2, eps=1e-12))
    with_state(net, {"0.weight": [[1, 1], [0.3, 0.5]], "1.weight": [7, -2.2]})
    q = mq.quantize(net, mq.Config("int4/last", "float"), example=random(1, 2))
    np.testing.assert_allclose(mq.predict(q, np.eye(2)), [[7, -2], [2, -1]], atol=1e-5)


def conv_and_norm(**state):
    net = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm(2))
    return with_state(net, {"0.weight": 0.8, "1.bias": [0.5, 0]} | {f"1.{name}": x for name, x in state.items()})


WEIGHT_SPECS = ["int8/channel", "int8", "uint8/channel", "int4/channel", "int8/pow2", "binary", "dorefa3"]


@pytest.mark.parametrize("spec", WEIGHT_SPECS)
def test_a_zero_gamma_gives_its_bias(spec):
    q = calibrated(conv_and_norm(weight=[0, 1]), span(0, 1, 2, 2, 1), mq.Config(spec))
    for result in everywhere(q, span(0, 1, 2, 2, 1), spec):
        np.testing.assert_allclose(result[..., 0], 0.5, atol=2 / 255)


@pytest.mark.trains
@pytest.mark.parametrize("spec", WEIGHT_SPECS)
@pytest.mark.parametrize("training", [True, False])
def test_a_zero_gamma_gets_a_gradient(spec, training):
    x = span(0, 1, 2, 2, 1)
    q = calibrated(conv_and_norm(weight=[0, 1]), x, mq.Config(spec)).train(training)
    loss, grads = mq.value_and_grad(lambda: ops.mse(q(x), np.repeat(3 * x, 2, -1)), q)()
    assert all(np.isfinite(mq.to_numpy(value)).all() for value in (loss, *grads.values()))
    assert mq.to_numpy(grads["1.weight"])[0] < -0.01


def test_zero_running_variance_stays_finite():
    q = calibrated(conv_and_norm(running_var=[0, 1e-12]), span(0, 1, 2, 2, 1))
    assert_near(q, np.ones((1, 2, 2, 1)), np.broadcast_to(0.8 / np.sqrt(1e-5) + array([0.5, 0]), (1, 2, 2, 2)))
    assert all(np.isfinite(value).all() for value in mq.state_dict(q).values())


def reused_output(self, a, b):
    h = self.conv(a)
    return self.bn(h) + h


@pytest.mark.parametrize("forward", [lambda self, a, b: self.bn(self.conv(a)) + self.conv(b), reused_output])
def test_folding_leaves_other_uses_of_a_layer_alone(forward):
    net = with_state(model(forward, conv=nn.Conv2d(1, 1, 1), bn=nn.BatchNorm(1)), {"conv.weight": 1, "bn.weight": 3})
    x, ones = span(0, 1, 1, 1, 1), np.ones((1, 1, 1, 1))
    assert_near(calibrated(net, (x, x)), (ones, ones), 4 * ones)
